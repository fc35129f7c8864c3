"""MiniCPM-o on the emulated card."""

import asyncio
import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from omni_duplex.core.settings import Settings, Voice
from omni_duplex.engine.decoder_stage import ExtendRequest
from omni_duplex.models import load_model
from omni_duplex.models.minicpmo.config import read_config
from omni_duplex.models.minicpmo.options import Script, SessionOptions
from omni_duplex.models.minicpmo.session.dialogue import Dialogue
from omni_duplex.models.options import ModelOptions
from omni_duplex.platforms.npu import NpuPlatform
from omni_duplex.runtime.frame_queue import Frame
from tests.platforms.npu.emulated_card import ATTENTION, Graph
from tests.platforms.npu.vendor_kernels import KERNELS
from tests.support import minicpmo as traces
from tests.support.priority import urgent

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.omni]


@pytest.fixture
def tiny(card):
    with closing(traces.load_tiny("npu", max_sessions=1)) as model:
        yield model


async def test_traces_of_several_turns_and_a_sliding_window(card, tiny):
    for name in ("duplex_reference", "window_context"):
        await traces.replay(tiny, name)
    assert card.calls.keys() >= KERNELS.keys() - {ATTENTION, "npu_top_k_top_p"}


class SafeOnAscend(TorchFunctionMode):
    """Fails the forms that fault on the card, or that it runs elsewhere or in another precision."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.__name__
        if isinstance(result, torch.Tensor):
            assert not result.is_complex() and result.dtype != torch.float64, name
        assert "fft" not in name and "stft" not in name, name
        return result


def test_hift_uses_only_forms_that_are_safe_on_ascend(tiny):
    stages = tiny.conversations.stages
    hift, stored = stages.speech.code2wav.networks.hift, traces.arrays("code2wav")
    mel = stored["hift.mel"].T[None].float().to(stages.scheduler.platform.device)
    lengths = torch.tensor([mel.shape[1]], dtype=torch.int32, device=mel.device)
    with SafeOnAscend():
        source = hift.source(hift.pitch_hz(mel, lengths), mel.new_zeros(1, 480 * mel.shape[1]))
        assert hift.waveform(mel, source, lengths).any()
        with pytest.raises(AssertionError, match="fft"):
            torch.fft.rfft(source)


def head_sizes(folder):
    config = read_config(folder)
    encoders = (config.audio, config.vision.encoder)
    decoders = (config.thinker, config.talker.decoder)
    return [
        *(each.width // each.heads for each in encoders),
        *((each.head_size, each.heads // each.kv_heads) for each in decoders),
        config.flow.dit_head_size,
    ]


@pytest.fixture
def real_heads(tmp_path):
    """The tiny checkpoint's configuration, with heads as wide as the real model's."""
    folder = shutil.copytree(traces.TINY, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config |= {"head_dim": 128, "num_key_value_heads": 1}
    config["audio_config"] |= {"d_model": 128, "encoder_attention_heads": 2}
    config["vision_config"] |= {"hidden_size": 144}
    config["tts_config"] |= {"hidden_size": 128}
    (folder / "config.json").write_text(json.dumps(config))
    flow = folder / "assets/token2wav/flow.yaml"
    flow.write_text(flow.read_text().replace("head_dim: 16", "head_dim: 64"))
    assert head_sizes(folder) == head_sizes(traces.LAYOUT)
    return folder


def load_random(folder, platform, graphs=False):
    options = ModelOptions(
        str(folder), platform, "bfloat16", "dummy", max_sessions=1, max_context=1024, graphs=graphs
    )
    return closing(load_model(options))


async def converse(stages):
    """Listen to a second with a camera frame, then speak. The Thinker's states, and the audio."""
    options = SessionOptions(script=Script(listen_units=1, speak_units=2))
    settings = Settings(voice=Voice(reference=stages.voices.default), model_options=options)
    dialogue, states, submit = (
        Dialogue(stages, stages.take_slot(), settings),
        [],
        stages.scheduler.submit,
    )

    async def watching_submit(stage, item, ticket):
        result = await submit(stage, item, ticket)
        if isinstance(item, ExtendRequest):
            states.append(result.hidden)
        return result

    stages.scheduler.submit = watching_submit
    tile = np.random.default_rng(0).integers(0, 256, (112, 140, 3), np.uint8)
    audio = []
    for index, second in enumerate(traces.speech().reshape(-1, 16000)[:3]):
        unit, images = Frame(second), [] if index else [[tile]]
        audio.append((await dialogue.run_unit(unit, settings, None, urgent(), images)).samples)
    dialogue.end_speech()
    return torch.cat(states).float().cpu(), np.concatenate(audio)


@pytest.mark.parametrize("graphs", [False, True])
def test_bfloat16_at_the_real_head_sizes_never_falls_back(card, real_heads, monkeypatch, graphs):
    monkeypatch.setattr(NpuPlatform, "max_batch_tokens", 128)  # as on the CPU, and fewer graphs
    with load_random(real_heads, "npu", graphs) as model:
        card.calls.clear()
        card.attended.clear()
        states, audio = asyncio.run(converse(model.conversations.stages))
        assert model.conversations.stages.scheduler.platform.fallbacks == set()
    assert card.calls.keys() >= KERNELS.keys() - {"npu_top_k_top_p"}
    assert card.attended == {
        ("TND", 128, torch.bfloat16),  # the Thinker
        ("TND", 64, torch.bfloat16),  # the audio encoder and the Talker
        ("TND", 64, torch.float16),  # the flow
        ("BSND", 72, torch.bfloat16),  # vision
        ("BSND", 128, torch.bfloat16),  # its resampler
    }
    assert bool(Graph.replays) == graphs
    assert len(audio) > 24000 and np.isfinite(audio).all() and audio.any()

    with load_random(real_heads, "cpu") as model:
        expected, _ = asyncio.run(converse(model.conversations.stages))
    errors = (states - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 0.03  # a few roundings to bfloat16 in each layer
