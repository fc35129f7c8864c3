import inspect
import logging

import numpy as np
import pytest
import torch

from omni_duplex.core.errors import SetupError
from omni_duplex.engine.cache.kv_cache import BatchShape, CacheShape, PagePool, Row
from omni_duplex.engine.graphs import Graphs
from omni_duplex.platforms import select_platform, survey
from omni_duplex.platforms.conformance import CHECKS
from omni_duplex.platforms.operands import Sampling
from tests.platforms.npu.emulated_card import ATTENTION, FREE_BYTES, TOTAL_BYTES, Graph
from tests.platforms.npu.vendor_kernels import KERNELS

pytestmark = [pytest.mark.core_model, pytest.mark.cpu, pytest.mark.usefixtures("card")]

WIDE_TOP_K = ("top-k and top-p", "a top-k up to 1024")


@pytest.mark.parametrize(("dtype", "graphs"), [("bfloat16", False), ("float16", True)])
def test_conformance_through_every_vendor_operator(card, dtype, graphs):
    platform = select_platform("npu", dtype, graphs)
    for check in CHECKS.values():
        check(platform)
    assert card.calls.keys() == KERNELS.keys()
    assert platform.fallbacks == {WIDE_TOP_K}
    assert bool(Graph.replays) == graphs


def test_float32_conforms_on_the_portable_attention_and_says_so_once(card, caplog):
    platform = select_platform("npu", "float32", graphs=True)
    with caplog.at_level(logging.WARNING):
        for check in CHECKS.values():
            check(platform)
    assert not card.calls[ATTENTION]
    assert caplog.text.count("portable paged attention: the fused one needs float16") == 1


def test_the_emulated_kernels_have_the_defaults_of_the_real_schemas():
    for name, kernel in KERNELS.items():
        real = {each.name: each for each in getattr(torch.ops.npu, name).default._schema.arguments}
        for parameter in inspect.signature(kernel).parameters.values():
            if parameter.default is not parameter.empty:
                assert parameter.default == real[parameter.name].default_value, (name, parameter)


def attend_to_batches(platform, head_size, page_size, causal):
    """Three batches of one shape, whose rows, query counts and key counts all differ."""
    platform.page_size = page_size
    pool = PagePool(CacheShape(1, 2, head_size, platform.dtype), 3 * 256, platform)
    torch.manual_seed(0)
    for half in pool.layers[0]:
        half.copy_(torch.randn(half.shape))
    pages, graphs = [pool.take(256) for _ in range(3)], Graphs(platform)

    def attend(queries, plan):
        return [platform.paged_attention(queries, pool.layers[0], plan)]

    outputs = []
    for batch in ([(0, 5)], [(200, 3), (0, 9), (127, 4)], [(130, 1), (17, 7)]):
        rows = [Row(held, *each) for held, each in zip(pages, batch, strict=False)]
        layout = pool.batch_metadata(rows, BatchShape(4, 16, 16, len(pages[0])), causal=causal)
        queries = torch.randn(16, 4, head_size).to(platform.device, platform.dtype)
        outputs.append(
            graphs.run(attend, queries, layout)[0][: sum(row.extend_len for row in rows)]
        )
    return torch.cat(outputs).float().cpu()


def check_replays(head_size=64, page_size=128, causal=True):
    expected = attend_to_batches(select_platform("cpu", "float16"), head_size, page_size, causal)
    platform = select_platform("npu", "float16", graphs=True)
    result = attend_to_batches(platform, head_size, page_size, causal)
    torch.testing.assert_close(result, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("page_size", "causal"), [(128, True), (1, False)])
def test_a_graph_follows_query_and_key_lengths(page_size, causal):
    check_replays(page_size=page_size, causal=causal)
    assert Graph.replays == 2


def test_portable_attention_is_rerun_because_a_graph_would_freeze_it():
    check_replays(head_size=32)
    assert Graph.replays == 0


def test_rows_may_share_all_their_pages():
    def attend(platform):
        torch.manual_seed(0)
        pool = PagePool(CacheShape(1, 2, 64, platform.dtype), 256, platform)
        for half in pool.layers[0]:
            half.flatten(0, 1)[platform.page_size :] = torch.randn(256, 2, 64)
        pages = pool.take(256)
        rows = [Row(pages, start, 50) for start in range(0, 250, 50)]
        layout = pool.batch_metadata(rows, BatchShape(5, 250, 50, len(pages)), causal=False)
        queries = torch.randn(250, 2, 64).half().to(platform.device)
        plan = Graphs(platform).plan(layout)
        return platform.paged_attention(queries, pool.layers[0], plan).cpu()

    result, expected = (attend(select_platform(name, "float16")) for name in ("npu", "cpu"))
    torch.testing.assert_close(result, expected, atol=2e-3, rtol=2e-3)


