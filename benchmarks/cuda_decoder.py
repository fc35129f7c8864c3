"""The CUDA path at the Qwen3-8B shape, with random bfloat16 weights and 2k of context.

python benchmarks/cuda_decoder.py
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from triton.testing import do_bench, do_bench_cudagraph

from omni_duplex.engine.cache.kv_cache import BatchShape, Ints, Row
from omni_duplex.engine.decoder_stage import ExtendRequest
from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.language_model import LanguageModel
from omni_duplex.engine.sampling import SamplingStep, pack_steps, unpack_steps
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.platforms import select_platform
from omni_duplex.platforms.base import Platform

CONTEXT = 2048
QWEN3_8B = transformers.Qwen3Config(
    vocab_size=151_936,
    hidden_size=4096,
    intermediate_size=12288,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
)
STEP = SamplingStep(temperature=0.7, top_k=20, top_p=0.8)


def wall_ms(step: Callable[[], object], repeats: int = 20) -> float:
    """The median of a step that ends by reading its tokens on the host."""
    times_ms = []
    for _ in range(3 + repeats):
        start_s = time.perf_counter()
        step()
        times_ms.append(1000 * (time.perf_counter() - start_s))
    return statistics.median(times_ms[3:])


def time_steps(model: LanguageModel, pages: list[Ints]) -> None:
    with torch.device("cuda"):
        baseline = transformers.AutoModelForCausalLM.from_config(QWEN3_8B, dtype=torch.bfloat16)
    for rows in (1, 32):
        feeds = [
            ExtendRequest(each, CONTEXT - 1, [row], [STEP]) for row, each in enumerate(pages[:rows])
        ]
        ours_ms = wall_ms(lambda feeds=feeds: model.stage.run(feeds))  # type: ignore[misc]
        cache = transformers.DynamicCache()
        for layer in range(QWEN3_8B.num_hidden_layers):
            past = torch.randn(2, rows, 8, CONTEXT - 1, 128, device="cuda", dtype=torch.bfloat16)
            cache.update(past[0], past[1], layer)
        ids = torch.ones(rows, 1, dtype=torch.long, device="cuda")
        theirs_ms = wall_ms(
            lambda ids=ids, cache=cache: (  # type: ignore[misc]
                baseline(ids, past_key_values=cache).logits.argmax(-1).tolist()
            )
        )
        print(f"decode step, batch {rows}: {ours_ms:.2f} ms; transformers {theirs_ms:.1f} ms")


def time_attention(model: LanguageModel, pages: list[Ints], platform: Platform) -> None:
    source = torch.randn(1 << 29, device="cuda", dtype=torch.bfloat16)
    target = torch.empty_like(source)
    copy_rate = 2 * source.nbytes / do_bench(lambda: target.copy_(source), return_mode="median")
    for rows in (32, 64):
        placed = [Row(each, CONTEXT - 1, 1) for each in pages[:rows]]
        layout = model.pool.batch_metadata(
            placed, BatchShape(rows, rows, 1, len(pages[0])), causal=True
        )
        plan = Graphs(platform).plan(layout)
        queries = torch.randn(rows, 32, 128, device="cuda", dtype=torch.bfloat16)

        def attend(queries: torch.Tensor = queries, plan=plan) -> None:  # type: ignore[no-untyped-def]
            for cache in model.pool.layers:  # every layer, so that nothing comes from the L2 cache
                platform.paged_attention(queries, cache, plan)

        read_bytes = rows * CONTEXT * model.stage.decoder.cache_shape.token_bytes
        rate = read_bytes / do_bench_cudagraph(attend, return_mode="median")
        print(
            f"decode attention, batch {rows}: {rate / 1e9:.2f} TB/s, "
            f"{rate / copy_rate:.0%} of a copy's {copy_rate / 1e9:.2f}"
        )


def full_sort_sample(logits: torch.Tensor) -> torch.Tensor:
    ordered, ids = (logits.float() / STEP.temperature).sort(descending=True)
    ordered[:, STEP.top_k :] = -torch.inf
    shares = ordered.softmax(-1)
    shares.masked_fill_(shares.cumsum(-1) - shares > STEP.top_p, 0)
    return ids.gather(1, (shares / torch.empty_like(shares).exponential_()).argmax(-1, True))


def time_sampler(platform: Platform, rows: int = 64) -> None:
    logits = torch.randn(rows, QWEN3_8B.vocab_size, device="cuda", dtype=torch.bfloat16)
    sampling = unpack_steps(platform.upload(pack_steps([STEP] * rows, rows)), rows, 128)
    ours_ms = do_bench_cudagraph(lambda: platform.sample(logits, sampling), return_mode="median")
    sort_ms = do_bench_cudagraph(lambda: full_sort_sample(logits), return_mode="median")
    print(
        f"sampler, batch {rows}: {ours_ms:.3f} ms; "
        f"full sort {sort_ms:.3f} ms, {sort_ms / ours_ms:.1f}x"
    )


def main() -> None:
    platform = select_platform("cuda")
    print(platform.describe())
    with tempfile.TemporaryDirectory() as folder:
        QWEN3_8B.save_pretrained(folder)
        model = LanguageModel(
            Path(folder), Scheduler(platform), dummy=True, max_sessions=64, max_context=CONTEXT
        )
    pages = [model.pool.take(CONTEXT) for _ in range(64)]
    with torch.inference_mode():
        for cache in model.pool.layers:
            cache.keys.normal_()
            cache.values.normal_()
        time_attention(model, pages, platform)
        time_sampler(platform)
        time_steps(model, pages)


if __name__ == "__main__":
    main()
