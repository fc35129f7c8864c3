"""The state of the server behind `--llm-url`, from a periodic probe and from the turns it gets."""

import logging
import threading
from collections.abc import Callable
from typing import get_args

from omni_duplex.core.upstream import Outcome, UpstreamHealth, UpstreamState

logger = logging.getLogger(__name__)

PROBE_INTERVAL_S = 5.0


class UpstreamMonitor:
    def __init__(self, address: str, answers: Callable[[], bool]) -> None:
        self._address = address
        self._answers = answers
        self._state: UpstreamState = "ok"  # it has answered at start
        self._requests: dict[Outcome, int] = dict.fromkeys(get_args(Outcome), 0)
        self._lock = threading.Lock()
        self._closing = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._probe_until_closed, name="llm-probe", daemon=True).start()

    def close(self) -> None:
        """Does not wait for a probe that is under way."""
        self._closing.set()

    def health(self) -> UpstreamHealth:
        with self._lock:
            return UpstreamHealth(self._state, dict(self._requests))

    def count(self, outcome: Outcome) -> None:
        with self._lock:
            self._requests[outcome] += 1
            if outcome == "completed":
                self._enter("ok")
            elif outcome == "failed" and self._state == "ok":
                self._enter("failing")

    def probe(self) -> None:
        """A list of models does not show that completions work, so it does not end `failing`."""
        answers = self._answers()
        with self._lock:
            if not (answers or self._closing.is_set()):
                self._enter("unreachable")
            elif answers and self._state == "unreachable":
                self._enter("ok")

    def _probe_until_closed(self) -> None:
        while not self._closing.wait(PROBE_INTERVAL_S):
            self.probe()

    def _enter(self, state: UpstreamState) -> None:
        if state != self._state:
            level = logging.INFO if state == "ok" else logging.WARNING
            logger.log(level, "%s is now %s", self._address, state)
        self._state = state
