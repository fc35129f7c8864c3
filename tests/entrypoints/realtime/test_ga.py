"""The GA dialect through the official SDK, which holds every event to its types."""

import base64
import json

import numpy as np
import pytest

from omni_duplex.audio.pcm import decode_pcm, encode_pcm
from omni_duplex.audio.resample import resample
from omni_duplex.core.model import Capabilities
from omni_duplex.core.settings import Instructions, Transcription, TurnDetection
from tests.support.realtime import audio_of, of_type, raw_client, sdk_client, transcript_of
from tests.support.scripted import REPLY, TRANSCRIPT, WORD_SAMPLES, tone

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

SPEECH = encode_pcm(tone(0.6, 24_000), "pcm16")
QUIET_SECOND = bytes(48_000)
MANUAL = {"input": {"turn_detection": None}}
WEATHER = {"type": "function", "name": "weather", "description": "", "parameters": {"a": None}}


def kinds(events):
    return [event["type"] for event in events]


async def test_a_session_opens_with_openais_defaults(scripted):
    async with sdk_client(scripted) as client:
        session = client.log[0]["session"]
    assert (session["type"], session["model"]) == ("realtime", "gpt-realtime")
    assert session["output_modalities"] == ["audio"]
    assert session["audio"]["input"]["format"] == {"type": "audio/pcm", "rate": 24000}
    assert session["audio"]["input"]["turn_detection"] == {
        "type": "server_vad",
        "threshold": 0.5,
        "prefix_padding_ms": 300,
        "silence_duration_ms": 500,
        "idle_timeout_ms": None,
        "create_response": True,
        "interrupt_response": True,
    }


async def test_a_response_follows_the_documented_order(scripted, model):
    model.reply = "Hi there"
    async with sdk_client(scripted) as client:
        await client.say("Hello", metadata={"client_event_id": "7"})
        events = await client.until("response.done")
    word = ["response.output_audio_transcript.delta", "response.output_audio.delta"]
    assert kinds(events) == [
        *("conversation.item.added", "conversation.item.done", "response.created"),
        *("response.output_item.added", "conversation.item.added", "response.content_part.added"),
        *(word * 2),
        *("response.output_audio.done", "response.output_audio_transcript.done"),
        *("response.content_part.done", "response.output_item.done", "conversation.item.done"),
        "response.done",
    ]
    assert events[2]["response"]["metadata"] == {"client_event_id": "7"}
    assert events[4]["previous_item_id"] == events[0]["item"]["id"]
    response = events[-1]["response"]
    assert response["status"] == "completed"
    assert response["output"][0]["content"] == [{"type": "output_audio", "transcript": "Hi there"}]
    assert response["usage"]["total_tokens"] == 3
    assert audio_of(events) == encode_pcm(tone(0.1, 24_000), "pcm16") * 2


async def test_a_voice_turn_keeps_one_item_id_and_counts_audio_time(scripted):
    async with sdk_client(scripted) as client:
        await client.update(audio={"input": {"transcription": {"model": "whisper-1"}}})
        await client.append(QUIET_SECOND + SPEECH + QUIET_SECOND)
        events = await client.until("response.done")
    started, stopped, committed, added = events[:4]
    (transcribed,) = of_type(events, "conversation.item.input_audio_transcription.completed")
    assert started["audio_start_ms"] == 700
    assert stopped["audio_end_ms"] == pytest.approx(2100, abs=20)
    ids = {event["item_id"] for event in (started, stopped, committed, transcribed)}
    assert ids == {added["item"]["id"]}
    assert transcribed["transcript"] == TRANSCRIPT
    assert transcript_of(events) == REPLY


