"""The requests of Pipecat's OpenAIRealtimeTTSService, sent here with the OpenAI SDK."""

import pytest

from tests.support.cascade import shared_cascade
from tests.support.minicpmo import tiny_model
from tests.support.realtime import audio_of, sdk_client, transcript_of
from tests.support.server import serve

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.tts]

SENTENCES = {"first": "Who are you?", "second": "Count to ten.", "dropped": "Never mind. " * 40}


async def ask_to_read(client, context_id, instructions="You are a text-to-speech engine. Read."):
    content = [{"type": "input_text", "text": SENTENCES[context_id]}]
    response = {
        "conversation": "none",
        "output_modalities": ["audio"],
        "instructions": instructions,
        "audio": {"output": {"voice": "marin"}},
        "input": [{"type": "message", "role": "user", "content": content}],
        "metadata": {"context_id": context_id},
        "reasoning": {"effort": "minimal"},
        "max_output_tokens": 3,
        "seed": 0,
    }
    await client.send("response.create", response=response)
    return (await client.next("response.created"))["response"]["id"]


@pytest.fixture(params=[shared_cascade, tiny_model])
def model(request):
    return request.param()


async def test_sentences_are_read_and_not_answered(model):
    with serve(model) as served:
        async with sdk_client(served) as client:
            ids = {name: await ask_to_read(client, name) for name in SENTENCES}
            await client.send("response.cancel", response_id=ids["dropped"])
            ids["answered"] = await ask_to_read(client, "first", "You are a helpful assistant.")
            while len(ended := [e for e in client.log if e["type"] == "response.done"]) < 4:
                await client.next("response.done")

    status = {event["response"]["id"]: event["response"]["status"] for event in ended}
    events = {name: [e for e in client.log if e.get("response_id") == ids[name]] for name in ids}
    for name in ("first", "second"):
        assert transcript_of(events[name]) == SENTENCES[name] and audio_of(events[name])
        assert status[ids[name]] in ("completed", "incomplete")  # random weights may ramble on
    assert status[ids["dropped"]] == "cancelled"
    assert transcript_of(events["answered"]) != SENTENCES["first"]
