"""CPU kernels for torch-npu's real operator schemas, written from the vendor's documents.

Each computes the documented result and asserts the documented limits, which the wheel's own shape
rules do not check. The dispatcher drops arguments left at their defaults, so the defaults here are
the vendor's.
"""

from itertools import pairwise

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_lengths=None,
    actual_seq_lengths_kv=None,
    block_table=None,
    num_heads=1,
    scale=1.0,
    input_layout="BSH",
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
    softmax_lse_flag=False,
):
    kv_heads = num_key_value_heads or num_heads
    assert query.dtype in HALVES and query.dtype == key.dtype == value.dtype, "16-bit operands only"
    assert all(each.is_contiguous() for each in (query, key, value)), "contiguous operands only"
    assert key.shape == value.shape
    assert query.shape[-2] == num_heads <= 256
    assert num_heads % kv_heads == 0 and num_heads // kv_heads <= 64
    if sparse_mode == 0:
        assert atten_mask is None, "full masks are not emulated"
    else:
        assert sparse_mode in (2, 3)
        assert atten_mask.shape == (2048, 2048) and atten_mask.is_contiguous()
        assert atten_mask.dtype in (torch.bool, torch.int8, torch.uint8)

    if input_layout == "BSND":
        assert actual_seq_lengths is None and actual_seq_lengths_kv is None and block_table is None
        head_size = query.shape[3]
        assert key.shape[2] == kv_heads and head_size <= 512 and head_size % 8 == 0
        assert len(query) <= (128 if head_size % 16 else 65536)
        rows = zip(query, key, value, strict=True)
    else:
        assert input_layout == "TND" and block_table is not None, "only paged TND is emulated"
        assert query.ndim == 3 and query.shape[2] in (64, 128, 192)
        assert key.shape[1:] == (block_size, kv_heads * query.shape[2]) and key.shape[2] <= 65535
        assert block_size in (128, 256, 384, 512)
        rows = _paged_rows(
            query, key, value, block_table, actual_seq_lengths, actual_seq_lengths_kv
        )
    attended = [_attend(*row, scale, atten_mask, sparse_mode) for row in rows]
    output, log_sums = map(torch.cat, zip(*attended, strict=True))
    if softmax_lse_flag:
        assert input_layout == "TND" and not sparse_mode, "only these log-sums are emulated"
    return output.view_as(query).to(query.dtype), log_sums if softmax_lse_flag else torch.empty(0)


