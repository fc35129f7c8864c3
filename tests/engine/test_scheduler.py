import asyncio
import time

import pytest

from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.priority import PriorityPolicy
from omni_duplex.engine.scheduler import Deferred, Scheduler, Stage
from omni_duplex.engine.workers import Workers
from omni_duplex.platforms import select_platform
from tests.support.priority import background, stop_the_clock, urgent

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


class Logged(Stage):
    def __init__(self, log, name, max_rows=8, depth=0):
        self.log, self.name, self.max_rows, self.depth = log, name, max_rows, depth

    def run(self, items):
        self.log.append((self.name, list(items)))
        if "bad" in items:
            raise RuntimeError("boom")
        return [item * 2 for item in items]


@pytest.fixture
def scheduler():
    scheduler = Scheduler(select_platform("cpu"))
    yield scheduler
    scheduler.close()


async def test_the_earliest_deadline_picks_the_stage_and_others_ride_along(scheduler):
    log = []
    first, second = Logged(log, "first"), Logged(log, "second", max_rows=2)
    work = [(first, 1, 5), (second, 2, 9), (second, 3, 1), (second, 4, 7), (first, 5, 8)]
    results = await asyncio.gather(
        *(scheduler.submit(stage, item, urgent(at)) for stage, item, at in work)
    )
    assert results == [2, 4, 6, 8, 10]
    assert log == [("second", [3, 4]), ("first", [1, 5]), ("second", [2])]


async def test_a_cohort_waits_for_its_slowest_member_but_not_for_newcomers(scheduler):
    log, late = [], []
    think, speak = Logged(log, "think", depth=1), Logged(log, "speak", depth=2)

    async def unit(name, steps):
        ticket = urgent()
        for _ in range(steps):
            await scheduler.submit(think, name, ticket)
        if name == "b":
            late.append(asyncio.create_task(unit("late", 1)))
        await scheduler.submit(speak, name, ticket)

    await asyncio.gather(unit("a", 1), unit("b", 2))
    await late[0]
    assert log[:3] == [("think", ["a", "b"]), ("think", ["b"]), ("speak", ["a", "b"])]


async def test_relaxed_work_does_not_hold_a_round_open(scheduler):
    log = []
    think, speak = Logged(log, "think", depth=1), Logged(log, "speak", depth=2)
    now_s = time.monotonic()
    await scheduler.submit(speak, "far ahead", urgent(now_s + 60))
    await asyncio.gather(
        scheduler.submit(think, "relaxed", urgent(now_s + 30)),
        scheduler.submit(speak, "due", urgent(now_s)),
    )
    assert log[1:] == [("speak", ["due"]), ("think", ["relaxed"])]


async def test_a_failure_reaches_only_its_batch(scheduler):
    stage = Logged([], "stage", max_rows=2)
    submitted = (
        scheduler.submit(stage, item, urgent(at)) for at, item in enumerate(["bad", "a", "b"])
    )
    results = await asyncio.gather(*submitted, return_exceptions=True)
    assert [str(each) for each in results] == ["boom", "boom", "bb"]
    assert scheduler.healthy


async def test_a_lost_device_makes_the_scheduler_unhealthy(scheduler, monkeypatch):
    monkeypatch.setattr(scheduler.platform, "synchronize", lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="boom"):
        await scheduler.submit(Logged([], "stage"), "bad", urgent())
    assert not scheduler.healthy


async def test_a_cancelled_item_never_runs(scheduler):
    log = []
    stage = Logged(log, "stage")
    gone, kept = (asyncio.create_task(scheduler.submit(stage, item, urgent(0))) for item in (1, 2))
    await asyncio.sleep(0)
    gone.cancel()
    assert await kept == 4
    assert log == [("stage", [2])]


async def test_background_work_waits_for_the_round_and_then_takes_one_batch(scheduler, monkeypatch):
    clock, log = stop_the_clock(monkeypatch), []
    think, speak = Logged(log, "think", depth=1), Logged(log, "speak", depth=2)
    speak.max_rows = 2
    flood = []

    def run(items):
        clock.now_s += 1
        return Logged.run(speak, items)

    speak.run = run
    with scheduler.policy.tracking(urgent()):
        ticket = urgent(time.monotonic() + 1)
        await scheduler.submit(think, "unit", ticket)
        overdue = background(0)  # which must not count
        flood += [asyncio.create_task(scheduler.submit(speak, n, overdue)) for n in range(6)]
        await scheduler.submit(speak, "unit", ticket)
        await flood[0]
        await asyncio.sleep(0.05)
        await scheduler.submit(think, "next", urgent(time.monotonic() + 1))
    await asyncio.gather(*flood)
    assert [items for _, items in log] == [["unit"], ["unit"], [0, 1], ["next"], [2, 3], [4, 5]]


async def test_background_work_fills_its_batches_on_a_server_without_sessions(
    scheduler, monkeypatch
):
    stop_the_clock(monkeypatch)
    stage = Logged(log := [], "speak")
    await asyncio.gather(*(scheduler.submit(stage, n, background(0)) for n in range(8)))
    assert log == [("speak", list(range(8)))]


