"""The Talk tab keeps its messages and transcript, and shows only what happened."""

import re

import pytest

from omni_duplex.core.errors import Refused
from omni_duplex.core.outputs import Ended
from tests.entrypoints.playground.visit import (
    OBSTACLES,
    expect,
    frozen,
    serve_one_user,
    turned_away,
)
from tests.support.scripted import REPLY, ScriptedModel
from tests.support.server import serve

pytestmark = [pytest.mark.full_model, pytest.mark.cpu]

LONG_REPLY = " ".join(f"w{index}" for index in range(600))  # plays for a minute


def message(user):
    return user.page.get_by_label("Message")


def words(user):
    return user.page.locator("#transcript .words")


def state(user):
    return user.page.locator("#state")


def send(user, text):
    message(user).fill(text)
    user.press("Send")


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_message_and_transcript_stay_when_turned_away(swap_in, obstacle):
    with serve_one_user() as served:
        user = swap_in(served)
        user.enter_key("key")
        send(user, "First.")
        expect(words(user)).to_have_text(["First.", REPLY])
        user.press("Hang up")
        with turned_away(user, served, obstacle):
            message(user).fill("Second.")
            for button in "Send", "Start talking":
                user.press(button)
                expect(state(user)).to_have_text("Not connected")
                expect(user.notice).to_contain_text(OBSTACLES[obstacle])
                expect(message(user)).to_have_value("Second.")
                expect(words(user)).to_have_text(["First.", REPLY])
        user.press("Send")
        expect(words(user)).to_have_text(["First.", REPLY, "Second.", REPLY])
        expect(user.page.locator("#transcript li").nth(2)).to_contain_text("A new call")
        expect(message(user)).to_have_value("")
        expect(user.notice).to_be_hidden()


def test_a_refused_message_goes_back_into_its_box(swap_in):
    def refuse(item):
        raise Refused("context_length_exceeded", "The text is too long.")

    model = ScriptedModel()
    with serve(model) as served:
        user = swap_in(served)
        user.press("Start talking")
        expect(state(user)).to_have_text("Listening")
        model.opened[0].tell = refuse
        send(user, "A long story.")
        expect(user.notice).to_contain_text("too long")
        expect(message(user)).to_have_value("A long story.")
        expect(words(user)).to_have_count(0)
        assert not model.opened[0].requests


def test_messages_typed_while_connecting_are_all_answered(swap_in):
    model = ScriptedModel()
    with serve(model) as served:
        user = swap_in(served)
        with frozen(served):
            send(user, "First.")
            send(user, "Second.")
            expect(words(user)).to_have_text(["First.", "Second."])
        expect(words(user)).to_have_text(["First.", "Second.", REPLY])
        [request] = model.opened[0].requests
        assert [item.text for item in request.items] == ["First.", "Second."]


def test_the_transcript_outlives_a_change_of_tab(swap_in):
    with serve(ScriptedModel()) as served:
        user = swap_in(served)
        send(user, "First.")
        expect(words(user)).to_have_text(["First.", REPLY])
        user.open_tab("Speak text")
        user.open_tab("Talk")
        send(user, "Second.")
        expect(words(user)).to_have_text(["First.", REPLY, "Second.", REPLY])


def test_a_double_click_on_hang_up_only_hangs_up(swap_in):
    with serve(ScriptedModel()) as served:
        user = swap_in(served)
        send(user, "First.")
        expect(words(user)).to_have_text(["First.", REPLY])
        user.page.get_by_role("button", name="Hang up").dblclick()
        expect(state(user)).to_have_text("Not connected")
        expect(words(user)).to_have_text(["First.", REPLY])


def test_camera_and_microphone_join_a_typed_call(swap_in):
    model = ScriptedModel(sees_frames=True)
    with serve(model) as served:
        user = swap_in(served)
        send(user, "First.")
        expect(words(user)).to_have_text(["First.", REPLY])
        [conversation] = model.opened
        user.page.get_by_label("camera frame").check()
        user.wait_until(lambda: any(heard.frames for heard in conversation.heard))
        user.press("Add microphone")
        expect(state(user)).to_have_text("Listening")
        # The microphone's chunks are shorter than the silence that carried the frames.
        user.wait_until(
            lambda: any(heard.frames and len(heard.samples) < 1000 for heard in conversation.heard)
        )
        assert len(model.opened) == 1


@pytest.mark.parametrize("ending", ["hang up", "change of tab", "server failure"])
def test_speech_that_was_not_played_is_struck_out(swap_in, ending):
    model = ScriptedModel()
    model.reply = LONG_REPLY
    with serve(model) as served:
        user = swap_in(served)
        send(user, "Count.")
        expect(words(user).last).to_have_text(LONG_REPLY)
        user.page.wait_for_timeout(1000)
        if ending == "hang up":
            user.press("Hang up")
        elif ending == "change of tab":
            user.open_tab("Speak text")
        else:
            model.healthy = False
            expect(user.notice).to_contain_text("The session failed")
        struck = user.page.locator("#transcript del")
        expect(struck).to_contain_text("w599")
        expect(struck).not_to_contain_text("w0")
        expect(words(user).last).to_have_text(LONG_REPLY)


@pytest.mark.parametrize("has_microphone", [True, False])
def test_a_frozen_server_is_reported_until_it_answers(swap_in, has_microphone):
    with serve(ScriptedModel()) as served:
        user = swap_in(served, has_clock=True)
        usual = "Listening" if has_microphone else "Connected, microphone off"
        if has_microphone:
            user.press("Start talking")
        else:
            send(user, "First.")
            expect(words(user)).to_have_count(2)
        expect(state(user)).to_have_text(usual)
        with frozen(served):
            user.page.clock.run_for(60_000)
            expect(state(user)).to_contain_text("not answering")
            expect(user.notice).to_contain_text("not answering")
        expect(state(user)).to_have_text(usual)
        expect(user.notice).to_be_hidden()


def test_a_server_that_is_frozen_before_the_call_is_reported(swap_in):
    with serve(ScriptedModel()) as served:
        user = swap_in(served, has_clock=True)
        with frozen(served):
            send(user, "First.")
            user.page.clock.run_for(60_000)
            expect(user.notice).to_contain_text("not answering")
            expect(message(user)).to_have_value("First.")


@pytest.mark.parametrize("leaving", ["hang up", "another page"])
def test_leaving_closes_the_session(swap_in, leaving):
    model = ScriptedModel()
    with serve(model) as served:
        user = swap_in(served)
        user.press("Start talking")
        expect(state(user)).to_have_text("Listening")
        if leaving == "hang up":
            user.press("Hang up")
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
        user.wait_until(lambda: re.search('reason="client_close', served.http.get("/metrics").text))
        assert not model.open_conversations


def test_the_opening_hint_goes_when_the_call_starts(swap_in):
    with serve(ScriptedModel()) as served:
        user = swap_in(served)
        hint = user.page.get_by_text("Press Start talking")
        expect(hint).to_be_visible()
        user.press("Start talking")
        expect(state(user)).to_have_text("Listening")
        expect(hint).to_be_hidden()


def test_an_empty_reply_is_shown(swap_in):
    model = ScriptedModel()
    with serve(model) as served:
        user = swap_in(served)
        user.press("Start talking")
        expect(state(user)).to_have_text("Listening")
        [conversation] = model.opened
        conversation.respond = lambda request: conversation.inject(Ended(request.response_id))
        send(user, "Anything?")
        expect(words(user)).to_have_text(["Anything?", "(no words)"])
