"""The Speak text tab says what its box shows, and keeps what it has not said."""

import asyncio
import re
import threading

import pytest

from omni_duplex.core.errors import Exhausted, Refused
from omni_duplex.entrypoints.limits import Limits
from tests.entrypoints.playground.visit import (
    OBSTACLES,
    frozen,
    serve_one_user,
    turned_away,
)
from tests.support.browser import expect
from tests.support.scripted import ScriptedModel
from tests.support.server import serve

pytestmark = [pytest.mark.full_model, pytest.mark.cpu]

LONG_SENTENCE = "On " + "a " * 240 + "end."  # plays for 24 s


@pytest.fixture
def speak(visit):
    def open_tab(served, **options):
        user = visit(served, has_clock=True, **options)
        user.open_tab("Speak text")
        return user

    return open_tab


@pytest.fixture
def user(speak):
    with serve(ScriptedModel()) as served:
        yield speak(served)


def box(user):
    return user.page.locator("#text")


def units(user):
    return user.page.locator("#units .words")


def marked(user, state):
    return user.page.locator(f"#marks .{state}")


def type_and_send(user, text):
    """Types, and waits until the last whole word has gone to the server."""
    box(user).press_sequentially(text)
    word = text.rsplit(" ", 1)[0].split()[-1]
    user.wait_until(lambda: any(word in event.get("text", "") for event in user.sent))


@pytest.mark.parametrize(
    ("text", "pause_ms"),
    [("Hello there.", 2000), ('She said "Go!"', 2000), ("你好。", 2000), ("Hello there", 9000)],
)
def test_text_is_spoken_when_the_typing_pauses(user, text, pause_ms):
    box(user).fill(text)
    if " " in text:  # skipping time while the page connects would use up its patience
        user.wait_for(user.sent, "input.text")
    user.page.clock.run_for(pause_ms)
    expect(units(user)).to_have_text([text])
    expect(marked(user, "spoken")).to_have_text([text])


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_text_typed_while_turned_away_is_spoken_afterwards(speak, obstacle):
    sentences = ["One is here.", "Two is here.", "Three is here."]
    with serve_one_user() as served:
        user = speak(served)
        user.enter_key("key")
        with turned_away(user, served, obstacle):
            box(user).press_sequentially(" ".join(sentences), delay=10)
            expect(user.notice).to_contain_text(OBSTACLES[obstacle])
            box(user).press("Enter")
            expect(box(user)).to_have_value(" ".join(sentences))
        box(user).press("Enter")
        expect(units(user)).to_have_text(sentences)
        expect(box(user)).to_have_value("")
        expect(user.notice).to_be_hidden()


class Refusing(ScriptedModel):
    """Raises `fault` for a unit with the word "Two"."""

    fault = None

    def speak(self, request, ticket):
        if self.fault and "Two" in request.text.text:
            raise self.fault
        return super().speak(request, ticket)


@pytest.mark.parametrize("fault", [Exhausted("Full."), RuntimeError()], ids=["full", "failing"])
def test_units_that_the_model_had_no_means_for_are_spoken_afterwards(speak, fault):
    model = Refusing()
    model.fault = fault
    with serve(model) as served:
        user = speak(served)
        box(user).fill("One is here. Two is here. Three is here.")
        box(user).press("Enter")
        expect(user.notice).to_be_visible()
        expect(box(user)).to_have_value(re.compile("Two is here. Three is here.$"))
        model.fault = None
        box(user).press("Enter")
        expect(units(user)).to_have_text(["One is here.", "Two is here.", "Three is here."])
        expect(user.notice).to_be_hidden()


def test_a_unit_that_the_model_refuses_is_marked_and_passed(speak):
    model = Refusing()
    model.fault = Refused("invalid_value", "This voice cannot read that.")
    with serve(model) as served:
        user = speak(served)
        box(user).fill("One is here. Two is here. Three is here. ")
        expect(marked(user, "spoken")).to_have_text(["One is here.", "Three is here."])
        expect(marked(user, "failed")).to_have_text(["Two is here."])
        expect(user.notice).to_contain_text("cannot read that")


def stop(user):
    user.press("Stop")


def change_tab(user):
    user.open_tab("Talk")
    user.open_tab("Speak text")


def paste_over(user):
    box(user).fill("Kindly ")


def backspace(user):
    for _ in "not ":
        box(user).press("Backspace")


def insert(user):
    box(user).press("Home")
    user.page.keyboard.type("Oh ")