def _paged_rows(query, key, value, table, query_ends, kv_lengths):
    """Each row's queries [Q, H, D], keys and values [K, G, D]."""
    assert table.dtype == torch.int32 and table.ndim == 2 and table.is_contiguous()
    assert len(table) == len(query_ends) == len(kv_lengths) <= 4096, "equal row counts"
    assert query_ends[-1] == len(query), "the query lengths end at T"
    assert query_ends == sorted(query_ends), "the query lengths are cumulative"
    block_counts = [-(-length // key.shape[1]) for length in kv_lengths]
    assert max(block_counts) <= table.shape[1], "a row is longer than its block table"
    assert sum(block_counts) <= len(key), "the rows hold more blocks than the cache has"
    for row, (start, end) in enumerate(pairwise([0, *query_ends])):
        blocks, length = table[row, : block_counts[row]], kv_lengths[row]
        assert length or start == end, "queries without keys"
        keys, values = (
            half.index_select(0, blocks).flatten(0, 1)[:length].unflatten(1, (-1, query.shape[2]))
            for half in (key, value)
        )
        yield query[start:end], keys, values


def _attend(queries, keys, values, scale, template, sparse_mode):
    grouped = queries.float().unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("qgrd,kgd->grqk", grouped, keys.float()) * scale
    if sparse_mode and len(queries) > 1:
        # The template stands for an endless one, read by distance from the diagonal.
        shift = len(keys) - len(queries) if sparse_mode == 3 else 0
        ahead = torch.arange(len(keys)) - torch.arange(len(queries))[:, None] - shift
        hidden = template[(-ahead).clamp(0, 2047), ahead.clamp(0, 2047)] != 0
        # A row that sees nothing gives zeros.
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        weights = weights.masked_fill(hidden.all(-1, keepdim=True), 0)
    else:
        weights = scores.softmax(-1)
    output = torch.einsum("grqk,kgd->qgrd", weights, values.float()).flatten(1, 2)
    return output, scores.logsumexp(-1).flatten(0, 1).T[..., None]  # [Q, H, D] and [Q, H, 1]


def npu_scatter_pa_kv_cache(
    key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"
):
    operands = (key, value, key_cache, value_cache)
    assert all(each.is_contiguous() for each in (*operands, slot_mapping)), "contiguous only"
    assert len({each.dtype for each in operands}) == 1 and key.dtype in FLOATS
    assert slot_mapping.dtype in (torch.int32, torch.int64) and slot_mapping.shape == key.shape[:1]
    assert key.ndim == 3 and key.shape == value.shape and key_cache.shape == value_cache.shape
    assert cache_mode in ("Norm", None), "PA_NZ is another layout: [blocks, G * D / 16, block, 16]"
    assert key_cache.shape[2:] == key.shape[1:]
    # Which of two writes to a slot wins is undefined, so only the scratch block may have them.
    kept = slot_mapping[slot_mapping >= key_cache.shape[1]]
    assert len(kept.unique()) == len(kept), "a slot is written twice"
    assert slot_mapping.min() >= 0
    key_cache.flatten(0, 1)[slot_mapping] = key
    value_cache.flatten(0, 1)[slot_mapping] = value


def npu_top_k_top_p(logits, p=None, k=None):
    assert logits.ndim == 2 and logits.dtype in FLOATS
    assert p is not None or k is not None
    ascending, order = logits.float().sort(stable=True)
    if k is not None:
        assert k.dtype == torch.int32 and k.shape == logits.shape[:1], "k is int32 [B]"
        assert k.min() >= 1 and k.max() <= min(1024, logits.shape[1]), "k is in 1..1024"
        kth = ascending.gather(1, logits.shape[1] - k.long()[:, None])
        ascending = ascending.masked_fill(ascending < kth, -torch.inf)
    if p is not None:
        assert p.dtype == logits.dtype and p.shape == logits.shape[:1], "p is [B], as the logits"
        assert p.min() >= 0 and p.max() <= 1
        dropped = ascending.softmax(-1).cumsum(-1) <= 1 - p[:, None]
        dropped[:, -1] = False
        ascending = ascending.masked_fill(dropped, -torch.inf)
    return ascending.scatter(1, order, ascending).to(logits.dtype)


def npu_rms_norm(x, gamma, epsilon=1e-6):
    assert 2 <= x.ndim <= 8 and x.dtype in FLOATS
    assert gamma.dtype in (x.dtype, torch.float32) and gamma.shape == x.shape[-1:]
    inverse = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * inverse * gamma).to(x.dtype), inverse


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    assert x1.numel() and x1.shape == x2.shape and x1.dtype == x2.dtype == gamma.dtype
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def npu_rotary_mul(x, r1, r2, rotary_mode="half"):
    rows, tokens, heads, head_size = x.shape
    assert rotary_mode == "half", "interleaving is not emulated"
    assert head_size % 2 == 0 and head_size < 896 and rows < 1000 and heads < 1000
    assert r1.shape == r2.shape == (1, tokens, 1, head_size), "full-width tables"
    assert x.dtype == r1.dtype == r2.dtype and x.dtype in FLOATS
    first, second = x.chunk(2, -1)
    return x * r1 + torch.cat([-second, first], -1) * r2


def npu_swiglu(x, dim=-1):
    assert x.is_contiguous() and x.numel() and x.dtype in FLOATS and x.shape[dim] % 2 == 0
    first, second = x.float().chunk(2, dim)
    return (first * first.sigmoid() * second).to(x.dtype)


KERNELS = {name: kernel for name, kernel in globals().items() if name.startswith("npu_")}
