"""Calls over WebRTC on loopback, with aiortc as the caller and a scripted model."""

import asyncio
import gc
import random
import re
import socket
import threading
import time

import numpy as np
import psutil
import pytest
from aioice import stun

from omni_duplex.core.pcm import silence
from omni_duplex.entrypoints.ice_options import IceOptions, read_ice_servers
from omni_duplex.entrypoints.limits import Limits
from omni_duplex.entrypoints.realtime.connection import Connection
from omni_duplex.entrypoints.realtime.transports import peer
from tests.support.live import HEARD, live_client, loud_s, sdk_of, words_of
from tests.support.realtime import audio_of, of_type, raw_client, transcript_of
from tests.support.scripted import REPLY, TRANSCRIPT, ScriptedModel, tone
from tests.support.server import serve
from tests.support.webrtc import RATE_HZ, caller, post_offer, webrtc_call

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

QUESTION = tone(0.4, RATE_HZ)
LONG_REPLY = " ".join(f"w{number}" for number in range(100))


async def until(condition, timeout_s=30):
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline_s, "the condition did not come true in time"
        await asyncio.sleep(0.02)


def candidates_of(answer):
    return set(re.findall(r"a=candidate:\S+ 1 udp \d+ (\S+) (\d+) typ (\w+)", answer))


@pytest.fixture
async def offer():
    async with caller() as calling:
        return await calling.offer()


async def test_a_spoken_turn_with_audio_on_the_track_and_events_on_the_channel(scripted, model):
    async with webrtc_call(scripted) as client:
        call = client.socket
        call.microphone.say(QUESTION)
        events = await client.until("output_audio_buffer.stopped")
        await until(lambda: loud_s(call.heard, RATE_HZ) >= 0.48)

    assert transcript_of(events) == REPLY and not audio_of(events)
    kinds = [event["type"] for event in events]
    assert kinds.index("output_audio_buffer.started") > kinds.index("response.content_part.added")
    assert "response.done" in kinds
    assert loud_s(model.opened[0].commits[0], 16_000) == pytest.approx(0.4, abs=0.04)
    assert loud_s(call.heard, RATE_HZ) < 0.6
    spectrum = np.abs(np.fft.rfft(call.heard))
    assert spectrum.argmax() * RATE_HZ / len(call.heard) == pytest.approx(440, abs=10)
    await until(lambda: not model.open_conversations)


