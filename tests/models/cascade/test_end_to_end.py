"""Real speech, real models and the official SDK, which checks every event against its types."""

import asyncio
import io
import json
import wave

import pytest
from openai import AsyncOpenAI

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.models import load_model
from omni_duplex.models.options import ModelOptions
from tests.support.cascade import shared_cascade, speech
from tests.support.realtime import audio_of, duplex_client, of_type, sdk_client, transcript_of
from tests.support.server import serve
from tests.support.upstream import HANG, delta, fake_upstream, words

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

AUDIO = "response.output_audio.delta"
STORY = "Write a long story about a dragon, in five paragraphs."
BYTES_PER_MS = 2 * OUTPUT_RATE_HZ // 1000


@pytest.fixture(scope="module")
def served():
    with serve(shared_cascade()) as served:
        yield served


@pytest.fixture(scope="module")
def upstream():
    with fake_upstream() as server:
        yield server


@pytest.fixture(scope="module")
def scripted(upstream):
    """A cascade whose chat model is `upstream`, for tests that need to know its words."""
    model = load_model(
        ModelOptions(llm_url=upstream.url, stt="openai/whisper-tiny", max_sessions=32)
    )
    with serve(model) as served:
        yield served
    model.close()


def said(text):
    return encode_pcm(speech(text, OUTPUT_RATE_HZ, pause_s=1), "pcm16")


async def heard_in(served, audio):
    with wave.open(file := io.BytesIO(), "wb") as wav:
        wav.setparams((1, 2, OUTPUT_RATE_HZ, 0, "NONE", ""))
        wav.writeframes(audio)
    async with AsyncOpenAI(api_key="unused", base_url=f"{served.url}/v1") as sdk:
        upload = ("speech.wav", file.getvalue())
        return (await sdk.audio.transcriptions.create(file=upload, model="whisper-1")).text


async def greedy(client, **session):
    """The seed also fixes the voice's noise, which whisper-tiny now and then mishears."""
    await client.update(type="realtime", temperature=0, extra_body={"seed": 0}, **session)


def outcome(events):
    response = events[-1]["response"]
    return response["status"], (response.get("status_details") or {}).get("reason")


async def test_spoken_questions_get_spoken_answers(served):
    async with sdk_client(served) as client:
        transcription = {"input": {"transcription": {"model": "whisper-1"}}}
        await greedy(client, audio=transcription, max_output_tokens=12)
        for country, city in (("France", "Paris"), ("Italy", "Rome")):
            await client.append(said(f"What is the capital of {country}?"))
            events = await client.until("response.done")
            (heard,) = of_type(events, "conversation.item.input_audio_transcription.completed")
            (started,) = of_type(events, "input_audio_buffer.speech_started")
            assert heard["item_id"] == started["item_id"]
            assert f"capital of {country}" in heard["transcript"]
            assert city in transcript_of(events)
    assert "Rome" in await heard_in(served, audio_of(events))


async def test_a_typed_question_is_answered_in_speech_or_in_text(served):
    async with sdk_client(served) as client:
        await greedy(client, max_output_tokens=12)
        await client.say("What is the capital of Spain?")
        spoken = await client.until("response.done")
        await client.say("What is the capital of Japan?", output_modalities=["text"])
        written = await client.until("response.done")
    assert "Madrid" in transcript_of(spoken)
    assert len(audio_of(spoken)) > 1000 * BYTES_PER_MS
    assert "Tokyo" in transcript_of(written)
    assert not audio_of(written)
    assert written[-1]["response"]["usage"]["output_tokens"] > 0


async def test_speech_interrupts_an_answer_and_is_answered_itself(served):
    question = said("What is the capital of France?")
    async with sdk_client(served) as client:
        await greedy(client, instructions="Write at length.")
        await client.say(STORY)
        await client.until(AUDIO)
        await client.update(type="realtime", max_output_tokens=12)
        await client.append(question)
        interrupted = await client.until("response.done")
        assert of_type(interrupted, "input_audio_buffer.speech_started")
        assert outcome(interrupted) == ("cancelled", "turn_detected")
        assert "Paris" in transcript_of(await client.until("response.done"))


async def test_a_cancelled_answer_can_be_truncated_and_the_talk_goes_on(served):
    async with sdk_client(served) as client:
        await greedy(client, instructions="Write at length.")
        await client.say(STORY)
        while len(audio_of(client.log)) < 2500 * BYTES_PER_MS:
            item_id = (await client.next(AUDIO))["item_id"]
        await client.send("response.cancel")
        assert outcome(await client.until("response.done")) == ("cancelled", "client_cancelled")
        whole = transcript_of(client.log)
        kept = await truncate(client, item_id, 1000)
        assert kept
        assert whole.startswith(kept)
        assert len(kept) < len(whole)
        await client.say("What is the capital of France?", max_output_tokens=12)
        assert "Paris" in transcript_of(await client.until("response.done"))


