"""Audio to Thinker embeddings: a second at a time with a paged cache, or a reference clip whole."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from omni_duplex.audio.files import MAX_REFERENCE_S
from omni_duplex.core.pcm import Samples, silence
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.engine.cache import kv_cache
from omni_duplex.engine.cache.kv_cache import BatchShape, CacheShape, Ints, PagePool, Row
from omni_duplex.engine.decoder_stage import copy_rows
from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.layers import spectra
from omni_duplex.engine.layers.encoder import WHISPER, EncoderStack, MelConvolutions
from omni_duplex.engine.scheduler import Deferred, Scheduler, Stage
from omni_duplex.engine.weights import Weights
from omni_duplex.models.minicpmo.config import MEL_BINS, RATE_HZ, UNIT_S, Config
from omni_duplex.platforms.operands import AttentionPlan

UNIT_SAMPLES = int(UNIT_S * RATE_HZ)
UNIT_FRAMES = 50  # of the encoder; twice as many of mel

# The authors put 560 zeros before the stream and take the spectrum of all that they retain, up
# to 80 samples short of the unit's end. Only 105 of those mel frames are new or needed: the
# unit's 100, two before and three after. These sizes cut out the samples that they cover.
_SAMPLES_BEFORE, _SAMPLES_UNSEEN, _SAMPLES_MIRRORED = 1080, 80, 40
_UNIT_START = 520  # in that cut: the centre of the unit's first mel frame
_FIXED_FLOOR_UNITS = 4
_REFERENCE_BUCKETS = (int(MAX_REFERENCE_S / UNIT_S),)  # blocks; launches cost more than padding
_NO_PEAK = -10.0


class AudioTower:
    def __init__(self, weights: Weights, config: Config) -> None:
        audio, width, out = config.audio, config.audio.width, config.thinker.width
        apm, projection = weights / "apm", weights / "audio_projection_layer"
        self.platform = weights.platform
        self.cache_shape = CacheShape(
            audio.layers,
            audio.heads,
            width // audio.heads,
            self.platform.cache_dtype(weights.dtype),
        )
        # The authors empty the cache when a unit and two extra frames would fill the positions.
        self.max_cached = (config.audio_positions - 3) // UNIT_FRAMES * UNIT_FRAMES
        self.pool_size = config.audio_pool
        self.convolve = MelConvolutions(apm, MEL_BINS, width)
        self._positions = apm.get("embed_positions.weight", config.audio_positions, width)
        self._stack = EncoderStack(apm, audio, WHISPER)
        self._project1 = projection.linear(width, {"linear1": out})
        self._project2 = projection.linear(out, {"linear2": out})

    def embed(self, x: Tensor, pool: PagePool, plan: AttentionPlan) -> Tensor:
        """Convolved frames [T, C] -> Thinker embeddings [T / 5, width]."""

        def attend(layer: int, qkv: Tensor) -> Tensor:
            queries = self.platform.store_qkv(qkv, pool.layers[layer], plan)
            return self.platform.paged_attention(queries, pool.layers[layer], plan)

        x = self._stack(x + self._positions.index_select(0, plan.positions), attend)
        x = self._project2(functional.relu(self._project1(x)))
        return x.view(-1, self.pool_size, x.shape[1]).mean(1)


class Peaks(NamedTuple):
    """A unit's highest log10 mel power. Only later units need it, so nothing waits for it."""

    batch: Sequence[tuple[float, float]]
    row: int

    def read(self, is_oldest: bool) -> float:
        """The retained audio is mirrored at its start, so the oldest unit's differs."""
        return self.batch[self.row][is_oldest]


@dataclass(frozen=True)
class EncodeRequest:
    cut: Samples
    unit_index: int
    retained: Sequence[Peaks]  # the earlier units that the authors retain, oldest first
    pages: Ints
    cached: int

    @property
    def earlier_peak(self) -> float:
        """For the device's thread."""
        return max((each.read(not at) for at, each in enumerate(self.retained)), default=_NO_PEAK)


class EncodeResult(NamedTuple):
    embeddings: Tensor  # [10, width]
    peaks: Peaks


