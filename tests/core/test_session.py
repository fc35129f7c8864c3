"""Races between the client and the model, which sockets cannot stage on demand."""

from unittest.mock import create_autospec

import numpy as np
import pytest

from omni_duplex.core import events, outputs
from omni_duplex.core.errors import Refused
from omni_duplex.core.items import MAX_ITEMS, History, Message
from omni_duplex.core.model import Conversation, Heard
from omni_duplex.core.outputs import Ending
from omni_duplex.core.pcm import silence
from omni_duplex.core.session import Session
from omni_duplex.core.settings import Settings, TurnDetection

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


@pytest.fixture
def conversation():
    conversation = create_autospec(Conversation, instance=True)
    conversation.rate_hz, conversation.is_duplex = 16_000, False
    return conversation


@pytest.fixture
def session(conversation):
    return Session(conversation, Settings(), max_input_s=20)


def kinds(told):
    return [type(event).__name__ for event in told]


def speak(session, *phrases):
    """A response of one second per phrase. Returns its id and its item's."""
    response_id = session.create_response()[0].response.id
    for phrase in phrases:
        session.observe(outputs.Text(response_id, phrase, 24_000))
        (delta,) = session.observe(outputs.Audio(response_id, silence(24_000)))
    return response_id, delta.place.item_id


def test_a_detected_turn_commits_exactly_its_audio_and_asks_for_a_response(session, conversation):
    ramp = np.arange(48_000, dtype=np.float32)
    for piece in np.split(ramp, 6):
        session.append_audio(Heard(piece))
    told = session.observe(outputs.SpeechBegan(4_000, 10_000))
    told += session.observe(outputs.SpeechEnded(36_000))
    assert kinds(told) == [
        "SpeechStarted", "SpeechStopped", "InputCommitted", "ItemAdded", "ResponseCreated"
    ]  # fmt: skip
    assert (told[0].audio_start_ms, told[1].audio_end_ms) == (250, 2250)
    item_id, start, end = conversation.commit.call_args.args
    samples = np.concatenate([call.args[0].samples for call in conversation.hear.call_args_list])
    samples = samples[start:end]
    assert item_id == told[0].item_id == told[3].item.id
    np.testing.assert_array_equal(samples, ramp[4_000:36_000])
    assert session.buffered_input_samples == 12_000


def test_boundaries_of_audio_that_the_client_already_committed_are_dropped(session):
    session.append_audio(Heard(silence(32_000)))
    session.commit_audio()
    session.create_response()
    assert session.observe(outputs.SpeechBegan(0, 8_000)) == []
    assert session.observe(outputs.SpeechEnded(30_000)) == []
    assert session.is_responding


def test_barge_in_ends_the_response_once_and_drops_its_late_output(session, conversation):
    response_id, _ = speak(session, "Hello there.")
    session.append_audio(Heard(silence(16_000)))
    told = session.observe(outputs.SpeechBegan(0, 4_000))
    assert kinds(told) == ["SpeechStarted", "OutputDone", "ResponseDone"]
    assert told[-1].outcome.ending is Ending.TURN_DETECTED
    conversation.cancel.assert_called_once_with(response_id)
    assert session.observe(outputs.Audio(response_id, silence(10))) == []
    assert session.observe(outputs.Ended(response_id)) == []


@pytest.mark.parametrize("is_named", [False, True])
def test_cancels_that_cross_a_barge_in_are_taken_until_the_next_response(session, is_named):
    response_id, _ = speak(session, "Hello there.")
    session.append_audio(Heard(silence(16_000)))
    session.observe(outputs.SpeechBegan(0, 4_000))
    for _ in range(2):  # as LiveKit sends them
        assert session.cancel_response(response_id if is_named else None) == []
    with pytest.raises(Refused, match="no such response"):
        session.cancel_response("another")
    session.create_response()
    assert kinds(session.cancel_response()) == ["ResponseDone"]
    with pytest.raises(Refused, match="no such response"):
        session.cancel_response()


