"""The tiny checkpoints behind the real server, over each protocol."""

import asyncio
import base64
import logging
import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from omni_duplex.audio.pcm import decode_pcm, encode_pcm
from omni_duplex.audio.resample import resample
from omni_duplex.core.settings import Duplex
from omni_duplex.entrypoints.limits import Limits
from tests.support import live
from tests.support import moshi as traces
from tests.support.misbehaviour import WAYS_TO_LEAVE, leave_in_mid_work, send_random_events
from tests.support.moshi import CLIP_FILE, CLIP_URL, FRAME_SAMPLES, GREEDY, RUNS
from tests.support.realtime import audio_of, duplex_client, of_type, sdk_client, transcript_of
from tests.support.server import serve, wait_until
from tests.support.webrtc import webrtc_call
from tests.support.whisper import recording

pytestmark = [pytest.mark.omni, pytest.mark.cpu]

core = pytest.mark.core_model


async def exchange(client, frames):
    """The events of those frames, each sent as vllm-omni's client sends it."""
    fields = {"format": "pcm_f32le", "sample_rate_hz": 24_000, "duration_ms": 80}
    await client.append(frames.tobytes(), 4 * FRAME_SAMPLES, **fields)
    return [event for _ in frames for event in await client.until("duplex.unit")]


def warnings_of(session):
    return {each["code"] for each in session.get("warnings", ())}


@core
async def test_a_named_voice_is_its_clip_and_is_listed(served):
    server = served("personaplex")
    form, file = {"name": "Zoé", "consent": "yes"}, {"audio_sample": CLIP_FILE}
    server.http.post("/v1/audio/voices", data=form, files=file).raise_for_status()
    assert server.http.get("/v1/audio/voices").json()["voices"][:3] == ["NATF2", "Zoé", "alloy"]
    await traces.replay_served(server, "personaplex_wav", ref_audio=None, voice="Zoé")
    taken = server.http.post("/v1/audio/voices", data=form | {"name": "NATF2.pt"}, files=file)
    assert "built-in" in taken.json()["error"]["message"]
    vector = server.http.post("/v1/audio/voices", data=form | {"speaker_embedding": "[1]"})
    assert vector.json()["error"]["param"] == "speaker_embedding"


@core
async def test_voice_and_role_may_change_until_audio_begins(served):
    name, server = "personaplex_pt", served("personaplex")
    async with duplex_client(server, instructions="Another.", ref_audio=CLIP_URL) as client:
        await client.send("session.update", session=traces.session_of(name) | {"ref_audio": None})
        events = await exchange(client, traces.input_of(name)[:20])
        for change, code in (
            ({"ref_audio": CLIP_URL}, "voice_update_unsupported"),
            ({"instructions": "You are a pirate."}, "persona_update_unsupported"),
        ):
            await client.send("session.update", session=change)
            assert (await client.error())["code"] == code
        await client.update(voice="NATF2", instructions=f" {RUNS[name]['role_text']}\n")
        events += await exchange(client, traces.input_of(name)[20:])
    pieces = [each["text"] for each in of_type(events, "duplex.unit")]
    traces.assert_trace(name, pieces, decode_pcm(audio_of(events), "pcm16"))


@core
async def test_a_stock_clients_first_update_may_follow_its_first_audio(tiny):
    model, name = tiny("personaplex"), "personaplex_pt"
    cut = replace(traces.settings_of(name), duplex=Duplex(model_decides=True))
    conversation = await model.conversations.open(cut)
    try:
        await traces.exchange(conversation, traces.input_of(name)[:1])  # it says no word yet
        conversation.configure(traces.settings_of("personaplex_wav"))
        outputs = await traces.exchange(conversation, traces.input_of("personaplex_wav"))
    finally:
        await conversation.close()
    traces.assert_trace("personaplex_wav", traces.pieces_of(outputs), traces.sound_of(outputs))