def test_a_graph_over_two_plans_is_refused():
    platform = select_platform("npu", graphs=True)
    pool = PagePool(CacheShape(1, 1, 64, platform.dtype), 128, platform)
    pages, shape = pool.take(128), BatchShape(1, 1, 1, 1)
    layouts = [pool.batch_metadata([Row(pages, start, 1)], shape, causal=True) for start in (3, 4)]

    def attend(queries, *plans):
        return [platform.paged_attention(queries, pool.layers[0], plan) for plan in plans]

    queries = torch.ones(1, 1, 64, dtype=platform.dtype, device=platform.device)
    with pytest.raises(ValueError, match="one plan"):
        Graphs(platform).run(attend, queries, *layouts)


@pytest.mark.parametrize("candidates", [128, 9000])
def test_a_seed_draws_the_same_token_in_a_graph_as_on_the_cpu(card, candidates):
    random = np.random.default_rng(0)
    logits = torch.tensor(random.normal(0, 3, (64, 9000)), dtype=torch.bfloat16)
    settings = (
        torch.tensor(random.choice([0, 0.7, 1.5], 64), dtype=torch.float32),
        torch.tensor(random.choice([1, 20, 100], 64), dtype=torch.int32),
        torch.tensor(random.choice([0.3, 0.8, 1], 64), dtype=torch.float32),
        torch.arange(64, dtype=torch.int32),
    )
    expected = select_platform("cpu").sample(logits, Sampling(*settings, candidates))
    platform = select_platform("npu", graphs=True)
    logits, *settings = (each.to(platform.device) for each in (logits, *settings))
    graph = platform.capture(lambda: [platform.sample(logits, Sampling(*settings, candidates))])
    assert card.calls["npu_top_k_top_p"] == (candidates <= 1024)
    assert graph.replay(None)[0].tolist() == expected.tolist()


def test_float32_convolutions_keep_their_mantissa(torch_npu):
    assert torch_npu.npu.conv.allow_hf32
    select_platform("npu")
    assert not torch_npu.npu.conv.allow_hf32
    assert not torch_npu.npu.matmul.allow_hf32


def swap_p_and_k(operator):
    return lambda logits, p, k: operator(logits, k, p)


def changing(**changes):
    """A fault that passes an operator's keyword arguments through `changes`."""

    def fault(operator):
        def call(*args, **kwargs):
            changed = {key: change(kwargs[key]) for key, change in changes.items()}
            return operator(*args, **kwargs | changed)

        return call

    return fault


def leaving_out(key):
    return lambda operator: (
        lambda *args, **kwargs: operator(*args, **{k: v for k, v in kwargs.items() if k != key})
    )


FAULTS = {
    "swapped p and k": ("npu_top_k_top_p", swap_p_and_k, "sampler_distribution"),
    "cumulative key lengths": (
        ATTENTION,
        changing(actual_seq_lengths_kv=lambda lengths: np.cumsum(lengths).tolist()),
        "decode_ungrouped",
    ),
    "inverted mask": (ATTENTION, changing(atten_mask=lambda mask: 1 - mask), "prefill"),
    "mask aligned to the start": (ATTENTION, changing(sparse_mode=lambda _: 2), "prefill"),
    "default scale": (ATTENTION, leaving_out("scale"), "dense_attention"),
    "default cache mode": ("npu_scatter_pa_kv_cache", leaving_out("cache_mode"), "store_qkv_llama"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_call_is_caught(torch_npu, monkeypatch, name):
    operator, fault, check = FAULTS[name]
    CHECKS[check](select_platform("npu"))
    monkeypatch.setattr(torch_npu, operator, fault(getattr(torch_npu, operator)))
    with pytest.raises(AssertionError):
        CHECKS[check](select_platform("npu"))


@pytest.mark.parametrize("stale", ["actual_seq_lengths", "actual_seq_lengths_kv"])
def test_stale_graph_lengths_are_caught(monkeypatch, stale):
    update = Graph.update

    def misspell(graph, cpu_update_input):
        (changes,) = cpu_update_input
        update(graph, [{key + "s" * (key == stale): value for key, value in changes.items()}])

    monkeypatch.setattr(Graph, "update", misspell)
    with pytest.raises(AssertionError):
        check_replays()
    if stale == "actual_seq_lengths_kv":
        with pytest.raises(AssertionError, match="relative error"):
            CHECKS["graph_replay"](select_platform("npu", graphs=True))


@pytest.mark.parametrize(
    ("soc_version", "name"), [(220, "A2"), (225, "A2"), (250, "A3"), (256, "A3")]
)
def test_the_card_is_detected_and_graphs_are_opt_in(card, soc_version, name):
    card.soc_version = soc_version
    platform = select_platform()
    assert (platform.name, platform.uses_graphs) == ("npu", False)
    assert platform.describe()["card"].endswith(f"({name})")
    assert platform.free_memory_bytes() == FREE_BYTES
    assert platform.peak_memory_bytes() == TOTAL_BYTES - FREE_BYTES


@pytest.mark.parametrize("soc_version", [200, 260])
def test_other_generations_are_refused(card, soc_version):
    card.soc_version = soc_version
    assert "neither an A2 nor an A3" in survey()["npu"]


def test_graphs_are_refused_where_capture_would_fail(monkeypatch):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    select_platform("npu")
    with pytest.raises(SetupError, match="TASK_QUEUE_ENABLE=2"):
        select_platform("npu", graphs=True)
