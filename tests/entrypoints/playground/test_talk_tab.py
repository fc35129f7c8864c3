"""The Talk tab keeps its messages and transcript, and shows only what happened."""

import re

import pytest

from omni_duplex.core.errors import Refused
from omni_duplex.core.outputs import Ended
from tests.entrypoints.playground.visit import (
    LONG_REPLY,
    OBSTACLES,
    TRANSPORTS,
    frozen,
    serve_one_user,
    turned_away,
)
from tests.support.browser import expect
from tests.support.scripted import REPLY, ScriptedModel
from tests.support.server import serve

pytestmark = [pytest.mark.full_model, pytest.mark.cpu]


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_message_and_transcript_stay_when_turned_away(visit, obstacle):
    with serve_one_user() as served:
        user = visit(served)
        user.enter_key("key")
        user.send("First.")
        expect(user.words).to_have_text(["First.", REPLY])
        user.press("Hang up")
        with turned_away(user, served, obstacle):
            user.message.fill("Second.")
            for button in "Send", "Start talking":
                user.press(button)
                expect(user.state).to_have_text("Not connected")
                expect(user.notice).to_contain_text(OBSTACLES[obstacle])
                expect(user.message).to_have_value("Second.")
                expect(user.words).to_have_text(["First.", REPLY])
        user.press("Send")
        expect(user.words).to_have_text(["First.", REPLY, "Second.", REPLY])
        expect(user.page.locator("#transcript li").nth(2)).to_contain_text("A new call")
        expect(user.message).to_have_value("")
        expect(user.notice).to_be_hidden()


def test_a_refused_message_goes_back_into_its_box(visit):
    def refuse(item):
        raise Refused("context_length_exceeded", "The text is too long.")

    model = ScriptedModel()
    with serve(model) as served:
        user = visit(served)
        user.press("Start talking")
        expect(user.state).to_have_text("Listening")
        model.opened[0].tell = refuse
        user.send("A long story.")
        expect(user.notice).to_contain_text("too long")
        expect(user.message).to_have_value("A long story.")
        expect(user.words).to_have_count(0)
        assert not model.opened[0].requests


def test_messages_typed_while_connecting_are_all_answered(visit):
    model = ScriptedModel()
    with serve(model) as served:
        user = visit(served)
        with frozen(served):
            user.send("First.")
            user.send("Second.")
            expect(user.words).to_have_text(["First.", "Second."])
        expect(user.words).to_have_text(["First.", "Second.", REPLY])
        [request] = model.opened[0].requests
        assert [item.text for item in request.items] == ["First.", "Second."]


def test_the_transcript_outlives_a_change_of_tab(visit):
    with serve(ScriptedModel()) as served:
        user = visit(served)
        user.send("First.")
        expect(user.words).to_have_text(["First.", REPLY])
        user.open_tab("Speak text")
        user.open_tab("Talk")
        user.send("Second.")
        expect(user.words).to_have_text(["First.", REPLY, "Second.", REPLY])


def test_a_double_click_on_hang_up_only_hangs_up(visit):
    with serve(ScriptedModel()) as served:
        user = visit(served)
        user.send("First.")
        expect(user.words).to_have_text(["First.", REPLY])
        user.page.get_by_role("button", name="Hang up").dblclick()
        expect(user.state).to_have_text("Not connected")
        expect(user.words).to_have_text(["First.", REPLY])


def test_camera_and_microphone_join_a_typed_call(visit):
    model = ScriptedModel(sees_frames=True)
    with serve(model) as served:
        user = visit(served)
        user.send("First.")
        expect(user.words).to_have_text(["First.", REPLY])
        [conversation] = model.opened
        user.page.get_by_label("camera frame").check()
        user.wait_until(lambda: any(heard.frames for heard in conversation.heard))
        user.press("Add microphone")
        expect(user.state).to_have_text("Listening")
        # The microphone's chunks are shorter than the silence that carried the frames.
        since = len(conversation.heard)
        user.wait_until(
            lambda: any(
                each.frames and len(each.samples) < 1000 for each in conversation.heard[since:]
            )
        )
        assert len(model.opened) == 1