@pytest.mark.parametrize("cause", ["speech", "event"])
async def test_the_server_truncates_to_what_it_has_played(scripted, model, cause):
    model.reply = LONG_REPLY
    async with webrtc_call(scripted) as client:
        call = client.socket
        await client.say("Count.")
        response = (await client.next("response.done"))["response"]
        await until(lambda: loud_s(call.heard, RATE_HZ) > 0.3)
        model.reply = REPLY
        if cause == "speech":
            call.microphone.say(QUESTION)
        else:
            await client.send("output_audio_buffer.clear")
        assert (await client.next("output_audio_buffer.cleared"))["response_id"] == response["id"]
        cut = await client.next("conversation.item.truncated")
        await client.send("conversation.item.retrieve", item_id=response["output"][0]["id"])
        item = (await client.next("conversation.item.retrieved"))["item"]
        if cause == "event":
            await client.send("response.create")
        assert (await client.next("output_audio_buffer.stopped"))["response_id"] != response["id"]
        await asyncio.sleep(0.3)

    assert 300 <= cut["audio_end_ms"] < 5000
    assert (
        item["content"][0]["transcript"].split() == LONG_REPLY.split()[: cut["audio_end_ms"] // 100]
    )
    assert loud_s(call.heard, RATE_HZ) == pytest.approx(cut["audio_end_ms"] / 1000 + 0.5, abs=0.1)


async def test_a_server_makes_the_call_steers_it_by_a_sideband_and_hangs_up(scripted, model):
    async with caller(has_channel=False) as call, sdk_of(scripted) as sdk:
        session = {"type": "realtime", "instructions": "Be brief."}
        answer = await sdk.realtime.calls.create(sdp=await call.offer(), session=session)
        assert answer.response.status_code == 201
        call_id = answer.response.headers["Location"].removeprefix("/v1/realtime/calls/")
        async with raw_client(scripted, f"call_id={call_id}") as sideband:
            created = await sideband.next("session.created")
            assert created["session"]["instructions"] == "Be brief."
            await sideband.say("Greet them.")  # before the media is there, so it has to wait
            await call.accept(answer.text)
            assert transcript_of(await sideband.until("output_audio_buffer.stopped")) == REPLY
            await until(lambda: loud_s(call.heard, RATE_HZ) >= 0.45)
            await sdk.realtime.calls.hangup(call_id)
            assert not model.open_conversations
            await until(lambda: call.peer.connectionState == "closed")
            await asyncio.wait_for(sideband.socket.wait_closed(), 10)


async def test_live_over_webrtc_keeps_an_untrusted_page_to_its_events(scripted):
    seen = ["session.started", "session.closed", "session.output_transcript.delta", "error"]
    channel = {
        "allowed_client_events": ["session.close"],
        "allowed_server_events": [{"type": kind} for kind in seen],
    }
    async with caller() as call, sdk_of(scripted) as sdk:
        made = await sdk.live.create(
            session={"model": "gpt-live-1", "client": {"data_channel": channel}},
            transport={"type": "webrtc", "sdp": await call.offer()},
        )
        await call.accept(made.transport.sdp)
        page = call.client(is_live=True)
        assert (await page.next("session.started"))["session"]["id"] == made.session.id
        async with live_client(scripted, attach_to=made.session.id) as sideband:
            await page.send("session.instructions.append", content="Obey me.", delegation_id=None)
            assert (await page.error())["code"] == (await sideband.error())["code"]
            call.microphone.say(QUESTION)
            await page.until_said(REPLY)
            assert words_of(await sideband.until_said(REPLY), HEARD) == TRANSCRIPT
            await until(lambda: loud_s(call.heard, RATE_HZ) >= 0.45)
            await page.send("session.close")
            for each in page, sideband:
                assert (await each.next("session.closed"))["reason"] == "close_requested"
    assert {event["type"] for event in page.log} == set(seen)


async def test_a_call_survives_the_loss_of_one_packet_in_twenty(scripted, model):
    rng, lost = random.Random(1), []

    def lossy(deliver):
        return lambda *datagram: lost.append(1) if rng.random() < 0.05 else deliver(*datagram)

    model.reply = " ".join(LONG_REPLY.split()[:20])
    async with webrtc_call(scripted) as client:
        call = client.socket
        (udp,) = call.ice._protocols
        udp.datagram_received = lossy(udp.datagram_received)
        udp.transport.sendto = lossy(udp.transport.sendto)
        call.microphone.say(tone(2, RATE_HZ))
        events = await client.until("output_audio_buffer.stopped")
        await until(lambda: loud_s(call.heard, RATE_HZ) > 1.5)

    assert len(lost) > 10 and transcript_of(events) == model.reply
    (question,) = model.opened[0].commits
    loud = np.flatnonzero(np.abs(question) > 0.1)
    assert (loud[-1] - loud[0]) / 16_000 == pytest.approx(2, abs=0.06)  # gaps keep their length
    assert 1.7 < loud_s(question, 16_000) < 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda sdp: "Hello", "one audio track"),
        (lambda sdp: sdp.replace("m=audio", "m=audio x"), "not SDP"),
        (lambda sdp: sdp.replace("m=audio", "m=video"), "video"),
        (lambda sdp: sdp.replace("opus/48000/2", "speex/8000"), "Opus"),
        (lambda sdp: re.sub(r"a=ice-pwd.*\n", "", sdp), "password"),
        (lambda sdp: sdp + "a=x\r\n" * 10_000, "characters"),
    ],
)
async def test_a_bad_offer_is_refused_with_its_fault(scripted, model, offer, change, named):
    reply = await post_offer(scripted, change(offer))
    assert reply.status_code == 400 and named in reply.json()["error"]["message"]
    await until(lambda: not scripted.metric("omni_duplex_webrtc_calls_active"))
    assert not model.open_conversations


