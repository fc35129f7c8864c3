"""The `duplex=1` dialect, as vllm-omni's client speaks it."""

import base64
import io
import wave

import numpy as np
import pytest
from PIL import Image

from omni_duplex.audio.pcm import decode_pcm, encode_pcm
from omni_duplex.core import settings as core
from omni_duplex.core.model import Capabilities
from omni_duplex.core.outputs import InputRejected
from omni_duplex.models.minicpmo.options import Script, SessionOptions
from tests.support.misbehaviour import resumed
from tests.support.realtime import audio_of, duplex_client, of_type, raw_client, transcript_of
from tests.support.scripted import REPLY, tone
from tests.support.server import wait_until

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

SPEECH_SECOND = encode_pcm(tone(1, 16_000), "pcm16")
QUIET_SECOND = bytes(32_000)
WAITING = "duplex=1&autostart=0"


@pytest.fixture
def native(model):
    model.capabilities = Capabilities(True, True, True, follows_scripts=True)
    return model


def clip_url(pitch_hz):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(encode_pcm(tone(1, 16_000, pitch_hz), "pcm16"))
    return "data:audio/wav;base64," + base64.b64encode(file.getvalue()).decode()


def png():
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


async def test_the_first_message_builds_the_session(scripted, native):
    extra_body = {
        "ref_audio": clip_url(200),
        "duplex_initial_user_text": "Read this.",
        "task_type": "Base",
        "force_listen_count": 2,
        "silence_gate": False,
        "listen_prob_scale": 0.5,
        "max_new_speak_tokens_per_chunk": 5,
        "sliding_window_mode": "context",
        "context_max_units": 3,
        "script": {"listen_units": 1, "speak_units": 2},
        "top_k": 7,
        "top_p": 0.9,
        "seed": 2**63 - 1,
        "talker_temperature": 0,
        "ref_text": "Accepted.",
        "return_stage_metrics": True,
    }
    session = {
        "modalities": ["audio", "text"],
        "temperature": 0,
        "turn_detection": None,
        "overlap_policy": "listen_only",
        "playback_commit_policy": "ack_only",
        "idle_timeout_s": 10**6,
        "initial_user_text": "Loses.",
        "ref_audio": clip_url(300),
    }
    async with duplex_client(scripted, **session, extra_body=extra_body) as client:
        created, updated = client.log
    assert (created["type"], created["session"]) == ("session.created", updated["session"])
    assert (created["session"]["sample_rate_hz"], created["session"]["idle_timeout_s"]) == (
        16000,
        300,
    )
    settings = native.opened[0].settings
    assert settings.opening == core.ReadAloud("Read this.")
    assert settings.sampling == core.Sampling(0, 7, 0.9, 0, 2**63 - 1)
    assert settings.duplex == core.Duplex(True, 2, False)
    assert settings.model_options == SessionOptions(
        max_new_speak_tokens_per_chunk=5,
        listen_prob_scale=0.5,
        sliding_window_mode="context",
        context_max_units=3,
        script=Script(listen_units=1, speak_units=2),
    )
    expected = tone(1, 16_000, 300)
    np.testing.assert_allclose(settings.voice.reference.samples_16k, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("session", "opening", "decides"),
    [
        ({}, None, True),
        ({"initial_user_text": " \n", "extra_body": {"task_type": "Base"}}, None, True),
        ({"initial_user_text": "Stay silent."}, core.UserMessage("Stay silent."), True),
        ({"extra_body": {"auto_response": False}}, None, False),
        ({"turn_detection": {"type": "server_vad"}}, None, False),
    ],
)
async def test_who_takes_turns_and_what_is_seeded(scripted, native, session, opening, decides):
    async with duplex_client(scripted, **session):
        settings = native.opened[0].settings
    assert (settings.opening, settings.duplex.model_decides) == (opening, decides)


async def test_a_refused_opening_is_an_error_and_holds_no_slot(scripted, model):
    window = "invalid_sliding_window_config"
    refused = [
        ({"sliding_window_mode": "sideways"}, window),
        ({"basic_window_high_tokens": 10, "basic_window_low_tokens": 10}, window),
        ({"context_max_units": 0}, window),
        ({"max_new_speak_tokens_per_chunk": 21}, "invalid_value"),
        ({"force_listen_count": -1}, "invalid_value"),
        ({"script": {}}, "unsupported_parameter"),
        ({"ref_audio": "voice.wav"}, "invalid_value"),
        ({"ref_audio": "data:audio/wav;base64,AAAA"}, "invalid_audio"),
    ]
    async with raw_client(scripted, WAITING) as client:
        await client.send("response.create")
        assert (await client.error())["code"] == "session_not_open"
        for extra_body, code in refused:
            await client.send("session.update", session={"extra_body": extra_body})
            assert (await client.receive())["error"]["code"] == code
        assert not model.opened
        await client.update()
        await client.send("session.close")


