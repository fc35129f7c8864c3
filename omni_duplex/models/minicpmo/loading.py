"""From a checkpoint's folder to warm stages, and how many sessions they hold in real time."""

import asyncio
import logging
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import Settings, Voice
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.minicpmo import DEFAULT_VOICE_FILE
from omni_duplex.models.minicpmo.config import UNIT_S, read_config
from omni_duplex.models.minicpmo.memory import capacity
from omni_duplex.models.minicpmo.networks import Networks, open_sources
from omni_duplex.models.minicpmo.options import Script, SessionOptions
from omni_duplex.models.minicpmo.session.context import MIN_CONTEXT
from omni_duplex.models.minicpmo.session.dialogue import Dialogue
from omni_duplex.models.minicpmo.stages import voices
from omni_duplex.models.minicpmo.stages.audio_encoder import UNIT_SAMPLES
from omni_duplex.models.minicpmo.stages.shared import Stages, measure_costs
from omni_duplex.models.minicpmo.tokens import make_up_tokens, read_tokens
from omni_duplex.models.options import ModelOptions
from omni_duplex.runtime.frame_queue import Frame

logger = logging.getLogger(__name__)

_TIMED_COHORT = 8
_BUSY_S = 0.9 * UNIT_S  # the device's time in each unit that the default session limit may fill

_TTS_ONLY_STREAMS = 8  # unless --max-sessions says how many


def load_stages(
    folder: Path, scheduler: Scheduler, options: ModelOptions, tts_only: bool
) -> Stages:
    if tts_only:  # leave the memory that contexts would take to the model's other parts
        streams = options.max_sessions or _TTS_ONLY_STREAMS
        options = replace(options, max_sessions=streams, max_context=MIN_CONTEXT)
    platform, dummy = scheduler.platform, options.load_format == "dummy"
    config = read_config(folder)

    def makes_up(file: str) -> bool:
        return dummy and not (folder / file).exists()

    # The small files first, so that a missing one is reported before the long wait.
    tokens = (
        make_up_tokens(config.vocabulary) if makes_up("tokenizer.json") else read_tokens(folder)
    )
    made_up_identity = partial(voices.make_up_identity, config.flow)
    identify = made_up_identity if makes_up(voices.SPEAKER_FILE) else voices.VoiceNetworks(folder)
    no_clip = makes_up(DEFAULT_VOICE_FILE)
    clip = voices.make_up_clip() if no_clip else voices.read_clip(folder / DEFAULT_VOICE_FILE)
    sources = open_sources(folder, platform, dummy=dummy)
    logger.info("Loading %s on %s", "random weights" if dummy else "weights", platform.name)
    networks = Networks(sources, config, platform)

    free_bytes = platform.free_memory_bytes()
    budget = free_bytes * (options.memory_fraction or platform.cache_memory_fraction)
    costs = measure_costs(networks)
    planned = capacity.plan_capacity(budget, costs, options)
    logger.info("Warming up, with %.1f of %.1f GB for caches", budget / 1e9, free_bytes / 1e9)
    stages = Stages(scheduler, config, networks, planned, tokens, identify, clip)
    stages.warm_up()
    in_real_time = asyncio.run(_count_real_time_sessions(stages, options.max_sessions is None))
    stages.max_sessions = options.max_sessions or min(planned.sessions, in_real_time)
    scheduler.batches.clear()
    logger.info(
        "Serving %d sessions with %d tokens of context each; %d can speak at once",
        *(stages.max_sessions, planned.context, planned.turns),
    )
    return stages


async def _count_real_time_sessions(stages: Stages, is_needed: bool) -> int:
    """From the cost of a speaking unit alone and in a cohort. It also warms up voice cloning."""
    alone_s = await _time_speaking_unit(stages, 1)
    cohort = min(_TIMED_COHORT, stages.max_sessions)
    if not is_needed or cohort == 1 or alone_s > _BUSY_S:
        return 1
    each_s = max((await _time_speaking_unit(stages, cohort) - alone_s) / (cohort - 1), 1e-4)
    # A listening unit costs about a quarter of a speaking one.
    mean_s = each_s * (capacity.SPEAKING_SHARE + (1 - capacity.SPEAKING_SHARE) / 4)
    return 1 + int((_BUSY_S - alone_s) / mean_s)


async def _time_speaking_unit(stages: Stages, sessions: int) -> float:
    clip = stages.voices.default
    options = SessionOptions(script=Script(listen_units=0, speak_units=9), early_audio=False)
    settings = Settings(voice=Voice(reference=clip), model_options=options)
    slots = [stages.take_slot() for _ in range(sessions)]
    dialogues = [Dialogue(stages, slot, settings) for slot in slots]

    async def speak_twice(dialogue: Dialogue) -> float:
        try:
            for _ in range(2):  # the first also pays for the prompt and the voice
                unit = Frame(clip.samples_16k.take(range(UNIT_SAMPLES), mode="wrap"))
                await dialogue.run_unit(
                    unit, settings, None, Ticket.issue(Priority.SESSION, UNIT_S)
                )
            return time.monotonic() - unit.arrived_s
        finally:
            dialogue.end_speech()

    times_s = await asyncio.gather(*map(speak_twice, dialogues))
    for slot in slots:
        stages.release_slot(slot)
    return max(times_s)