@core
async def test_voice_detection_that_is_turned_on_later_counts_from_the_calls_start(served):
    question = encode_pcm(resample(recording("questions/capital.wav"), 16_000, 24_000), "pcm16")
    ends_ms = []
    for first in None, {"type": "server_vad"}:
        async with duplex_client(served("moshi"), turn_detection=first) as client:
            await client.append(bytes(2 * 48_000))
            await client.update(turn_detection={"type": "server_vad"})
            await client.append(question + bytes(48_000))
            ends_ms.append((await client.next("input_audio_buffer.speech_stopped"))["audio_end_ms"])
    assert ends_ms[0] == pytest.approx(ends_ms[1], abs=64) and ends_ms[0] > 3000


@core
async def test_a_role_longer_than_what_is_pinned_runs_in_parts(served):
    server, role = served("personaplex"), "Talk about the weather. " * 60
    before = server.service.model.usage().batches["prefill"].total()
    async with duplex_client(server, instructions=role) as client:
        events = await exchange(client, traces.frames_from(0, 2))
    assert server.service.model.usage().batches["prefill"].total() > before + 4
    assert len(audio_of(events)) == 2 * 2 * FRAME_SAMPLES


@core
@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        ("response.create", {}, "cannot be made to answer"),
        ("response.create", {"response": {"conversation": "none"}}, "cannot be made to answer"),
        ("session.update", {"session": {"voice": "../NATF2.pt"}}, "Unknown voice"),
        ("session.update", {"session": {"instructions": "Yes. " * 3000}}, "has room for 2021"),
        ("session.update", {"session": {"initial_user_text": "Hi"}}, "no seeded text"),
        ("session.update", {"session": {"top_k": 500}}, "at most 256"),
        ("session.update", {"session": {"history_frames": 9}}, "--load-format dummy"),
    ],
)
async def test_what_it_cannot_do_is_refused_by_name(served, kind, fields, words):
    async with duplex_client(served("personaplex")) as client:
        await client.send(kind, **fields)
        assert words in (await client.error())["message"]
        await client.add_text("Hello")
        assert "no typed messages" in (await client.error())["message"]
        assert audio_of(await exchange(client, traces.frames_from(0, 1)))


@core
async def test_what_it_goes_without_is_warned_of(served):
    tools = [{"type": "function", "name": "look_up"}]
    audio = {"input": {"turn_detection": None}, "output": {"speed": 1.2, "voice": "marin"}}
    async with sdk_client(served("moshi")) as client:
        assert not warnings_of(client.log[0]["session"])
        fields = {
            "instructions": "Be brief.",
            "tools": tools,
            "audio": audio,
            "ref_audio": CLIP_URL,
        }
        assert warnings_of(await client.update(type="realtime", **fields)) == {
            *("instructions_not_read", "tools_not_called", "ref_audio_not_cloned"),
            *("responses_not_requested", "speed_not_applied"),
        }
    refusal = served("moshi").http.post("/v1/audio/speech", json={"input": "Hi"}).json()["error"]
    assert "cannot read text aloud" in refusal["message"]


@core
async def test_a_stock_client_gets_a_response_from_the_first_word_on(served):
    name = "personaplex_pt"
    detection = {"type": "server_vad", "interrupt_response": False}
    session = {"instructions": RUNS[name]["role_text"], "extra_body": GREEDY}
    async with sdk_client(served("personaplex")) as client:
        await client.update(
            type="realtime", audio={"input": {"turn_detection": detection}}, **session
        )
        await client.append((traces.input_of(name) * 32768).astype(np.int16).tobytes())
        while transcript_of(client.log) != RUNS[name]["text"]:
            await client.until("response.output_audio_transcript.delta")
        await client.send("response.cancel")
        await client.until("response.done")
    first = np.flatnonzero(traces.arrays(name)["text_tokens"] != 3)[0]
    expected = traces.arrays(name)["pcm"][first * FRAME_SAMPLES :][: 20 * FRAME_SAMPLES]
    heard = np.frombuffer(audio_of(client.log), np.int16)[: len(expected)]
    assert first > 1 and np.abs(heard.astype(int) - expected).max() <= 3
    assert len(of_type(client.log, "response.created")) == 1


