# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Writing to the paged cache, and attending to it."""

import triton
import triton.language as tl

from omni_duplex.platforms.cuda.kernels.shared import follow, saturated


@triton.jit
def _move_heads(
    source,
    target,
    weight,
    bias,
    cos,
    sin,
    epsilon,
    HEADS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    D: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
):
    """Copy one token's heads, normalised and rotated if there are weights and angles."""
    channel = tl.arange(0, BLOCK_HALF)[None, :]
    head = tl.arange(0, BLOCK_H)[:, None]
    in_half = channel < D // 2
    inside = in_half & (head < HEADS)
    at = head * D + channel
    first = tl.load(source + at, inside, 0).to(tl.float32)
    second = tl.load(source + at + D // 2, inside, 0).to(tl.float32)
    if bias is not None:
        mean = tl.sum(first + second, 1)[:, None] / D
        first, second = tl.where(inside, first - mean, 0), tl.where(inside, second - mean, 0)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / D + epsilon)
        first *= scale * tl.load(weight + channel, in_half, 0).to(tl.float32)
        second *= scale * tl.load(weight + D // 2 + channel, in_half, 0).to(tl.float32)
    if bias is not None:
        first += tl.load(bias + channel, in_half, 0).to(tl.float32)
        second += tl.load(bias + D // 2 + channel, in_half, 0).to(tl.float32)
    if cos is not None:
        angle_at = tl.program_id(0) * (D // 2) + channel
        c, s = tl.load(cos + angle_at, in_half, 0), tl.load(sin + angle_at, in_half, 0)
        first, second = first * c - second * s, second * c + first * s
    tl.store(target + at, saturated(first, target), inside)
    tl.store(target + at + D // 2, saturated(second, target), inside)


@triton.jit
def store_qkv(
    qkv,
    queries,
    keys,
    values,
    slots,
    query_weight,
    key_weight,
    query_bias,
    key_bias,
    cos,
    sin,
    epsilon,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Three programs per token: its queries, its keys and its values."""
    follow(EARLY)
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    qkv += token * (H + 2 * G) * D
    slot_at = tl.load(slots + token).to(tl.int64) * G * D
    if part == 0:
        _move_heads(
            qkv, queries + token * H * D, query_weight, query_bias, cos, sin, epsilon,
            H, BLOCK_H, D, BLOCK_HALF,
        )  # fmt: skip
    elif part == 1:
        _move_heads(
            qkv + H * D, keys + slot_at, key_weight, key_bias, cos, sin, epsilon,
            G, BLOCK_G, D, BLOCK_HALF,
        )  # fmt: skip
    else:
        _move_heads(
            qkv + (H + G) * D, values + slot_at, None, None, None, None, epsilon,
            G, BLOCK_G, D, BLOCK_HALF,
        )  # fmt: skip


@triton.jit(do_not_specialize=["table_width", "splits"])
def paged_attention(
    queries,
    keys,
    values,
    query_starts,
    kv_lengths,
    page_table,
    output,
    log_sums,
    table_width,
    splits,
    scale_log2,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Flash attention for one key head, one tile of a row's queries and one share of its keys.

    The tile's lines are (token, query head of the group) pairs, so a key is read once for all
    the heads that share it. With `log_sums`, the shares are left for `merge_splits`.
    """
    follow(EARLY)
    kv_head, row = tl.program_id(0), tl.program_id(2)
    tile, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    TILE_TOKENS: tl.constexpr = BLOCK_M // BLOCK_GROUP
    first_query = tl.load(query_starts + row)
    query_count = tl.load(query_starts + row + 1) - first_query
    kv_length = tl.load(kv_lengths + row)
    if tile * TILE_TOKENS >= query_count:
        return

    line = tl.arange(0, BLOCK_M)
    token = tile * TILE_TOKENS + line // BLOCK_GROUP
    is_real = (token < query_count) & (line % BLOCK_GROUP < H // G)
    query_at = (first_query + token).to(tl.int64) * H + kv_head * (H // G) + line % BLOCK_GROUP
    channel = tl.arange(0, BLOCK_D)[None, :]
    in_query = is_real[:, None] & (channel < D)
    query = tl.load(queries + query_at[:, None] * D + channel, in_query, 0)
    if keys.dtype.element_ty.is_fp8() and query.dtype.is_bf16():
        query = query.to(tl.float16)  # FP8 becomes that in one instruction, and bfloat16 in three

    last_visible = kv_length - query_count + token
    if CAUSAL:
        kv_length = tl.minimum(kv_length, kv_length - query_count + (tile + 1) * TILE_TOKENS)
    share = tl.cdiv(tl.cdiv(kv_length, splits), BLOCK_N) * BLOCK_N
    end = tl.minimum(kv_length, (split + 1) * share)

    peak = tl.full([BLOCK_M], -1e30, tl.float32)  # finite, so that a hidden block gives no NaN
    mass = tl.zeros([BLOCK_M], tl.float32)
    attended = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for start in range(split * share, end, BLOCK_N):
        position = start + tl.arange(0, BLOCK_N)
        exists = position < end
        page = tl.load(page_table + row * table_width + position // PAGE, exists, 0)
        at = ((page.to(tl.int64) * PAGE + position % PAGE) * G + kv_head)[:, None] * D + channel
        in_cache = exists[:, None] & (channel < D)
        key = tl.load(keys + at, in_cache, 0.0).to(query.dtype)
        value = tl.load(values + at, in_cache, 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale_log2
        visible = exists[None, :]
        if CAUSAL:
            visible = visible & (position[None, :] <= last_visible[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        attended *= decay[:, None]
        attended = tl.dot(weights.to(value.dtype), value, attended, input_precision="ieee")
        peak = new_peak

    mass = tl.maximum(mass, 1e-30)
    output_at = query_at * splits + split
    tl.store(output + output_at[:, None] * D + channel, attended / mass[:, None], in_query)
    if log_sums is not None:
        tl.store(log_sums + output_at, peak + tl.log2(mass), is_real)


@triton.jit(do_not_specialize=["table_width", "splits"])
def lone_attention(
    queries,
    keys,
    values,
    query_starts,
    kv_lengths,
    page_table,
    output,
    log_sums,
    table_width,
    splits,
    scale_log2,
    H: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    EARLY: tl.constexpr,
):
    """As `paged_attention`, for keys that have one query. `BLOCK_N` divides a page.

    It uses no tensor cores, for which FP8 must be reordered a byte at a time. Each of a block's
    lines keeps a softmax of its own, so the warps meet only at the end.
    """
    follow(EARLY)
    head, split, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    token = tl.load(query_starts + row)
    if tl.load(query_starts + row + 1) == token:
        return
    kv_length, line, channel = (
        tl.load(kv_lengths + row),
        tl.arange(0, BLOCK_N)[:, None],
        tl.arange(0, D),
    )
    query_at = token.to(tl.int64) * H + head
    query = tl.load(queries + query_at * D + channel).to(tl.float32) * scale_log2
    share = tl.cdiv(tl.cdiv(kv_length, splits), BLOCK_N) * BLOCK_N
    end = tl.minimum(kv_length, (split + 1) * share)

    peak = tl.full([BLOCK_N, 1], -1e30, tl.float32)
    mass, attended = tl.zeros([BLOCK_N, 1], tl.float32), tl.zeros([BLOCK_N, D], tl.float32)
    within = (line * H + head) * D + channel
    for start in tl.range(split * share, end, BLOCK_N, num_stages=STAGES):
        page = tl.load(page_table + row * table_width + start // PAGE).to(tl.int64)
        at, exists = (page * PAGE + start % PAGE) * (H * D), start + line < end
        key = tl.load(keys + at + within, exists, 0.0).to(tl.float32)
        value = tl.load(values + at + within, exists, 0.0).to(tl.float32)
        score = tl.where(exists, tl.sum(key * query, 1, keep_dims=True), float("-inf"))
        new_peak = tl.maximum(peak, score)
        weight, decay = tl.exp2(score - new_peak), tl.exp2(peak - new_peak)
        mass, attended, peak = mass * decay + weight, attended * decay + weight * value, new_peak

    highest = tl.max(peak)
    decay = tl.exp2(peak - highest)
    total, output_at = tl.maximum(tl.sum(mass * decay), 1e-30), query_at * splits + split
    tl.store(output + output_at * D + channel, tl.sum(attended * decay, 0) / total)
    if log_sums is not None:
        tl.store(log_sums + output_at, highest + tl.log2(total))


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    shares,
    log_sums,
    output,
    splits,
    D: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
    EARLY: tl.constexpr,
):
    """One program per token and head."""
    follow(EARLY)
    head = tl.program_id(0).to(tl.int64)
    split, channel = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    log_sum = tl.load(log_sums + head * splits + split, split < splits, float("-inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum))
    at = (head * splits + split[:, None]) * D + channel[None, :]
    share = tl.load(shares + at, (split[:, None] < splits) & (channel[None, :] < D), 0)
    merged = tl.sum(share * weights[:, None], 0) / tl.sum(weights)
    tl.store(output + head * D + channel, merged, channel < D)