async def truncate(client, item_id, audio_end_ms):
    await client.send(
        "conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=audio_end_ms
    )
    await client.send("conversation.item.retrieve", item_id=item_id)
    return (await client.next("conversation.item.retrieved"))["item"]["content"][0]["transcript"]


async def test_a_duplex_client_on_a_silent_microphone_hears_base_text(served):
    extra = {"auto_response": True, "task_type": "Base"}
    seeded = {"initial_user_text": "Good morning.", "turn_detection": None, "extra_body": extra}
    async with duplex_client(served, **seeded) as client:
        await client.append(bytes(6400))
        events = await client.until("response.done")
        assert transcript_of(events) == "Good morning."
        assert audio_of(events)
        await client.append(encode_pcm(speech("Hello, how are you?", pause_s=1), "pcm16"))
        await client.until(AUDIO)


async def test_the_model_remembers_only_what_was_played(upstream, scripted):
    long_clauses = (
        "Apples grow on trees in the orchard behind the old stone farmhouse where my grandmother "
        "lived for many years, and bananas come from warm countries that lie far across the ocean."
    )
    upstream.scripts = [words(f"Let me think about fruit for a good long moment. {long_clauses}")]
    async with sdk_client(scripted) as client:
        await greedy(client)
        await client.say("Fruit?")
        events = await client.until("response.done")
        audio = audio_of(events)
        played_ms = len(audio) // BYTES_PER_MS * 3 // 4
        kept = await truncate(client, of_type(events, AUDIO)[0]["item_id"], played_ms)
        await client.say("Go on.")
        await client.until("response.done")
    assert upstream.requests[-1]["messages"][-2] == {"role": "assistant", "content": kept}
    played = await heard_in(scripted, audio[: played_ms * BYTES_PER_MS])
    assert len(kept.split()) == pytest.approx(len(played.split()), abs=2)


async def test_it_speaks_the_first_clause_at_once_and_barge_in_aborts_upstream(upstream, scripted):
    upstream.scripts = [[delta(content="Well now, let"), HANG]]
    upstream.hung_up.clear()
    async with sdk_client(scripted) as client:
        await client.say("Hello")
        assert transcript_of(await client.until(AUDIO)) == "Well now,"
        await client.append(said("Stop talking, please."))
        assert outcome(await client.until("response.done")) == ("cancelled", "turn_detected")
        assert await asyncio.to_thread(upstream.hung_up.wait, 20)


async def test_marks_emoji_and_foreign_script_are_shown_but_not_read(upstream, scripted):
    text = "**Good** morning! 🙂🙂\n\n- 你好。 Have a `nice` day."
    upstream.scripts = [words(text), words("你好。"), 503]
    async with sdk_client(scripted) as client:
        await greedy(client)
        await client.say("Hello")
        events = await client.until("response.done")
        for reason in ("Han script", "503"):
            await client.say("Again")
            failed = (await client.next("response.done"))["response"]
            assert failed["status"] == "failed"
            assert reason in json.dumps(client.log[-3:])
    assert transcript_of(events) == text
    heard = await heard_in(scripted, audio_of(events))
    assert [word.strip(".,!").lower() for word in heard.split()] == (
        ["good", "morning", "have", "a", "nice", "day"]
    )


async def test_a_function_is_called_and_its_result_spoken(upstream, scripted):
    pieces = [{"name": "weather", "arguments": '{"city": '}, {"arguments": '"Oslo"}'}]
    calls = [delta(tool_calls=[{"index": 0, "function": piece}]) for piece in pieces]
    upstream.scripts = [
        [delta(content="One moment."), *calls, delta("tool_calls")],
        words("It is snowing."),
    ]
    async with sdk_client(scripted) as client:
        tool = {"type": "function", "name": "weather", "parameters": {"type": "object"}}
        await client.update(type="realtime", tools=[tool])
        await client.say("How is the weather in Oslo?")
        events = await client.until("response.done")
        message, call = events[-1]["response"]["output"]
        assert message["content"][0]["transcript"] == "One moment."
        assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo"})
        assert len(of_type(events, "response.function_call_arguments.delta")) == 2
        output = {"type": "function_call_output", "call_id": call["call_id"], "output": "snow"}
        await client.send("conversation.item.create", item=output)
        await client.send("response.create")
        answer = await client.until("response.done")
    assert transcript_of(answer) == "It is snowing."
    assert audio_of(answer)
    *_, asked, result = upstream.requests[-1]["messages"]
    assert asked["content"] == "One moment."
    assert (result["tool_call_id"], result["content"]) == (asked["tool_calls"][0]["id"], "snow")
