"""The checks that every platform must pass, against an oracle in float64 NumPy.

A backend's test suite runs them all:

    @pytest.mark.parametrize("check", CHECKS)
    def test_conformance(check):
        CHECKS[check](select_platform("mine", "bfloat16"))

One that sets `has_fp8` runs `FP8_CHECKS` too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_duplex.platforms.base import Platform
from omni_duplex.platforms.fp8 import FP8, FP8_MAX, Fp8Linear, Fp8Rows
from omni_duplex.platforms.operands import (
    AttentionPlan,
    Convolution,
    HeadNorm,
    HostLengths,
    LayerCache,
    Penalty,
    Rotation,
    Sampling,
    Snake,
    Tails,
)

__all__ = ["CHECKS", "FP8_CHECKS"]

Exact: TypeAlias = NDArray[np.float64]

# Of |result - oracle| / |oracle| for each token: a few roundings to the type.
_TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2, FP8: 4e-2}
_TWO_FP8_ROUNDINGS = 5e-2


def _random(ops: Platform, *shape: int) -> Tensor:
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return torch.from_numpy(values).to(ops.device, ops.dtype)


def _ints(ops: Platform, values: Any) -> Tensor:
    return ops.upload(np.array(values, np.int32))


def _floats(ops: Platform, values: Any) -> Tensor:
    return ops.upload(np.array(values, np.float32))


def _exact(tensor: Tensor) -> Exact:
    return tensor.cpu().double().numpy()


def _expect(result: Tensor, oracle: Exact, tolerance: float | None = None) -> None:
    tolerance = tolerance or _TOLERANCES[result.dtype]
    assert result.shape == oracle.shape, f"shape {tuple(result.shape)}, not {oracle.shape}"
    errors = np.linalg.norm(_exact(result) - oracle, axis=-1)
    worst = np.max(errors / np.maximum(np.linalg.norm(oracle, axis=-1), 1e-30))
    assert worst <= tolerance, f"relative error {worst:.2e} in {result.dtype}"


def _normalized(x: Exact, weight: Tensor, bias: Tensor | None, epsilon: float) -> Exact:
    if bias is not None:
        x = x - x.mean(-1, keepdims=True)
    scaled: Exact = x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon) * _exact(weight)
    return scaled if bias is None else scaled + _exact(bias)


def _softmax(scores: Exact) -> Exact:
    weights: Exact = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)  # type: ignore[no-any-return]


def _attended(queries: Exact, keys: Exact, values: Exact, causal: bool) -> Exact:
    """[Q, H, D] over [K, G, D]."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (each.repeat(group, axis=1).transpose(1, 0, 2) for each in (keys, values))
    scores = queries.transpose(1, 0, 2) @ keys.transpose(0, 2, 1) / np.sqrt(queries.shape[2])
    if causal:
        visible = np.tri(len(queries), keys.shape[1], keys.shape[1] - len(queries), dtype=bool)
        scores = np.where(visible, scores, -np.inf)
    return (_softmax(scores) @ values).transpose(1, 0, 2)


def _norms(ops: Platform) -> None:
    for width in (576, 4096):
        x, residual = _random(ops, 2, 5, width)
        weight, bias, gate = _random(ops, 3, width)
        for added in (None, residual):
            base = 0 if added is None else _exact(added)
            normed, total = ops.add_rms_norm(x, added, weight, 0.1)
            _expect(total, _exact(x) + base)
            _expect(normed, _normalized(_exact(x) + base, weight, None, 0.1))
            for scale in (None, gate):
                expected = _exact(x) * (1 if scale is None else _exact(scale)) + base
                normed, total = ops.add_layer_norm(x, added, weight, bias, 0.1, scale)
                _expect(total, expected)
                _expect(normed, _normalized(expected, weight, bias, 0.1))