async def test_speech_interrupts_and_the_item_is_cut_to_what_was_played(scripted, model):
    model.may_finish.clear()
    async with sdk_client(scripted) as client:
        await client.say("Hello")
        while transcript_of(client.log) != REPLY:
            item_id = (await client.next("response.output_audio.delta"))["item_id"]
        await client.append(SPEECH)
        events = await client.until("response.done")
        assert events[0]["type"] == "input_audio_buffer.speech_started"
        details = events[-1]["response"]["status_details"]
        assert details == {"type": "cancelled", "reason": "turn_detected"}

        place = {"item_id": item_id, "content_index": 0}
        await client.send("conversation.item.truncate", **place, audio_end_ms=501)
        assert (await client.error())["param"] == "audio_end_ms"
        for end_ms, heard in (500, REPLY), (200, "One two"):
            await client.send("conversation.item.truncate", **place, audio_end_ms=end_ms)
            assert (await client.next("conversation.item.truncated"))["audio_end_ms"] == end_ms
            await client.send("conversation.item.retrieve", item_id=item_id)
            item = (await client.next("conversation.item.retrieved"))["item"]
            assert item["content"][0]["transcript"] == heard


async def test_cancel_ends_the_response_once(scripted, model):
    model.may_finish.clear()
    async with sdk_client(scripted) as client:
        await client.say("Hello")
        await client.send("response.create")
        assert (await client.error())["code"] == "conversation_already_has_active_response"
        await client.send("response.cancel")
        response = (await client.next("response.done"))["response"]
        assert response["status_details"]["reason"] == "client_cancelled"
        await client.send("response.cancel")
        error = await client.error()
        # Pipecat knows by the code that this one is harmless, and LiveKit by the first words.
        assert error["code"] == "response_cancel_not_active"
        assert error["message"].startswith("Cancellation failed")


async def test_a_commit_includes_the_resamplers_tail_and_starts_no_response(scripted, model):
    async with sdk_client(scripted) as client:
        await client.update(audio=MANUAL)
        await client.append(QUIET_SECOND)
        await client.send("input_audio_buffer.clear")
        await client.next("input_audio_buffer.cleared")
        await client.send("input_audio_buffer.commit")
        assert (await client.error())["code"] == "input_audio_buffer_commit_empty"
        await client.append(SPEECH, chunk_bytes=962)
        await client.send("input_audio_buffer.commit")
        await client.next("input_audio_buffer.committed")
        await client.update()
    (conversation,) = model.opened
    whole = resample(decode_pcm(SPEECH, "pcm16"), 24_000, 16_000)
    np.testing.assert_allclose(conversation.commits[0], whole, atol=1e-6)
    assert len(conversation.samples) == 16_000 + 9600
    assert not conversation.requests


@pytest.mark.parametrize(
    ("kind", "law"), [("audio/pcmu", "g711_ulaw"), ("audio/pcma", "g711_alaw")]
)
async def test_g711_goes_both_ways_with_no_sample_held_back(scripted, model, kind, law):
    async with sdk_client(scripted) as client:
        chosen = {"format": {"type": kind}}
        session = await client.update(audio={"input": chosen | MANUAL["input"], "output": chosen})
        await client.append(encode_pcm(tone(0.5, 8000), law), chunk_bytes=160)
        await client.send("input_audio_buffer.commit")
        await client.send("response.create")
        events = await client.until("response.done")
    assert session["audio"]["output"]["format"] == {"type": kind}
    heard, said = model.opened[0].commits[0], decode_pcm(audio_of(events), law)
    assert (len(heard), len(said)) == (8000, 4000)
    np.testing.assert_allclose(heard[200:-200], tone(0.5, 16_000)[200:-200], atol=0.03)
    np.testing.assert_allclose(said[100:-100], tone(0.5, 8000)[100:-100], atol=0.03)


