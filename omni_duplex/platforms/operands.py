"""The arguments of platform operations.

Shape letters, here and in all tensor code: B rows (sequences), T tokens or frames, C channels,
H query heads, G key/value heads, D head size, V vocabulary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from torch import Tensor

Linear: TypeAlias = Callable[[Tensor], Tensor]

SCRATCH_PAGE = 0  # padding writes here; nothing reads it


class LayerCache(NamedTuple):
    """One layer's keys and values. A slot is page number * page size + offset."""

    keys: Tensor  # [pages, page size, G, D]
    values: Tensor


class HostLengths(NamedTuple):
    """A batch's lengths as Python numbers, one per row, padding rows included."""

    queries: Sequence[int]
    kv: Sequence[int]


@dataclass(frozen=True)
class AttentionPlan:
    """Where a batch's tokens belong; made once and used by every layer.

    Rows are packed end to end. Padding rows have no queries and no keys. Tokens past the last
    row are padding too: their slots lie in the scratch page and their output is unspecified.
    """

    query_starts: Tensor  # [B + 1] int32
    kv_lengths: Tensor  # [B] int32, the new tokens included
    page_table: Tensor  # [B, most pages] int32
    slots: Tensor  # [T] int32
    positions: Tensor  # [T] int32
    causal: bool  # if so, a row's queries are the last of its keys
    max_queries: int  # a bound for every row, fixed within a graph
    host: HostLengths


class HeadNorm(NamedTuple):
    """Normalisation of each query and key head: RMS without biases, LayerNorm with them."""

    query_weight: Tensor  # [D]
    key_weight: Tensor
    epsilon: float
    query_bias: Tensor | None = None
    key_bias: Tensor | None = None


class Rotation(NamedTuple):
    """Rotary angles. Channel i of a head pairs with channel i + D/2."""

    cos: Tensor  # [T, D/2] float32
    sin: Tensor


class Convolution(NamedTuple):
    """Over [B, T, C], with a stride of one."""

    weight: Tensor  # [outputs, C, 1, taps], in the platform's `convolution_format`
    bias: Tensor
    dilation: int = 1
    padding: int = 0  # zeros at each end


class Snake(NamedTuple):
    """x + gain sin²(alpha x), and zero from each row's length on."""

    alpha: Tensor  # [C]
    gain: Tensor | None = None  # 1 / alpha if there is none, and only then are there lengths
    lengths: Tensor | None = None  # [B] int32


class Tails(NamedTuple):
    """What `causal_windows` takes beside its input."""

    old: Tensor  # [B, K - 1, C]
    lengths: Tensor  # [B] int32
    new: Tensor


class Penalty(NamedTuple):
    """Factors for chosen logits. An id may repeat in a row if its factors are the same."""

    ids: Tensor  # [B, N] int64
    if_positive: Tensor  # [B, N] float32
    if_negative: Tensor


class Sampling(NamedTuple):
    temperature: Tensor  # [B] float32; 0 is greedy
    top_k: Tensor  # [B] int32; 0 is off. Ties with the k-th logit are kept
    top_p: Tensor  # [B] float32; 1 is off. Applied after top-k; keeps the token that crosses it
    keys: Tensor  # [B] int32: with the token id, all that a row's noise depends on
    candidates: int  # no row that filters keeps more tokens than this; 0 if none filters
    penalty: Penalty | None = None
    banned: Tensor | None = None  # bool, [V] or [B, V]


class Graph(Protocol):
    def replay(self, lengths: HostLengths | None) -> Sequence[Tensor]:
        """Run again on the captured inputs. The outputs last until any graph is next replayed.

        `lengths` are those of the graph's attention plan, for devices that freeze them.
        """