def test_a_cancel_that_crosses_a_barge_in_spares_an_out_of_band_response(session):
    aside = session.create_response(out_of_band=True)[0].response.id
    speak(session, "Hello there.")
    session.append_audio(Heard(silence(16_000)))
    session.observe(outputs.SpeechBegan(0, 4_000))
    assert session.cancel_response() == []
    assert kinds(session.cancel_response(aside)) == ["ResponseDone"]


def test_a_turn_that_did_not_interrupt_is_answered_after_the_response(conversation):
    session = Session(
        conversation, Settings(turn_detection=TurnDetection(interrupt_response=False))
    )
    response_id, _ = speak(session, "Hello.")
    session.append_audio(Heard(silence(16_000)))
    session.observe(outputs.SpeechBegan(0, 4_000))
    assert "ResponseCreated" not in kinds(session.observe(outputs.SpeechEnded(16_000)))
    assert kinds(session.observe(outputs.Ended(response_id)))[-2:] == [
        "ResponseDone",
        "ResponseCreated",
    ]


def test_a_start_of_the_models_own_gives_way_to_a_requested_response(session, conversation):
    session.create_response()
    assert session.observe(outputs.Started("own")) == []
    assert session.observe(outputs.Text("own", "lost")) == []
    conversation.cancel.assert_called_once_with("own")


@pytest.mark.parametrize(
    ("phrases", "end_ms", "heard"),
    [
        (["One two. ", "Three four five six."], 0, ""),
        (["One two. ", "Three four five six."], 1000, "One two. "),
        (["One two. ", "Three four five six."], 1600, "One two. Three four"),
        (["One two. ", "Three four five six."], 2000, "One two. Three four five six."),
        (["今天天气很好"], 500, "今天天"),
    ],
)
def test_truncation_keeps_what_was_heard(session, conversation, phrases, end_ms, heard):
    response_id, item_id = speak(session, *phrases)
    session.observe(outputs.Ended(response_id))
    assert session.truncate_item(item_id, end_ms) == []
    session.create_response()
    assert [item.text for item in conversation.respond.call_args.args[0].items] == [heard]


def test_truncating_an_item_that_is_still_spoken_cancels_it(session):
    _, item_id = speak(session, "One two.", " Three.")
    assert isinstance(session.truncate_item(item_id, 1000)[-1], events.ResponseDone)
    item = session.retrieve_item(item_id)
    assert (item.text, item.status) == ("One two.", "incomplete")


def test_a_refusal_by_the_model_changes_nothing(session, conversation):
    session.append_audio(Heard(silence(100)))
    for method in (conversation.hear, conversation.commit, conversation.tell, conversation.respond):
        method.side_effect = Refused("busy", "Busy.")
    for command in (
        lambda: session.append_audio(Heard(silence(5))),
        session.commit_audio,
        lambda: session.create_item(Message("a", "user", "Hi")),
        session.create_response,
    ):
        with pytest.raises(Refused, match="Busy"):
            command()
    assert (session.buffered_input_samples, session.is_responding) == (100, False)
    with pytest.raises(Refused, match="no item"):
        session.retrieve_item("a")


def test_scanned_silence_is_dropped_and_unscanned_input_is_bounded(session):
    for second in range(1, 100):
        session.append_audio(Heard(silence(16_000)))
        session.observe(outputs.Scanned(16_000 * second))
    assert session.buffered_input_samples == 160_000
    with pytest.raises(Refused, match="at most 20 s"):
        session.append_audio(Heard(silence(11 * 16_000)))


def test_a_full_history_forgets_its_oldest_items_but_never_the_new_one():
    history = History()
    for index in range(MAX_ITEMS + 1):
        history.insert(Message(str(index), "user", "Hi"))
    history.insert(Message("first", "system", "Hi"), "root")
    ids = [item.id for item in history.snapshot()]
    assert (ids[:2], len(ids)) == (["first", "2"], MAX_ITEMS)


def test_the_id_of_an_item_that_is_being_written_cannot_be_taken(session):
    _, item_id = speak(session, "One two.")
    session.delete_item(item_id)
    with pytest.raises(Refused, match="still writing"):
        session.create_item(Message(item_id, "user", "Hi"))