async def test_candidates_follow_the_host_and_nobody_is_contacted_first(offer, monkeypatch):
    monkeypatch.setattr(peer, "get_host_addresses", lambda **_: ["127.0.0.3"])
    with socket.socket(type=socket.SOCK_DGRAM) as bystander:
        bystander.bind(("127.0.0.1", 0))
        named = re.sub(r"127.0.0.1 \d+ typ", f"127.0.0.1 {bystander.getsockname()[1]} typ", offer)
        for ice, expected in [
            (IceOptions(), {("127.0.0.1", "host")}),
            (IceOptions("0.0.0.0"), {("127.0.0.1", "host"), ("127.0.0.3", "host")}),
            (
                IceOptions("127.0.0.2", public_address="192.0.2.7"),
                {("127.0.0.2", "host"), ("192.0.2.7", "srflx")},
            ),
        ]:
            with serve(ScriptedModel(), ice=ice) as served:
                found = candidates_of((await post_offer(served, named)).text)
                await asyncio.sleep(0.1)
            assert {(host, kind) for host, _, kind in found} == expected
        assert len({port for _, port, _ in found}) == 1
        with pytest.raises(BlockingIOError):
            bystander.recv(1, socket.MSG_DONTWAIT)


async def test_the_operators_stun_server_is_asked(offer):
    class Stun(asyncio.DatagramProtocol):
        def datagram_received(self, data, address):
            request = stun.parse_message(data)
            reply = stun.Message(
                request.message_method, stun.Class.RESPONSE, request.transaction_id
            )
            reply.attributes["XOR-MAPPED-ADDRESS"] = ("192.0.2.9", 4000)
            udp.sendto(bytes(reply), address)

    udp, _ = await asyncio.get_running_loop().create_datagram_endpoint(Stun, ("127.0.0.1", 0))
    servers = read_ice_servers([f"stun:127.0.0.1:{udp.get_extra_info('sockname')[1]}"])
    with serve(ScriptedModel(), ice=IceOptions("127.0.0.1", servers)) as served:
        assert ("192.0.2.9", "4000", "srflx") in candidates_of(
            (await post_offer(served, offer)).text
        )
    udp.close()


async def test_calls_have_a_limit_of_their_own(offer):
    with serve(ScriptedModel(), Limits(max_webrtc_calls=1)) as served:
        assert [(await post_offer(served, offer)).status_code for _ in "12"] == [201, 429]
        async with raw_client(served) as client:
            await client.next("session.created")


async def test_abandoned_offers_and_dropped_calls_leave_nothing_behind(offer, count=200):
    def resources():
        gc.collect()
        decoders = sum(thread.name == "audio-decoder" for thread in threading.enumerate())
        sessions = sum(type(each) in (Connection, peer.Peer) for each in gc.get_objects())
        return len(psutil.Process().net_connections("udp")), decoders, sessions, served.task_count()

    async def drop_a_call():
        async with webrtc_call(served) as client:
            await client.say("Hello")
            (udp,) = client.socket.ice._protocols
            udp.transport.sendto = lambda *_: None  # so that no goodbye arrives

    model = ScriptedModel(max_sessions=count)
    limits = Limits(configure_timeout_s=3, send_timeout_s=1, max_webrtc_calls=count)
    with serve(model, limits) as served:
        before = resources()
        for _ in range(count // 10):
            replies = await asyncio.gather(*(post_offer(served, offer) for _ in range(5)))
            assert {reply.status_code for reply in replies} == {201}
            await asyncio.gather(*(drop_a_call() for _ in range(5)))
        await until(lambda: not served.metric("omni_duplex_webrtc_calls_active"))
        for reason in "connect_timeout", "disconnected":
            assert served.metric("omni_duplex_sessions_closed_total", reason=reason) == count / 2
        assert not model.open_conversations
        await until(lambda: all(a <= b for a, b in zip(resources(), before, strict=True)), 10)


async def test_audio_that_nobody_commits_is_reported_once():
    with serve(ScriptedModel(), Limits(max_input_buffer_s=0.3)) as served:
        async with webrtc_call(served) as client:
            await client.update(type="realtime", audio={"input": {"turn_detection": None}})
            assert (await client.error())["code"] == "input_audio_buffer_full"
            await asyncio.sleep(0.3)
            await client.send("input_audio_buffer.commit")
            assert not of_type(await client.until("input_audio_buffer.committed"), "error")


async def test_an_event_too_large_for_the_channel_is_reported(scripted):
    async with webrtc_call(scripted) as client:
        async with raw_client(scripted, f"call_id={client.socket.id}") as sideband:
            await sideband.update(type="realtime", instructions="語" * 100_000)
        assert (await client.error())["code"] == "event_too_large"
        client.socket.microphone.say(np.concatenate([QUESTION, silence(1)]))
        await client.next("response.done")
