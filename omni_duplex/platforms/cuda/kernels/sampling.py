# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Filtering scores, and drawing from them."""

import triton
import triton.language as tl

from omni_duplex.platforms.cuda.kernels.shared import follow


@triton.jit
def penalize(
    logits,
    ids,
    if_positive,
    if_negative,
    banned,
    scores,
    row_stride,
    V: tl.constexpr,
    N: tl.constexpr,
    BANS_BY_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EARLY: tl.constexpr,
):
    """One program per block of a row. It copies the block, then rewrites its chosen tokens."""
    follow(EARLY)
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    token, entry = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_N)
    chosen = tl.load(ids + row * N + entry, entry < N, 0)
    is_own = (entry < N) & (chosen // BLOCK == block)
    score = tl.load(logits + row * row_stride + token, token < V).to(tl.float32)
    changed = tl.load(logits + row * row_stride + chosen, is_own).to(tl.float32)
    factors = tl.load(if_positive + row * N + entry, is_own)
    changed *= tl.where(changed > 0, factors, tl.load(if_negative + row * N + entry, is_own))
    if banned is not None:
        if BANS_BY_ROW:
            banned += row * V
        score = tl.where(tl.load(banned + token, token < V), float("-inf"), score)
        changed = tl.where(tl.load(banned + chosen, is_own), float("-inf"), changed)
    tl.store(scores + row * V + token, score, token < V)
    tl.debug_barrier()
    tl.store(scores + row * V + chosen, changed, is_own)


@triton.jit
def _highest_rank(ranks, weights, needed):
    """The highest rank at and above which the weights sum to more than `needed`, bit by bit."""
    rank, bit = tl.zeros([], tl.uint32), tl.full([], 0x80000000, tl.uint32)
    for _ in range(32):
        is_enough = tl.sum(tl.where(ranks >= (rank | bit), weights, 0)) > needed
        rank = tl.where(is_enough, rank | bit, rank)
        bit = bit >> 1
    return rank


@triton.jit
def lowest_kept(
    scores,
    temperature,
    top_k,
    top_p,
    floor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):
    """One program per row. It bisects, which is far quicker than a sort."""
    follow(EARLY)
    row, token = tl.program_id(0), tl.arange(0, BLOCK)
    kept = token < V
    score = tl.load(scores + row.to(tl.int64) * V + token, kept, float("-inf"))
    bits = score.to(tl.int32, bitcast=True)
    # Integers in the scores' order: the sign is flipped, and a negative one's other bits too.
    ranks = (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True)
    count, mass = tl.load(top_k + row), tl.load(top_p + row)
    if count > 0:
        kept &= ranks >= _highest_rank(ranks, kept.to(tl.float32), count - 0.5)
    if mass < 1:
        tempered = (score - tl.max(score)) / tl.maximum(tl.load(temperature + row), 1e-6)
        shares = tl.where(kept, tl.exp(tempered), 0)
        kept &= ranks >= _highest_rank(ranks, shares, mass * tl.sum(shares))
    lowest = tl.min(tl.where(kept, score, float("inf")))
    tl.store(floor + row, tl.where((count > 0) | (mass < 1), lowest, float("-inf")))


@triton.jit
def draw(
    scores,
    floor,
    temperature,
    keys,
    best_scores,
    best_ids,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):
    """The Gumbel-max winner of one block of one row; the noise is that of `Platform.draw`."""
    follow(EARLY)
    block, row = tl.program_id(0), tl.program_id(1)
    token = block * BLOCK + tl.arange(0, BLOCK)
    score = tl.load(scores + row.to(tl.int64) * V + token, token < V, float("-inf"))
    golden = tl.full([], 0x9E3779B1, tl.uint32)
    bits = tl.load(keys + row).to(tl.uint32) ^ (token.to(tl.uint32) * golden)
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x31848BAB
    uniform = (((bits ^ (bits >> 16)) >> 9).to(tl.float32) + 0.5) / 8388608.0
    noisy = score - tl.load(temperature + row) * tl.log(-tl.log(uniform))
    if floor is not None:
        noisy = tl.where(score >= tl.load(floor + row), noisy, float("-inf"))
    best, index = tl.max(noisy, 0, return_indices=True)
    at = row * tl.num_programs(0) + block
    tl.store(best_scores + at, best)
    tl.store(best_ids + at, tl.minimum(block * BLOCK + index, V - 1))
