"""The stage that turns windows of audio into the keys and values that the decoder attends to.

With graphs, a batch is one replay. Without, it stops after a slice of time and is submitted again,
since a CPU needs up to seconds for a window and more urgent work must get in between.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from omni_duplex.core.pcm import Samples
from omni_duplex.engine.cache.kv_cache import Ints, PagePool
from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.layers.spectra import HOP, WINDOW
from omni_duplex.engine.scheduler import Stage
from omni_duplex.models.whisper import RATE_HZ
from omni_duplex.models.whisper.config import FRAMES_PER_S, FULL_WINDOW_S
from omni_duplex.models.whisper.network import Network

MIN_WINDOW_S = 8  # below this, short phrases are misheard or repeated
SLICE_S = 0.02
_WINDOW_BUCKETS_S = (MIN_WINDOW_S, 12, 16, 22, FULL_WINDOW_S)
_ROW_BUCKETS = (1, 2, 3, 4, 6, 8)
_FRAMES_PER_TOKEN = 6  # a batch's frames, for each token that the platform allows in a prefill


@dataclass(frozen=True)
class EncodeRequest:
    samples: Samples
    window_s: int  # silence fills it up
    pages: Ints
    step: int = 0  # the next of the network's `encoder_steps`
    states: Tensor | None = None  # [frames, C], after the steps before


class EncoderStage(Stage[EncodeRequest, EncodeRequest | None]):
    """A result is the request for what is left to do, if anything is."""

    name = "whisper_encoder"
    max_rows = _ROW_BUCKETS[-1]

    def __init__(self, network: Network, pool: PagePool, is_alone: bool) -> None:
        self._network = network
        self._pool = pool
        self._platform = network.platform
        self._graphs = Graphs(self._platform)
        self.fills_gaps = is_alone  # beside other models, it would hold up their more urgent work
        self._wait_for_last: Callable[[], None] = lambda: None

    def pad_window_s(self, window_s: int) -> int:
        return self._graphs.pad(window_s, _WINDOW_BUCKETS_S)

    def fits(self, batch: Sequence[EncodeRequest], item: EncodeRequest) -> bool:
        is_alike = (item.window_s, item.step) == (batch[0].window_s, batch[0].step)
        return is_alike and len(batch) < self._most_rows(item.window_s)

    def run(self, items: Sequence[EncodeRequest]) -> Sequence[EncodeRequest | None]:
        if self._platform.uses_graphs:
            self._encode_whole(items, self._graphs.pad(len(items), _ROW_BUCKETS), items[0].window_s)
            results: Sequence[EncodeRequest | None] = [None] * len(items)
        else:
            results = self._encode_slice(items)
        # Nothing is read back, so batches would pile up on a card ahead of more urgent work.
        wait_for_earlier, self._wait_for_last = self._wait_for_last, self._platform.mark()
        (wait_for_earlier if self.fills_gaps else self._wait_for_last)()
        return results

    def warm_up(self) -> None:
        """Capture every shape. The rows are all padding, so no window's pages are touched."""
        for window_s in self._graphs.sizes_to_warm(FULL_WINDOW_S, _WINDOW_BUCKETS_S):
            for rows in self._graphs.sizes_to_warm(self._most_rows(window_s), _ROW_BUCKETS):
                self._encode_whole([], rows, window_s)

    def _most_rows(self, window_s: int) -> int:
        rows = _FRAMES_PER_TOKEN * self._platform.max_batch_tokens // (window_s * FRAMES_PER_S)
        return max((bucket for bucket in _ROW_BUCKETS if bucket <= rows), default=1)

    def _encode_whole(self, items: Sequence[EncodeRequest], rows: int, window_s: int) -> None:
        samples, slots = _pad_samples(items, rows, window_s), self._slots(items, rows, window_s)
        self._graphs.run(self._forward, samples, slots)

    def _forward(self, samples: Tensor, slots: Tensor) -> Sequence[Tensor]:
        self._network.encode(samples, self._network.encoder_steps, self._pool.layers, slots)
        return []

    def _encode_slice(self, items: Sequence[EncodeRequest]) -> Sequence[EncodeRequest | None]:
        until_s, steps = time.monotonic() + SLICE_S, self._network.encoder_steps
        shape = len(items), items[0].window_s
        slots = self._platform.upload(self._slots(items, *shape))
        if states := [item.states for item in items if item.states is not None]:
            x = torch.stack(states)
        else:
            x = self._platform.upload(_pad_samples(items, *shape))
        for step in steps[items[0].step :]:
            if step > items[0].step and time.monotonic() > until_s:
                pairs = zip(items, x.unbind(), strict=True)
                return [replace(item, step=step, states=row) for item, row in pairs]
            x = self._network.encode(x, steps[step : step + 1], self._pool.layers, slots)
        return [None] * len(items)

    def _slots(self, items: Sequence[EncodeRequest], rows: int, window_s: int) -> Ints:
        """[rows * frames]. Padding rows write to the scratch page."""
        slots = np.zeros((rows, window_s * FRAMES_PER_S), np.int32)
        for row, item in enumerate(items):
            slots[row] = self._pool.slots(item.pages, 0, slots.shape[1])
        return slots.reshape(-1)


def _pad_samples(items: Sequence[EncodeRequest], rows: int, window_s: int) -> Samples:
    """[rows, samples]: each window, mirrored at both ends as far as its spectrum reaches."""
    start, after = WINDOW // 2, WINDOW // 2 - HOP
    end = start + window_s * RATE_HZ
    windows = np.zeros((rows, end + after), np.float32)  # mirrored in place: the device waits
    for row, item in enumerate(items):
        windows[row, start : start + len(item.samples)] = item.samples
    windows[:, :start] = windows[:, 2 * start : start : -1]
    windows[:, end:] = windows[:, end - 2 : end - 2 - after : -1]
    return windows