def _linear_layers(ops: Platform) -> None:
    """Alone and with their neighbours, for few tokens and for more."""
    shapes = [
        (1, 768, 208),
        (5, 336, 1100),
        (2, 4096, 1056),
        (70, 512, 96),
        (3, 200, 40),
        (4, 3328, 24),
    ]
    for tokens, inputs, outputs in shapes:
        (x, residual), gain = _random(ops, 2, tokens, inputs), _random(ops, inputs)
        weight, bias = _random(ops, outputs, inputs) / inputs**0.5, _random(ops, outputs)
        linear, y = ops.linear(weight, bias), _exact(x) @ _exact(weight).T + _exact(bias)
        _expect(linear(x[None]), y[None])
        gelu = y / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3)))
        _expect(ops.gelu_linear(x, linear), gelu)
        for added in None, residual:
            total = _exact(x) + (0 if added is None else _exact(added))
            y = _normalized(total, gain, None, 0.1) @ _exact(weight).T + _exact(bias)
            gate, up = np.split(y, 2, axis=-1)
            for is_gated, expected in (False, y), (True, gate / (1 + np.exp(-gate)) * up):
                results = ops.normed_linear(x, added, gain, 0.1, linear, is_gated=is_gated)
                _expect(results[0], expected)
                _expect(results[1], total)


def _swiglu(ops: Platform) -> None:
    x = _random(ops, 3, 2 * 1536)
    gate, up = np.split(_exact(x), 2, axis=-1)
    _expect(ops.swiglu(x), gate / (1 + np.exp(-gate)) * up)


def _snake(ops: Platform) -> None:
    x, alpha, lengths = _random(ops, 3, 37, 64), _random(ops, 64).abs() + 0.2, [37, 0, 20]
    waves, gain = np.sin(_exact(x) * _exact(alpha)) ** 2, _random(ops, 2, 64)[0]
    _expect(ops.snake_beta(x, alpha, gain), _exact(x) + waves * _exact(gain))
    expected = _exact(x) + waves / _exact(alpha)
    for row, length in enumerate(lengths):
        expected[row, length:] = 0
    _expect(ops.snake(x, alpha, _ints(ops, lengths)), expected)


