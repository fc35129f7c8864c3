# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Pieces that the kernels inline."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow(EARLY: tl.constexpr, IS_BRIEF: tl.constexpr = False):
    """Every kernel calls this before it touches what another may write.

    From Hopper on, a kernel is launched `EARLY`, while the one before it still runs, and waits
    here. That hides most of the gap between two small kernels. One that `IS_BRIEF` would end
    before the next had been launched, so it lets that be launched before it waits.
    """
    if EARLY:
        if IS_BRIEF:
            gdc_launch_dependents()
        gdc_wait()
        if not IS_BRIEF:
            gdc_launch_dependents()


@triton.jit
def prefetch(pointers, EARLY: tl.constexpr):
    """Before `follow`: bring weights into the L2 cache, while the kernel ahead finishes."""
    if EARLY:
        instruction: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(instruction, "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def saturated(value, target):
    """Within what `target` can hold, if that is FP8."""
    if target.dtype.element_ty.is_fp8():
        value = tl.clamp(value, -448.0, 448.0)
    return value


@triton.jit
def snake_of(value, alpha, gain, channel, is_channel):
    rate = tl.load(alpha + channel, is_channel, 1).to(tl.float32)
    # The sine up to its sign, by its series within a quarter turn: `tl.sin` takes far longer.
    angle = value * rate
    angle -= tl.floor(angle * 0.3183098862 + 0.5) * 3.1415926536
    square = angle * angle
    series = 1 / 120 - square * (1 / 5040 - square * (1 / 362880 - square * (1 / 39916800)))
    wave = angle * (1 - square * (1 / 6 - square * series))
    if gain is None:
        value += wave * wave * (1 / (rate + 1e-9))
    else:
        value += wave * wave * tl.load(gain + channel, is_channel, 0).to(tl.float32)
    return value
