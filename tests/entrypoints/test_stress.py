"""Long misbehaviour against the real cascade and the tiny MiniCPM-o, beside a healthy session."""

import asyncio
import logging
import random
from contextlib import closing
from pathlib import Path

import pytest

from omni_duplex.audio.files import decode_file
from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.entrypoints.limits import Limits
from omni_duplex.models import load_model
from omni_duplex.models.options import ModelOptions
from tests.support.cascade import SMALL_LLM
from tests.support.misbehaviour import (
    assert_each_response_ends_once,
    connect_and_drop,
    send_random_events,
)
from tests.support.realtime import duplex_client, raw_client, sdk_client
from tests.support.server import serve, wait_until

pytestmark = [pytest.mark.full_model, pytest.mark.cpu, pytest.mark.timeout(1800)]

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODELS = {
    "cascade": {"llm": SMALL_LLM, "stt": "openai/whisper-tiny"},
    "minicpmo": {"model": str(FIXTURES / "minicpmo-tiny")},
}


@pytest.fixture(scope="module", params=MODELS)
def served(request):
    options = ModelOptions(platform="cpu", max_sessions=4, **MODELS[request.param])
    limits = Limits(resume_grace_s=0.2, idle_timeout_s=1800, send_timeout_s=5)
    with closing(load_model(options)) as model, serve(model, limits) as served:
        yield served


@pytest.fixture(scope="module")
def speech():
    file = (FIXTURES / "minicpmo-traces/inputs/speech.wav").read_bytes()
    return encode_pcm(decode_file(file, 24_000, 60, "speech")[:48_000], "pcm16")


@pytest.fixture(autouse=True)
async def _healthy_session(served, caplog):
    """It still answers afterwards, and when it has left too, everything is back at baseline."""
    baseline = served.task_count(), dict(served.service.model.usage().cache_used_ratio)
    async with sdk_client(served) as healthy:
        yield
        await healthy.say("Hello", max_output_tokens=8)
        done = await healthy.next("response.done")
        assert done["response"]["status"] in ("completed", "incomplete")
    wait_until(lambda: served.task_count() <= baseline[0], timeout_s=60)
    wait_until(lambda: served.service.model.usage().cache_used_ratio == baseline[1])
    assert served.metric("omni_duplex_sessions_active") == 0
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("connect", [sdk_client, duplex_client])
async def test_random_events(served, speech, connect, seed):
    chance = random.Random(seed)
    async with connect(served) as client:
        for _ in range(60):
            await send_random_events(client, chance, speech)
            await asyncio.sleep(chance.choice([0, 0, 0.05, 0.5]))
        # A duplex model ends its turn only as time passes, and time is audio.
        await client.send("input_audio_buffer.clear")
        await client.send("response.cancel")
        await assert_each_response_ends_once(client)


async def test_a_thousand_dropped_connections(served):
    chance = random.Random(0)
    for _ in range(1000):
        await connect_and_drop(served, chance)


async def test_three_times_the_session_limit(served):
    everyone_has_tried = asyncio.Barrier(12)

    async def first_event():
        async with raw_client(served) as client:
            event = await client.receive()
            await everyone_has_tried.wait()
            return event.get("error", {}).get("code") or event["type"]

    answers = sorted(await asyncio.gather(*(first_event() for _ in range(12))))
    assert answers == ["resource_exhausted"] * 9 + ["session.created"] * 3


async def test_ten_minutes_of_audio_at_once_are_bounded_and_a_cancel_still_works(served):
    async with duplex_client(served, extra_body={"auto_response": False}) as client:
        await client.append(bytes(600 * 32_000), chunk_bytes=60 * 32_000)
        assert (await client.error())["param"] == "audio"
        await client.say("Tell me a long story.")
        await client.send("response.cancel")
        while (event := await client.receive())["type"] != "response.done":
            pass
        assert event["response"]["status"] == "cancelled"