class AudioStage(Stage[EncodeRequest, EncodeResult]):
    name = "audio_encoder"
    depth = 2
    fills_gaps = True

    def __init__(self, encoder: AudioTower, sessions: int, resident: int, movable: bool) -> None:
        """The pool holds `resident` whole caches, and one for reference clips."""
        self.max_rows = min(sessions, 32)
        self.encoder = encoder
        page_size = encoder.platform.page_size
        session_frames = kv_cache.round_to_pages(encoder.max_cached, page_size)
        frames = (resident + 1) * session_frames
        self.pool = PagePool(encoder.cache_shape, frames, encoder.platform, movable=movable)
        self._reference_pages = self.pool.take(encoder.max_cached)
        self._graphs = Graphs(encoder.platform)

    def run(self, items: Sequence[EncodeRequest]) -> Sequence[EncodeResult]:
        embeddings, peaks = self._run(items, self._graphs.pad(len(items)))
        on_host, rows = self.encoder.platform.download(peaks), copy_rows(embeddings[: len(items)])
        batch = Deferred(lambda: on_host().tolist())
        return [EncodeResult(row, Peaks(batch, at)) for at, row in enumerate(rows)]

    def warm_up(self) -> None:
        for rows in self._graphs.sizes_to_warm(self.max_rows):
            self._run([], rows)
        self.encode_reference(torch.zeros(MEL_BINS, 2 * UNIT_FRAMES))

    def encode_reference(self, mel: Tensor) -> Tensor:
        """[bins, frames] -> [frames / 10, width]. A block sees itself and the past."""
        count = mel.shape[1]
        frames = -(-count // 2)
        starts = range(0, frames, UNIT_FRAMES)
        rows = [Row(self._reference_pages, at, min(UNIT_FRAMES, frames - at)) for at in starts]
        blocks = self._graphs.pad(len(rows), _REFERENCE_BUCKETS)
        shape = BatchShape(blocks, blocks * UNIT_FRAMES, UNIT_FRAMES, len(self._reference_pages))
        padded = np.pad(mel.T.numpy(), ((0, 2 * shape.tokens - count), (0, 0)))
        metadata = self.pool.batch_metadata(rows, shape, causal=False)
        (embeddings,) = self._graphs.run(
            self._reference, padded, np.array([count], np.int32), metadata
        )
        return embeddings[: frames // self.encoder.pool_size].clone()

    def _reference(self, mel: Tensor, count: Tensor, plan: AttentionPlan) -> Sequence[Tensor]:
        is_real = torch.arange(len(mel), device=mel.device) < count
        x = self.encoder.convolve(mel[None], is_real[None])[0]
        return [self.encoder.embed(x, self.pool, plan)]

    def _run(self, items: Sequence[EncodeRequest], rows: int) -> Sequence[Tensor]:
        cuts = np.zeros((rows, spectra.HOP * 104 + spectra.WINDOW), np.float32)
        facts = np.zeros((2, rows), np.float32)
        for row, item in enumerate(items):
            cuts[row], facts[:, row] = item.cut, (item.unit_index, item.earlier_peak)
        shape = BatchShape(rows, rows * UNIT_FRAMES, UNIT_FRAMES, len(self._reference_pages))
        placed = [Row(item.pages, item.cached, UNIT_FRAMES) for item in items]
        metadata = self.pool.batch_metadata(placed, shape, causal=False)
        return self._graphs.run(self._forward, cuts, facts, metadata)

    def _forward(self, cuts: Tensor, facts: Tensor, plan: AttentionPlan) -> Sequence[Tensor]:
        unit_index, earlier_peak = facts
        mel, peaks = streaming_mel(cuts, unit_index, earlier_peak)
        is_real = (torch.arange(mel.shape[1], device=mel.device) >= 2) | (unit_index[:, None] > 0)
        x = self.encoder.convolve(mel, is_real)[:, 1:-1]
        embeddings = self.encoder.embed(x.flatten(0, 1), self.pool, plan)
        return embeddings.view(len(cuts), -1, embeddings.shape[1]), peaks


def streaming_mel(cuts: Tensor, unit_index: Tensor, earlier_peak: Tensor) -> tuple[Tensor, Tensor]:
    """The encoder's input [B, 104, bins], and the two values [B, 2] of `Peaks`."""
    log_mel = spectra.log_power(cuts, MEL_BINS, RATE_HZ)
    frame_peaks = log_mel.amax(1)
    floor = torch.maximum(frame_peaks.amax(1), earlier_peak) - spectra.RANGE_LOG10
    floor = torch.where(unit_index < _FIXED_FLOOR_UNITS, _NO_PEAK, floor)
    mel = spectra.whisper_scale(log_mel[..., :-1], floor[:, None, None])

    start = cuts[:, _UNIT_START : _UNIT_START + spectra.HOP + spectra.WINDOW // 2]
    mirrored = torch.cat([start[:, 1 : 1 + spectra.WINDOW // 2].flip(1), start], 1)
    mirrored_peaks = spectra.log_power(mirrored, MEL_BINS, RATE_HZ).amax(1)
    as_oldest = torch.cat([mirrored_peaks, frame_peaks[:, 4:102]], 1)
    return mel.mT, torch.stack([frame_peaks[:, 2:102].amax(1), as_oldest.amax(1)], 1)


# Given the frames that it holds and those to be added, a session's pages for one step.
AudioCache: TypeAlias = Callable[[int, int, Priority], AbstractAsyncContextManager[Ints]]
# The same lengths for the next step, and when that is expected.
Prefetch: TypeAlias = Callable[[int, int, float], None]


class AudioStream:
    """One session's place in its microphone stream."""

    def __init__(
        self, stage: AudioStage, cache: AudioCache, prefetch: Prefetch | None = None
    ) -> None:
        self._prefetch = prefetch
        self._stage = stage
        self._cache = cache
        self._before = silence(_SAMPLES_BEFORE)
        self._unit_index = 0
        self._retained: tuple[Peaks, ...] = ()
        self.cached = 0

    async def encode(self, scheduler: Scheduler, samples: Samples, ticket: Ticket) -> Tensor:
        if len(self._retained) == 29:  # with this unit, 30 s: the oldest 10 go
            self._retained = self._retained[10:]
        cached = self.cached % self._stage.encoder.max_cached
        seen = np.concatenate([self._before, samples[:-_SAMPLES_UNSEEN]])
        cut = np.concatenate([seen, seen[-2 : -2 - _SAMPLES_MIRRORED : -1]])
        asked_s = time.monotonic()
        async with self._cache(cached, UNIT_FRAMES, ticket.priority) as pages:
            # Add the wait for the pages to the deadline, so that it joins the next round.
            ticket = ticket.until(ticket.deadline_s + time.monotonic() - asked_s)
            request = EncodeRequest(cut, self._unit_index, self._retained, pages, cached)
            encoded = await scheduler.submit(self._stage, request, ticket)

        self._before = samples[-_SAMPLES_BEFORE:]
        self._unit_index += 1
        self._retained += (encoded.peaks,)
        self.cached = cached + UNIT_FRAMES
        if self._prefetch:
            self._prefetch(
                self.cached % self._stage.encoder.max_cached, UNIT_FRAMES, asked_s + UNIT_S
            )
        return encoded.embeddings