async def test_updates_merge_null_clears_and_a_refusal_changes_nothing(scripted, model):
    async with sdk_client(scripted) as client:
        await client.update(instructions="Be brief.", audio={"output": {"voice": {"id": "bright"}}})
        await client.update(audio={"input": {"turn_detection": {"threshold": 0.7}}})
        detection = {"type": "server_vad", "silence_duration_ms": 200}
        before = await client.update(audio={"input": {"turn_detection": detection}})
        settings = model.opened[0].settings
        assert settings.turn_detection == TurnDetection(0.7, silence_duration_ms=200)
        assert (settings.instructions, settings.voice.name) == (Instructions("Be brief."), "bright")

        refused = {"instructions": "Ramble.", "audio": {"output": {"voice": "nobody"}}}
        await client.send("session.update", session=refused)
        assert (await client.error())["param"] == "session.audio.output.voice"
        assert await client.update() == before

        await client.update(instructions=None, audio=MANUAL)
        settings = model.opened[0].settings
        assert (settings.instructions, settings.turn_detection) == (None, None)


async def test_the_openings_of_agent_frameworks_are_echoed(scripted, model):
    heard = {
        "format": {"type": "audio/pcm", "rate": 24000},
        "noise_reduction": None,
        "transcription": {"model": "gpt-live-transcribe", "language": "en", "prompt": None},
        "turn_detection": {"type": "semantic_vad", "eagerness": "low", "create_response": None},
    }
    async with sdk_client(scripted) as client:
        session = await client.update(
            type="realtime",
            model="gpt-realtime-2.1",
            audio={"input": heard, "output": {"voice": "ash", "speed": 1}},
            max_output_tokens="inf",
            tools=[WEATHER],
            tool_choice={"type": "function", "name": "weather"},
            tracing="auto",
            truncation="auto",
            prompt=None,
        )
    assert session["audio"]["input"]["turn_detection"] == {
        "type": "semantic_vad",
        "eagerness": "low",
        "create_response": True,
        "interrupt_response": True,
    }
    assert (session["audio"]["output"]["voice"], session["tracing"]) == ("ash", "auto")
    assert session["tools"] == [WEATHER]
    codes = [warning["code"] for warning in session["warnings"]]
    assert codes == ["tools_not_called", "no_turn_model", "settings_ignored"]
    settings = model.opened[0].settings
    assert settings.turn_detection.silence_duration_ms == 1000
    assert settings.transcription == Transcription("en")
    assert settings.tool_choice == settings.tools[0]


async def test_items_keep_their_ids_and_report_their_real_predecessor(scripted, model):
    async with sdk_client(scripted) as client:
        for item_id, after, previous in ("a", None, None), ("b", None, "a"), ("c", "root", None):
            item = {"id": item_id, "type": "message", "role": "assistant"}
            item["content"] = [{"type": "output_text", "text": item_id}]
            await client.send("conversation.item.create", item=item, previous_item_id=after)
            done = await client.next("conversation.item.done")
            assert (done["item"]["id"], done["previous_item_id"]) == (item_id, previous)
        await client.add_text("again", id="a")
        assert (await client.error())["code"] == "item_create_duplicate_item_id"
        await client.send("conversation.item.delete", item_id="a")
        await client.next("conversation.item.deleted")
        await client.send("conversation.item.retrieve", item_id="a")
        assert (await client.error())["code"] == "item_retrieve_invalid_item_id"
        clip = [{"type": "input_audio", "audio": base64.b64encode(SPEECH).decode()}]
        await client.add_text("", id="d", content=clip)
        await client.send("response.create")
        await client.next("response.done")
    (conversation,) = model.opened
    assert [item.id for item in conversation.requests[0].items] == ["c", "b", "d"]
    assert len(conversation.commits[0]) == 9600


async def test_overrides_last_for_one_response(scripted, model):
    async with sdk_client(scripted) as client:
        await client.say("Hi", output_modalities=["text"], max_output_tokens=2, instructions="Go.")
        first = await client.until("response.done")
        await client.send("response.create")
        second = await client.until("response.done")
    assert of_type(first, "response.output_text.done")[0]["text"] == "One two"
    assert not audio_of(first)
    details = first[-1]["response"]["status_details"]
    assert details == {"type": "incomplete", "reason": "max_output_tokens"}
    assert len(audio_of(second)) == 5 * WORD_SAMPLES * 2
    asked = [request.settings.instructions for request in model.opened[0].requests]
    assert asked == [Instructions("Go."), None]


