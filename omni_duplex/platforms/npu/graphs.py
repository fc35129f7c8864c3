"""NPU graphs. Attention takes its lengths from the host, so a capture freezes them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from omni_duplex.platforms.operands import HostLengths


def length_arguments(lengths: HostLengths, tokens: int, *, pad_row: bool) -> dict[str, list[int]]:
    """The vendor's form: queries cumulative and ending at `tokens`, keys row by row.

    `pad_row` adds a row that takes the padding tokens, and reads one key of the scratch page.
    """
    ends, keys = list(accumulate(lengths.queries)), list(lengths.kv)
    if pad_row:
        ends.append(tokens)
        keys.append(1)
    return {"actual_seq_lengths": ends, "actual_seq_lengths_kv": keys}


class NpuGraph:
    def __init__(self, npu: Any, graph: Any, outputs: Sequence[Tensor], tokens: int) -> None:
        self._graph = graph
        self._outputs = outputs
        self._tokens = tokens
        self._replayed = npu.Event()

    @torch.inference_mode()
    def replay(self, lengths: HostLengths | None) -> Sequence[Tensor]:
        changes = length_arguments(lengths, self._tokens, pad_row=True) if lengths else {}
        self._replayed.synchronize()  # an update runs on its own stream, and must not overtake
        self._graph.update(cpu_update_input=[changes])  # even if empty: the replay waits for it
        self._graph.replay()
        self._replayed.record()
        return self._outputs
