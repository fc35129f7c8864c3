"""Misbehaviour against the real cascade and the tiny MiniCPM-o, beside a healthy session.

Each test has a short form, and a long one at `--run-level=full_model`.
"""

import asyncio
import gc
import importlib
import json
import logging
import random
import socket
import struct
import weakref
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import httpx
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from omni_duplex.audio.files import decode_file
from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.client import Realtime
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.entrypoints.limits import MIB, Limits
from omni_duplex.entrypoints.realtime.transports.send_queue import SendQueue
from omni_duplex.models import load_model
from omni_duplex.models.minicpmo.session.context import MIN_CONTEXT
from omni_duplex.models.options import ModelOptions
from tests.support.audio_files import data_url, saved, tone
from tests.support.misbehaviour import (
    WAYS_TO_LEAVE,
    assert_each_response_ends_once,
    bursts,
    connect_and_drop,
    leave_in_mid_work,
    send_random_events,
    speech_request,
)
from tests.support.realtime import close_code, duplex_client, raw_client, sdk_client
from tests.support.scripted import INPUT_RATE_HZ
from tests.support.server import serve, wait_until
from tests.support.speech_stream import BAD_FRAMES, dial, of, stream
from tests.support.stress import MODELS, array_bytes, ask_to_read, assert_answers

pytestmark = [
    pytest.mark.core_model,
    pytest.mark.full_model,
    pytest.mark.cpu,
    pytest.mark.timeout(1800),
]

FIXTURES = Path(__file__).parents[1] / "fixtures"
LIMITS = Limits(
    max_http_requests=4, max_audio_s=60, resume_grace_s=0.2, idle_timeout_s=1800, send_timeout_s=5
)
HI = {"input": "Hi.", "response_format": "pcm", "max_new_tokens": 5}

beside_a_healthy_session = pytest.mark.usefixtures("healthy")


@pytest.fixture(scope="module", params=MODELS)
def served(request):
    options = ModelOptions(platform="cpu", max_sessions=4, **MODELS[request.param])
    with closing(load_model(options)) as model, serve(model, LIMITS) as served:
        yield served


@pytest.fixture
def is_long(run_level):
    return run_level == "full_model"


@pytest.fixture(scope="module")
def speech():
    file = (FIXTURES / "minicpmo-traces/inputs/speech.wav").read_bytes()
    return encode_pcm(decode_file(file, 24_000, 60, "speech")[:48_000], "pcm16")


@pytest.fixture
async def healthy(served, caplog):
    """It still answers afterwards, and when it has left too, everything is back at baseline."""
    baseline = served.task_count(), dict(served.service.model.usage().cache_used_ratio)
    async with sdk_client(served) as client:
        yield client
        await assert_answers(client)
    wait_until(lambda: served.task_count() <= baseline[0], timeout_s=60)
    wait_until(lambda: served.service.model.usage().cache_used_ratio == baseline[1])
    assert served.metric("omni_duplex_sessions_active") == 0
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]


@beside_a_healthy_session
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("connect", [sdk_client, duplex_client])
async def test_random_events(served, speech, connect, seed, is_long):
    chance = random.Random(seed)
    async with connect(served) as client:
        for _ in bursts(client, 150 if is_long else 25):
            await send_random_events(client, chance, speech)
            await asyncio.sleep(chance.choice([0, 0, 0.05, 0.5]))
        # A duplex model ends its turn only as time passes, and time is audio.
        await client.send("input_audio_buffer.clear")
        await client.send("response.cancel")
        await assert_each_response_ends_once(client)


@beside_a_healthy_session
async def test_random_events_and_a_departure_in_mid_work(served, speech, is_long):
    chance = random.Random(0)
    for way in WAYS_TO_LEAVE * (20 if is_long else 1):
        await leave_in_mid_work(served, chance, speech, way)


