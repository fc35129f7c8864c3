"""OpenAI's Live protocol, through its SDK, on a scripted model."""

import asyncio
import base64
import time
from itertools import pairwise

import numpy as np
import openai
import pytest
from websockets import ConnectionClosed

from omni_duplex.core.items import FunctionOutput
from omni_duplex.core.pcm import silence
from omni_duplex.entrypoints.limits import Limits
from tests.support.live import AUDIO, HEARD, SAID, live_client, loud_s, sdk_of, sound_of, words_of
from tests.support.realtime import of_type
from tests.support.scripted import REPLY, TRANSCRIPT, ScriptedModel, tone
from tests.support.server import serve, wait_until

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

LONG_REPLY = " ".join(f"w{number}" for number in range(100))
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}


def question(rate_hz=24_000):
    return np.concatenate([tone(0.3, rate_hz), silence(round(0.7 * rate_hz))])


def responses(**backend):
    return {"type": "responses", "responses": {"model": "gpt-5", **backend}}


def texts_of(request):
    return [(item.role, item.text) for item in request.items]


@pytest.mark.parametrize(
    ("kind", "encoding", "rate_hz"),
    [
        ("audio/pcm", "pcm16", 24_000),
        ("audio/pcm", "pcm16", 16_000),
        ("audio/pcmu", "g711_ulaw", 8000),
        ("audio/pcma", "g711_alaw", 8000),
    ],
)
async def test_a_spoken_turn_in_every_format(scripted, model, kind, encoding, rate_hz):
    audio = {"format": {"type": kind, "rate": rate_hz}, "output": {"voice": "vesper"}}
    async with live_client(scripted) as client:
        assert (await client.start(audio=audio))["audio"] == audio
        await client.speak(question(rate_hz), encoding)
        await client.until_said(REPLY)
        await client.listen(0.5, rate_hz, encoding)

    assert loud_s(model.opened[0].commits[0], 16_000) == pytest.approx(0.3, abs=0.03)
    assert loud_s(sound_of(client.log, encoding), rate_hz) == pytest.approx(0.5, abs=0.03)
    (heard,) = of_type(client.log, HEARD)
    assert heard["delta"] == TRANSCRIPT and 700 < heard["end_ms"] - heard["start_ms"] < 1200
    said = of_type(client.log, SAID)
    assert [word["end_ms"] - word["start_ms"] for word in said] == [100] * 5
    assert all(a["end_ms"] <= b["start_ms"] for a, b in pairwise(said))


async def test_audio_keeps_to_the_clock_and_being_talked_over_keeps_what_was_heard(scripted, model):
    model.reply = LONG_REPLY
    async with live_client(scripted) as client:
        began_s = time.monotonic()
        await client.start()
        await client.speak(question())
        await client.until_said("w3")
        assert len(sound_of(client.log)) / 24_000 <= time.monotonic() - began_s + 0.04
        model.reply = REPLY
        await client.speak(question())
        await client.until_said(REPLY)
        await client.listen(0.3)

    first = words_of(client.log).removesuffix(" " + REPLY)
    assert LONG_REPLY.startswith(first) and len(first) < len(LONG_REPLY) / 2
    assert loud_s(sound_of(client.log)) == pytest.approx(len(first.split()) / 10 + 0.5, abs=0.15)
    _, (role, kept), _ = texts_of(model.opened[0].requests[1])
    assert role == "assistant" and kept in (first, first.rpartition(" ")[0])
    assert words_of(client.log, HEARD) == f"{TRANSCRIPT} {TRANSCRIPT}"


async def test_a_duplex_model_takes_its_own_turns_and_a_silent_client_is_silence(scripted, model):
    model.__init__(decides_to_listen=True)
    async with live_client(scripted) as client:
        await client.start()
        await client.speak(tone(1, 24_000))  # and nothing after it
        await client.until_said(REPLY)
    assert model.opened[0].settings.duplex.model_decides and not model.opened[0].requests


