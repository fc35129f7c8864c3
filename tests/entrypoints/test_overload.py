"""Limits and faults. Where one client misbehaves, a healthy session runs beside it."""

import asyncio
import json
import logging
import random
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from websockets.exceptions import ConnectionClosed

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.entrypoints.limits import MIB, Limits
from omni_duplex.entrypoints.realtime.transports import handshake
from tests.support.misbehaviour import connect_and_drop, speech_request
from tests.support.realtime import (
    close_code,
    duplex_client,
    of_type,
    raw_client,
    sdk_client,
    transcript_of,
)
from tests.support.scripted import REPLY, ScriptedModel, tone
from tests.support.server import serve, wait_until

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

ACTIVE = "omni_duplex_sessions_active"


async def assert_answers(client):
    await client.say("Hello")
    assert transcript_of(await client.until("response.done")) == REPLY


async def test_sessions_past_the_limit_are_refused_and_a_freed_slot_is_usable_at_once():
    with serve(ScriptedModel(max_sessions=2)) as served:
        async with sdk_client(served) as healthy:
            async with sdk_client(served):
                for query in "", "duplex=1", "duplex=1&autostart=0":
                    async with raw_client(served, query) as late:
                        if "autostart" in query:
                            await late.send("session.update", session={})
                        assert (await late.receive())["error"]["code"] == "resource_exhausted"
                        assert await close_code(late) == 1013
                assert served.metric(ACTIVE) == 2
                assert served.metric("omni_duplex_refusals_total", code="resource_exhausted") == 3
                await assert_answers(healthy)
            async with duplex_client(served) as dropped:
                dropped.socket.transport.abort()
            wait_until(lambda: served.metric("omni_duplex_sessions_parked") == 1)
            async with sdk_client(served) as newcomer:
                await assert_answers(newcomer)


