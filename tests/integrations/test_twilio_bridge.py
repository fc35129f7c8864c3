"""examples/twilio_bridge.py, between a mock of the phone side and a real server."""

import asyncio
import base64
import hashlib
import hmac
import json
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

from examples import twilio_bridge
from omni_duplex.audio.files import decode_file
from omni_duplex.audio.pcm import decode_pcm, encode_pcm
from omni_duplex.core.items import FunctionOutput
from tests.support.cascade import scripted_cascade
from tests.support.phone import MU_LAW, SILENT_MS, dial
from tests.support.scripted import REPLY, ScriptedModel, tone
from tests.support.server import serve, wait_until
from tests.support.upstream import call, delta, words

pytestmark = pytest.mark.cpu
core = pytest.mark.core_model

SPEECH, PAUSE = encode_pcm(tone(0.3, 8000), "g711_ulaw"), SILENT_MS * 800
REPLY_MS = 500
QUESTION = Path(__file__).parents[1] / "fixtures/questions/capital.wav"
PUBLIC_URL = "wss://bridge.example/call"


@pytest.fixture
def model():
    return ScriptedModel(max_sessions=1)


@pytest.fixture
def served(model, monkeypatch):
    monkeypatch.setenv("OMNI_DUPLEX_API_KEY", "sk-bridge")
    with serve(model, api_key="sk-bridge") as served:
        yield served


@asynccontextmanager
async def bridge(served, *access):
    flags = ["--url", served.url, "--port", "0", *(access or ["--unsigned"])]
    async with await twilio_bridge.listen(flags) as server:
        yield server.sockets[0].getsockname()[1]


@pytest.fixture
async def phone(served):
    async with bridge(served) as port, dial(port) as phone:
        yield phone


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


async def items_of_response(model, index):
    await until(lambda: model.opened and len(model.opened[0].requests) > index)
    return model.opened[0].requests[index].items


def pitch_hz(samples, rate_hz):
    return np.abs(np.fft.rfft(samples)).argmax() * rate_hz / len(samples)


@core
async def test_a_call_is_greeted_heard_answered_and_hung_up(model, phone):
    await phone.start()
    await phone.play(REPLY_MS)
    assert pitch_hz(decode_pcm(phone.heard, "g711_ulaw"), 8000) == pytest.approx(440, abs=2)
    await phone.say(SPEECH + PAUSE)
    greeting, _ = await items_of_response(model, 1)
    assert greeting.text == REPLY
    assert pitch_hz(model.opened[0].commits[0], model.rate_hz) == pytest.approx(440, abs=2)
    await phone.play(REPLY_MS)
    await phone.send("stop")
    assert await phone.close_code() == 1000
    await until(lambda: model.open_conversations == 0)


@core
@pytest.mark.parametrize("is_written", [True, False])
async def test_a_barge_in_clears_the_phone_and_cuts_the_answer_to_what_was_played(
    model, phone, is_written
):
    if not is_written:
        model.may_finish.clear()
    await phone.start()
    await phone.play(200)
    await phone.receive_until(lambda: phone.buffered_ms >= 100)
    await phone.say(SPEECH)
    await phone.receive_until(lambda: phone.clears)
    await phone.say(PAUSE)
    greeting, _ = await items_of_response(model, 1)
    assert greeting.audio_samples == len(phone.heard) // 8 * 24
    assert greeting.text == "One two"


@core
async def test_an_answer_that_was_heard_to_its_end_is_not_cut():
    sent = []

    class Socket:
        async def send(self, text):
            sent.append(json.loads(text))

    playback = twilio_bridge.Playback(Socket(), "MZ")
    for item_id in "heard", "begun", "waiting":
        await playback.play(item_id, SILENT_MS * 250)
        await playback.finish(item_id)
    names = [each["mark"]["name"] for each in sent if each["event"] == "mark"]
    for name in names[:6]:
        playback.on_mark(name)
    assert await playback.clear() == {"begun": 200, "waiting": 0}
    await playback.play("next", SILENT_MS * 100)
    for name in names[6:]:  # echoed by the clear
        playback.on_mark(name)
    assert await playback.clear() == {"next": 0}
    assert await playback.clear() == {}
    assert [each["event"] for each in sent].count("clear") == 2