async def test_sessions_share_a_decoded_clip_and_are_told_if_it_is_unused(scripted, model):
    for _ in range(2):
        async with duplex_client(scripted, ref_audio=clip_url(250)) as client:
            assert client.log[0]["session"]["warnings"][0]["code"] == "ref_audio_not_cloned"
    first, second = (each.settings.voice.reference for each in model.opened)
    assert first is second


@pytest.mark.parametrize("encoding", ["pcm16", "pcm_f32le"])
@pytest.mark.parametrize("per_append", [False, True])
async def test_16_khz_input_reaches_the_model_exactly(scripted, native, encoding, per_append):
    audio = encode_pcm(np.random.default_rng(0).uniform(-1, 1, 160_000).astype("f4"), encoding)
    session = {"sample_rate_hz": 48_000} if per_append else {"input_audio_format": encoding}
    fields = {"format": encoding, "sample_rate_hz": 16_000} if per_append else {}
    async with duplex_client(scripted, **session) as client:
        await client.append(audio[:4000], chunk_bytes=404, **fields)
        await client.append(audio[4000:], chunk_bytes=len(audio), **fields)
        await client.send("input_audio_buffer.commit", final=True)
        await client.next("input_audio_buffer.committed")
    np.testing.assert_array_equal(native.opened[0].samples, decode_pcm(audio, encoding))


async def test_units_decisions_and_playback(scripted, native):
    async with duplex_client(scripted) as client:
        await client.append(SPEECH_SECOND + QUIET_SECOND)
        listening, speaking = await client.until("duplex.unit"), await client.until("duplex.unit")
        response_id = speaking[0]["response"]["id"]
        await client.send("playback.ack", played_ms=400, item_id=f"item_{response_id}")
        acknowledged = (await client.next("playback.acknowledged"))["event"]
        await client.send("playback.ack", played_ms=1, response_id="resp_unknown")
        assert (await client.error())["param"] == "response_id"
        await client.send("session.heartbeat")
        await client.next("session.heartbeat_ack")
        await client.send("session.close")
        await client.next("session.closed")
        assert native.open_conversations == 0
    assert listening[0]["response"] == {"status": "listening", "metadata": {"model_listen": True}}
    assert "response_id" not in listening[0]
    unit = ("unit_index", "is_listen", "text", "end_of_turn")
    assert [listening[1][name] for name in unit] == [0, True, "", False]
    assert [speaking[-1][name] for name in unit] == [1, False, REPLY, True]
    assert of_type(speaking, "response.speak")[0]["response_id"] == response_id
    assert of_type(speaking, "conversation.item.added")
    (created,) = of_type(speaking, "conversation.item.created")
    (delta,) = of_type(speaking, "response.output_audio.delta")
    assert (delta["format"], delta["sample_rate_hz"]) == ("pcm16", 24_000)
    marks = [{"text_chars": len(REPLY), "audio_end_ms": 1000}]
    described = {"audio_duration_ms": 1000, "model_speak": True, "audio_text_marks": marks}
    assert delta["metadata"] == described
    assert (acknowledged["item_id"], acknowledged["committed_ms"]) == (created["item"]["id"], 400)


async def test_acknowledged_playback_cuts_only_an_interrupted_item(scripted, model):
    async with duplex_client(scripted) as client:
        for is_cancelled, kept in (False, REPLY), (True, "One two"):
            if is_cancelled:
                model.may_finish.clear()
            await client.say("Hello")
            for _ in range(5):
                item_id = (await client.next("response.output_audio.delta"))["item_id"]
            if is_cancelled:
                await client.send("response.cancel")
            await client.next("response.done")
            await client.send("playback.ack", played_ms=200)
            await client.send("conversation.item.retrieve", item_id=item_id)
            item = (await client.next("conversation.item.retrieved"))["item"]
            assert item["content"][0]["transcript"] == kept


