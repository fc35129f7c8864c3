"""How urgent a stream's steps are."""

import time

import pytest

from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.models.qwen3_tts.pacing import Pacing

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.tts]


def test_a_request_is_due_at_once_and_then_by_its_listeners_audio():
    pacing = Pacing(Ticket.issue(Priority.BACKGROUND, 100), 1)
    assert pacing.ticket.deadline_s <= time.monotonic()
    pacing.record(1, 300)
    assert pacing.ticket.deadline_s == pytest.approx(time.monotonic() + 100, abs=10)


@pytest.mark.parametrize("lead_s", [-100, 100])
def test_a_sessions_phrase_is_due_when_its_listener_needs_it(lead_s):
    ticket = Ticket.issue(Priority.SESSION, lead_s)
    pacing = Pacing(ticket, 1)
    assert pacing.ticket == ticket
    pacing.record(1, 0.08)
    assert pacing.ticket.deadline_s == pytest.approx(time.monotonic() + max(lead_s, 0), abs=10)
