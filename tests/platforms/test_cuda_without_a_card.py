import os
import subprocess
import sys
from pathlib import Path

import pytest

from omni_duplex.platforms.conformance import CHECKS

pytest.importorskip("triton")
pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

SCRIPT = Path(__file__).with_name("triton_without_a_card.py")
KERNELS = {
    *("add_norm", "swiglu", "snake", "causal_windows", "round_to_fp8", "penalize"),
    *(
        "store_qkv",
        "paged_attention",
        "merge_splits",
        "lowest_kept",
        "draw",
        "project",
        "lone_attention",
        "convolve",
    ),
}


def run(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, SCRIPT, *arguments],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_kernels_conform_in_tritons_interpreter():
    # The interpreter needs minutes for these two; the card runs them.
    checks = [name for name in CHECKS if name not in {"sampler_distribution", "prefill_long"}]
    # It can read FP8, but loses the carry when it rounds to it.
    checks += ["fp8_one_token_pages", "fp8_paired_ungrouped"]
    assert run("interpret", *checks, TRITON_INTERPRET="1") == checks


def test_every_kernel_compiles_for_b200(tmp_path):
    assert set(run("compile", "100", TRITON_CACHE_DIR=str(tmp_path))) == KERNELS
