"""The turn rules on their own. tests/models/minicpmo/test_turn_rules.py runs them on the model."""

import pytest

from omni_duplex.core.settings import Duplex, ReadAloud, UserMessage
from omni_duplex.core.turns import Kind, Opening, Phase, TurnPolicy

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


def policy(opening=None, **options):
    return TurnPolicy(Duplex(model_decides=True, **options), opening)


def commit(turns, *kinds):
    for kind in kinds:
        turns.commit(kind)


def answer(turns):
    commit(turns, Kind.START, Kind.CONTENT, Kind.END_TURN, Kind.END_UNIT)


@pytest.mark.parametrize(
    ("opening", "expected"),
    [
        (UserMessage("Hello"), Opening.SAMPLE),
        (None, Opening.LISTEN),
        (UserMessage(""), Opening.LISTEN),
        (ReadAloud(" \n"), Opening.LISTEN),
    ],
)
def test_only_seeded_text_with_words_is_pending(opening, expected):
    assert policy(opening).begin_unit() is expected


def test_a_question_stays_pending_through_silence_until_it_is_answered():
    turns = policy()
    turns.begin_unit(has_speech=True)
    turns.commit(Kind.LISTEN)
    assert turns.begin_unit() is Opening.SAMPLE
    answer(turns)
    assert turns.begin_unit() is Opening.LISTEN


def test_speech_after_the_last_content_token_outlives_the_turn():
    turns = policy(UserMessage("Hello"))
    commit(turns, Kind.START, Kind.CONTENT, Kind.END_UNIT)
    turns.begin_unit(has_speech=True)
    commit(turns, Kind.START, Kind.END_TURN, Kind.END_UNIT)
    assert turns.begin_unit() is Opening.SAMPLE


def test_an_ordinary_seed_never_forces_speech():
    turns = policy(UserMessage("Stay silent until a red ball appears."))
    for _ in range(100):
        assert turns.begin_unit() is Opening.SAMPLE
        turns.commit(turns.admit(Kind.LISTEN))
    assert turns.phase is Phase.LISTENING


def test_forced_listening_delays_the_base_start_without_using_it_up():
    turns = policy(ReadAloud("Hello"), force_listen_count=2)
    openings = [turns.begin_unit(force_listen=hint) for hint in (False, False, True, False)]
    assert openings == [Opening.LISTEN] * 3 + [Opening.START]


@pytest.mark.parametrize("ending", ["completed", "cancelled"])
def test_the_base_start_fires_once(ending):
    turns = policy(ReadAloud("Hello"))
    assert turns.begin_unit() is Opening.START
    turns.commit(Kind.START)
    if ending == "cancelled":
        turns.withdraw()
    else:
        turns.commit(Kind.CONTENT)
    turns.commit(Kind.END_TURN)
    assert [turns.begin_unit(), turns.begin_unit(has_speech=True)] == [
        Opening.LISTEN,
        Opening.SAMPLE,
    ]


def test_content_consumes_pending_input_and_start_controls_do_not():
    turns = policy(UserMessage("Hello"))
    commit(turns, Kind.START, Kind.START, Kind.END_UNIT)
    assert turns.input_pending
    turns.commit(Kind.CONTENT)
    assert not turns.input_pending


def test_the_gate_opens_for_speech_a_frame_an_open_turn_or_when_it_is_off():
    assert policy().begin_unit() is Opening.LISTEN
    assert policy().begin_unit(has_speech=True) is Opening.SAMPLE
    assert policy(silence_gate=False).begin_unit() is Opening.SAMPLE
    turns = policy()
    assert [turns.begin_unit(has_frame=True), turns.begin_unit()] == [
        Opening.SAMPLE,
        Opening.LISTEN,
    ]
    commit(turns, Kind.START, Kind.CONTENT, Kind.END_UNIT)
    assert turns.begin_unit() is Opening.SAMPLE


def test_admitting_a_proposal_changes_nothing():
    turns = policy(UserMessage("Hello"))
    turns.commit(Kind.START)
    before = dict(vars(turns))
    admitted = [turns.admit(kind) for kind in (Kind.LISTEN, Kind.CONTENT, Kind.END_TURN)]
    assert admitted == [Kind.START, Kind.CONTENT, Kind.END_TURN]
    assert vars(turns) == before


def test_a_model_that_may_not_decide_speaks_only_on_request():
    turns = TurnPolicy(Duplex(), None)
    assert turns.begin_unit(has_speech=True) is Opening.LISTEN
    turns.request_start()
    assert turns.begin_unit() is Opening.START