@pytest.mark.parametrize("fault", ["too few rows", "StopIteration", "past the last bucket"])
async def test_a_faulty_stage_fails_its_batch_and_later_work_runs(scheduler, monkeypatch, fault):
    monkeypatch.setattr(scheduler.platform, "uses_graphs", True)
    stage = Logged([], "faulty")
    stage.run = {
        "too few rows": lambda items: items[1:],
        "StopIteration": lambda items: next(iter(())),
        "past the last bucket": lambda items: Graphs(scheduler.platform).pad(10**6),
    }[fault]
    async with asyncio.timeout(20):
        failed = [scheduler.submit(stage, item, urgent(0)) for item in (1, 2)]
        for outcome in await asyncio.gather(*failed, return_exceptions=True):
            assert isinstance(outcome, ValueError | RuntimeError)
        assert await scheduler.submit(Logged([], "sound"), 2, urgent()) == 4


async def test_a_scheduler_that_cannot_form_a_batch_is_unhealthy(scheduler):
    stage = Logged([], "faulty")
    stage.fits = lambda *_: 1 / 0
    work = [asyncio.create_task(scheduler.submit(stage, item, urgent(0))) for item in (1, 2)]
    await asyncio.wait(work, timeout=0.1)
    assert not scheduler.healthy
    for each in work:
        each.cancel()


async def test_a_host_step_that_raises_stop_iteration_fails():
    workers = Workers(1, "test", PriorityPolicy())
    with pytest.raises(RuntimeError, match="StopIteration"):
        await asyncio.wait_for(workers.run(lambda: next(iter(())), urgent()), 20)
    workers.close()


@pytest.mark.parametrize(
    ("rows", "depth", "overlaps"), [(8, 0, True), (7, 0, False), (8, 1, False)]
)
async def test_a_large_batch_begins_while_the_last_ones_results_are_taken_up(
    scheduler, rows, depth, overlaps
):
    log = []
    first, second = Logged(log, "first", max_rows=99), Logged(log, "second", 99, depth)

    async def both():
        await scheduler.submit(first, 1, urgent(1))
        await scheduler.submit(second, 2, urgent(1))

    others = [scheduler.submit(second, 3, urgent(2)) for _ in range(rows)]
    await asyncio.gather(*(both() for _ in range(8)), *others)
    sizes = [len(items) for name, items in log if name == "second"]
    assert sizes == ([rows, 8] if overlaps else [rows + 8])


class Deferring(Logged):
    """While it runs, the work that `meanwhile` starts arrives."""

    def __init__(self, log, meanwhile, fails=False):
        super().__init__(log, "speak", depth=2)
        self._meanwhile, self._fails = meanwhile, fails
        self._loop = asyncio.get_running_loop()

    def run(self, items):
        results = super().run(items)
        asyncio.run_coroutine_threadsafe(self._meanwhile(), self._loop).result()
        return Deferred(lambda: self.log.append("read") or (1 / 0 if self._fails else results))


@pytest.mark.parametrize("queues_work", [True, False])
@pytest.mark.parametrize("fails", [False, True])
async def test_later_work_is_queued_behind_a_batch_before_its_results_are_read(
    scheduler, monkeypatch, queues_work, fails
):
    monkeypatch.setattr(scheduler.platform, "queues_work", queues_work)
    log, later = [], []
    hear, think = Logged(log, "hear"), Logged(log, "think", depth=1)
    hear.fills_gaps = True

    async def meanwhile():
        work = (think, 1, urgent()), (hear, 2, urgent()), (hear, 3, background())
        later.extend(asyncio.create_task(scheduler.submit(*each)) for each in work)
        await asyncio.sleep(0)

    speaking = scheduler.submit(Deferring(log, meanwhile, fails), 5, urgent())
    (result,) = await asyncio.gather(speaking, return_exceptions=True)
    assert isinstance(result, ZeroDivisionError) if fails else result == 10
    assert await asyncio.gather(*later) == [2, 4, 6]
    assert log[: log.index("read")] == [("speak", [5]), *[("hear", [2])] * queues_work]


async def test_the_next_round_is_that_of_the_work_that_filled_the_gap(scheduler, monkeypatch):
    monkeypatch.setattr(scheduler.platform, "queues_work", True)
    log, units = [], []
    hear, think = Logged(log, "hear"), Logged(log, "think", depth=1)
    hear.fills_gaps = True

    async def unit(name):
        ticket = urgent()
        await scheduler.submit(hear, name, ticket)
        if name == "early":
            units.append(asyncio.create_task(unit("late")))
        await scheduler.submit(think, name, ticket)

    async def meanwhile():
        units.append(asyncio.create_task(unit("early")))
        await asyncio.sleep(0)

    await scheduler.submit(Deferring(log, meanwhile), "first", urgent())
    await units[0]
    await units[1]
    assert log[1:5] == [("hear", ["early"]), "read", ("think", ["early"]), ("hear", ["late"])]


async def test_background_work_is_charged_for_what_it_leaves_queued(scheduler, monkeypatch):
    clock, stage = stop_the_clock(monkeypatch), Logged([], "queues")
    monkeypatch.setattr(scheduler.platform, "queues_work", True)
    monkeypatch.setattr(
        scheduler.platform, "synchronize", lambda: setattr(clock, "now_s", clock.now_s + 1)
    )
    with scheduler.policy.tracking(urgent()):
        await scheduler.submit(stage, 1, background())
        second = asyncio.create_task(scheduler.submit(stage, 2, background()))
        assert not (await asyncio.wait([second], timeout=0.1))[0]
        clock.now_s += 20
        assert await second == 4
