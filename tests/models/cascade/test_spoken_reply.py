"""In a call, the real voice says spoken forms, and the transcript stays what was written."""

import pytest

from omni_duplex.models import load_model
from omni_duplex.models.options import ModelOptions
from tests.support.realtime import audio_of, of_type, sdk_client, transcript_of
from tests.support.server import serve
from tests.support.speech_stream import of, stream
from tests.support.upstream import delta, fake_upstream

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

DEBT = "Pay $7,777.77 before Monday morning."


@pytest.fixture(scope="module")
def upstream():
    with fake_upstream() as server:
        yield server


@pytest.fixture(scope="module")
def served(upstream):
    model = load_model(
        ModelOptions(llm_url=upstream.url, stt="openai/whisper-tiny", max_sessions=32)
    )
    with serve(model) as served:
        yield served
    model.close()


@pytest.fixture
def reply(upstream):
    """The events of a reply. It comes in one piece, so the clock does not cut its sentences."""

    async def reply(client, text, **extra_body):
        upstream.scripts = [[delta("stop", content=text), "[DONE]"]]
        await client.update(type="realtime", extra_body={"seed": 1, **extra_body})
        await client.say("Hello")
        return await client.until("response.done")

    return reply


async def test_what_the_voice_cannot_say_is_left_out_alone_with_a_warning(served, reply):
    text = "Do not pay Mr. 王 any money today. Goodbye."
    async with sdk_client(served) as client:
        foreign = await reply(client, text)
        sayable = await reply(client, "Do not pay Mister any money today. Goodbye.")
    response = foreign[-1]["response"]
    (warning,) = response["warnings"]
    assert (warning["code"], warning["text"]) == ("text_not_spoken", "王")
    assert (response["status"], transcript_of(foreign)) == ("completed", text)
    assert audio_of(foreign) == audio_of(sayable)
    assert "warnings" not in sayable[-1]["response"]


async def test_a_session_can_turn_spoken_forms_off(served, reply):
    text = "It is $5. Bye."
    async with sdk_client(served) as client:
        in_words = await reply(client, "It is five dollars. Bye.")
        on, off = await reply(client, text), await reply(client, text, spoken_forms=False)
    assert audio_of(on) == audio_of(in_words) != audio_of(off)
    assert transcript_of(on) == transcript_of(off) == text


async def test_a_code_block_is_in_the_transcript_and_not_in_the_audio(served, reply):
    text = 'Run this.\n```python\nprint("One. Two.")\n\nexit()\n```\nThen rest.'
    async with sdk_client(served) as client:
        events, prose = await reply(client, text), await reply(client, "Run this.\nThen rest.")
    assert transcript_of(events) == text
    assert audio_of(events) == audio_of(prose)
    assert "warnings" not in events[-1]["response"]


async def test_truncating_cuts_the_written_text_at_the_word_that_was_playing(served, reply):
    config = {"response_format": "pcm", "stream_audio": True, "word_timestamps": True, "seed": 1}
    with stream(served, **config) as speech:
        speech.say(DEBT)
        words = of(speech.until("session.done"), "audio.chunk", "timestamps")[-1]
    async with sdk_client(served) as client:
        events = await reply(client, f"{DEBT} Thanks.")
        item = {"item_id": of_type(events, "response.output_audio.delta")[0]["item_id"]}
        for index in reversed(range(1, len(words))):
            middle_ms = (words[index]["start_ms"] + words[index]["end_ms"]) // 2
            await client.send(
                "conversation.item.truncate", **item, content_index=0, audio_end_ms=middle_ms
            )
            await client.send("conversation.item.retrieve", **item)
            (content,) = (await client.next("conversation.item.retrieved"))["item"]["content"]
            assert content["transcript"].split() == DEBT.split()[:index]
    assert [each["word"] for each in words] == DEBT.split()