@beside_a_healthy_session
async def test_dropped_connections_are_freed_at_once(served, is_long, monkeypatch, request):
    """Left to the garbage collector, they would hold their memory and then stall every session."""
    chance, model, held = random.Random(0), served.service.model, weakref.WeakSet()
    open_conversation = model.conversations.open

    async def open_and_note(settings):
        held.add(conversation := await open_conversation(settings))
        return conversation

    monkeypatch.setattr(model.conversations, "open", open_and_note)
    request.addfinalizer(gc.enable)
    gc.disable()
    for _ in range(1000 if is_long else 40):
        await connect_and_drop(served, chance)
    async with sdk_client(served):
        assert held
    await asyncio.to_thread(wait_until, lambda: not held, 60)


@beside_a_healthy_session
async def test_three_times_the_session_limit(served):
    everyone_has_tried = asyncio.Barrier(12)

    async def first_event():
        async with raw_client(served) as client:
            event = await client.receive()
            await everyone_has_tried.wait()
            return event.get("error", {}).get("code") or event["type"]

    answers = sorted(await asyncio.gather(*(first_event() for _ in range(12))))
    assert answers == ["resource_exhausted"] * 9 + ["session.created"] * 3


@beside_a_healthy_session
async def test_ten_minutes_of_audio_at_once_are_bounded_and_a_cancel_still_works(served):
    async with duplex_client(served, extra_body={"auto_response": False}) as client:
        await client.append(bytes(600 * 32_000), chunk_bytes=60 * 32_000)
        assert (await client.error())["param"] == "audio"
        await client.say("Tell me a long story.")
        await client.send("response.cancel")
        while (event := await client.receive())["type"] != "response.done":
            pass
        assert event["response"]["status"] == "cancelled"


async def test_a_flood_of_http_speech(served, healthy):
    async with httpx.AsyncClient(base_url=served.url, trust_env=False, timeout=300) as http:
        flood = (http.post("/v1/audio/speech", json=HI) for _ in range(60))
        *replies, health, _ = await asyncio.gather(
            *flood, http.get("/health"), assert_answers(healthy)
        )
        answers = {(reply.status_code, reply.headers.get("retry-after")) for reply in replies}
        assert answers == {(200, None), (429, "1")}
        assert health.status_code == 200
        assert (await http.post("/v1/audio/speech", json=HI)).status_code == 200


