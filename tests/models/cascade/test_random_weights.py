"""All three parts on one device with graphs, as on a card, and with a scripted answer."""

import asyncio
from contextlib import closing

import pytest

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.audio.resample import resample
from omni_duplex.client import Realtime
from omni_duplex.core.errors import SetupError
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.models import ModelOptions, load_model, registry
from omni_duplex.models.whisper import RATE_HZ
from tests.support.replaying import ReplayingCpu
from tests.support.server import serve
from tests.support.tiny_cascade import tiny_parts
from tests.support.whisper import recording

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

ANSWER = "It will be mild, and dry."
SCRIPT = {"dummy_answer": ANSWER}


async def test_calls_get_the_scripted_answer_from_graphs_of_the_warm_up(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "select_platform", lambda *_: ReplayingCpu("float32"))
    options = ModelOptions(
        load_format="dummy", max_sessions=3, family_options=SCRIPT, **tiny_parts(tmp_path)
    )
    question = resample(recording("questions/capital.wav"), RATE_HZ, OUTPUT_RATE_HZ)

    async def call(url):
        async with Realtime.connect(url) as client:
            await client.append_audio(encode_pcm(question, "pcm16") + bytes(2 * OUTPUT_RATE_HZ))
            return [event async for event in client.until("response.done")]

    with closing(load_model(options)) as model, serve(model) as server:
        monkeypatch.setattr(ReplayingCpu, "capture", None)  # a late capture fails its response
        calls = await asyncio.gather(*(call(server.url) for _ in range(3)))
    for events in calls:
        assert "".join(event.text for event in events) == ANSWER
        assert events[-1].data["response"]["usage"]["output_tokens"] == 8
        speech_s = sum(len(event.audio) for event in events) / 2 / OUTPUT_RATE_HZ
        assert speech_s == pytest.approx(len(ANSWER) / 15, abs=0.3)  # phrases are whole frames


def test_real_weights_take_no_script():
    with pytest.raises(SetupError, match="dummy_answer needs --load-format dummy"):
        load_model(ModelOptions(family_options=SCRIPT))
