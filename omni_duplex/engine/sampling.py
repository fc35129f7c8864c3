"""One request's sampling step on the host, and a batch of them as the platform's operands."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from omni_duplex.engine.cache.kv_cache import Ints
from omni_duplex.platforms.operands import Penalty, Sampling

FEW_CANDIDATES = 128  # a top-k up to this needs no sort of the vocabulary
MAX_PENALIZED = 520  # tokens per step: a window of 512 and a few controls
KEY_STRIDE = np.int32(0x61C88647)  # from one draw's key to the next, wrapping around


def fresh_seed(seed: int | None) -> int:
    return secrets.randbits(63) if seed is None else seed


def noise_key(*parts: int | str) -> int:
    """An int32 that depends on a request's seed and step, and never on its row in a batch."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)


@dataclass(frozen=True)
class SamplingStep:
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    key: int = 0
    # By token: what its logit is multiplied by if positive, and if negative.
    factors: Mapping[int, tuple[float, float]] = field(default_factory=dict)


def count_candidates(steps: Sequence[SamplingStep], vocabulary: int) -> int:
    limits = [
        step.top_k or vocabulary
        for step in steps
        if step.temperature > 0 and (step.top_k or step.top_p < 1)
    ]
    if not limits:
        return 0
    return FEW_CANDIDATES if max(limits) <= FEW_CANDIDATES else vocabulary


def pack_steps(steps: Sequence[SamplingStep], rows: int) -> Ints:
    """[4, rows rounded up to 16 bytes]; padding rows are greedy."""
    table = np.zeros((4, rows + -rows % 4), np.int32)
    floats, count = table.view(np.float32), len(steps)
    floats[0, :count] = [step.temperature for step in steps]
    floats[1, :count] = [step.top_p for step in steps]
    table[2, :count] = [min(step.top_k, 1 << 30) for step in steps]
    table[3, :count] = [step.key for step in steps]
    return table


def unpack_steps(table: Tensor, rows: int, candidates: int) -> Sampling:
    temperature, top_p = table[:2, :rows].view(torch.float32)
    return Sampling(temperature, table[2, :rows], top_p, table[3, :rows], candidates)


def pack_factors(steps: Sequence[SamplingStep], rows: int) -> Ints:
    """[3, rows, MAX_PENALIZED]: ids and both factors, each row padded with its first entry."""
    table = np.zeros((3, rows, MAX_PENALIZED), np.int32)
    factors = table[1:].view(np.float32)
    factors[:] = 1
    for row, step in enumerate(steps):
        if count := len(step.factors):
            table[0, row, :count] = list(step.factors)
            pairs = np.fromiter(chain.from_iterable(step.factors.values()), np.float32, 2 * count)
            factors[:, row, :count] = pairs.reshape(count, 2).T
            table[:, row, count:] = table[:, row, :1]
    return table


def unpack_factors(table: Tensor) -> Penalty:
    if_positive, if_negative = table[1:].view(torch.float32)
    return Penalty(table[0].long(), if_positive, if_negative)
