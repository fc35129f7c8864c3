"""From a checkpoint's folder to warm stages, with as many sessions as the free memory holds."""

import logging
from pathlib import Path

import numpy as np

from omni_duplex.core.errors import SetupError
from omni_duplex.engine.cache.kv_cache import PagePool, round_to_pages
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.engine.weights import RandomWeights, open_safetensors
from omni_duplex.models.moshi import MIMI_FILE, TOKENIZER_FILE, VOICES_FILE, prompt
from omni_duplex.models.moshi.config import RATE_HZ, LmConfig, read_config
from omni_duplex.models.moshi.networks import MAX_ROWS, Networks
from omni_duplex.models.moshi.stages.mimi import slot_bytes
from omni_duplex.models.moshi.stages.shared import Stages
from omni_duplex.models.moshi.tokens import make_up_tokenizer, read_tokenizer
from omni_duplex.models.moshi.voices import BundledVoices, clip_frames, make_up_voices, read_voices
from omni_duplex.models.options import ModelOptions
from omni_duplex.platforms.base import Platform

logger = logging.getLogger(__name__)


def load_stages(folder: Path, scheduler: Scheduler, options: ModelOptions) -> Stages:
    platform, is_dummy = scheduler.platform, options.load_format == "dummy"
    config = read_config(folder)
    if is_dummy and not (folder / TOKENIZER_FILE).exists():
        tokenizer = make_up_tokenizer(config.lm)
    else:
        tokenizer = read_tokenizer(folder / TOKENIZER_FILE, config.lm)
    voices = _voices(folder / VOICES_FILE, config.lm, is_dummy)
    context = _context(config.lm, options, voices)
    lm, mimi = (
        RandomWeights(platform.device) if is_dummy else open_safetensors(folder, file)
        for file in ("model.safetensors", MIMI_FILE)
    )
    logger.info("Loading %s on %s", "random weights" if is_dummy else "weights", platform.name)
    networks = Networks(lm, mimi, config, platform, voices.embeddings)

    # The pinned positions and the ring each begin with a page.
    tokens = round_to_pages(context, platform.page_size)
    tokens += platform.page_size * config.lm.takes_prompt
    sessions = _count_sessions(networks, platform, options, tokens)
    pool = PagePool(networks.temporal.decoder.cache_shape, sessions * tokens, platform)
    if is_dummy:  # `history_frames` reads positions that were never written
        for cache in pool.layers:
            cache.keys.zero_()
            cache.values.zero_()
    stages = Stages(scheduler, networks, pool, context, sessions, tokenizer, voices.prompts)
    scheduler.call_now(stages.warm_up)
    if config.lm.takes_prompt:  # its first use loads a library, which would hold up the calls
        clip_frames(np.ones(RATE_HZ, np.float32))
    logger.info("Up to %d sessions, each with a window of %d frames", sessions, context)
    return stages


def _voices(path: Path, config: LmConfig, is_dummy: bool) -> BundledVoices:
    if not config.takes_prompt:
        return BundledVoices({}, [])
    return make_up_voices(config) if is_dummy and not path.exists() else read_voices(path, config)


def _context(config: LmConfig, options: ModelOptions, voices: BundledVoices) -> int:
    context = options.max_context or config.default_context
    if context > config.context:
        raise SetupError(f"--max-context is {context}, but this model knows only {config.context}.")
    least = max((v.positions + 2 * prompt.PAUSE_FRAMES for v in voices.prompts.values()), default=0)
    if context <= least:
        raise SetupError(f"--max-context is {context}, but a voice alone takes {least} positions.")
    return context


def _count_sessions(
    networks: Networks, platform: Platform, options: ModelOptions, tokens: int
) -> int:
    budget = platform.free_memory_bytes() * (
        options.memory_fraction or platform.cache_memory_fraction
    )
    session_bytes = tokens * networks.temporal.decoder.cache_shape.token_bytes
    session_bytes += slot_bytes(networks.encoder) + slot_bytes(networks.decoder)
    fitting, wanted = int(budget // session_bytes), options.max_sessions
    if fitting < (wanted or 1):
        raise SetupError(
            f"A session takes {session_bytes / 1e9:.2f} GB, so the {budget / 1e9:.2f} GB that are "
            f"free hold {fitting}, not {wanted or 1}. Lower --max-sessions or --max-context, raise "
            "--memory-fraction, or use --kv-cache-dtype fp8."
        )
    return wanted or min(fitting, MAX_ROWS)
