"""Which of HiFT's layers a 16-bit dtype reaches."""

from contextlib import closing

import pytest
import torch
from torch.overrides import TorchFunctionMode

from omni_duplex.models.minicpmo.config import MEL_BINS
from tests.support import minicpmo as traces

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.omni]

SPECTRUM_CHANNELS = 18


class Convolutions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []  # input channels, and dtype

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__.startswith("conv"):
            self.calls.append((args[0].shape[1], args[0].dtype))
        return function(*args, **(kwargs or {}))


def test_only_the_upsampling_stages_run_in_16_bits():
    stored = {key: each.float() for key, each in traces.arrays("code2wav").items()}
    mel = stored["hift.mel"].T[None]
    lengths = torch.tensor([mel.shape[1]], dtype=torch.int32)
    with closing(traces.load_tiny(dtype="float16", max_sessions=1)) as model:
        hift = model.conversations.stages.speech.code2wav.networks.hift
    weights = hift.harmonic_weights
    pitch = hift.pitch_hz(mel, lengths)
    source = hift.source(pitch, (stored["hift.noise"] @ weights / weights.norm())[None])
    with Convolutions() as seen:
        waveform = hift.waveform(mel, source, lengths)[0]

    first, *between, last = seen.calls
    assert first == (MEL_BINS, torch.float32)
    assert last[1] == torch.float32
    of_the_source = [(SPECTRUM_CHANNELS, torch.float32)] * 3
    assert [call for call in between if call[1] != torch.float16] == of_the_source

    traces.close_to(pitch[0], stored["hift.f0"], traces.PITCH)
    traces.close_to(source[0], stored["hift.source"], traces.WAVEFORM)
    expected = stored["hift.waveform"]
    assert (waveform - expected).norm() / expected.norm() < 0.01  # as on a card, at full size
