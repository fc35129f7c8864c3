"""What the decoder made of one window, and the signs by which that is judged."""

import re
import zlib
from dataclasses import dataclass
from itertools import compress

MIN_TOKENS_PER_S = 2.5  # English is spoken at about 4
MAX_COMPRESSION_RATIO = 2.4
MIN_MEAN_LOG_PROBABILITY = -1.0
MIN_END_PROBABILITY = 0.7
_REPEATED = re.compile(r"(.{2,}?)\1{2,}", re.DOTALL)


@dataclass(frozen=True)
class Hypothesis:
    text: str
    ids: tuple[int, ...]  # without the end token
    language: str
    end_probability: float  # of the end token; 0 if the token budget ran out first
    tokens_per_s: float
    mean_log_probability: float
    no_speech_probability: float
    is_scripted: bool = False  # for random weights: it is taken as it is
    # If it was aligned: when in the window each token begins, the end token too, and its length.
    starts_s: tuple[float, ...] = ()

    @property
    def finished(self) -> bool:
        return self.end_probability > 0

    @property
    def compression_ratio(self) -> float:
        data = self.text.encode()
        return len(data) / len(zlib.compress(data))

    @property
    def is_repetitive(self) -> bool:
        return self.compression_ratio > MAX_COMPRESSION_RATIO or bool(_REPEATED.search(self.text))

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
        return not (self.is_unsure or self.is_scripted) and (
            self.end_probability < MIN_END_PROBABILITY
            or self.tokens_per_s < MIN_TOKENS_PER_S
            or self.is_repetitive
        )

    @property
    def is_kept(self) -> list[bool]:
        """For each character, false if the decoder made it up: words for noise, or a loop."""
        kept = [not self.is_hallucinated] * len(self.text)
        if not self.finished or (self.is_unsure and self.is_repetitive):
            for loop in _REPEATED.finditer(self.text):
                kept[loop.end(1) : loop.end()] = [False] * (loop.end() - loop.end(1))
        return kept

    @property
    def transcript(self) -> str:
        return "".join(compress(self.text, self.is_kept))
