"""An event loop on which time passes only by waiting, and a thread's work takes a stated time."""

import asyncio
import selectors
import threading
import time


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self, monkeypatch):
        self.now_s = 1000.0
        self.spent_s = 0.0  # work adds what it takes
        loop, thread, real = self, threading.get_ident(), time.monotonic

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                assert timeout is not None, "everything waits for something that will not come"
                loop.now_s += timeout and timeout + 1e-9
                return super().select(0)

        def monotonic():
            return self.now_s if threading.get_ident() == thread else real()

        monkeypatch.setattr(time, "monotonic", monotonic)
        super().__init__(Selector())

    def run_in_executor(self, executor, function, *arguments):
        self.spent_s, future = 0.0, self.create_future()
        result = function(*arguments)
        self.call_later(self.spent_s, lambda: future.done() or future.set_result(result))
        return future
