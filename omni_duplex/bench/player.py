"""A listener's player, run over the times at which audio arrived."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from omni_duplex.core.pcm import OUTPUT_RATE_HZ


@dataclass(frozen=True)
class Chunk:
    arrived_at: float  # time.monotonic()
    duration_s: float

    @classmethod
    def of(cls, pcm16: bytes, arrived_at: float) -> Self:
        return cls(arrived_at, len(pcm16) / 2 / OUTPUT_RATE_HZ)


def play(chunks: Sequence[Chunk], buffer_s: float) -> list[float]:
    """The gaps, in seconds, of a player that starts `buffer_s` after the first chunk.

    When it runs dry it goes on the moment that the next chunk arrives.
    """
    gaps = []
    dry_at = chunks[0].arrived_at + buffer_s
    for chunk in chunks:
        if chunk.arrived_at > dry_at:
            gaps.append(chunk.arrived_at - dry_at)
        dry_at = max(dry_at, chunk.arrived_at) + chunk.duration_s
    return gaps


def buffer_needed_s(chunks: Sequence[Chunk]) -> float:
    """Without a buffer, the gaps add up to the delay that would have hidden them all."""
    return sum(play(chunks, 0))
