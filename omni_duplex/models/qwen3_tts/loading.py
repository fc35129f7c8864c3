"""From a checkpoint's folder to warm stages, sized to the memory that is free."""

import logging
from pathlib import Path

from omni_duplex.core.errors import SetupError
from omni_duplex.engine.cache.kv_cache import PagePool, round_to_pages
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.engine.weights import RandomWeights, open_safetensors
from omni_duplex.models.options import ModelOptions
from omni_duplex.models.qwen3_tts import CODEC_FOLDER
from omni_duplex.models.qwen3_tts.config import read_config
from omni_duplex.models.qwen3_tts.networks import Networks
from omni_duplex.models.qwen3_tts.reader import Stages
from omni_duplex.models.qwen3_tts.slots import Slots
from omni_duplex.models.qwen3_tts.stages.cloning import KEPT_VOICES, Cloning
from omni_duplex.models.qwen3_tts.stages.codec import CodecStage, slot_bytes
from omni_duplex.models.qwen3_tts.stages.talker import MAX_CONTEXT, MAX_ROWS, TalkerStage
from omni_duplex.models.qwen3_tts.tokens import make_up_tokenizer, read_tokenizer
from omni_duplex.models.qwen3_tts.tts import Qwen3Tts
from omni_duplex.platforms.base import Platform

logger = logging.getLogger(__name__)

_STREAM_TOKENS = 768  # of cache for each stream: the prompt and budget of a long sentence
_PART_STREAMS = 16  # in each share of a part of another model, without --max-sessions
_PART_MEMORY_SHARE = 0.5  # the other parts size their caches later


def load_tts(
    folder: Path, scheduler: Scheduler, options: ModelOptions, *, is_part: bool
) -> Qwen3Tts:
    platform, is_dummy = scheduler.platform, options.load_format == "dummy"
    config = read_config(folder)
    if is_dummy and not (folder / "vocab.json").exists():
        encode = make_up_tokenizer(config.model.talker_config.text_vocab_size)
    else:
        encode = read_tokenizer(folder)
    model, codec_source = (
        RandomWeights(platform.device) if is_dummy else open_safetensors(each)
        for each in (folder, folder / CODEC_FOLDER)
    )
    logger.info("Loading %s on %s", "random weights" if is_dummy else "weights", platform.name)
    networks = Networks(model, codec_source, config, platform)

    shares = 2 if is_part else 1
    streams = _count_streams(networks, platform, options, shares)
    tokens = round_to_pages(max(streams * _STREAM_TOKENS, MAX_CONTEXT), platform.page_size)
    pool = PagePool(networks.talker.decoder.cache_shape, shares * tokens, platform)
    slots = Slots(pool, shares * streams, shares)
    talker = TalkerStage(networks.talker, networks.predictor, pool, shares * streams)
    codec = CodecStage(networks.codec_decoder, shares * streams)
    cloning = Cloning(scheduler, *networks.encoders, codec, slots) if networks.encoders else None
    for stage in codec, talker, cloning:
        if stage:
            scheduler.call_now(stage.warm_up)
    logger.info("Qwen3-TTS speaks up to %d streams at once", streams)
    stages = Stages(scheduler, slots, talker, codec, cloning)
    return Qwen3Tts(config, encode, stages, follows_scripts=is_dummy)


def _count_streams(
    networks: Networks, platform: Platform, options: ModelOptions, shares: int
) -> int:
    """For each share of the slots. A share also holds the longest passage."""
    budget = platform.free_memory_bytes() * (
        options.memory_fraction or platform.cache_memory_fraction
    )
    codec_bytes = slot_bytes(networks.codec_decoder)
    voices_bytes = KEPT_VOICES * codec_bytes if networks.encoders else 0
    share_bytes = (budget * (_PART_MEMORY_SHARE if shares > 1 else 1) - voices_bytes) / shares
    token_bytes = networks.talker.decoder.cache_shape.token_bytes
    fitting = int(
        min(
            share_bytes / (_STREAM_TOKENS * token_bytes + codec_bytes),
            (share_bytes - MAX_CONTEXT * token_bytes) / codec_bytes,
        )
    )
    if fitting < 1:
        raise SetupError(
            f"Qwen3-TTS needs {(MAX_CONTEXT * token_bytes + codec_bytes) / 1e9:.2f} GB of caches "
            f"for one stream, and has {max(share_bytes, 0) / 1e9:.2f} GB. Free some memory, or "
            "raise --memory-fraction."
        )
    if options.max_sessions and fitting < options.max_sessions:
        logger.warning("Memory holds %d streams, not %d", fitting, options.max_sessions)
    return min(fitting, options.max_sessions or (_PART_STREAMS if shares > 1 else MAX_ROWS))
