"""The codec alone: tiny with a short window, and with its real weights."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch

from omni_duplex.audio.resample import resample
from omni_duplex.core.settings import Transcription
from omni_duplex.engine import hub
from omni_duplex.engine.weights import Weights, open_safetensors
from omni_duplex.models import ModelOptions, load_model
from omni_duplex.models.moshi import MIMI_FILE
from omni_duplex.models.moshi.config import MimiConfig, read_config
from omni_duplex.models.moshi.nn.mimi import MimiDecoder, MimiEncoder
from omni_duplex.models.moshi.stages.mimi import MimiStreams
from omni_duplex.platforms import select_platform
from tests.support import moshi as traces
from tests.support.moshi import FRAME_SAMPLES, LAYOUT, TINY, arrays, everywhere
from tests.support.priority import background
from tests.support.whisper import recording

pytestmark = pytest.mark.omni


class RealMimi:
    """`kyutai/mimi` under the names of the file in Moshi's repository, which has its values."""

    def __init__(self):
        self._names = json.loads((LAYOUT / "mimi_transformers_names.json").read_bytes())
        self._file = open_safetensors(hub.fetch("kyutai/mimi", ["model.safetensors"]))

    def read(self, name, shape):
        if isinstance(theirs := self._names[name], str):
            return self._file.read(theirs, shape)
        *rotated, values = map(self._file.tensor, theirs)
        rotated = [each.view(8, 2, 32, -1).transpose(1, 2).flatten(0, 2) for each in rotated]
        return torch.cat([*rotated, values])


class Codec:
    """One stream, in the last of two slots. `latents` is filled if there are no graphs."""

    def __init__(self, source, config, platform_name, dtype="float32", graphs=False):
        self.platform = select_platform(platform_name, dtype, graphs)
        weights, self.latents = Weights(source, self.platform, self.platform.dtype), []
        encoder = MimiEncoder(weights, config)
        if not self.platform.uses_graphs:
            latent = encoder.latent
            encoder.latent = lambda *args: self.latents.append(latent(*args)) or self.latents[-1]
        self._encoder = MimiStreams(encoder, 2)
        self._decoder = MimiStreams(MimiDecoder(weights, config), 2)

    def encode(self, frames):
        return self._run(self._encoder, frames)

    def decode(self, codes):
        return self._run(self._decoder, codes.astype(np.int32)).reshape(-1)

    @torch.inference_mode()
    def _run(self, streams, rows):
        outputs = [streams.run(row[None], [1], [at]) for at, row in enumerate(rows)]
        return torch.cat(outputs).cpu().numpy()


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.core_model
@everywhere
def test_a_full_window_and_a_slot_that_was_used(platform_name, place):
    config = read_config(TINY / "moshi").mimi
    short = config.transformer.model_copy(update={"context": 10})
    source = open_safetensors(TINY / "moshi", MIMI_FILE)
    codec = Codec(source, config.model_copy(update={"transformer": short}), platform_name)
    codec.decode(codec.encode(traces.frames_from(30_000, 7)))
    expected = arrays("mimi_window")
    np.testing.assert_array_equal(codec.encode(traces.frames_from(900, 12)), expected["codes"])
    assert_close(torch.cat(codec.latents[7:]).cpu(), expected["latents"], 5e-5)
    assert_close(codec.decode(expected["codes"]), expected["pcm"] / 32767, 1e-4)


@pytest.mark.advanced_model
@everywhere
def test_the_real_weights_match_their_trace(platform_name, place):
    codec, expected = Codec(RealMimi(), MimiConfig(), platform_name), arrays("mimi_real")
    codes = codec.encode(np.tile(traces.speech(), 3).reshape(-1, FRAME_SAMPLES))
    np.testing.assert_array_equal(codes[:25], expected["codes"][:25])
    # Later margins are as narrow as 2e-5, so other hardware may flip a code and those behind it.
    assert (codes != expected["codes"]).any(1).sum() <= 1
    assert_close(torch.cat(codec.latents)[[0, 1, 24, 149]].cpu(), expected["latents"], 1e-5)
    samples = codec.decode(expected["codes"])
    assert_close(samples[: 25 * FRAME_SAMPLES], expected["pcm"] / 32767, 1e-4)
    assert_close(samples[-4 * FRAME_SAMPLES :], expected["pcm_tail"] / 32767, 1e-4)


@pytest.mark.advanced_model
@everywhere
@pytest.mark.parametrize("dtype", ["float32", "float16"])
async def test_whisper_understands_speech_that_went_through_it(platform_name, place, dtype):
    heard = recording("questions/capital.wav")
    samples = resample(heard, 16_000, 24_000)
    frames = np.pad(samples, (0, -len(samples) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)
    codec = Codec(RealMimi(), MimiConfig(), platform_name, dtype, graphs=None)
    passed = resample(codec.decode(codec.encode(frames)), 24_000, 16_000)
    with closing(load_model(ModelOptions("openai/whisper-base", "cpu"))) as whisper:
        before, after = [
            (await whisper.speech_to_text.transcribe(each, Transcription(), background())).text
            for each in (heard, passed)
        ]
    assert after.lower() == before.lower() and "France" in after
