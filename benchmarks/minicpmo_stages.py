"""What each stage of MiniCPM-o costs per cohort, without a server, with random weights.

python benchmarks/minicpmo_stages.py tests/fixtures/minicpmo-layout [--kernels]
"""

import argparse
import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import Settings
from omni_duplex.engine.scheduler import Stage
from omni_duplex.models import load_model
from omni_duplex.models.minicpmo.model import MiniCpm
from omni_duplex.models.minicpmo.options import Script, SessionOptions
from omni_duplex.models.minicpmo.session.dialogue import Dialogue
from omni_duplex.models.options import ModelOptions
from omni_duplex.platforms.base import Platform
from omni_duplex.runtime.frame_queue import Frame

SCRIPT = Script(listen_units=0, speak_units=1000)
SPEAKING = Settings(model_options=SessionOptions(script=SCRIPT, early_audio=False))
CONTEXT_TOKENS = 1800
UNITS = 4


def time_calls(stage: Stage[Any, Any], platform: Platform, spent_s: dict[str, float]) -> None:
    run = stage.run

    def timed(items: Sequence[Any]) -> Sequence[Any]:
        start_s = time.perf_counter()
        results = list(run(items))
        platform.synchronize()  # or the next stage would be charged for what is still queued
        spent_s[stage.name] += time.perf_counter() - start_s
        return results

    stage.run = timed  # type: ignore[method-assign]


async def measure(model: MiniCpm, cohort: int, spent_s: dict[str, float], kernels: bool) -> None:
    slots = [model.stages.take_slot() for _ in range(cohort)]
    dialogues = [Dialogue(model.stages, slot, SPEAKING) for slot in slots]
    samples = 0.1 * np.random.default_rng(0).standard_normal(16000, np.float32)

    async def speak(units: int) -> None:
        for _ in range(units):
            unit, ticket = Frame(samples), Ticket.issue(Priority.SESSION)
            await asyncio.gather(
                *(each.run_unit(unit, SPEAKING, None, ticket) for each in dialogues)
            )

    for dialogue in dialogues:
        await dialogue.add_message(
            "user", "a" * (CONTEXT_TOKENS - 200), SPEAKING, Ticket.issue(Priority.SESSION)
        )
    await speak(2)
    spent_s.clear()
    start_s = time.perf_counter()
    await speak(UNITS)
    spent_s["whole unit"] = time.perf_counter() - start_s
    costs = ", ".join(f"{name} {1000 * each / UNITS:.1f}" for name, each in spent_s.items())
    print(f"cohort of {cohort}, ms: {costs}", flush=True)
    if kernels:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            await speak(1)
        for event in sorted(profile.key_averages(), key=lambda e: -e.device_time_total)[:22]:
            print(f"  {event.device_time_total / 1000:6.2f} ms {event.count:5} x {event.key[:90]}")
    for dialogue, slot in zip(dialogues, slots, strict=True):
        dialogue.end_speech()
        model.stages.release_slot(slot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--cohorts", type=int, nargs="+", default=[1, 8, 16])
    parser.add_argument("--kernels", action="store_true", help="also list the costliest kernels")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(relativeCreated)6d ms %(message)s")
    sessions = max(arguments.cohorts)
    loaded = load_model(
        ModelOptions(arguments.folder, load_format="dummy", max_sessions=sessions, max_context=2048)
    )
    model = loaded.conversations
    stages, spent_s = model.stages, defaultdict[str, float](float)
    for stage in (stages.audio, stages.thinker, stages.speech.talker, stages.speech.code2wav):
        time_calls(stage, stages.scheduler.platform, spent_s)
    for cohort in arguments.cohorts:
        asyncio.run(measure(model, cohort, spent_s, arguments.kernels))
    loaded.close()


if __name__ == "__main__":
    main()
