# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Triton kernels. Arithmetic is in float32 whatever the operands' type. `operations` launches them.

Sizes that change with the batch are not specialised on, so each kernel compiles once per model.
"""

import triton
import triton.language as tl


@triton.jit
def add_norm(
    x, residual, gate, weight, bias, normed, total, epsilon, C: tl.constexpr, BLOCK: tl.constexpr
):
    """One program per token. LayerNorm if there is a bias, else RMS."""
    channel = tl.arange(0, BLOCK)
    inside = channel < C
    at = tl.program_id(0).to(tl.int64) * C + channel
    value = tl.load(x + at, inside, 0).to(tl.float32)
    if gate is not None:
        value *= tl.load(gate + channel, inside, 0).to(tl.float32)
    if residual is not None:
        value += tl.load(residual + at, inside, 0).to(tl.float32)
    if total is not None:
        tl.store(total + at, value, inside)
    if bias is not None:
        value = tl.where(inside, value - tl.sum(value) / C, 0)
    value *= tl.rsqrt(tl.sum(value * value) / C + epsilon)
    value *= tl.load(weight + channel, inside, 0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + channel, inside, 0).to(tl.float32)
    tl.store(normed + at, value, inside)


@triton.jit
def _saturated(value, target):
    """Within what `target` can hold, if that is FP8."""
    if target.dtype.element_ty.is_fp8():
        value = tl.clamp(value, -448.0, 448.0)
    return value


@triton.jit
def round_to_fp8(x, values, scales, least_scale, C: tl.constexpr, BLOCK: tl.constexpr):
    """One program per token."""
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    value = tl.load(x + token * C + channel, channel < C, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(value)) / 448.0, least_scale)
    tl.store(scales + token, scale)
    tl.store(values + token * C + channel, _saturated(value / scale, values), channel < C)


@triton.jit
def swiglu(x, output, C: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < C
    gate = tl.load(x + token * 2 * C + channel, inside).to(tl.float32)
    up = tl.load(x + token * 2 * C + C + channel, inside).to(tl.float32)
    tl.store(output + token * C + channel, gate * tl.sigmoid(gate) * up, inside)


@triton.jit(do_not_specialize=["frames"])
def snake(
    x, alpha, lengths, output, frames, C: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr
):
    row = tl.program_id(1)
    frame = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    channel = tl.arange(0, BLOCK_C)[None, :]
    at = (row.to(tl.int64) * frames + frame) * C + channel
    value = tl.load(x + at, (frame < tl.load(lengths + row)) & (channel < C), 0).to(tl.float32)
    rate = tl.load(alpha + channel, channel < C, 1).to(tl.float32)
    wave = tl.sin(value * rate)
    value += wave * wave * (1 / (rate + 1e-9))
    tl.store(output + at, value, (frame < frames) & (channel < C))


@triton.jit
def _joined_frame(x, tail, index, channel, C: tl.constexpr, REACH: tl.constexpr):
    """Frame `index` of the tail followed by x, both already offset to their row."""
    index += tl.zeros_like(channel)
    from_tail = tl.load(tail + index * C + channel, (channel < C) & (index < REACH), 0)
    from_x = tl.load(x + (index - REACH) * C + channel, (channel < C) & (index >= REACH), 0)
    return tl.where(index < REACH, from_tail, from_x)


@triton.jit(do_not_specialize=["frames"])
def causal_windows(
    x,
    tail,
    lengths,
    windows,
    new_tail,
    frames,
    C: tl.constexpr,
    REACH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program per frame; each row's first also writes the new tail."""
    frame, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    channel = tl.arange(0, BLOCK)
    x += row * frames * C
    tail += row * REACH * C
    windows += (row * frames + frame) * (REACH + 1) * C
    for tap in tl.static_range(REACH + 1):
        value = _joined_frame(x, tail, frame + tap, channel, C, REACH)
        tl.store(windows + tap * C + channel, value, channel < C)
    if frame == 0:
        length = tl.load(lengths + row)
        for tap in tl.static_range(REACH):
            kept = _joined_frame(x, tail, length + tap, channel, C, REACH)
            tl.store(new_tail + (row * REACH + tap) * C + channel, kept, channel < C)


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
    tl.store(target + at, _saturated(first, target), inside)
    tl.store(target + at + D // 2, _saturated(second, target), inside)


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
):
    """Three programs per token: its queries, its keys and its values."""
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
):
    """Flash attention for one key head, one tile of a row's queries and one share of its keys.

    The tile's lines are (token, query head of the group) pairs, so a key is read once for all
    the heads that share it. With `log_sums`, the shares are left for `merge_splits`.
    """
    kv_head, row = tl.program_id(0), tl.program_id(2)
    tile, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    TILE_TOKENS: tl.constexpr = BLOCK_M // BLOCK_GROUP
    first_query = tl.load(query_starts + row)
    query_count = tl.load(query_starts + row + 1) - first_query
    if tile * TILE_TOKENS >= query_count:
        return
    kv_length = tl.load(kv_lengths + row)

    line = tl.arange(0, BLOCK_M)
    token = tile * TILE_TOKENS + line // BLOCK_GROUP
    is_real = (token < query_count) & (line % BLOCK_GROUP < H // G)
    query_at = (first_query + token).to(tl.int64) * H + kv_head * (H // G) + line % BLOCK_GROUP
    channel = tl.arange(0, BLOCK_D)[None, :]
    in_query = is_real[:, None] & (channel < D)
    query = tl.load(queries + query_at[:, None] * D + channel, in_query, 0)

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


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    shares, log_sums, output, splits, D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr
):
    """One program per token and head."""
    head = tl.program_id(0).to(tl.int64)
    split, channel = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    log_sum = tl.load(log_sums + head * splits + split, split < splits, float("-inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum))
    at = (head * splits + split[:, None]) * D + channel[None, :]
    share = tl.load(shares + at, (split[:, None] < splits) & (channel[None, :] < D), 0)
    merged = tl.sum(share * weights[:, None], 0) / tl.sum(weights)
    tl.store(output + head * D + channel, merged, channel < D)


@triton.jit
def draw(
    scores, floor, temperature, keys, best_scores, best_ids, V: tl.constexpr, BLOCK: tl.constexpr
):
    """The Gumbel-max winner of one block of one row; the noise is that of `Platform.draw`."""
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
