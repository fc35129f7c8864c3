"""What the parts of one served model share. Each thing is made when a part first asks for it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING

from omni_duplex.core.model import Usage
from omni_duplex.core.upstream import UpstreamHealth
from omni_duplex.engine.priority import PROCESS_POLICY

if TYPE_CHECKING:
    from omni_duplex.engine.scheduler import Scheduler
    from omni_duplex.platforms.base import Platform
    from omni_duplex.runtime.vad import VoiceDetector


class Resources:
    def __init__(
        self, select_platform: Callable[[], "Platform"], turn_model: str | None = None
    ) -> None:
        self._turn_model = turn_model
        self.policy = PROCESS_POLICY
        self.cache_gauges: list[Callable[[], Mapping[str, float]]] = []  # pool -> share in use
        self.upstream_health: Callable[[], UpstreamHealth] | None = None
        self._select_platform = select_platform
        self._scheduler: Scheduler | None = None
        self._stack = ExitStack()

    @property
    def scheduler(self) -> "Scheduler":
        if self._scheduler is None:
            from omni_duplex.engine.scheduler import Scheduler  # a voice alone needs no torch

            self._scheduler = Scheduler(self._select_platform(), self.policy)
            self.on_close(self._scheduler.close)
        return self._scheduler

    @property
    def platform(self) -> "Platform | None":
        """None until a part has asked for the scheduler."""
        return self._scheduler.platform if self._scheduler else None

    @cached_property
    def detector(self) -> "VoiceDetector":
        from omni_duplex.runtime.turn_model import TurnModel, fetch_turn_model
        from omni_duplex.runtime.vad import VoiceDetector

        turn_model = None
        if self._turn_model:
            turn_model = TurnModel(fetch_turn_model(self._turn_model))
            self.on_close(turn_model.close)
        detector = VoiceDetector(turn_model)
        self.on_close(detector.close)
        return detector

    @property
    def healthy(self) -> bool:
        return self._scheduler is None or self._scheduler.healthy

    def usage(self) -> Usage:
        ratios = {pool: ratio for gauge in self.cache_gauges for pool, ratio in gauge().items()}
        upstream = self.upstream_health() if self.upstream_health else None
        if self._scheduler is None:
            return Usage(ratios, {}, 0, upstream)
        peak_bytes = self._scheduler.platform.peak_memory_bytes()
        return Usage(ratios, self._scheduler.batches, peak_bytes, upstream)

    def on_close(self, close: Callable[[], object]) -> None:
        """They run last first, also when a later part fails to load."""
        self._stack.callback(close)

    def close(self) -> None:
        self._stack.close()