@pytest.mark.parametrize(
    ("step", "shown"),
    [
        (stop, "Please do not open the door."),
        (change_tab, "Please do not open the door."),
        (paste_over, "Kindly open the door."),
        (backspace, "Please do open the door."),
        (insert, "Oh Please do not open the door."),
    ],
)
def test_what_the_box_shows_is_spoken(user, step, shown):
    type_and_send(user, "Please do not ")
    step(user)
    box(user).press("End")
    box(user).press_sequentially("open the door")
    expect(box(user)).to_have_value(shown.removesuffix("."))
    box(user).press_sequentially(".\n")
    expect(units(user)).to_have_text([shown])


def test_words_are_marked_and_only_an_edited_unit_is_spoken_again(user):
    type_and_send(user, "One two. Three four. Five si")
    expect(marked(user, "spoken")).to_have_text(["One two.", "Three four."])
    expect(marked(user, "sent")).to_have_text(["Five"])
    for _ in "four. Five si":
        box(user).press("Backspace")
    expect(marked(user, "spoken")).to_have_text(["One two."])
    box(user).press_sequentially("more.\n")
    expect(units(user)).to_have_text(["One two.", "Three four.", "Three more."])


def test_an_edit_spares_the_unit_that_is_being_made(speak):
    may_go_on = threading.Event()

    class Pausing(ScriptedModel):
        async def speak(self, request, ticket):
            async for chunk in super().speak(request, ticket):
                yield chunk
                await asyncio.to_thread(may_go_on.wait, 120)

    with serve(Pausing()) as served:
        user = speak(served)
        type_and_send(user, "One two. Please do not ")
        expect(units(user)).to_have_text(["One two."])
        backspace(user)
        box(user).press_sequentially("go.\n")
        may_go_on.set()
        expect(units(user)).to_have_text(["One two.", "Please do go."])


def test_stop_gives_back_what_was_not_played(user):
    box(user).fill(f"First. {LONG_SENTENCE} Last.")
    box(user).press("Enter")
    expect(units(user)).to_have_count(3)
    expect(user.page.locator("#units .playing")).to_contain_text(LONG_SENTENCE)
    user.press("Stop")
    expect(box(user)).to_have_value(f"{LONG_SENTENCE} Last.")
    expect(user.page.locator("#units li")).to_contain_text(["First.", "stopped", "not played"])
    expect(user.page.locator("#units del")).to_have_text(["Last."])


def test_the_example_can_be_stopped_and_written_over(user):
    user.press("Type an example")
    expect(units(user).first).to_contain_text("a word at a time")
    user.press("Stop")
    box(user).fill("Again.")
    box(user).press("Enter")
    expect(units(user).last).to_have_text("Again.")
    expect(user.notice).to_be_hidden()


@pytest.mark.parametrize(
    ("choice", "spoken"),
    [
        ("Clause", ["Well,", "first this.", "Then,", "that."]),
        ("Whole text", ["Well, first this. Then, that."]),
    ],
)
def test_speak_after_each_applies_in_mid_text(user, choice, spoken):
    type_and_send(user, "Well, first ")
    user.page.get_by_label("Speak after each").select_option(label=choice)
    box(user).press("End")
    box(user).press_sequentially("this. Then, that.\n")
    expect(units(user)).to_have_text(spoken)


def test_a_voice_applies_in_mid_text(user):
    type_and_send(user, "Please do not ")
    user.page.locator("#voice").select_option("bright")
    box(user).press("End")
    box(user).press_sequentially("go.\n")
    expect(units(user)).to_have_text(["Please do not go."])
    assert [event["voice"] for event in user.sent if "voice" in event][-1] == "bright"


def test_a_stream_that_the_server_closed_as_idle_loses_nothing(speak):
    with serve(ScriptedModel(), Limits(speech_idle_timeout_s=1)) as served:
        user = speak(served)
        box(user).fill("Please do not ")
        user.wait_for(user.received, "error")
        box(user).press_sequentially("go.\n")
        expect(units(user)).to_have_text(["Please do not go."])
        expect(user.notice).to_be_hidden()


@pytest.mark.parametrize(
    ("text", "reason"), [("word " * 40, "more text than the server takes"), ("?!", "no words")]
)
def test_text_that_cannot_be_spoken_stays_in_the_box(speak, text, reason):
    with serve(ScriptedModel(), Limits(max_speech_text_characters=100)) as served:
        user = speak(served)
        box(user).fill(text)
        box(user).press("Enter")
        expect(user.notice).to_contain_text(reason)
        expect(box(user)).to_have_value(text)


def test_a_frozen_server_is_reported_and_the_text_is_spoken_after_it(speak):
    with serve(ScriptedModel()) as served:
        user = speak(served)
        type_and_send(user, "Please do not ")
        with frozen(served):
            box(user).press_sequentially("go.\n")
            user.page.clock.run_for(60_000)
            expect(user.notice).to_contain_text("not answering")
        expect(units(user)).to_have_text(["Please do not go."])
        expect(user.notice).to_be_hidden()
