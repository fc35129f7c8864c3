# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Matrix products that take in their neighbours: linear layers of few tokens, and convolutions."""

import triton
import triton.language as tl

from omni_duplex.platforms.cuda.kernels.shared import follow, prefetch, snake_of


@triton.jit(do_not_specialize=["tokens"])
def project(
    x,
    token_scales,
    weight,
    weight_scales,
    bias,
    output,
    tokens,
    inputs,
    outputs,
    ACTIVATION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
):
    """One program per tile of [tokens, outputs]. With `SPLITS`, warps share the inputs out.

    Under "swiglu" a tile's lines of `weight` alternate between its two halves.
    """
    token = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    line = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    is_line = line < outputs
    if ACTIVATION == "swiglu":
        line = line // 2 + line % 2 * (outputs // 2)
    x += token * inputs
    weight += tl.minimum(line, outputs - 1).to(tl.int64) * inputs
    STRIDE: tl.constexpr = 512 // weight.dtype.element_ty.primitive_bitwidth  # 64 bytes
    prefetch(weight + tl.minimum(tl.arange(0, 8)[:, None] * STRIDE, inputs - 1), EARLY)
    follow(EARLY)

    if SPLITS == 1:
        product = tl.zeros([BLOCK_T, BLOCK_N], tl.float32)
        for start in range(0, inputs, BLOCK_K):
            channel = start + tl.arange(0, BLOCK_K)
            value = tl.load(x + channel, (token < tokens) & (channel < inputs), 0.0)
            matrix = tl.load(weight + channel[:, None], (channel < inputs)[:, None] & is_line, 0.0)
            product = tl.dot(
                value, matrix, product, input_precision="ieee", max_num_imprecise_acc=128
            )
    else:
        SHARE: tl.constexpr = BLOCK_K // SPLITS
        channels = tl.arange(0, SPLITS)[:, None] * SHARE + tl.arange(0, SHARE)
        shares = tl.zeros([SPLITS, BLOCK_T, BLOCK_N], tl.float32)
        for start in range(0, inputs, BLOCK_K):
            across, down = start + channels[:, None, :], start + channels[:, :, None]
            value = tl.load(x[None] + across, (token < tokens)[None] & (across < inputs), 0.0)
            matrix = tl.load(weight[None] + down, is_line[None] & (down < inputs), 0.0)
            shares = tl.dot(value, matrix, shares, input_precision="ieee")
        product = tl.sum(shares, 0)

    if token_scales is not None:
        product *= tl.load(token_scales + token, token < tokens)
        product *= tl.load(weight_scales + line, is_line)
    if bias is not None:
        product += tl.load(bias + line, is_line).to(tl.float32)
    if ACTIVATION == "swiglu":
        gate, up = tl.split(tl.reshape(product, [BLOCK_T, BLOCK_N // 2, 2]))
        column = tl.program_id(0) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        inside = (token < tokens) & (column < outputs // 2)
        tl.store(output + token * (outputs // 2) + column, gate * tl.sigmoid(gate) * up, inside)
    else:
        if ACTIVATION == "gelu":  # its tanh form
            product *= tl.sigmoid(1.5957691216 * (product + 0.044715 * product * product * product))
        tl.store(output + token * outputs + line, product, (token < tokens) & is_line)


@triton.jit(do_not_specialize=["rows", "steps_in", "steps", "taps", "dilation", "padding"])
def convolve(
    x,
    weight,
    bias,
    residual,
    alpha,
    gain,
    lengths,
    output,
    rows,
    steps_in,
    steps,
    taps,
    dilation,
    padding,
    inputs,
    outputs,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EARLY: tl.constexpr,
):
    """One program per tile of [all rows' steps, outputs]. `weight` is [outputs, taps, inputs]."""
    follow(EARLY)
    tiles = tl.cdiv(outputs, BLOCK_N)
    place = tl.program_id(0) // tiles * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    line = tl.program_id(0) % tiles * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    row, step = place // steps, place % steps
    x += row.to(tl.int64) * steps_in * inputs
    weight += line * taps * inputs

    blocks, product = tl.cdiv(inputs, BLOCK_K), tl.zeros([BLOCK_T, BLOCK_N], tl.float32)
    for index in range(taps * blocks):
        tap, channel = index // blocks, index % blocks * BLOCK_K + tl.arange(0, BLOCK_K)
        source = step + tap * dilation - padding
        exists = (row < rows) & (source >= 0) & (source < steps_in) & (channel < inputs)
        value = tl.load(x + source * inputs + channel, exists, 0)
        inside = (channel < inputs)[:, None] & (line < outputs)
        matrix = tl.load(weight + tap * inputs + channel[:, None], inside, 0)
        product = tl.dot(value, matrix, product, input_precision="ieee")

    at, inside = place.to(tl.int64) * outputs + line, (row < rows) & (line < outputs)
    product += tl.load(bias + line, line < outputs).to(tl.float32)
    if residual is not None:
        product += tl.load(residual + at, inside).to(tl.float32)
    if alpha is not None:
        product = snake_of(product, alpha, gain, line, line < outputs)
    if lengths is not None:
        product = tl.where(step < tl.load(lengths + row, row < rows, 0), product, 0)
    tl.store(output + at, product, inside)