def _convolve(ops: Platform) -> None:
    for rows, steps, inputs, outputs, taps, dilation, padding in (
        (2, 150, 96, 192, 7, 9, 0),
        (3, 21, 64, 64, 3, 5, 5),
        (1, 9, 24, 40, 1, 1, 0),
    ):
        x, (bias, gain, alpha) = _random(ops, rows, steps, inputs), _random(ops, 3, outputs)
        weight = _random(ops, outputs, inputs, 1, taps) / (inputs * taps) ** 0.5
        weight, alpha = weight.contiguous(memory_format=ops.convolution_format), alpha.abs() + 0.2
        layer = Convolution(weight, bias, dilation, padding)
        padded = np.pad(_exact(x), ((0, 0), (padding, padding), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (taps - 1) * dilation + 1, 1)
        y = np.tensordot(windows[..., ::dilation], _exact(weight)[:, :, 0], ((2, 3), (1, 2)))
        y += _exact(bias)
        residual, lengths = _random(ops, *y.shape), [7, y.shape[1], 0][:rows]
        _expect(ops.convolve(x, layer, residual), y + _exact(residual))
        waves = np.sin(y * _exact(alpha)) ** 2
        _expect(ops.convolve(x, layer, snake=Snake(alpha, gain)), y + waves * _exact(gain))
        is_real = (np.arange(y.shape[1]) < np.array(lengths)[:, None])[..., None]
        masking = Snake(alpha, lengths=_ints(ops, lengths))
        _expect(ops.convolve(x, layer, snake=masking), (y + waves / _exact(alpha)) * is_real)


def _tails(ops: Platform, width: int) -> Tails:
    tail = _random(ops, 4, 2, width)
    return Tails(tail, _ints(ops, [7, 1, 4, 0]), torch.full_like(tail, torch.nan))


def _expect_windows(windows: Tensor, tails: Tails, frames: Exact) -> None:
    joined, lengths = np.concatenate([_exact(tails.old), frames], axis=1), tails.lengths.tolist()
    _expect(windows, np.stack([joined[:, at : at + 3].reshape(4, -1) for at in range(7)], 1))
    _expect(tails.new, np.stack([joined[row, at : at + 2] for row, at in enumerate(lengths)]))


def _causal_windows(ops: Platform) -> None:
    x, tails = _random(ops, 4, 7, 48), _tails(ops, 48)
    _expect_windows(ops.causal_windows(x, *tails), tails, _exact(x))


def _normed_windows(ops: Platform) -> None:
    for width in (48, 576, 4096):
        (x, residual), (weight, bias, gate) = _random(ops, 2, 4, 7, width), _random(ops, 3, width)
        tails, exact = _tails(ops, width), _exact(x) * _exact(gate) + _exact(residual)
        windows, total = ops.normed_windows(x, residual, weight, bias, 0.1, gate, tails=tails)
        _expect(total, exact)
        _expect_windows(windows, tails, _normalized(exact, weight, bias, 0.1))
        tails, y = _tails(ops, width), _normalized(_exact(x), weight, bias, 0.1)
        windows, _ = ops.normed_windows(x, None, weight, bias, 0.1, tails=tails, mish=True)
        _expect_windows(windows, tails, y * np.tanh(np.logaddexp(0, y)))


def _plan(
    ops: Platform, counts: Sequence[int], lengths: Sequence[int], page_size: int, causal: bool
) -> tuple[AttentionPlan, list[NDArray[np.int64]]]:
    """A plan over shuffled pages, with a padding row and padding tokens, and each row's slots."""
    width = -(-max(lengths) // page_size)
    pages = 1 + np.random.default_rng(0).permutation(len(counts) * width).reshape(-1, width)
    slots = [
        table[np.arange(length) // page_size] * page_size + np.arange(length) % page_size
        for table, length in zip(pages, lengths, strict=True)
    ]
    padding = 1 if max(counts) == 1 else 3
    new = np.concatenate(
        [
            *(row[len(row) - count :] for row, count in zip(slots, counts, strict=True)),
            [0] * padding,
        ]
    )
    plan = AttentionPlan(
        query_starts=_ints(ops, np.cumsum([0, *counts, 0])),
        kv_lengths=_ints(ops, [*lengths, 0]),
        page_table=_ints(ops, [*pages, [0] * width]),
        slots=_ints(ops, new),
        positions=_ints(ops, np.zeros_like(new)),
        causal=causal,
        max_queries=max(counts),
        host=HostLengths([*counts, 0], [*lengths, 0]),
    )
    return plan, slots


def _cache(
    ops: Platform, plan: AttentionPlan, page_size: int, heads: int, size: int, is_fp8: bool = False
) -> LayerCache:
    halves = _random(ops, 2, plan.page_table.numel() + 1, page_size, heads, size)
    return LayerCache(*(halves.to(FP8) if is_fp8 else halves))


def _paged_attention(
    ops: Platform,
    heads: tuple[int, int, int],
    counts: Sequence[int],
    lengths: Sequence[int],
    causal: bool = True,
    page_size: int | None = None,
    is_fp8: bool = False,
) -> None:
    page_size = page_size or ops.page_size
    plan, slots = _plan(ops, counts, lengths, page_size, causal)
    cache = _cache(ops, plan, page_size, heads[1], heads[2], is_fp8)
    queries = _random(ops, len(plan.slots), heads[0], heads[2])
    keys, values = (_exact(half.flatten(0, 1)) for half in cache)
    asked = np.split(_exact(queries), np.cumsum(counts))
    expected = [
        _attended(each, keys[row], values[row], causal)
        for each, row in zip(asked, slots, strict=False)
    ]
    _expect(ops.paged_attention(queries, cache, plan)[: sum(counts)], np.concatenate(expected))


def _paired_attention(
    ops: Platform, heads: tuple[int, int, int], lengths: Sequence[int], is_fp8: bool = False
) -> None:
    plan, slots = _plan(ops, [1] * len(lengths) + [0], [*lengths, 0], ops.page_size, False)
    cache = _cache(ops, plan, ops.page_size, heads[1], heads[2], is_fp8)
    queries = _random(ops, len(lengths) + 2, heads[0], heads[2])  # with a pair of padding
    keys, values = (_exact(half.flatten(0, 1)).repeat(heads[0] // heads[1], 1) for half in cache)
    scores = [
        np.exp(np.einsum("hd,khd->kh", query, keys[row]) / heads[2] ** 0.5)
        for query, row in zip(_exact(queries), slots, strict=False)
    ]
    expected = []
    for at in range(0, len(lengths), 2):
        weights, held = np.concatenate(scores[at : at + 2]), np.concatenate(slots[at : at + 2])
        expected.append(np.einsum("kh,khd->hd", weights / weights.sum(0), values[held]))
    _expect(ops.paired_attention(queries, cache, plan)[:-1], np.stack(expected))


def _store_qkv(ops: Platform, heads: tuple[int, int, int], norm_kind: str, rotates: bool) -> None:
    query_heads, kv_heads, size = heads
    plan, _ = _plan(ops, [3, 1], [ops.page_size + 1, 5], ops.page_size, True)
    cache, tokens = _cache(ops, plan, ops.page_size, kv_heads, size), len(plan.slots)
    expected_keys, expected_values = (_exact(half.flatten(0, 1)).copy() for half in cache)
    qkv = _random(ops, tokens, (query_heads + 2 * kv_heads) * size)
    parts = np.split(_exact(qkv).reshape(tokens, -1, size), [query_heads, -kv_heads], axis=1)
    queries, keys, values = parts

    gains, norm, rotation = _random(ops, 4, size), None, None
    if norm_kind != "none":
        norm = HeadNorm(gains[0], gains[1], 0.1, *(gains[2:] if norm_kind == "layer" else ()))
        queries = _normalized(queries, norm.query_weight, norm.query_bias, 0.1)
        keys = _normalized(keys, norm.key_weight, norm.key_bias, 0.1)
    if rotates:
        angles = 3 * _random(ops, tokens, size // 2).float()
        rotation, turn = Rotation(angles.cos(), angles.sin()), np.exp(1j * _exact(angles))[:, None]
        pairs = ((x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn for x in (queries, keys))
        queries, keys = (np.concatenate([each.real, each.imag], -1) for each in pairs)

    _expect(ops.store_qkv(qkv, cache, plan, norm, rotation), queries)
    slots = plan.slots.cpu().numpy()
    expected_keys[slots], expected_values[slots] = keys, values
    _expect(cache.keys[1:].flatten(0, 1), expected_keys[ops.page_size :])
    _expect(cache.values[1:].flatten(0, 1), expected_values[ops.page_size :])


def _fp8_store(ops: Platform) -> None:
    """It rounds to the nearest and saturates, in `store_qkv` as in `write_cache`."""
    plan, _ = _plan(ops, [3, 1], [ops.page_size + 1, 5], ops.page_size, True)
    fused, plain = (_cache(ops, plan, ops.page_size, 2, 128, is_fp8=True) for _ in range(2))
    qkv = _random(ops, len(plan.slots), 4 + 2 + 2, 128)
    qkv[0] *= 1000
    _expect(ops.store_qkv(qkv.flatten(1), fused, plan), _exact(qkv[:, :4]))
    ops.write_cache(qkv[:, 4:6], qkv[:, 6:], plain, plan.slots)
    for cache in fused, plain:
        halves = [ops.read_cache(half.flatten(0, 1), plan.slots[:4], ops.dtype) for half in cache]
        expected = _exact(qkv[:4, 4:]).clip(-FP8_MAX, FP8_MAX).reshape(4, -1)
        _expect(torch.cat(halves, 1).flatten(1), expected, _TOLERANCES[FP8])


def _fp8_linear(ops: Platform) -> None:
    """Outputs differ in size by more than FP8's normal range, so each needs its own scale."""
    larger = (20, 576, 1536), (40, 1024, 1280)
    for tokens, inputs, outputs in (1, 576, 1536), (5, 12288, 256), (3, 200, 1000), *larger:
        sizes = _floats(ops, np.resize([1, 1e3, 0, 0.3, 30], tokens)).to(ops.dtype)[:, None]
        gains = _floats(ops, np.geomspace(1e-6, 1e-1, outputs))[:, None]
        x, weight = _random(ops, tokens, inputs) * sizes, _random(ops, outputs, inputs) * gains
        rounded, bias = Fp8Rows.of(weight), _random(ops, outputs)
        product = _exact(x) @ _exact(weight).T
        _expect(ops.fp8_linear(x, rounded, bias), product + _exact(bias), _TWO_FP8_ROUNDINGS)
        evened = ops.fp8_linear(x, rounded).float() / gains.T
        _expect(evened, product / _exact(gains.T), _TWO_FP8_ROUNDINGS)


def _fp8_normed_linear(ops: Platform) -> None:
    """The oracle has the rounded weights, so one rounding is left, which a gate meets twice."""
    for tokens, inputs, outputs in (1, 576, 1536), (20, 1024, 512), (40, 1024, 1280):
        (x, residual), gain = _random(ops, 2, tokens, inputs), _random(ops, inputs)
        rounded = Fp8Rows.of(_random(ops, outputs, inputs) / inputs**0.5)
        linear = Fp8Linear(ops.fp8_linear, rounded, bias := _random(ops, outputs))
        matrix = _exact(rounded.values.cpu().float()) * _exact(rounded.scales)
        total = _exact(x) + _exact(residual)
        y = _normalized(total, gain, None, 0.1) @ matrix.T + _exact(bias)
        gate, up = np.split(y, 2, axis=-1)
        for is_gated, expected in (False, y), (True, gate / (1 + np.exp(-gate)) * up):
            results = ops.normed_linear(x, residual, gain, 0.1, linear, is_gated=is_gated)
            _expect(results[0], expected, _TWO_FP8_ROUNDINGS)
            _expect(results[1], total)


def _dense_attention(ops: Platform) -> None:
    queries, (keys, values) = _random(ops, 2, 9, 4, 72), _random(ops, 2, 2, 33, 4, 72)
    rows = zip(_exact(queries), _exact(keys), _exact(values), strict=True)
    _expect(
        ops.attention(queries, keys, values), np.stack([_attended(*row, False) for row in rows])
    )


def _distribution(logits: Exact, temperature: float, top_k: int, top_p: float) -> Exact:
    if top_k:
        logits = np.where(logits >= np.sort(logits)[-top_k], logits, -np.inf)
    shares, order = _softmax(logits / temperature), np.argsort(-logits)
    shares[order[np.cumsum(shares[order]) - shares[order] > top_p]] = 0
    return shares / shares.sum()  # type: ignore[no-any-return]


def _sampling(
    ops: Platform, settings: Sequence[tuple[float, int, float]], keys: Any, candidates: int
) -> Sampling:
    temperature, top_k, top_p = zip(*settings, strict=True)
    return Sampling(
        _floats(ops, temperature), _ints(ops, top_k), _floats(ops, top_p), _ints(ops, keys),
        candidates,
    )  # fmt: skip


def _sampler_distribution(ops: Platform) -> None:
    draws, logits = 400, np.random.default_rng(1).permutation(np.linspace(-3, 3, 24))
    keys = np.random.default_rng(2).integers(-(2**31), 2**31, draws)
    for setting in [(1.0, 0, 1.0), (0.7, 5, 1.0), (1.5, 0, 0.6), (2.0, 8, 0.5)]:
        filters = setting[1:] != (0, 1.0)
        sampling = _sampling(ops, [setting] * draws, keys, 128 if filters else 0)
        tokens = ops.sample(_floats(ops, [logits] * draws), sampling).cpu().numpy()
        seen, shares = np.bincount(tokens, minlength=24), _distribution(logits, *setting)
        assert not seen[shares == 0].any(), f"{setting} drew a token that it filters out"
        spread = np.sqrt(draws * shares * (1 - shares))
        assert (abs(seen - draws * shares) <= 4 * spread + 1).all(), f"{setting} drew {seen}"


def _sampler_filters(ops: Platform) -> None:
    """The lowest score that is kept, with ties and banned tokens among them."""
    settings = [(0.9, 50, 1.0), (0.7, 20, 0.8), (1.0, 1, 1.0), (1.3, 128, 0.3), (1.0, 0, 1.0)]
    for vocabulary in 3072, 9000:
        scores = np.random.default_rng(vocabulary).standard_normal((5, vocabulary), np.float32) - 2
        scores[0], scores[:, ::3] = scores[0].round(1), -np.inf
        floor = ops.lowest_kept(_floats(ops, scores), _sampling(ops, settings, [0] * 5, 128))
        for row, lowest, setting in zip(scores, floor.tolist(), settings, strict=True):
            kept = row[_distribution(row.astype(np.float64), *setting) > 0]
            assert lowest == (kept.min() if setting[1] else -np.inf), f"{setting} keeps {lowest}"


def _sampler_penalties(ops: Platform) -> None:
    logits = np.full((3, 9000), -9.0)
    logits[:, [5, 8500, 70]] = [[4, 3, 2], [-1, -1.5, -3], [4, 3, 2]]
    banned = torch.zeros(3, 9000, dtype=torch.bool, device=ops.device)
    banned[2, 5] = banned[2, 8500] = True
    ids = _ints(ops, [[5, 5], [5, 5], [1, 1]]).long()
    penalty = Penalty(ids, _floats(ops, [[0.5] * 2] * 3), _floats(ops, [[2] * 2] * 3))
    greedy, given = _sampling(ops, [(0, 0, 1)] * 3, [1, 2, 3], 0), _floats(ops, logits)
    tokens = ops.sample(given, greedy._replace(penalty=penalty, banned=banned)).tolist()
    assert tokens == [8500, 8500, 70], f"penalised and banned: {tokens}"
    assert ops.sample(given, greedy).tolist() == [5, 5, 5], "the logits were changed"
    for bans, expected in (None, [8500, 8500, 5]), (banned[2, :8600], [70, 70, 70]):
        tokens = ops.sample(given[:, :8600], greedy._replace(penalty=penalty, banned=bans)).tolist()
        assert tokens == expected, f"penalised in a slice: {tokens}"


def _sampler_seeds(ops: Platform) -> None:
    """A row draws the same alone as among rows that filter in other ways."""
    settings = [(1.0, 0, 1.0), (0.8, 20, 0.9), (0.0, 0, 1.0), (1.0, 0, 0.95), (1.0, 300, 1.0)]
    logits, keys = _random(ops, 5, 9000), [11, -7, 3, 2**31 - 1, 0]
    together = ops.sample(logits, _sampling(ops, settings, keys, 9000)).tolist()
    for row, candidates in enumerate([0, 128, 0, 9000, 9000]):
        alone = _sampling(ops, settings[row : row + 1], keys[row : row + 1], candidates)
        assert ops.sample(logits[row : row + 1], alone).item() == together[row], f"row {row}"
    reseeded = ops.sample(logits, _sampling(ops, settings, [5] * 5, 9000)).tolist()
    assert reseeded != together, "the keys have no effect"


def _download(ops: Platform) -> None:
    """It gives the result of the work that was queued before it."""
    x = _random(ops, 512, 512)
    product = (x @ x).float()
    _expect(torch.from_numpy(ops.download(product)()), _exact(x) @ _exact(x), _TOLERANCES[x.dtype])


def _graph_replay(ops: Platform) -> None:
    """A replay attends with the current lengths, not those at capture."""
    short, _ = _plan(ops, [1, 1], [3, 200], ops.page_size, True)
    long, slots = _plan(ops, [1, 1], [200, 150], ops.page_size, True)
    cache, queries = _cache(ops, short, ops.page_size, 2, 64), _random(ops, 3, 4, 64)
    result = ops.paged_attention(queries, cache, long)
    if ops.uses_graphs:
        graph = ops.capture(lambda: [ops.paged_attention(queries, cache, short)])
        short.kv_lengths.copy_(long.kv_lengths)
        (result,) = graph.replay(long.host)
    keys, values = (_exact(half.flatten(0, 1)) for half in cache)
    for row, held in enumerate(slots):
        asked = _exact(queries[row : row + 1])
        _expect(result[row : row + 1], _attended(asked, keys[held], values[held], True))


# (H, G, D) of real models.
_THINKER, _SMOLLM, _TALKER, _FLOW = (32, 8, 128), (9, 3, 64), (12, 12, 64), (8, 8, 64)

CHECKS: dict[str, Callable[[Platform], None]] = {
    "norms": _norms,
    "linear_layers": _linear_layers,
    "swiglu": _swiglu,
    "snake": _snake,
    "convolve": _convolve,
    "causal_windows": _causal_windows,
    "normed_windows": _normed_windows,
    "store_qkv_qwen3": partial(_store_qkv, heads=_THINKER, norm_kind="rms", rotates=True),
    "store_qkv_llama": partial(_store_qkv, heads=_SMOLLM, norm_kind="none", rotates=True),
    "store_qkv_flow": partial(_store_qkv, heads=_FLOW, norm_kind="layer", rotates=False),
    "decode": partial(_paged_attention, heads=_THINKER, counts=[1, 1, 1], lengths=[1, 1100, 129]),
    "decode_ungrouped": partial(_paged_attention, heads=_TALKER, counts=[1, 1], lengths=[70, 128]),
    "prefill": partial(_paged_attention, heads=_SMOLLM, counts=[37, 1, 20], lengths=[37, 90, 300]),
    "prefill_long": partial(_paged_attention, heads=_THINKER, counts=[18, 2], lengths=[1030, 2]),
    "not_causal": partial(
        _paged_attention, heads=(4, 4, 64), counts=[50, 50], lengths=[50, 1050], causal=False
    ),
    "one_token_pages": partial(
        _paged_attention, heads=_FLOW, counts=[6, 6], lengths=[200, 31], causal=False, page_size=1
    ),
    "paired": partial(_paired_attention, heads=(4, 2, 128), lengths=[89, 1100, 130, 1]),
    "paired_ungrouped": partial(_paired_attention, heads=(2, 2, 128), lengths=[89, 1100, 130, 1]),
    "paired_short": partial(_paired_attention, heads=(2, 2, 64), lengths=[49, 11]),
    "dense_attention": _dense_attention,
    "sampler_distribution": _sampler_distribution,
    "sampler_filters": _sampler_filters,
    "sampler_penalties": _sampler_penalties,
    "sampler_seeds": _sampler_seeds,
    "download": _download,
    "graph_replay": _graph_replay,
}

FP8_CHECKS: dict[str, Callable[[Platform], None]] = {
    "fp8_linear": _fp8_linear,
    "fp8_normed_linear": _fp8_normed_linear,
    "fp8_store": _fp8_store,
    **{
        f"fp8_{name}": partial(CHECKS[name], is_fp8=True)  # type: ignore[call-arg]
        for name in (
            "decode",
            "prefill",
            "not_causal",
            "one_token_pages",
            "paired",
            "paired_ungrouped",
        )
    },
}