async def test_an_out_of_band_response_leaves_the_conversation_alone(scripted, model):
    aside = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Read"}]}
    async with sdk_client(scripted) as client:
        await client.add_text("Hello", id="a")
        await client.next("conversation.item.done")
        context = [{"type": "item_reference", "id": "a"}, aside]
        response = {"conversation": "none", "input": context, "metadata": {"context_id": "9"}}
        await client.send("response.create", response=response)
        events = await client.until("response.done")
        await client.send("response.create")
        await client.next("response.done")
    assert not [kind for kind in kinds(events) if kind.startswith("conversation.")]
    assert events[-1]["response"]["metadata"] == {"context_id": "9"}
    texts = [[item.text for item in each.items] for each in model.opened[0].requests]
    assert texts == [["Hello", "Read"], ["Hello"]]


async def test_a_function_call_and_then_a_spoken_answer(scripted, model):
    model.capabilities = Capabilities(calls_tools=True)
    async with sdk_client(scripted) as client:
        assert "warnings" not in await client.update(tools=[WEATHER])
        await client.say("Is it raining?")
        await client.next("response.created")
        events = await client.until("response.done")
        call = of_type(events, "response.function_call_arguments.done")[0]
        output = {"type": "function_call_output", "call_id": call["call_id"], "output": "yes"}
        await client.send("conversation.item.create", item=output)
        await client.send("response.create")
        assert transcript_of(await client.until("response.done")) == REPLY
    assert kinds(events)[:2] == ["response.output_item.added", "conversation.item.added"]
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo"})


async def test_a_stock_client_gets_no_extension_from_a_duplex_model(scripted, model):
    model.capabilities = Capabilities(decides_to_listen=True)
    async with sdk_client(scripted) as client:
        session = await client.update(audio={"input": {"transcription": {"model": "whisper-1"}}})
        await client.append(SPEECH + QUIET_SECOND * 2)
        await client.next("response.done")
        await client.send("session.heartbeat")
        assert (await client.error())["param"] == "type"
    assert session["audio"]["input"]["transcription"] is None
    assert session["warnings"][0]["code"] == "no_input_transcripts"
    assert not model.opened[0].settings.duplex.model_decides
    assert not any("server_event_seq" in event for event in client.log)


async def test_the_beta_dialect_has_only_its_own_names(scripted, model):
    model.reply = "Hi"
    async with sdk_client(scripted, beta=True) as client:
        session = await client.update(output_audio_format="g711_ulaw", voice="ash", temperature=0.8)
        await client.say("Hello")
        events = await client.until("response.done")
        await client.send("session.update", session={"output_modalities": ["text"]})
        assert "session.modalities" in (await client.error())["message"]
    assert not {"type", "audio", "output_modalities", "max_output_tokens"} & set(session)
    assert (session["modalities"], session["voice"]) == (["text", "audio"], "ash")
    assert session["max_response_output_tokens"] == "inf"
    assert list(dict.fromkeys(kinds(events))) == [
        *("conversation.item.created", "response.created", "response.output_item.added"),
        *("response.content_part.added", "response.audio_transcript.delta", "response.audio.delta"),
        *("response.audio.done", "response.audio_transcript.done", "response.content_part.done"),
        *("response.output_item.done", "response.done"),
    ]
    assert events[-1]["response"]["output"][0]["content"] == [{"type": "audio", "transcript": "Hi"}]
    assert model.opened[0].settings.sampling.temperature == 0.8


def update(**session):
    return {"type": "session.update", "session": session}


def create(**item):
    return {"type": "conversation.item.create", "item": item}


