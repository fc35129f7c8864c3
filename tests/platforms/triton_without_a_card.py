"""Runs the conformance checks' kernel launches with no card: interpreted, or compiled only.

A script, because Triton reads TRITON_INTERPRET once, on import.
"""

import contextlib
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from omni_duplex.platforms.conformance import CHECKS, FP8_CHECKS
from omni_duplex.platforms.cpu import CpuPlatform
from omni_duplex.platforms.cuda import kernels
from omni_duplex.platforms.cuda.operations import TritonPlatform
from omni_duplex.platforms.fp8 import FP8


class Interpreted(TritonPlatform, CpuPlatform):
    multiprocessors = 48


class Recorded(Interpreted):
    """Notes each kernel's first launch and runs nothing."""

    def __init__(self, dtype):
        super().__init__(dtype)
        self.launches = {}

    def launch(self, kernel, grid, *operands, **constants):
        variant = constants.get("CAUSAL"), constants.get("PAGE"), constants.get("ACTIVATION")
        variant += (
            constants.get("SPLITS"),
            constants.get("REACH"),
            any(getattr(each, "dtype", None) == FP8 for each in operands),
        )
        self.launches.setdefault((kernel, variant), (operands, constants))


def compile_all(capability):
    platform = Recorded("bfloat16")
    for check in (CHECKS | FP8_CHECKS).values():
        with contextlib.suppress(AssertionError, ValueError, MemoryError):
            check(platform)  # its results are garbage; only its launches matter
    for (name, _), (operands, constants) in platform.launches.items():
        kernel = getattr(kernels, name)
        options = {
            key: constants.pop(key) for key in ("num_warps", "num_stages") & constants.keys()
        }
        constants["EARLY"] = True
        given = dict(zip(kernel.arg_names, operands, strict=False))
        constants |= {key: None for key, value in given.items() if value is None}
        signature = {
            key: "constexpr" if key in constants else mangle_type(given[key])
            for key in kernel.arg_names
        }
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, operand in enumerate(operands)
            if isinstance(operand, torch.Tensor)
            or (
                type(operand) is int
                and not operand % 16
                and not kernel.params[index].do_not_specialize
            )
        }
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert f".target sm_{capability}" in compiled.asm["ptx"]
        assert compiled.asm["cubin"]
        print(name)


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        compile_all(int(sys.argv[2]))
    else:
        for name in sys.argv[2:]:
            (CHECKS | FP8_CHECKS)[name](Interpreted("float32"))
            print(name)
