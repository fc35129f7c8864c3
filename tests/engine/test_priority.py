import asyncio
import threading

import pytest

from omni_duplex.engine.priority import (
    BackgroundBudget,
    SessionPriority,
    background_work,
    expect_session,
    in_background,
    is_background,
    sessions_are_busy,
)
from omni_duplex.engine.workers import Workers
from omni_duplex.runtime.output_queue import OutputQueue
from tests.support.priority import stop_the_clock

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


@pytest.fixture
def workers():
    workers = Workers(1, "test")
    yield workers
    workers.close()


def kinds_of_jobs(session, count):
    kinds = []
    for _ in range(count):
        with session.job():
            assert sessions_are_busy() is not is_background()
            kinds.append("spare" if is_background() else "first")
    return kinds


def test_a_session_goes_first_in_real_time_but_not_far_ahead_of_it(monkeypatch):
    clock, session = stop_the_clock(monkeypatch), SessionPriority()
    assert kinds_of_jobs(session, 600) == ["first"] * 31 + ["spare"] * 569
    assert kinds_of_jobs(SessionPriority(), 1) == ["first"]
    for _ in range(100):
        clock.now_s += 1
        assert kinds_of_jobs(session, 2) == ["first"] * 2


def test_a_job_that_fails_leaves_no_session_busy():
    with pytest.raises(ZeroDivisionError), SessionPriority().job():
        _ = 1 / 0
    assert not sessions_are_busy()


async def test_a_session_is_not_busy_while_its_output_is_left_unread():
    session = SessionPriority()
    outbox = OutputQueue(session, capacity=1)

    async def respond():
        with session.job():
            for output in "first", "second":
                await outbox.put(output)
                assert sessions_are_busy()

    responding = asyncio.create_task(respond())
    await asyncio.sleep(0)
    assert not sessions_are_busy()
    assert await outbox.get() == "first"
    await responding
    assert not sessions_are_busy()


async def test_a_spare_generator_does_not_make_its_reader_spare():
    closed = []

    async def kinds():
        try:
            while True:
                yield [is_background()]
        finally:
            closed.append(True)

    items = in_background(kinds())
    assert (await anext(items), is_background()) == ([True], False)
    await items.aclose()
    assert closed


@pytest.mark.parametrize(
    ("cores", "session_waited_s", "period_s"), [(8, 0.01, 5), (8, 0.2, 25), (2, None, 25)]
)
def test_spare_work_rests_in_proportion_but_only_while_sessions_are_busy(
    monkeypatch, cores, session_waited_s, period_s
):
    clock, ration = stop_the_clock(monkeypatch, cores), BackgroundBudget()
    began_s = ration.begin()
    with SessionPriority().job():
        assert not ration.allows(session_waited_s)  # one step at a time
        clock.now_s += 1
        ration.end(began_s)
        clock.now_s = began_s + period_s - 0.01
        assert not ration.allows(session_waited_s)
    assert ration.allows()
    with SessionPriority().job():
        clock.now_s += 0.02
        assert ration.allows(session_waited_s)


@pytest.mark.parametrize(
    ("step_s", "due_in_s", "allows"),
    [(0.3, 0.5, True), (0.3, 0.2, False), (0.3, -0.05, False), (0.3, -0.2, True), (0.05, 0, True)],
)
def test_a_long_spare_step_does_not_begin_just_before_a_unit(monkeypatch, step_s, due_in_s, allows):
    clock, ration = stop_the_clock(monkeypatch), BackgroundBudget()
    for took_s in step_s, 0.001:
        began_s = ration.begin()
        clock.now_s += took_s
        ration.end(began_s)
    clock.now_s += 0.01
    with background_work():
        expect_session(clock.now_s)  # a session that is far ahead of the clock
    assert ration.allows()
    expect_session(clock.now_s + due_in_s)
    assert ration.allows() is allows


async def test_workers_take_sessions_then_low_ranks_and_never_a_cancelled_step(workers):
    gate, order = threading.Event(), []

    def start(name, rank):
        return asyncio.create_task(workers.run(lambda: order.append(name), rank))

    steps = [asyncio.create_task(workers.run(gate.wait, rank=-2))]
    with background_work():
        steps.append(start("spare", -1))
    steps += [start(*each) for each in [("long", 10), ("longer", 10), ("left", 0), ("new", 0)]]
    await asyncio.sleep(0)
    steps[4].cancel()
    await asyncio.wait([steps[4]])
    gate.set()
    await asyncio.wait(steps)
    assert order == ["new", "long", "longer", "spare"]


async def test_workers_hold_spare_steps_back_until_the_session_is_done(workers, monkeypatch):
    clock, order = stop_the_clock(monkeypatch), []

    def step(name):
        clock.now_s += 1
        order.append(name)

    with SessionPriority().job():
        with background_work():
            await workers.run(lambda: step("rationed"))
            held = asyncio.create_task(workers.run(lambda: step("held")))
        for _ in range(3):
            await asyncio.sleep(0.02)
            await workers.run(lambda: step("session"))
    await held
    assert order == ["rationed", "session", "session", "session", "held"]