BAD_EVENTS = [
    ({}, "type"),
    ({"type": ["response.create"]}, "type"),
    ({"type": "no.such.event"}, "type"),
    ({"type": "session.update"}, "session"),
    (update(type="translation"), "session.type"),
    (update(instructions=5), "session.instructions"),
    (update(output_modalities=["video"]), "session.output_modalities[0]"),
    (update(output_modalities=[]), "session.output_modalities"),
    (update(max_output_tokens=0), "session.max_output_tokens"),
    (update(max_output_tokens=True), "session.max_output_tokens"),
    (update(audio={"input": 3}), "session.audio.input"),
    (update(audio={"input": {"format": {"type": "audio/mp3"}}}), "session.audio.input.format"),
    (update(audio={"input": {"format": {"rate": 16000}}}), "session.audio.input.format"),
    (update(audio={"output": {"speed": 9}}), "session.audio.output.speed"),
    (update(audio={"output": {"voice": ""}}), "session.audio.output.voice"),
    (
        update(audio={"input": {"turn_detection": {"threshold": 2}}}),
        "session.audio.input.turn_detection.threshold",
    ),
    (update(input_audio_format="g711_ulaw"), "session.input_audio_format"),
    (update(tools=[{"type": "function"}]), "session.tools[0].name"),
    (update(tool_choice="always"), "session.tool_choice"),
    ({"type": "input_audio_buffer.append"}, "audio"),
    ({"type": "input_audio_buffer.append", "audio": "no base64!"}, "audio"),
    ({"type": "input_audio_buffer.append", "audio": "é"}, "audio"),
    ({"type": "input_audio_buffer.append", "audio": "AA=="}, "audio"),
    (create(type="message", role="king", content=[]), "item.role"),
    (create(role="user", content=[{"type": "input_text"}]), "item.content[0].text"),
    (create(role="user", content=[{"type": "input_image"}]), "item.content[0].type"),
    (create(role="user", content=[{"type": "text", "text": "a" * 200_000}] * 2), "item.content"),
    (create(type="function_call_output", output="x"), "item.call_id"),
    (create(role="user", content=[]) | {"previous_item_id": "gone"}, "previous_item_id"),
    ({"type": "conversation.item.truncate", "item_id": "a", "audio_end_ms": -1}, "audio_end_ms"),
    ({"type": "response.create", "response": {"metadata": {"a": 1}}}, "response.metadata.a"),
    ({"type": "response.create", "response": {"input": [{}]}}, "response.input[0].role"),
]
BAD_FRAMES = [b"\x00\x01", "{", "[]", '{"type": NaN}', '{"type": "\\ud800"}', "[" * 10_000]
BAD_FRAMES.append(json.dumps(update(tracing=[0] * 100_001)))


async def test_bad_input_names_its_field_and_the_session_lives(scripted):
    async with raw_client(scripted) as client:
        for index, (event, param) in enumerate(BAD_EVENTS):
            await client.socket.send(json.dumps(event | {"event_id": f"e{index}"}))
            error = await client.error()
            assert (error["param"], error["event_id"]) == (param, f"e{index}")
            assert error["type"] == "invalid_request_error"
        for frame in BAD_FRAMES:
            await client.socket.send(frame)
            assert (await client.error())["code"] in ("invalid_json", "invalid_event")
        await client.say("Hello")
        assert transcript_of(await client.until("response.done")) == REPLY


async def test_every_setting_that_has_no_effect_is_named(scripted):
    detection = {"type": "semantic_vad", "idle_timeout_ms": 6000, "min_speech_duration_ms": 9}
    audio = {"input": {"turn_detection": detection, "noise_reduction": {"type": "far_field"}}}
    async with sdk_client(scripted) as client:
        assert "warnings" not in await client.update(**client.log[0]["session"])
        session = await client.update(
            type="realtime", audio=audio, tracing="auto", extra_body={"mood\n": 1, "seed": 1}
        )
    timer, ignored = session["warnings"]
    assert (timer["code"], ignored["code"]) == ("no_turn_model", "settings_ignored")
    assert ignored["message"].partition(": ")[2].removesuffix(".").split(", ") == [
        *("noise_reduction", "tracing", "turn_detection.idle_timeout_ms"),
        *("audio.input.turn_detection.min_speech_duration_ms", "extra_body.mood\\n"),
    ]
