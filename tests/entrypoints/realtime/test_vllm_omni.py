"""What vllm-omni 0.30's clients and benchmarks read from a `duplex=1` session."""

from contextlib import AsyncExitStack

import pytest

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.core import outputs
from omni_duplex.core.model import Capabilities
from tests.support.realtime import close_code, duplex_client, of_type, raw_client, sdk_client
from tests.support.scripted import REPLY, ScriptedModel, tone
from tests.support.server import serve

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

SPEECH_SECOND = encode_pcm(tone(1, 16_000), "pcm16")
QUIET_SECOND = bytes(32_000)
BARGE_IN = {"overlap_policy": "barge_in_on_speech", "turn_detection": {"type": "server_vad"}}


@pytest.fixture
def native(model):
    model.capabilities = Capabilities(decides_to_listen=True)
    return model


def text_stage(done):
    return done["vllm_omni"]["stage_metrics"]["0"]


async def test_listening_is_marked_as_the_models_own_decision(scripted, native):
    async with duplex_client(scripted) as client:
        await client.append(QUIET_SECOND)
        listen = await client.next("response.listen")
    assert listen["response"] == {"status": "listening", "metadata": {"model_listen": True}}
    assert "response_id" not in listen


async def test_speech_cancels_a_response_under_barge_in_on_speech(scripted, native):
    native.may_finish.clear()
    async with duplex_client(scripted, **BARGE_IN) as client:
        assert client.log[-1]["session"]["overlap_policy"] == "barge_in_on_speech"
        await client.say("Hello")
        await client.until("response.output_audio.delta")
        await client.append(SPEECH_SECOND)
        done = await client.next("response.done")
        assert done["response"]["status_details"]["reason"] == "turn_detected"
        session = await client.update(turn_detection={"interrupt_response": False})
        assert session["overlap_policy"] == "listen_only"


@pytest.mark.parametrize("detection", [None, {"interrupt_response": False}])
async def test_barge_in_is_refused_where_nothing_would_interrupt(scripted, native, detection):
    async with raw_client(scripted, "duplex=1&autostart=0") as client:
        await client.send("session.update", session=BARGE_IN | {"turn_detection": detection})
        error = await client.error()
    assert error["param"] == "session.overlap_policy"
    assert "needs turn_detection" in error["message"]


@pytest.mark.parametrize("extra_body", [{"return_stage_metrics": True}, {}])
async def test_a_response_reports_its_tokens_and_their_times(scripted, extra_body):
    async with duplex_client(scripted, extra_body=extra_body) as client:
        await client.say("Hello", metadata={"mine": "kept"})
        done = await client.next("response.done")
    stage = text_stage(done)
    assert (stage["num_tokens_in"], stage["num_tokens_out"]) == (1, 5)
    assert min(stage["vllm_ttft_ms"], stage["vllm_tpot_ms"]) > 0
    assert done["response"]["metadata"] == {"mine": "kept"}


async def test_a_turn_that_the_model_takes_is_timed_by_its_first_unit(scripted, native):
    async with duplex_client(scripted) as client:
        for output in [
            outputs.Started("resp_1"),
            outputs.Text("resp_1", "One"),
            outputs.UnitEnded(0, False, "One", False, latency_s=0.125),
            outputs.Text("resp_1", " two."),
            outputs.UnitEnded(1, False, " two.", False, latency_s=0.5),
            outputs.Ended("resp_1", output_tokens=3),
        ]:
            scripted.loop.call_soon_threadsafe(native.opened[-1].inject, output)
        stage = text_stage(await client.next("response.done"))
    assert (stage["vllm_ttft_ms"], stage["num_tokens_out"]) == (125, 3)


async def test_what_was_not_measured_is_left_out(scripted, model):
    model.reply = "Yes."
    async with duplex_client(scripted) as client:
        await client.say("Hello")
        single = text_stage(await client.next("response.done"))
        model.may_finish.clear()
        await client.say("Again")
        await client.until("response.output_audio.delta")
        await client.send("response.cancel")
        cancelled = text_stage(await client.next("response.done"))
    assert set(single) == {"final_output_type", "num_tokens_in", "num_tokens_out", "vllm_ttft_ms"}
    assert set(cancelled) == {"final_output_type", "vllm_ttft_ms"}


async def test_other_dialects_get_no_stage_metrics(scripted):
    async with sdk_client(scripted) as client:
        await client.say("Hello")
        (done,) = of_type(await client.until("response.done"), "response.done")
    assert "vllm_omni" not in done


