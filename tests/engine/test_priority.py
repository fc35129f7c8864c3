import asyncio
import threading

import pytest

from omni_duplex.core.priority import Priority, SessionTickets
from omni_duplex.engine.priority import BACKGROUND_SHARE, LINGER_S, BackgroundBudget, PriorityPolicy
from omni_duplex.engine.workers import Workers
from tests.support.priority import background, stop_the_clock, urgent

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


@pytest.fixture
def policy():
    return PriorityPolicy()


@pytest.fixture
def workers(policy):
    workers = Workers(1, "test", policy)
    yield workers
    workers.close()


def kinds_of_jobs(session, count, lead_s=1):
    tickets = [session.issue(lead_s) for _ in range(count)]
    return ["first" if each.priority is Priority.SESSION else "background" for each in tickets]


def test_a_session_goes_first_in_real_time_but_not_far_ahead_of_it(monkeypatch):
    clock, session = stop_the_clock(monkeypatch), SessionTickets()
    assert kinds_of_jobs(session, 600) == ["first"] * 31 + ["background"] * 569
    assert kinds_of_jobs(SessionTickets(), 1) == ["first"]
    for _ in range(100):
        clock.now_s += 1
        assert kinds_of_jobs(session, 2) == ["first"] * 2


def test_short_frames_count_for_their_length(monkeypatch):
    clock, session = stop_the_clock(monkeypatch), SessionTickets()
    for _ in range(10_000):
        clock.now_s += 0.08
        assert kinds_of_jobs(session, 1, lead_s=0.08) == ["first"]


def test_a_job_that_fails_leaves_no_session_busy(policy):
    with pytest.raises(ZeroDivisionError), policy.tracking(urgent()):
        _ = 1 / 0
    assert not policy.session_steps


def test_sessions_count_as_busy_between_two_steps_of_a_job(policy, monkeypatch):
    clock = stop_the_clock(monkeypatch)
    with policy.tracking(urgent()):
        pass
    clock.now_s += 0.9 * LINGER_S
    assert policy.sessions_are_busy
    clock.now_s += 0.2 * LINGER_S
    assert not policy.sessions_are_busy


def test_background_work_rests_in_proportion_but_only_while_sessions_are_busy(policy, monkeypatch):
    clock, budget = stop_the_clock(monkeypatch), BackgroundBudget(policy)
    began_s = budget.begin()
    with policy.tracking(urgent()):
        assert not budget.allows()  # one step at a time
        clock.now_s += 1
        budget.end(began_s)
        clock.now_s = began_s + 1 / BACKGROUND_SHARE - 1
        assert not budget.allows()
    with policy.tracking(background()):
        assert budget.allows()
    with policy.tracking(urgent()):
        assert not budget.allows()
        clock.now_s += 1
        assert budget.allows()


async def test_workers_take_sessions_then_early_deadlines_and_never_a_cancelled_step(workers):
    gate, order = threading.Event(), []

    def start(name, ticket):
        return asyncio.create_task(workers.run(lambda: order.append(name), ticket))

    steps = [asyncio.create_task(workers.run(gate.wait, urgent(-2)))]
    steps.append(start("background", background(-1)))
    steps += [
        start(name, urgent(at))
        for name, at in [("long", 10), ("longer", 10), ("left", 0), ("new", 0)]
    ]
    await asyncio.sleep(0)
    steps[4].cancel()
    await asyncio.wait([steps[4]])
    gate.set()
    await asyncio.wait(steps)
    assert order == ["new", "long", "longer", "background"]


async def test_workers_hold_background_steps_back_until_the_session_is_done(
    policy, workers, monkeypatch
):
    clock, order = stop_the_clock(monkeypatch), []

    def step(name):
        clock.now_s += 1
        order.append(name)

    with policy.tracking(urgent()):
        await workers.run(lambda: step("budgeted"), background())
        held = asyncio.create_task(workers.run(lambda: step("held"), background()))
        for _ in range(3):
            await asyncio.sleep(0.02)
            await workers.run(lambda: step("session"), urgent())
    await held
    assert order == ["budgeted", "session", "session", "session", "held"]
