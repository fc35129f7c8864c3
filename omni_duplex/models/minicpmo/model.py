"""MiniCPM-o as core's Model, and how it is loaded."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from functools import partial
from pathlib import Path

from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Capabilities, Recognition, SpeechChunk, SpeechRequest, Usage
from omni_duplex.core.pcm import Samples
from omni_duplex.core.settings import Duplex, Script, Settings, Transcription, Voice
from omni_duplex.engine.hub import fetch
from omni_duplex.engine.priority import background_work, in_background
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.minicpmo.config import CODE2WAV_FOLDER, DEFAULT_VOICE_FILE, read_config
from omni_duplex.models.minicpmo.memory import capacity
from omni_duplex.models.minicpmo.networks import Networks, open_sources
from omni_duplex.models.minicpmo.session.conversation import MiniCpmConversation, Shared
from omni_duplex.models.minicpmo.session.dialogue import Dialogue, Unit
from omni_duplex.models.minicpmo.session.tts import read_aloud
from omni_duplex.models.minicpmo.stages import voices
from omni_duplex.models.minicpmo.stages.audio_encoder import UNIT_SAMPLES
from omni_duplex.models.minicpmo.stages.shared import Stages, measure_costs
from omni_duplex.models.minicpmo.tokens import make_up_tokens, read_tokens
from omni_duplex.models.options import ModelOptions
from omni_duplex.models.whisper import Transcriber
from omni_duplex.platforms import select_platform
from omni_duplex.runtime.vad import VoiceDetector

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", f"{CODE2WAV_FOLDER}/flow.yaml", DEFAULT_VOICE_FILE]
_WEIGHT_FILES = ["*.safetensors", f"{CODE2WAV_FOLDER}/*"]
_TIMED_COHORT = 8
_BUSY_S_PER_S = 0.9  # the share of the device's time that the default session limit may fill


class MiniCpm:
    def __init__(self, options: ModelOptions) -> None:
        dummy = options.load_format == "dummy"
        scheduler = Scheduler(select_platform(options.platform, options.dtype, options.graphs))
        folder = fetch(options.model, _SMALL_FILES + ([] if dummy else _WEIGHT_FILES))
        detector = VoiceDetector()
        transcriber = Transcriber(options.stt, scheduler, detector, dummy) if options.stt else None
        self.stages = _load_stages(folder, scheduler, options)
        self.name = folder.resolve().name if Path(options.model).is_dir() else options.model
        self.voices: Sequence[str] = ("default",)
        self.capabilities = Capabilities(
            decides_to_listen=True,
            clones_voices=True,
            sees_frames=True,
            transcribes=transcriber is not None,
            follows_scripts=dummy,
        )
        self._shared = Shared(self.stages, options, detector, transcriber)

    @property
    def max_sessions(self) -> int:
        return self.stages.max_sessions

    @property
    def healthy(self) -> bool:
        return self.stages.scheduler.healthy

    def usage(self) -> Usage:
        scheduler = self.stages.scheduler
        peak_bytes = scheduler.platform.peak_memory_bytes()
        return Usage(self.stages.used_ratios(), scheduler.batches, peak_bytes)

    async def open(self, settings: Settings) -> MiniCpmConversation:
        conversation = MiniCpmConversation(self._shared, settings)
        try:
            await conversation.start()
        except BaseException:
            await conversation.close()
            raise
        return conversation

    def speak(self, request: SpeechRequest) -> AsyncGenerator[SpeechChunk, None]:
        return in_background(read_aloud(self.stages, request))

    async def transcribe(self, samples: Samples, options: Transcription) -> Recognition:
        if self._shared.transcriber is None:
            raise Refused(
                "unsupported_model",
                "This server was started without --stt, so it cannot transcribe.",
            )
        with background_work():
            return await self._shared.transcriber.transcribe(samples, options)

    def close(self) -> None:
        self._shared.detector.close()
        self.stages.close()


def _load_stages(folder: Path, scheduler: Scheduler, options: ModelOptions) -> Stages:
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
    """From the cost of a speaking unit alone and in a cohort. It also rehearses a cloned voice."""
    alone_s = await _time_speaking_unit(stages, 1)
    cohort = min(_TIMED_COHORT, stages.max_sessions)
    if not is_needed or cohort == 1 or alone_s > _BUSY_S_PER_S:
        return 1
    each_s = max((await _time_speaking_unit(stages, cohort) - alone_s) / (cohort - 1), 1e-4)
    # A listening unit costs about a quarter of a speaking one.
    mean_s = each_s * (capacity.SPEAKING_SHARE + (1 - capacity.SPEAKING_SHARE) / 4)
    return 1 + int((_BUSY_S_PER_S - alone_s) / mean_s)


async def _time_speaking_unit(stages: Stages, sessions: int) -> float:
    clip = stages.voices.default
    script = Script(listen_units=0, speak_units=9)
    settings = Settings(voice=Voice(reference=clip), duplex=Duplex(script=script))
    slots = [stages.take_slot() for _ in range(sessions)]
    dialogues = [Dialogue(stages, slot, settings) for slot in slots]

    async def speak_twice(dialogue: Dialogue) -> float:
        try:
            for _ in range(2):  # the first also pays for the prompt and the voice
                unit = Unit(
                    clip.samples_16k.take(range(UNIT_SAMPLES), mode="wrap"), time.monotonic()
                )
                await dialogue.run_unit(unit, settings, None)
            return time.monotonic() - unit.arrived_s
        finally:
            dialogue.end_speech()

    times_s = await asyncio.gather(*map(speak_twice, dialogues))
    for slot in slots:
        stages.release_slot(slot)
    return max(times_s)