@core
async def test_a_tool_runs_beside_the_audio_and_its_result_is_spoken(model, phone, monkeypatch):
    called, may_return = asyncio.Event(), asyncio.Event()

    async def slow_tool(city):
        called.set()
        await may_return.wait()
        return {"status": f"in {city}"}

    monkeypatch.setitem(twilio_bridge.TOOLS, "order_status", slow_tool)
    model.capabilities = ScriptedModel(calls_tools=True).capabilities
    await phone.start()
    await called.wait()
    await phone.say(PAUSE)
    await until(lambda: len(model.opened[0].heard) == 40)
    may_return.set()
    _, result = await items_of_response(model, 1)
    assert result == FunctionOutput(result.id, "call_1", '{"status": "in Oslo"}')
    await phone.play(REPLY_MS)


@core
@pytest.mark.parametrize(
    ("name", "arguments"), [("refund", "{}"), ("order_status", "{"), ("order_status", '{"a": 1}')]
)
async def test_a_bad_tool_call_is_told_to_the_model(name, arguments):
    assert (await twilio_bridge.run_tool(name, arguments)).keys() == {"error"}


@core
async def test_a_key_pressed_during_an_answer_is_answered_after_it(model, served, phone):
    model.may_finish.clear()
    await phone.start()
    await phone.play(100)
    await phone.send("dtmf", dtmf={"track": "inbound_track", "digit": "5"})
    busy = {"code": "conversation_already_has_active_response"}
    await until(lambda: served.metric("omni_duplex_refusals_total", **busy))
    model.may_finish.set()
    assert (await items_of_response(model, 1))[-1].text == "(The caller pressed 5.)"


@core
async def test_a_stream_that_cannot_be_served_is_closed_with_the_reason(model, served, monkeypatch):
    async with bridge(served) as port:
        async with dial(port) as phone:
            await phone.start(MU_LAW | {"sampleRate": 16_000})
            assert await phone.close_code() == 1008 and "mu-law" in phone.socket.close_reason
        async with dial(port) as first, dial(port) as second:
            await first.start()
            await first.play(100)
            await second.start()
            assert await second.close_code() == 1013
            await first.socket.send("hello")
            assert await first.close_code() == 1008 and "JSON" in first.socket.close_reason
        await until(lambda: model.open_conversations == 0)
        monkeypatch.setattr(twilio_bridge, "MAX_UNPLAYED_MARKS", 3)
        async with dial(port) as phone:
            await phone.start()
            assert await phone.close_code() == 1008 and "marks" in phone.socket.close_reason


@core
async def test_only_a_signed_stream_is_answered(served, monkeypatch):
    def signed(token):
        digest = hmac.new(token, PUBLIC_URL.encode(), hashlib.sha1).digest()
        return {"X-Twilio-Signature": base64.b64encode(digest).decode()}

    monkeypatch.setenv("TWILIO_AUTH_TOKEN", "token")
    async with bridge(served, "--public-url", PUBLIC_URL) as port:
        for headers in {}, signed(b"another"):
            with pytest.raises(InvalidStatus, match="403"):
                async with dial(port, **headers):
                    pass
        async with dial(port, **signed(b"token")) as phone:
            await phone.start()
            await phone.play(REPLY_MS)


@pytest.mark.advanced_model
async def test_a_spoken_question_reaches_the_tool_through_the_real_cascade():
    question = encode_pcm(decode_file(QUESTION.read_bytes(), 8000, 60, "file"), "g711_ulaw")
    greeting = "Hello, this is the shop. We are open every day of the week. How can I help you?"
    lookup = call(0, "call_1", name="order_status", arguments='{"order_number": "1042"}')
    with scripted_cascade() as (model, upstream), serve(model) as served:
        upstream.scripts = [words(greeting), [lookup, delta("tool_calls")], words("On Friday.")]
        async with bridge(served) as port, dial(port) as phone:
            await phone.start()
            await phone.play(1200)
            await phone.say(question)
            await phone.receive_until(lambda: phone.clears)
            await phone.say(PAUSE)
            await phone.play(300)
        after_tool = upstream.requests[-1]
    *_, cut, asked, _, result = (each["content"] for each in after_tool["messages"])
    assert cut and greeting.startswith(cut) and "open" not in cut
    assert "capital" in asked and "Friday" in result
