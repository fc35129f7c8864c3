"""A text model on the engine: token ids in, token ids out, keys and values kept between turns."""

import logging
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from omni_duplex.core.errors import Exhausted, SetupError
from omni_duplex.core.priority import Ticket
from omni_duplex.engine.cache.kv_cache import PagePool, round_to_pages
from omni_duplex.engine.decoder_stage import DecoderStage, ExtendRequest
from omni_duplex.engine.hub import read_json
from omni_duplex.engine.layers.decoder import Decoder, DecoderConfig, Vocabulary
from omni_duplex.engine.sampling import SamplingStep, fresh_seed, noise_key
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.engine.weights import RandomWeights, Weights, open_safetensors

logger = logging.getLogger(__name__)

DEFAULT_CONTEXT = 2048
MOST_SESSIONS = 256
REPETITION_WINDOW = 512


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    repetition_penalty: float = 1  # over the tokens of this reply
    seed: int | None = None


class LanguageModel:
    """`max_sessions` is a wish: the attribute says how many contexts the memory really holds."""

    def __init__(
        self,
        folder: Path,
        scheduler: Scheduler,
        *,
        dummy: bool = False,
        max_sessions: int | None = None,
        max_context: int | None = None,
        memory_fraction: float | None = None,
        quantize: bool = True,
    ) -> None:
        self.scheduler = scheduler
        platform = scheduler.platform
        raw = read_json(folder / "config.json")
        config = DecoderConfig.parse(raw, raw.get("model_type", "unknown"))
        source = RandomWeights(platform.device) if dummy else open_safetensors(folder)
        weights = Weights(source, platform, platform.dtype, may_quantize=quantize)
        decoder = Decoder(weights / "model", config)
        tied = raw.get("tie_word_embeddings", False)
        vocabulary = Vocabulary(weights, raw["vocab_size"], config.width, tied=tied)

        self.max_context = min(max_context or DEFAULT_CONTEXT, config.max_positions)
        session_tokens = round_to_pages(self.max_context, platform.page_size)
        session_bytes = session_tokens * decoder.cache_shape.token_bytes
        budget = platform.free_memory_bytes() * (memory_fraction or platform.cache_memory_fraction)
        wished = max_sessions or MOST_SESSIONS
        self.max_sessions = min(wished, int(budget // session_bytes))
        if not self.max_sessions:
            raise SetupError(
                f"A context of {self.max_context} tokens needs {session_bytes / 1e9:.2f} GB, but "
                f"{budget / 1e9:.2f} GB are free for caches. Lower --max-context."
            )
        if max_sessions and self.max_sessions < max_sessions:
            logger.warning("Memory holds %d contexts, not %d", self.max_sessions, max_sessions)

        self.pool = PagePool(decoder.cache_shape, self.max_sessions * session_tokens, platform)
        self.stage = DecoderStage(
            "llm",
            decoder,
            vocabulary,
            self.pool,
            max_rows=self.max_sessions,
            max_context=self.max_context,
        )
        scheduler.call_now(self.stage.warm_up)

    def open(self) -> "TextContext":
        """A context owns its pages from the start, so it can never run out of them."""
        if not self.pool.has_room(self.max_context):
            raise Exhausted(f"All {self.max_sessions} language model contexts are in use.")
        return TextContext(self)


class TextContext:
    """One session's cache. It serves one call at a time."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._pages = model.pool.take(model.max_context)
        self._cached: list[int] = []

    async def prefill(self, ids: Sequence[int], ticket: Ticket) -> None:
        await self._advance(ids, None, ticket)

    async def generate(
        self, prompt_ids: Sequence[int], draw: SamplingParams, next_ticket: Callable[[], Ticket]
    ) -> AsyncGenerator[int, None]:
        """Yield tokens until the context is full; the caller stops at its own end token."""
        seed, ids, penalty = fresh_seed(draw.seed), list(prompt_ids), draw.repetition_penalty
        while len(ids) <= self._model.max_context:
            reply = ids[len(prompt_ids) :]
            factors = dict.fromkeys(reply[-REPETITION_WINDOW:], (1 / penalty, penalty))
            key = noise_key(seed, len(reply))
            step = SamplingStep(draw.temperature, draw.top_k, draw.top_p, key, factors)
            ids.append(await self._advance(ids, step, next_ticket()))
            yield ids[-1]

    def close(self) -> None:
        self._model.pool.give_back(self._pages)
        self._pages = self._pages[:0]

    async def _advance(self, ids: Sequence[int], step: SamplingStep | None, ticket: Ticket) -> int:
        """Make the cache hold `ids`, feeding only what follows their common prefix."""
        if len(ids) > self._model.max_context:
            raise ValueError(f"{len(ids)} tokens exceed the context of {self._model.max_context}")
        reusable = ids[:-1] if step else ids  # a proposal needs the last token's hidden state
        pairs = zip(self._cached, reusable, strict=False)
        common = min(len(self._cached), len(reusable))
        common = next((index for index, (old, new) in enumerate(pairs) if old != new), common)
        if common == len(ids):
            return 0
        del self._cached[common:]  # first, so that a cancel or failure leaves a valid prefix
        request = ExtendRequest(self._pages, common, list(ids[common:]), [step] if step else [])
        results = await self._model.stage.extend(self._model.scheduler, request, ticket)
        self._cached = list(ids)
        return results[-1].proposals[0] if step else 0
