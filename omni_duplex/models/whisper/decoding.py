"""Greedy decoding of one window, and the signs by which its result is judged."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from omni_duplex.core.pcm import Samples
from omni_duplex.models.whisper import RATE_HZ
from omni_duplex.models.whisper.checkpoint import WhisperCheckpoint
from omni_duplex.models.whisper.network import KVCache, Network, Steps
from omni_duplex.platforms.base import Platform

MIN_TOKENS_PER_S = 2.5  # English is spoken at about 4
MAX_TOKENS_PER_S = 14  # scripts with several tokens to a letter come close to this
MAX_PROMPT_TOKENS = 200
MAX_COMPRESSION_RATIO = 2.4
MIN_MEAN_LOG_PROBABILITY = -1.0
MIN_END_PROBABILITY = 0.7
_REPEATED = re.compile(r"(.{2,}?)\1{2,}", re.DOTALL)


@dataclass(frozen=True)
class Hypothesis:
    text: str
    language: str
    end_probability: float  # of the end token; 0 if the token budget ran out first
    tokens_per_s: float
    mean_log_probability: float
    no_speech_probability: float

    @property
    def finished(self) -> bool:
        return self.end_probability > 0

    @property
    def is_repetitive(self) -> bool:
        data = self.text.encode()
        compresses = len(data) > MAX_COMPRESSION_RATIO * len(zlib.compress(data))
        return compresses or bool(_REPEATED.search(self.text))

    @property
    def is_unsure(self) -> bool:
        return self.mean_log_probability < MIN_MEAN_LOG_PROBABILITY

    @property
    def is_reliable(self) -> bool:
        return self.finished and not self.is_unsure

    @property
    def is_hallucinated(self) -> bool:
        return self.no_speech_probability > (0.8 if self.is_reliable else 0.6)

    @property
    def may_miscount(self) -> bool:
        """Whisper drops or adds repetitions of a phrase, however sure it is of the words."""
        return not self.is_unsure and (
            self.end_probability < MIN_END_PROBABILITY
            or self.tokens_per_s < MIN_TOKENS_PER_S
            or self.is_repetitive
        )

    @property
    def transcript(self) -> str:
        """The text without what the decoder made up: words for noise, or a loop."""
        if self.is_hallucinated:
            return ""
        loops = not self.finished or (self.is_unsure and self.is_repetitive)
        return _REPEATED.sub(r"\1", self.text) if loops else self.text


class GreedyDecoder:
    def __init__(self, checkpoint: WhisperCheckpoint, platform: Platform) -> None:
        config, generation = checkpoint.model.config, checkpoint.generation_config
        self._network = Network(checkpoint.model, platform)
        self._features, self._tokenizer = checkpoint.feature_extractor, checkpoint.tokenizer
        # An English-only checkpoint has no language or task tokens.
        tags = generation.get("lang_to_id") or {}
        self._language_ids: dict[str, int] = {tag[2:-2]: id_ for tag, id_ in tags.items()}
        self.languages = list(self._language_ids) or ["en"]
        self._end = self._id("<|endoftext|>")
        self._banned = torch.zeros(config.vocab_size, device=platform.device)
        self._banned[self._end + 1 :] = -torch.inf  # control and timestamp tokens
        self._banned[generation.get("suppress_tokens") or []] = -torch.inf
        self._max_positions = config.max_target_positions

    def decode(
        self, samples: Samples, window_s: int, languages: Sequence[str], prompt: str | None
    ) -> Steps[Hypothesis]:
        """Decode `samples`, padded to `window_s`, in the likeliest of `languages`."""
        mel = self._features(
            samples,
            sampling_rate=RATE_HZ,
            max_length=window_s * RATE_HZ,
            return_tensors="pt",
        ).input_features
        cache = yield from self._network.encode(mel)
        # Language and speech are judged before the prompt, which would sway both.
        start = self._id("<|startoftranscript|>")
        logits = self._network.extend(cache, [start]).cpu()
        no_timestamps = self._id("<|notimestamps|>")
        no_speech_probability = float(logits.softmax(-1)[no_timestamps - 1])  # its name varies
        language, pending = languages[0], [no_timestamps]
        if self._language_ids:
            candidates = [self._language_ids[code] for code in languages]
            language = languages[int(logits[candidates].argmax())]
            pending = [self._language_ids[language], self._id("<|transcribe|>"), no_timestamps]
        if prompt_ids := self._prompt_ids(prompt):
            cache, pending = KVCache(cache.audio), [*prompt_ids, start, *pending]
        budget = 8 + MAX_TOKENS_PER_S * len(samples) // RATE_HZ
        budget = min(budget, self._max_positions - len(pending) - 1)
        ids: list[int] = []
        log_probability = 0.0
        while len(ids) < budget and pending != [self._end]:
            yield
            best = (self._network.extend(cache, pending) + self._banned).log_softmax(-1).max(-1)
            pending = [int(best.indices)]
            ids += pending
            log_probability += float(best.values)
        return Hypothesis(
            text=self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=True),
            language=language,
            end_probability=float(best.values.exp()) if pending == [self._end] else 0,
            tokens_per_s=len(ids) * RATE_HZ / len(samples),
            mean_log_probability=log_probability / len(ids),
            no_speech_probability=no_speech_probability,
        )

    def _prompt_ids(self, prompt: str | None) -> list[int]:
        if not (prompt and prompt.strip()):
            return []
        tail = " " + prompt.strip()[-16 * MAX_PROMPT_TOKENS :].encode(errors="replace").decode()
        ids = self._tokenizer.encode(tail, add_special_tokens=False, split_special_tokens=True)
        words = [id_ for id_ in ids if id_ < self._end]
        return [self._id("<|startofprev|>"), *words[-MAX_PROMPT_TOKENS:]]

    def _id(self, token: str) -> int:
        return int(self._tokenizer.convert_tokens_to_ids(token))