async def test_history_and_appended_context_reach_the_model(scripted, model):
    history = [
        {"role": "developer", "content": [{"type": "input_text", "text": "The user is Ada."}]},
        {"role": "user", "content": [{"text": "Hello"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Hi, Ada."}]},
    ]
    async with live_client(scripted) as client:
        await client.start(instructions="Be brief.", input=history)
        await client.add("instructions", "Speak French.")
        await client.add("thinking", "It rains.")
        assert not model.opened[0].requests
        await client.send("session.commentary.append", content="Say when.", event_id="mine")
        assert (await client.next("session.commentary.appended"))["client_event_id"] == "mine"
        await client.until_said(REPLY)

    (request,) = model.opened[0].requests
    *restored, thinking, commentary = texts_of(request)
    assert restored == [
        ("system", "The user is Ada."),
        ("user", "Hello"),
        ("assistant", "Hi, Ada."),
    ]
    assert thinking[1].endswith("It rains.") and commentary[1].endswith("Say when.")
    assert request.settings.instructions.text == "Be brief.\n\nSpeak French."


async def test_commentary_waits_for_the_response_in_progress(scripted, model):
    model.may_finish.clear()
    async with live_client(scripted) as client:
        await client.start()
        for text in "First.", "Second.", "Third.":
            await client.add("commentary", text)
        assert len(model.opened[0].requests) == 1
        model.may_finish.set()
        await client.until_said(f"{REPLY} {REPLY}")
    assert len(model.opened[0].requests) == 2


async def test_a_muted_model_hears_silence_and_a_sideband_hears_both_sides(scripted, model):
    async with live_client(scripted) as client:
        session = await client.start()
        async with live_client(scripted, attach_to=session["id"]) as sideband:
            await sideband.send("session.input_audio.mute")
            await client.next("session.input_audio.muted")
            await client.speak(question())
            reflected = await sideband.next("session.input_audio.append")
            assert len(base64.b64decode(reflected["audio"]).strip(b"\0")) > 14_000
            await client.send("session.input_audio.unmute")
            await client.next("session.input_audio.unmuted")
            assert len(model.opened[0].samples) > 15_000 and not model.opened[0].samples.any()
            await client.speak(question())
            events = await sideband.until_said(REPLY) + await sideband.listen(0.2)
            assert loud_s(sound_of(events)) == pytest.approx(0.5, abs=0.03)
            assert all(e["end_ms"] - e["start_ms"] == 40 for e in of_type(events, AUDIO))
        await client.add("thinking", "The call outlives its sideband.")


async def test_a_tool_call_in_the_responses_form(scripted, model):
    model.__init__(calls_tools=True)
    async with live_client(scripted) as client:
        await client.start(instructions="Voice.", delegation=responses(instructions="Backend."))
        changes = {
            "type": "responses",
            "responses": {"tools": [WEATHER], "tool_choice": "required"},
        }
        await client.send("session.update", session={"delegation": changes})
        backend = (await client.next("session.updated"))["session"]["delegation"]["responses"]
        assert (backend["model"], backend["tools"][0]["name"]) == ("gpt-5", "weather")
        await client.speak(question())
        delegation = (await client.next("session.delegation.created"))["delegation"]
        asked = await client.until_response()
        call = asked[-2]["event"]["item"]
        assert (call["name"], call["arguments"]) == ("weather", '{"city": "Oslo"}')
        assert asked[0]["event"]["response"]["id"] == delegation["response_id"]

        output = {"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"}
        await client.send("response.item.create", item=output | {"call_id": "other"})
        assert (await client.error())["param"] == "item.call_id"
        await client.send("response.item.create", item=output)
        await client.send("response.create")
        answered = await client.until_response()
        assert answered[-2]["event"]["item"]["content"][0]["text"] == REPLY
        assert {event["delegation_id"] for event in asked + answered} == {delegation["id"]}
        await client.listen(1)

    assert words_of(client.log) == REPLY
    forced, free = model.opened[0].requests
    assert (forced.settings.tool_choice, free.settings.tool_choice) == ("required", "auto")
    assert free.items[-1].output == "Rain"
    assert free.settings.instructions.text == "Voice.\n\nBackend."


async def test_delegation_to_the_client_is_acknowledged_and_its_result_is_spoken(scripted, model):
    model.__init__(calls_tools=True)
    async with live_client(scripted) as client:
        await client.start()
        await client.speak(question())
        delegation = (await client.next("session.delegation.created"))["delegation"]
        assert delegation["target"] == "client" and words_of(client.log, HEARD) == TRANSCRIPT
        await client.until_said(REPLY)
        await client.send("session.thinking.append", content="x", delegation_id="unknown")
        assert (await client.error())["param"] == "delegation_id"
        await client.add("commentary", "It rains in Oslo.", delegation["id"])
        await client.until_said(REPLY)

    _, acknowledgement, result = model.opened[0].requests
    assert isinstance(acknowledgement.items[-1], FunctionOutput)
    assert result.items[-1].text.endswith("It rains in Oslo.")
    assert result.settings.tool_choice == "none"


async def test_a_result_that_comes_in_time_needs_no_acknowledgement(scripted, model):
    model.__init__(calls_tools=True)
    async with live_client(scripted) as client:
        await client.start(delegation={"type": "client", "acknowledgement_delay_ms": 1000})
        await client.speak(question())
        delegation = (await client.next("session.delegation.created"))["delegation"]
        await client.add("thinking", "Nothing to report.", delegation["id"])
        await client.listen(1.3)
    assert len(model.opened[0].requests) == 1


async def test_what_has_no_effect_is_said(scripted, model):
    model.__init__(transcribes=False)
    async with live_client(scripted) as client:
        await client.start(delegation=responses(tools=[WEATHER], reasoning={"effort": "low"}))
        notices = {e["code"]: e["message"] for e in of_type(await client.listen(0.1), "info")}
    assert notices.keys() == {"delegation_unavailable", "no_input_transcripts", "settings_ignored"}
    assert "reasoning" in notices["settings_ignored"]


@pytest.mark.parametrize(
    ("session", "named"),
    [
        ({"store": True}, "stored recordings"),
        ({"delegation": {"type": "decisions"}}, "Decisions"),
        ({"triggers": [{"event": "session.input_transcript.delta"}]}, "Decisions"),
        ({"delegation": responses(tools=[WEATHER, {"type": "web_search"}])}, "web_search"),
        ({"audio": {"format": {"type": "audio/pcm", "rate": 44_100}}}, "16000 or 24000"),
        ({"audio": {"output": {"voice": "nobody"}}}, "nobody"),
        ({"input": [{"role": "user", "content": []}]}, "session.input[0].content"),
    ],
)
async def test_a_start_that_cannot_be_served_is_refused_by_name(scripted, model, session, named):
    async with live_client(scripted) as client:
        await client.send("session.start", session={"model": "m", **session}, event_id="mine")
        error = await client.error()
        assert named in error["message"] and error["client_event_id"] == "mine"
        with pytest.raises(ConnectionClosed):
            await client.receive()
    assert not model.open_conversations


async def test_bad_events_are_refused_and_the_call_goes_on(scripted):
    async with live_client(scripted) as client:
        await client.send("session.input_audio.mute")
        assert (await client.error())["code"] == "session_not_open"
        await client.start()
        for kind, fields, named in [
            ("session.start", {"session": {}}, "already started"),
            ("decision.create", {}, "Decisions"),
            ("transport.dtmf.send", {"event": "1"}, "SIP"),
            ("session.output_audio.fixture.play", {"audio": ""}, "fixtures"),
            ("response.create", {}, "responses"),
            ("session.update", {"session": {"instructions": "New."}}, "cannot change"),
            ("session.update", {"session": {"delegation": responses()}}, "cannot change"),
            ("session.thinking.append", {"content": "x" * 5000}, "content"),
            ("session.input_audio.append", {"audio": "%"}, "base64"),
        ]:
            await client.send(kind, **fields)
            assert named in (await client.error())["message"]
        await client.speak(question())
        await client.until_said(REPLY)


async def test_routes_that_are_not_served_say_what_they_are(scripted):
    async with sdk_of(scripted) as sdk:
        for named, call in [
            ("SIP", lambda: sdk.live.sessions.refer("id", target_uri="tel:+1")),
            ("SIP", lambda: sdk.realtime.calls.reject("id")),
            ("SIP", lambda: sdk.live.create(session={"model": "m"}, transport={"type": "sip"})),
            ("forks", lambda: sdk.live.sessions.fork("id", transport={})),
            ("stored recordings", lambda: sdk.live.sessions.download_recording("id")),
        ]:
            with pytest.raises(openai.BadRequestError, match=named):
                await call()
        options = {"websocket_connection_options": {"proxy": None}}
        async with sdk.live.forks.connect(session_id="id", **options) as fork:
            assert "forks" in (await fork.recv()).error.message


async def test_a_close_and_a_hang_up_report_the_usage_and_free_the_slot(scripted, model):
    async with live_client(scripted) as client, live_client(scripted) as other:
        await client.start()
        session = await other.start()
        await client.listen(1.1)
        await client.send("session.close", event_id="mine")
        closed = await client.next("session.closed")
        assert (closed["reason"], closed["client_event_id"]) == ("close_requested", "mine")
        assert closed["usage"]["seconds"] >= 1 and model.open_conversations == 1
        async with sdk_of(scripted) as sdk:
            await sdk.live.sessions.hangup(session["id"])
            with pytest.raises(openai.NotFoundError):
                await sdk.live.sessions.hangup(session["id"])
        assert (await other.next("session.closed"))["session"]["id"] == session["id"]
    assert not model.open_conversations


async def test_the_servers_own_silence_keeps_no_session_alive():
    with serve(ScriptedModel(), Limits(idle_timeout_s=0.6)) as served:
        async with live_client(served) as client:
            await client.start()
            assert (await client.next("session.closed"))["reason"] == "expired"


async def test_a_model_that_runs_far_ahead_is_paused_and_a_lagging_sideband_is_dropped():
    model = ScriptedModel()
    model.is_endless = True
    with serve(model, Limits(max_output_buffer_bytes=20_000, drain_timeout_s=0)) as served:
        async with live_client(served) as client:
            session = await client.start()
            await client.add("commentary", "Go on for ever.")
            await client.listen(0.5)
            assert model.opened[0].outputs_taken <= 2 * (120 / 5 + 2)
            async with live_client(served, attach_to=session["id"]) as sideband:
                await sideband.next(AUDIO)
                await client.speak(silence(30 * 24_000))
                with pytest.raises(ConnectionClosed, match="slow_reader"):
                    await asyncio.wait_for(sideband.next("never"), 20)
            await client.listen(0.2)
        wait_until(lambda: not model.open_conversations)