async def test_a_storm_of_retries_is_refused_more_slowly(monkeypatch):
    delays_s = []

    async def sleep(delay_s):
        delays_s.append(delay_s)

    monkeypatch.setattr(handshake, "time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(handshake, "asyncio", SimpleNamespace(sleep=sleep))
    with serve(ScriptedModel(max_sessions=0)) as served:
        for _ in range(420):
            async with raw_client(served) as late:
                assert (await late.error())["code"] == "resource_exhausted"
    assert not any(delays_s[:256])
    assert delays_s[286] == pytest.approx(1)
    assert delays_s[-10:] == [5] * 10


async def test_a_reader_that_stops_pauses_only_its_own_session_and_then_loses_it():
    model = ScriptedModel()
    with serve(model, Limits(send_timeout_s=2)) as served:
        async with sdk_client(served) as healthy, raw_client(served, max_queue=1) as stalled:
            await stalled.next("session.created")
            model.is_endless = True
            await stalled.say("Go on for ever")
            conversation = model.opened[-1]
            wait_until(lambda: conversation.is_closed)
            model.is_endless = False
            # An audio output is a third of a MiB; the kernel's buffers hold most of those taken.
            assert conversation.outputs_taken < 200
            assert served.metric("omni_duplex_sessions_closed_total", reason="slow_reader") == 1
            await assert_answers(healthy)
            stalled.socket.transport.abort()


async def test_a_paused_response_can_be_cancelled():
    model = ScriptedModel()
    model.is_endless = True
    with serve(model) as served:
        async with raw_client(served, max_queue=1) as client:
            await client.say("Go on for ever")
            await client.next("response.output_audio.delta")
            await asyncio.sleep(0.5)
            await client.send("response.cancel")
            wait_until(lambda: served.metric("omni_duplex_responses_total", status="cancelled"))
            assert (await client.next("response.done"))["response"]["status"] == "cancelled"


async def test_dropped_connections_leave_nothing_behind(caplog):
    model, chance = ScriptedModel(max_sessions=8), random.Random(0)
    with serve(model, Limits(resume_grace_s=0.2)) as served:
        async with sdk_client(served) as healthy:
            baseline = served.task_count()
            for _ in range(150):
                await connect_and_drop(served, chance)
            wait_until(lambda: model.open_conversations == 1)
            wait_until(lambda: served.task_count() <= baseline)
            assert (served.metric(ACTIVE), served.metric("omni_duplex_sessions_parked")) == (1, 0)
            await assert_answers(healthy)
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


async def test_frames_are_measured_in_bytes_and_input_is_bounded():
    with serve(ScriptedModel(), Limits(max_frame_bytes=65_536, max_input_buffer_s=1)) as served:
        async with raw_client(served) as client:
            await client.update(audio={"input": {"turn_detection": None}})
            await client.append(bytes(48_000) + bytes(9600))
            assert (await client.error())["code"] == "input_audio_buffer_full"
            await client.send("input_audio_buffer.commit")
            await client.next("input_audio_buffer.committed")

            largest = json.dumps({"type": "input_audio_buffer.clear"}).ljust(65_536)
            await client.socket.send(largest)
            await client.next("input_audio_buffer.cleared")
            await client.socket.send(largest[:-1] + "é")
            assert await close_code(client) == 1009


async def test_a_socket_that_sends_too_much_is_read_slowly_and_loses_nothing():
    model, paused = ScriptedModel(), "omni_duplex_reading_paused_seconds_total"
    with serve(model, Limits(max_socket_cpu_share=0.2)) as served:
        async with sdk_client(served) as healthy, raw_client(served) as hasty:
            await assert_answers(healthy)
            assert not served.metric(paused)
            for count in range(3):  # each counts as 0.12 s of work for its size alone
                frame = {"type": "sing", "event_id": str(count)}
                await hasty.socket.send(json.dumps(frame).ljust(6_000_000))
            await hasty.send("sing", event_id="last")
            await assert_answers(healthy)
            answered = [(await hasty.error())["event_id"] for _ in range(4)]
            assert answered == ["0", "1", "2", "last"]
            assert served.metric(paused) > 0


async def test_idle_and_overlong_sessions_end_with_a_reason():
    limits = Limits(idle_timeout_s=1, max_session_s=3, configure_timeout_s=0.2)
    with serve(ScriptedModel(), limits) as served:
        async with AsyncExitStack() as stack:
            mute = await stack.enter_async_context(raw_client(served, "duplex=1&autostart=0"))
            stock = await stack.enter_async_context(raw_client(served))
            greedy = await stack.enter_async_context(duplex_client(served, idle_timeout_s=9999))
            busy = await stack.enter_async_context(duplex_client(served))
            with pytest.raises(ConnectionClosed):
                while True:
                    await busy.append(bytes(2))
                    await asyncio.sleep(0.05)
            assert (await mute.error())["code"] == "config_timeout"
            assert (await stock.error())["code"] == "idle_timeout"
            assert (await greedy.next("session.expired"))["reason"] == "idle_timeout"
            assert (await busy.next("session.expired"))["reason"] == "session_expired"


async def test_http_work_is_bounded_in_number_size_and_time():
    model = ScriptedModel()
    limits = Limits(max_http_requests=1, max_upload_bytes=MIB, upload_timeout_s=2, send_timeout_s=1)
    body = {"input": "Hello there", "response_format": "pcm", "stream_format": "audio"}
    with serve(model, limits) as served:

        def wait_for_requests(count):
            wait_until(lambda: served.metric("omni_duplex_http_requests_active") == count)

        def post(**content):
            return served.http.post("/v1/audio/speech", **content)

        async with speech_request(served, "{", declared_bytes=100) as trickling:
            wait_for_requests(1)
            refused = post(json=body)
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert served.http.get("/health").status_code == 200
            assert b" 408 " in await trickling.readline()
        async with speech_request(served, "{", declared_bytes=MIB + 1) as oversized:
            assert b" 413 " in await oversized.readline()
        undeclared = post(content=iter([b" " * MIB, b"{}"]))
        assert undeclared.json()["error"]["code"] == "request_too_large"

        model.is_endless = True
        async with speech_request(served, json.dumps(body)):
            wait_until(lambda: served.metric("omni_duplex_refusals_total", code="slow_reader"))
            wait_for_requests(0)
        model.is_endless = False
        assert len(post(json=body).content) == 9600


async def test_a_failure_ends_its_own_session_and_a_dead_engine_ends_all():
    model = ScriptedModel()
    with serve(model) as served:
        async with sdk_client(served) as healthy, sdk_client(served) as unlucky:
            model.may_finish.clear()
            await unlucky.say("Hello")
            await unlucky.next("response.created")
            served.loop.call_soon_threadsafe(model.opened[1].inject, OSError("a secret"))
            events = await unlucky.until("error")
            assert of_type(events, "response.done")[0]["response"]["status"] == "failed"
            assert events[-1]["error"]["type"] == "server_error"
            assert "secret" not in json.dumps(events)
            model.may_finish.set()
            await assert_answers(healthy)

            model.healthy = False
            assert (await healthy.error())["code"] == "server_error"
            assert served.http.get("/health").status_code == 503


@pytest.mark.parametrize(("finishes", "status"), [(True, "completed"), (False, "failed")])
async def test_draining_lets_a_response_finish_within_the_deadline(finishes, status):
    model = ScriptedModel()
    model.may_finish.clear()
    with serve(model, Limits(drain_timeout_s=20 if finishes else 2)) as served:
        async with raw_client(served) as talking, duplex_client(served) as quiet:
            await talking.say("Hello")
            await talking.next("response.created")
            served.server.should_exit = True
            wait_until(served.service.draining.is_set)
            async with raw_client(served) as late:
                assert (await late.error())["code"] == "resource_exhausted"
                assert served.http.get("/health").json() == {"status": "draining"}
            assert (await quiet.error())["code"] == "server_shutdown"
            assert (await quiet.receive())["type"] == "session.closed"
            if finishes:
                model.may_finish.set()
            assert (await talking.next("response.done"))["response"]["status"] == status
            assert (await talking.error())["code"] == "server_shutdown"
            assert await close_code(talking) == 1001


async def test_metrics_count_and_logs_name_the_session_but_not_its_words(caplog):
    caplog.set_level(logging.DEBUG, "omni_duplex")
    model = ScriptedModel(decides_to_listen=True)
    with serve(model) as served:
        async with duplex_client(served, instructions="private words") as client:
            await client.send("private words")
            await client.error()
            for latency_s, second in (0.25, tone(1, 16_000)), (1.5, 0 * tone(1, 16_000)):
                model.unit_latency_s = latency_s
                await client.append(encode_pcm(second, "pcm16"))
                await client.next("duplex.unit")
            assert served.metric("omni_duplex_cache_used_ratio", pool="llm") == 0.25
        assert served.metric("omni_duplex_unit_seconds_sum") == 1.75
        assert served.metric("omni_duplex_late_units_total") == 1
        assert served.metric("omni_duplex_first_audio_seconds_count", route="realtime") == 1
        assert served.metric("omni_duplex_batch_size_bucket", stage="decode", le="2") == 5
        assert served.metric("omni_duplex_batch_size_sum", stage="decode") == 11
        assert served.metric("omni_duplex_device_memory_peak_bytes") == 1234
    assert client.log[0]["session"]["id"] in caplog.text
    assert "private" not in caplog.text
    assert REPLY not in caplog.text