@pytest.mark.parametrize("ending", ["hang up", "change of tab", "server failure"])
def test_speech_that_was_not_played_is_struck_out(visit, transport, ending):
    model = ScriptedModel()
    model.reply = LONG_REPLY
    with serve(model) as served:
        user = visit(served)
        user.send("Count.")
        expect(user.words.last).to_have_text(LONG_REPLY)
        user.page.wait_for_timeout(1000)
        if ending == "hang up":
            user.press("Hang up")
        elif ending == "change of tab":
            user.open_tab("Speak text")
        else:
            model.healthy = False
            expect(user.notice).to_contain_text("The session failed")
        struck = user.page.locator("#transcript del")
        if (transport, ending) == ("WebRTC", "server failure"):  # only the server knew
            expect(user.page.locator("#transcript")).to_contain_text("unknown how much was played")
            expect(struck).to_have_count(0)
        else:
            expect(struck).to_contain_text("w599")
            expect(struck).not_to_contain_text("w0")
        expect(user.words.last).to_have_text(LONG_REPLY)


@pytest.mark.parametrize("has_microphone", [True, False])
def test_a_frozen_server_is_reported_until_it_answers(visit, has_microphone):
    with serve(ScriptedModel()) as served:
        user = visit(served, has_clock=True)
        usual = "Listening" if has_microphone else "Connected, microphone off"
        if has_microphone:
            user.press("Start talking")
        else:
            user.send("First.")
            expect(user.words).to_have_count(2)
        expect(user.state).to_have_text(usual)
        with frozen(served):
            user.page.clock.run_for(60_000)
            expect(user.state).to_contain_text("not answering")
            expect(user.notice).to_contain_text("not answering")
        expect(user.state).to_have_text(usual)
        expect(user.notice).to_be_hidden()


def test_a_server_that_is_frozen_before_the_call_is_reported(visit):
    with serve(ScriptedModel()) as served:
        user = visit(served, has_clock=True)
        with frozen(served):
            user.send("First.")
            user.page.clock.run_for(60_000)
            expect(user.notice).to_contain_text("not answering")
            expect(user.message).to_have_value("First.")


@pytest.mark.parametrize("leaving", ["hang up", "another page"])
def test_leaving_closes_the_session(visit, transport, leaving):
    model = ScriptedModel()
    with serve(model) as served:
        user = visit(served)
        user.press("Start talking")
        expect(user.state).to_have_text("Listening")
        if leaving == "hang up":
            user.press("Hang up")
        elif transport == "WebRTC":
            user.page.reload()
        else:
            # A socket that merely closes may be resumed, so the page has to say it.
            user.page.evaluate(
                """const send = WebSocket.prototype.send;
                WebSocket.prototype.send = function (frame) {
                  send.call(this, frame);
                  sessionStorage.last = JSON.parse(frame).type;
                }; 0"""
            )
            user.page.reload()
            assert user.page.evaluate("sessionStorage.last") == "session.close"
        at_once = 'reason="(client_close|hung_up)'  # and not by a timeout
        user.wait_until(lambda: re.search(at_once, served.http.get("/metrics").text))
        assert not model.open_conversations


def test_the_opening_hint_goes_when_the_call_starts(visit):
    with serve(ScriptedModel()) as served:
        user = visit(served)
        hint = user.page.get_by_text("Press Start talking")
        expect(hint).to_be_visible()
        user.press("Start talking")
        expect(user.state).to_have_text("Listening")
        expect(hint).to_be_hidden()


def test_an_empty_reply_is_shown(visit):
    model = ScriptedModel()
    with serve(model) as served:
        user = visit(served)
        user.press("Start talking")
        expect(user.state).to_have_text("Listening")
        [conversation] = model.opened
        conversation.respond = lambda request: conversation.inject(Ended(request.response_id))
        user.send("Anything?")
        expect(user.words).to_have_text(["Anything?", "(no words)"])
