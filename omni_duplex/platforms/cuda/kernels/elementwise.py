# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Norms, activations and copies."""

import triton
import triton.language as tl

from omni_duplex.platforms.cuda.kernels.shared import follow, prefetch, saturated, snake_of


@triton.jit
def _scaled(value, target, scale_at, least_scale):
    """A token's channels in the range of FP8. Their scale is stored."""
    scale = tl.maximum(tl.max(tl.abs(value)) / 448.0, least_scale)
    tl.store(scale_at, scale)
    return saturated(value / scale, target)


@triton.jit
def _store_in_windows(
    value, windows, tail, lengths, new_tail, frames, channel, C: tl.constexpr, REACH: tl.constexpr
):
    """One frame's part of `causal_windows`: it goes to every window that holds it."""
    token, inside = tl.program_id(0).to(tl.int64), channel < C
    row, frame = token // frames, token % frames
    length = tl.load(lengths + row)
    windows += token * (REACH + 1) * C + channel
    new_tail += (row * REACH - length) * C + channel  # by place in the tail followed by x
    for tap in tl.static_range(REACH + 1):
        if frame + REACH - tap < frames:
            tl.store(windows + ((REACH - tap) * (REACH + 1) + tap) * C, value, inside)
    if frame + REACH >= length and frame < length:
        tl.store(new_tail + (frame + REACH) * C, value, inside)
    if frame == 0:  # it places the old tail's frames too
        for index in tl.static_range(REACH):
            old = tl.load(tail + (row * REACH + index) * C + channel, inside)
            for tap in tl.static_range(index + 1):
                if index - tap < frames:
                    tl.store(windows + ((index - tap) * (REACH + 1) + tap) * C, old, inside)
            if index >= length:
                tl.store(new_tail + index * C, old, inside)


@triton.jit(do_not_specialize=["frames"])
def add_norm(
    x,
    residual,
    gate,
    weight,
    bias,
    normed,
    total,
    scales,
    epsilon,
    least_scale,
    tail,
    lengths,
    new_tail,
    frames,
    REACH: tl.constexpr,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    MISH: tl.constexpr,
    EARLY: tl.constexpr,
):
    """One program per token. LayerNorm if there is a bias, else RMS.

    With `scales` the result is in FP8, and with a `tail` it is laid out as causal windows.
    """
    if tl.program_id(0) == 0:
        prefetch(weight + tl.minimum(tl.arange(0, (BLOCK + 15) // 16) * 16, C - 1), EARLY)
    follow(EARLY, IS_BRIEF=C <= 1024)
    channel = tl.arange(0, BLOCK)
    inside = channel < C
    # Loaded first, so that they arrive during the sums.
    gain = tl.load(weight + channel, inside, 0).to(tl.float32)
    if bias is not None:
        shift = tl.load(bias + channel, inside, 0).to(tl.float32)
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
    value *= gain
    if bias is not None:
        value += shift
    if MISH:  # x tanh(softplus(x)), with one exponential
        grown = tl.exp(tl.minimum(value, 20))
        grown *= grown + 2
        value *= grown / (grown + 2)
    if scales is not None:
        value = _scaled(value, normed, scales + tl.program_id(0), least_scale)
    if tail is None:
        tl.store(normed + at, value, inside)
    else:
        _store_in_windows(value, normed, tail, lengths, new_tail, frames, channel, C, REACH)


@triton.jit
def round_to_fp8(
    x, values, scales, least_scale, C: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
):
    """One program per token."""
    follow(EARLY)
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    value = tl.load(x + token * C + channel, channel < C, 0).to(tl.float32)
    value = _scaled(value, values, scales + token, least_scale)
    tl.store(values + token * C + channel, value, channel < C)


@triton.jit
def swiglu(x, output, C: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    follow(EARLY)
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < C
    gate = tl.load(x + token * 2 * C + channel, inside).to(tl.float32)
    up = tl.load(x + token * 2 * C + C + channel, inside).to(tl.float32)
    tl.store(output + token * C + channel, gate * tl.sigmoid(gate) * up, inside)


@triton.jit(do_not_specialize=["frames"])
def snake(
    x,
    alpha,
    gain,
    lengths,
    output,
    frames,
    C: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    EARLY: tl.constexpr,
):
    follow(EARLY)
    row = tl.program_id(1)
    frame = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    channel = tl.arange(0, BLOCK_C)[None, :]
    at = (row.to(tl.int64) * frames + frame) * C + channel
    length = frames if lengths is None else tl.load(lengths + row)
    value = tl.load(x + at, (frame < length) & (channel < C), 0).to(tl.float32)
    value = snake_of(value, alpha, gain, channel, channel < C)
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
    EARLY: tl.constexpr,
):
    """One program per frame; each row's first also writes the new tail."""
    follow(EARLY)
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
