"""The `openai` SDK's Live client in real time, against both conversational models."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from omni_duplex.core.pcm import OUTPUT_RATE_HZ, silence
from tests.support.cascade import scripted_cascade, shared_cascade, speech
from tests.support.live import HEARD, live_client, loud_s, sound_of, watch_playout, words_of
from tests.support.minicpmo import answer_every_utterance, tiny_model
from tests.support.server import serve
from tests.support.upstream import call, delta, words

pytestmark = [pytest.mark.advanced_model, pytest.mark.cpu]

PACKET_SAMPLES = OUTPUT_RATE_HZ // 10
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def questions():
    texts = "Please tell me a long story about a dragon.", "What is the capital of France?"
    return [speech(text, OUTPUT_RATE_HZ) for text in texts]


@pytest.fixture(params=["cascade", "minicpmo"])
def served(request, questions, monkeypatch):
    model = shared_cascade() if request.param == "cascade" else tiny_model()
    if request.param == "minicpmo":
        answer_every_utterance(monkeypatch, model, units=3)
    with serve(model) as served:
        yield served


@pytest.fixture(scope="module")
def scripted(questions):
    with scripted_cascade() as (model, upstream), serve(model) as served:
        yield served, upstream


@asynccontextmanager
async def open_microphone(client):
    """Yields a function that queues a clip. Silence is sent between clips."""
    packets = []

    def say(clip):
        packets.extend(clip[at : at + PACKET_SAMPLES] for at in range(0, len(clip), PACKET_SAMPLES))

    async def send():
        while True:
            await client.speak(packets.pop(0) if packets else silence(PACKET_SAMPLES))
            await asyncio.sleep(PACKET_SAMPLES / OUTPUT_RATE_HZ)

    sending = asyncio.create_task(send())
    try:
        yield say
    finally:
        sending.cancel()


async def test_an_answer_is_talked_over_and_the_next_is_heard_whole(served, questions, monkeypatch):
    endings = watch_playout(monkeypatch)
    delegation = {"type": "responses", "responses": {"model": "any", "max_output_tokens": 40}}
    async with live_client(served) as client, asyncio.timeout(120):
        await client.start(delegation=delegation, temperature=0, seed=0)
        async with open_microphone(client) as say:
            say(questions[0])
            while loud_s(sound_of(await client.listen(0.3))) < 0.1:
                pass
            say(questions[1])
            while len(endings) < 2:
                await client.listen(0.3)
        await client.send("session.close")
        await client.next("session.closed")

    assert endings == ["cut", "whole"]
    assert loud_s(sound_of(client.log)) > 1 and words_of(client.log)
    if served.service.model.capabilities.transcribes:
        assert "dragon" in words_of(client.log, HEARD) and "Paris" in words_of(client.log)


async def test_a_tool_call_is_delegated_in_the_responses_form(scripted, questions):
    served, upstream = scripted
    asking = call(0, "call_1", name="weather", arguments='{"city": "Paris"}')
    upstream.scripts = [[asking, delta("tool_calls"), "[DONE]"], words("Take an umbrella.")]
    delegation = {"type": "responses", "responses": {"model": "any", "tools": [WEATHER]}}
    async with live_client(served) as client:
        await client.start(delegation=delegation)
        await client.speak(questions[1])
        asked = (await client.until_response())[-2]["event"]["item"]
        assert (asked["name"], asked["arguments"]) == ("weather", '{"city": "Paris"}')
        output = {"type": "function_call_output", "call_id": asked["call_id"], "output": "Rain"}
        await client.send("response.item.create", item=output)
        await client.send("response.create")
        await client.until_said("Take an umbrella.")
    assert upstream.requests[-1]["messages"][-1]["content"] == "Rain"


async def test_work_is_delegated_to_the_client(scripted, questions):
    served, upstream = scripted
    asking = [call(0, "call_1", name="delegate", arguments="{}"), delta("tool_calls"), "[DONE]"]
    upstream.scripts = [asking, words("One moment."), words("It is Paris.")]
    async with live_client(served) as client:
        await client.start()
        await client.speak(questions[1])
        delegation = (await client.next("session.delegation.created"))["delegation"]
        assert "France" in words_of(client.log, HEARD)
        await client.until_said("One moment.")
        await client.add("commentary", "The atlas says Paris.", delegation["id"])
        await client.until_said("It is Paris.")
    assert upstream.requests[-1]["messages"][-1]["content"].endswith("The atlas says Paris.")