async def test_long_use_leaves_no_audio_behind_and_no_drift(served, healthy, monkeypatch):
    """The short form of test_lifetime.py's soak. It counts what is held, and times nothing."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    soak = importlib.import_module("soak")
    if served.service.model.capabilities.decides_to_listen:  # its context must fill, and slide
        monkeypatch.setattr(served.service.model.conversations.stages, "max_context", MIN_CONTEXT)
    async with Realtime.connect(served.url, soak.SESSION, duplex=True) as session:
        caller, held_bytes = soak.Caller(session), []
        for requests in 1, 8:  # the first round fills what is kept on purpose
            for _ in range(2):
                await caller.cycle()
            for _ in range(requests):
                assert served.http.post("/v1/audio/speech", json=HI).raise_for_status().content
            await assert_answers(healthy)
            held_bytes.append(array_bytes())
        assert await caller.drift_ms() <= soak.MAX_DRIFT_MS
    heard_bytes = 2 * soak.CYCLE_S * INPUT_RATE_HZ * np.float32().nbytes
    assert held_bytes[1] - held_bytes[0] < heard_bytes / 10


async def test_a_reader_that_is_slow_and_then_stops(served, healthy, monkeypatch):
    backlogs_bytes, put = [], SendQueue.put

    def measured_put(outbox, event):
        put(outbox, event)
        backlogs_bytes.append(outbox.unsent_bytes)

    def is_dropped():
        return served.metric("omni_duplex_sessions_closed_total", reason="slow_reader") == 1

    monkeypatch.setattr(SendQueue, "put", measured_put)
    async with raw_client(served, "duplex=1&autostart=0", max_queue=1, ping_interval=None) as slow:
        # A megabyte for each second of speech soon fills the kernel's buffers.
        await slow.update(audio={"output": {"format": "pcm_f32le", "sample_rate_hz": 192_000}})
        for _ in range(16):
            await ask_to_read(slow)
        delta = await slow.next("response.output_audio.delta")
        await asyncio.sleep(10 * delta["metadata"]["audio_duration_ms"] / 1000)
        await slow.next("response.output_audio.delta")
        await assert_answers(healthy)
        await asyncio.to_thread(wait_until, is_dropped, 300)
        slow.socket.transport.abort()
    assert LIMITS.max_output_buffer_bytes < max(backlogs_bytes) < 8 * MIB


@beside_a_healthy_session
async def test_malformed_and_oversized_realtime_frames(served):
    async with raw_client(served) as client:
        for frame, code, param in [
            ("{", "invalid_json", None),
            (b"audio", "invalid_event", None),
            ('{"type": "sing"}', "invalid_value", "type"),
            ('{"type": "input_audio_buffer.append", "audio": "!"}', "invalid_value", "audio"),
        ]:
            await client.socket.send(frame)
            error = await client.error()
            assert (error["code"], error["param"]) == (code, param)
        largest = json.dumps({"type": "input_audio_buffer.clear"}).ljust(LIMITS.max_frame_bytes)
        await client.socket.send(largest)
        await client.next("input_audio_buffer.cleared")
    for query, frame in [("", largest[:-1] + "é"), ("duplex=1&autostart=0", largest + " ")]:
        async with raw_client(served, query) as client:
            with suppress(ConnectionClosed):  # the frame's header is enough for the server
                await client.socket.send(frame)
            assert await close_code(client) == 1009


@beside_a_healthy_session
def test_malformed_and_oversized_speech_frames(served):
    with stream(served) as configured:
        for frame, code in BAD_FRAMES.items():
            with dial(served) as fresh:
                for client in configured, fresh:
                    client.socket.send(frame)
                    assert of(client.until("error"), "error", "code") == [code]


@beside_a_healthy_session
@pytest.mark.parametrize("granularity", ["none", "sentence"])
@pytest.mark.parametrize("text", ["a.", "."])
def test_endless_text(served, text, granularity):
    with stream(served, split_granularity=granularity) as client:
        for character in text * 2000:
            client.send("input.text", text=character)
        for _ in range(4):
            client.send("input.text", text=text * (100_000 // len(text)))
        client.send("sing")  # its error marks the end
        codes = []
        while "invalid_value" not in codes:
            codes += of(client.until("error"), "error", "code")
        client.send("input.cancel")
        client.until("session.done")
    # Split into sentences, a run without a word in it is dropped as it comes.
    assert "text_buffer_full" in codes or (text, granularity) == (".", "sentence")


async def test_idle_clients(served, healthy, monkeypatch):
    async def keep_sending():
        while True:
            await healthy.append(bytes(4800))
            await asyncio.sleep(0.1)

    timeouts = "idle_timeout_s", "configure_timeout_s", "upload_timeout_s", "speech_idle_timeout_s"
    monkeypatch.setattr(served.service, "limits", replace(LIMITS, **dict.fromkeys(timeouts, 3)))
    async with AsyncExitStack() as stack:
        stack.callback(asyncio.create_task(keep_sending()).cancel)
        greedy = await stack.enter_async_context(duplex_client(served, idle_timeout_s=9999))
        mute = await stack.enter_async_context(raw_client(served, "duplex=1&autostart=0"))
        stock = await stack.enter_async_context(raw_client(served))
        trickling = await stack.enter_async_context(speech_request(served, "{", declared_bytes=99))
        with stream(served) as speechless:
            assert (await asyncio.to_thread(speechless.until, "error"))[0]["code"] == "idle_timeout"
        assert (await greedy.next("session.expired"))["reason"] == "idle_timeout"
        assert (await mute.error())["code"] == "config_timeout"
        assert (await stock.error())["code"] == "idle_timeout"
        assert b" 408 " in await trickling.readline()


@cache
def odd_files():
    """By name: the file, its seconds of audio if it has any, and whether it can be a voice."""
    wav = saved(tone(2))
    at = wav.index(b"data") + 4
    return {
        "empty": (b"", None, False),
        "header only": (wav[:at] + bytes(4), None, False),
        "NaN": (saved(np.full(32_000, np.nan, np.float32), codec="pcm_f32le"), None, False),
        "two hours": (saved(np.zeros(7200 * 8000, np.float32), 8000, "flac", "flac"), None, False),
        "silence": (saved(0 * tone(2)), 2, False),
        "50 ms": (saved(tone(0.05)), 0.05, False),
        "truncated": (wav[: at + 4 + 48_000], 1.5, True),
        "false length": (wav[:at] + struct.pack("<I", 2**31 - 1) + wav[at + 4 :], 2, True),
        "FLAC named WAV": (saved(tone(2), container="flac", codec="flac"), 2, True),
        "8 kHz": (saved(tone(2, 8000), 8000), 2, True),
        "96 kHz": (saved(tone(2, 96_000), 96_000, codec="pcm_s24le", layout="stereo"), 2, True),
    }


@beside_a_healthy_session
def test_odd_audio_files(served):
    """The cascade gets them to transcribe, and MiniCPM-o as a voice to clone."""
    for name, (data, duration_s, is_voice) in odd_files().items():
        if served.service.model.capabilities.transcribes:
            form = {"files": {"file": ("a.wav", data)}, "data": {"response_format": "verbose_json"}}
            reply = served.http.post("/v1/audio/transcriptions", **form)
            assert reply.json().get("duration") == pytest.approx(duration_s, abs=0.01), name
            is_usable, param = duration_s is not None, "file"
        else:
            reply = served.http.post("/v1/audio/speech", json=HI | {"ref_audio": data_url(data)})
            is_usable, param = is_voice, "ref_audio"
        assert reply.status_code == (200 if is_usable else 400), name
        assert reply.content if is_usable else reply.json()["error"]["param"] == param, name


@beside_a_healthy_session
async def test_reference_audio_by_url(served, tmp_path):
    path = tmp_path / "voice.wav"
    path.write_bytes(saved(tone(2)))
    with socket.create_server(("127.0.0.1", 0)) as mock:
        for name in f"http://127.0.0.1:{mock.getsockname()[1]}/voice.wav", path.as_uri(), str(path):
            reply = served.http.post("/v1/audio/speech", json=HI | {"ref_audio": name})
            errors = [reply.json()["error"]]
            with stream(served, ref_audio=name) as speech_stream:
                errors += speech_stream.until("error")
            async with raw_client(served, "duplex=1&autostart=0") as client:
                await client.send("session.update", session={"ref_audio": name})
                errors.append(await client.error())
            assert ["data URL" in error["message"] for error in errors] == [True] * 3
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()


@contextmanager
def failing_steps(loses_device=False):
    execute = Scheduler._execute

    def fail():
        raise RuntimeError("a secret")

    def execute_badly(scheduler, _):
        if loses_device:
            patch.setattr(scheduler, "healthy", True)  # for the tests that follow
            patch.setattr(scheduler.platform, "synchronize", fail)
        return execute(scheduler, fail)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scheduler, "_execute", execute_badly)
        yield


@beside_a_healthy_session
async def test_a_step_that_fails_in_mid_response(served, caplog):
    async with sdk_client(served) as unlucky:
        for seed in range(10):  # until an answer is long enough to have a step left
            await unlucky.say("Tell me a long story.", extra_body={"seed": seed})
            await unlucky.next("response.output_item.added")
            with failing_steps():
                status = (await unlucky.next("response.done"))["response"]["status"]
            if status == "failed":
                break
        assert status == "failed"
        assert "secret" not in json.dumps(unlucky.log)
        assert served.http.get("/health").status_code == 200
        await assert_answers(unlucky)
    assert "a secret" in caplog.text
    caplog.clear()


async def test_a_lost_device_ends_every_session_and_readiness(served):
    async with sdk_client(served) as bystander, sdk_client(served) as talking:
        with failing_steps(loses_device=True):
            await talking.say("Hello")
            assert (await bystander.error())["code"] == "server_error"
            assert (await talking.error())["code"] == "server_error"
            assert served.http.get("/health").status_code == 503