@core
async def test_live_plays_its_speech_through_the_users_and_times_its_words(served):
    name = "moshi_plain"
    history = [{"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}]
    async with live.live_client(served("moshi")) as client:
        samples = (traces.input_of(name) * 32768).astype(np.int16)
        await client.send("session.start", session={"model": "m", "input": history, **GREEDY})
        await client.send("session.input_audio.append", audio=base64.b64encode(samples).decode())
        await client.until_said(RUNS[name]["text"])
        await client.send("session.commentary.append", content="Say hello.", delegation_id=None)
        assert "no typed messages" in (await client.error())["message"]
    assert live.words_of(client.log).startswith(RUNS[name]["text"])
    assert "history_not_read" in {each["code"] for each in of_type(client.log, "info")}
    played = np.frombuffer(encode_pcm(live.sound_of(client.log), "pcm16"), np.int16)
    expected = traces.arrays(name)["pcm"][: 30 * FRAME_SAMPLES].astype(int)
    energies = [
        np.square(each[each != 0][:50_000], dtype=float).sum() for each in (played, expected)
    ]
    assert energies[0] == pytest.approx(energies[1], rel=0.01)


@core
async def test_a_webrtc_call_hears_it(served):
    async with webrtc_call(served("personaplex")) as client:
        await client.until("output_audio_buffer.started")
        while live.loud_s(client.socket.heard, 48_000) < 0.3:  # noqa: ASYNC110
            await asyncio.sleep(0.05)


@core
async def test_an_endless_response_without_words_does_not_keep_a_live_session(tiny, monkeypatch):
    model = tiny("moshi")
    tokenizer = model.conversations.stages.tokenizer
    mute = tokenizer._replace(pieces=[b""] * len(tokenizer.pieces))
    monkeypatch.setattr(model.conversations.stages, "tokenizer", mute)
    with serve(model, Limits(idle_timeout_s=1.5)) as server:
        async with live.live_client(server) as client:
            await client.start()
            assert (await client.next("session.closed"))["reason"] == "expired"
    assert live.loud_s(live.sound_of(client.log)) > 0.1


@core
@pytest.mark.parametrize("connect", [sdk_client, duplex_client])
async def test_random_events_and_departures_leave_another_calls_trace_as_it_is(
    tiny, connect, caplog
):
    chance, speech = random.Random(0), encode_pcm(traces.speech()[:9600], "pcm16")
    model = tiny("personaplex", max_sessions=8)

    async def misbehave():
        async with connect(server) as client:
            for _ in range(25):
                await send_random_events(client, chance, speech)
            await client.send("input_audio_buffer.clear")
        for way in WAYS_TO_LEAVE:
            await leave_in_mid_work(server, chance, speech, way)

    with serve(model, Limits(resume_grace_s=0.1, drain_timeout_s=0.1)) as server:
        await asyncio.gather(misbehave(), traces.replay_served(server, "personaplex_wav"))
        wait_until(lambda: model.usage().cache_used_ratio == {"temporal": 0})
    assert not [each for each in caplog.records if each.levelno >= logging.ERROR]


@pytest.mark.advanced_model
async def test_stt_adds_the_users_transcript():
    question = resample(recording("questions/capital.wav"), 16_000, 24_000)
    with (
        closing(traces.load_tiny("moshi", stt="openai/whisper-tiny")) as model,
        serve(model) as server,
    ):
        async with live.live_client(server) as client:
            await client.start()
            await client.speak(question)
            assert "France" in (await client.next(live.HEARD))["delta"]
        async with duplex_client(server, input_audio_transcription={"model": "any"}) as client:
            await client.append(encode_pcm(question, "pcm16"))
            await client.send("input_audio_buffer.commit")
            done = await client.next("conversation.item.input_audio_transcription.completed")
            assert "France" in done["transcript"]