async def test_languages_does_what_language_does_and_the_later_one_counts(scripted, model):
    async with sdk_client(scripted) as client:
        for transcription, applied in [
            ({"languages": ["de"]}, "de"),
            ({"prompt": "Oslo"}, "de"),
            ({"language": "fr"}, "fr"),
            ({"languages": ["nl"]}, "nl"),
            ({"languages": ["nl", "en"]}, "nl,en"),
        ]:
            audio = {"input": {"transcription": transcription}}
            session = await client.update(type="realtime", audio=audio)
            assert model.opened[-1].settings.transcription.language == applied
            assert transcription.items() <= session["audio"]["input"]["transcription"].items()


@pytest.fixture
async def resume(scripted):
    """Opens a session, as `resume.first`. `resume(token)` gives a new socket and its answer."""
    async with AsyncExitStack() as sockets:
        first = await sockets.enter_async_context(raw_client(scripted, "duplex=1"))
        session_id = (await first.next("session.created"))["session"]["id"]
        latest = first

        async def resume(token, query="duplex=1&autostart=0"):
            nonlocal latest
            client = await sockets.enter_async_context(raw_client(scripted, query))
            fields = {"session_id": session_id, "last_received_server_event_seq": 1}
            await client.send("session.resume", resume_token=token, **fields)
            if (answer := await client.receive())["type"] == "session.resumed":
                latest = client
            return client, answer

        resume.first = first
        yield resume
        if latest.socket.close_code is None:
            await latest.send("session.close")
            await latest.next("session.closed")


async def test_a_socket_that_is_taken_over_is_told_and_closed(resume):
    old, greeting = resume.first, resume.first.log[0]
    session_id = greeting["session"]["id"]
    for generation in 1, 2:
        assert greeting["attachment_generation"] == generation
        new, greeting = await resume(greeting["resume_token"])
        replaced = await old.next("session.replaced")
        assert replaced["session_id"] == session_id
        assert replaced["attachment_generation"] == generation
        assert (await close_code(old), old.socket.close_reason) == (1000, "session_replaced")
        old = new
    await new.send("session.heartbeat")
    assert (await new.receive())["server_event_seq"] == 2


async def test_a_token_lasts_until_a_later_one_is_used(resume):
    first = resume.first.log[0]["resume_token"]
    issued = [(await resume(first))[1]["resume_token"] for _ in range(3)]
    assert len({first, *issued}) == 4
    assert (await resume(issued[0]))[1]["error"]["code"] == "invalid_resume_token"
    assert (await resume(issued[-1]))[1]["attachment_generation"] == 5
    for query in "duplex=1&autostart=0", "duplex=1&resume=1":
        assert (await resume(first, query))[1]["error"]["code"] == "invalid_resume_token"


@pytest.mark.parametrize(
    ("query", "code"),
    [("autostart=0", "invalid_resume_token"), ("resume=1", "session_resume_expired")],
)
async def test_an_ended_session_has_its_own_code_under_resume_1(resume, query, code):
    await resume.first.send("session.close")
    await close_code(resume.first)
    _, answer = await resume(resume.first.log[0]["resume_token"], f"duplex=1&{query}")
    assert answer["error"]["code"] == code


async def test_a_response_opens_in_vllm_omnis_order_and_marks_its_words(scripted):
    async with duplex_client(scripted) as client:
        await client.say("Hello")
        await client.until("response.created")
        events = await client.until("response.done")
    assert [event["type"] for event in events[:5]] == [
        "conversation.item.added",
        "conversation.item.created",
        "response.output_item.added",
        "response.content_part.added",
        "response.speak",
    ]
    assert len(of_type(events, "response.speak")) == 1
    assert events[0]["item"]["id"] == f"item_{events[-1]['response']['id']}"
    deltas = of_type(events, "response.output_audio.delta")
    marks = [mark for delta in deltas for mark in delta["metadata"]["audio_text_marks"]]
    assert [mark["audio_end_ms"] for mark in marks] == [100, 200, 300, 400, 500]
    heard = [REPLY[: mark["text_chars"]].split() for mark in marks]
    assert heard == [REPLY.split()[:count] for count in range(1, 6)]


@pytest.mark.parametrize(
    ("own", "max_sessions", "level", "barges_in"),
    [
        ({}, 1, "turn_based_duplex", True),
        ({"decides_to_listen": True}, 2, "model_native_duplex", True),
        ({"decides_to_listen": True, "speaks_continuously": True}, 2, "model_native_duplex", False),
    ],
)
async def test_capabilities_have_vllm_omnis_names_too(own, max_sessions, level, barges_in):
    with serve(ScriptedModel(max_sessions=max_sessions, **own)) as served:
        async with duplex_client(served) as client:
            can = client.log[0]["session"]["capabilities"]
    assert (can["implementation_level"], can["supports_barge_in"]) == (level, barges_in)
    assert can["supports_multi_session"] is (max_sessions > 1)
    assert can["supports_multi_session_same_replica"] is (max_sessions > 1)
    assert can["session_admission_mode"] == "engine_managed"
