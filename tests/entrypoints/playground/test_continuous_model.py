"""The page with the tiny PersonaPlex, which has no turns and reads nothing aloud."""

from contextlib import closing

import pytest

from tests.entrypoints.playground.visit import TRANSPORTS
from tests.support.browser import expect
from tests.support.moshi import load_tiny
from tests.support.realtime import of_type
from tests.support.server import serve
from tests.support.whisper import recording

pytestmark = [pytest.mark.full_model, pytest.mark.cpu]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_it_speaks_on_through_the_users_speech(visit, transport):
    with closing(load_tiny("personaplex")) as model, serve(model) as served:
        user = visit(served, microphone=None)
        expect(user.page.locator("#voice")).to_have_value("NATF2")
        expect(user.message).to_be_hidden()
        expect(user.page.get_by_label("Taking turns")).to_be_hidden()
        user.page.get_by_label("Instructions").fill("You are a guide.")
        user.press("Start talking")
        expect(user.state).to_have_text("Speaking")
        user.say(recording("questions/capital.wav"), 16_000)
        user.wait_until(lambda: of_type(user.received, "input_audio_buffer.speech_stopped"))
        expect(user.page.locator("#transcript .model .words").first).not_to_be_empty()
        assert not of_type(user.sent, "conversation.item.truncate") + user.errors
        assert "warnings" not in user.received[0]["session"]
        expect(user.page.locator("#transcript")).not_to_contain_text("interrupted")
        user.press("Hang up")


def test_moshi_is_offered_no_instructions(visit):
    with closing(load_tiny("moshi")) as model, serve(model) as served:
        expect(visit(served).page.get_by_label("Instructions")).to_be_hidden()