async def test_hints_and_frames_go_with_their_append(scripted, native):
    frame = base64.b64encode(png()).decode()
    async with duplex_client(scripted, extra_body={"max_slice_nums": 3}) as client:
        await client.append(bytes(2), is_speech=False, force_listen=True, video_frames=[frame] * 2)
        await client.append(bytes(2), video_frames=[frame] * 2, max_slice_nums=[9, 1])
        for fields, param in [
            ({"video_frames": [frame] * 3}, "video_frames"),
            ({"video_frames": [frame, "R0lGODlh"]}, "video_frames[1]"),
            ({"video_frames": [f"data:image/png;base64,{frame}"]}, "video_frames[0]"),
            ({"video_frames": [frame[:16] + "A" * 6_000_000]}, "video_frames[0]"),
            ({"video_frames": [frame], "max_slice_nums": 10}, "max_slice_nums[0]"),
            ({"video_frames": [frame], "max_slice_nums": [1, 2]}, "max_slice_nums"),
        ]:
            await client.append(bytes(2), **fields)
            assert (await client.error())["param"] == param
        damaged = InputRejected("invalid_image", "It is damaged.", "video_frames")
        scripted.loop.call_soon_threadsafe(native.opened[0].inject, damaged)
        assert (await client.error())["code"] == "invalid_image"
    first, second = native.opened[0].heard
    assert (first.is_speech, first.force_listen, first.frames) == (False, True, (png(), png()))
    assert (first.max_slices, second.max_slices, second.is_speech) == ((3, 3), (9, 1), None)


async def test_the_models_refusal_and_manual_control_are_errors(scripted, native):
    async with raw_client(scripted, "duplex=1&model=any") as client:
        await client.next("session.created")
        await client.update(extra_body={"force_listen_count": 1})
        await client.append(bytes(2))
        await client.send("session.update", session={"extra_body": {"force_listen_count": 2}})
        assert (await client.error())["code"] == "session_already_started"
        assert (await client.update())["extra_body"]["force_listen_count"] == 1
        await client.send("barge_in")
        assert (await client.error())["code"] == "unsupported_event"
        await client.send("session.close")


@pytest.mark.parametrize("pause", [QUIET_SECOND, b""], ids=["detected", "cut off by the commit"])
async def test_a_model_that_cannot_decide_answers_a_question_once(scripted, model, pause):
    async with duplex_client(scripted, turn_detection=None) as client:
        await client.append(SPEECH_SECOND + pause)
        if pause:
            await client.next("response.done")
        await client.send("input_audio_buffer.commit", final=True)
        await client.next("input_audio_buffer.committed" if pause else "response.done")
        await client.update()
    assert transcript_of(client.log) == REPLY
    assert len(model.opened[0].requests) == 1


async def test_a_dropped_session_resumes_with_nothing_lost_or_repeated(scripted, model):
    async with duplex_client(scripted) as dropped:
        await dropped.say("Hello")
        seq = (await dropped.next("response.output_audio.delta"))["server_event_seq"]
        await dropped.send("session.event_ack", server_event_seq=seq)
        await dropped.send("session.heartbeat")
        received = list(dropped.log)
        await dropped.next("session.heartbeat_ack")
        dropped.socket.transport.abort()
    wait_until(lambda: scripted.metric("omni_duplex_sessions_parked") == 1)
    created = received[0]
    resume = {"session_id": created["session"]["id"], "resume_token": created["resume_token"]}

    async with raw_client(scripted, WAITING) as client:
        await client.send("session.resume", **resume | {"resume_token": "é"})
        assert (await client.error())["code"] == "invalid_resume_token"
        await client.send("session.resume", **resume, last_received_server_event_seq=seq - 1)
        await client.next("session.resync_required")
    async with raw_client(scripted, WAITING) as client:
        await client.send("session.resume", **resume, last_received_server_event_seq=seq)
        assert (await client.receive())["type"] == "session.resumed"
        received += await client.until("response.done")
        assert [event["server_event_seq"] for event in received] == [*range(1, len(received) + 1)]
        assert (transcript_of(received), len(audio_of(received))) == (REPLY, 24_000)

        # The server may not have noticed a drop yet, so a resume takes over from an open socket.
        async with raw_client(scripted, WAITING) as third:
            seq = len(received)
            await third.send("session.resume", **resume, last_received_server_event_seq=seq)
            await third.say("Again")
            await third.next("response.done")
            await client.socket.wait_closed()
            await third.send("session.close")
    assert len(model.opened) == 1
    wait_until(lambda: model.open_conversations == 0)
    assert scripted.metric("omni_duplex_sessions_parked") == 0


async def test_only_session_close_ends_a_duplex_session_at_once(scripted, model):
    async with raw_client(scripted, "duplex=1") as first:
        await first.next("session.created")
    assert first.socket.close_code == 1000
    async with resumed(scripted, first) as second:
        await second.send("session.close")
        assert (await second.next("session.closed"))["reason"] == "client_close"
    assert (len(model.opened), model.open_conversations) == (1, 0)
