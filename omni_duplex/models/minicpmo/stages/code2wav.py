"""The stage that turns a chunk of speech codes into audio: conformer, DiT and HiFT."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from omni_duplex.core.pcm import Samples
from omni_duplex.engine.cache.kv_cache import BatchMetadata, BatchShape, Ints
from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.scheduler import Deferred, Stage
from omni_duplex.engine.weights import Weights
from omni_duplex.models.minicpmo.config import FRAMES_PER_CODE, MEL_BINS, FlowConfig
from omni_duplex.models.minicpmo.memory.flow_cache import EARLY_CODES, MAX_CHUNK_CODES, FlowCache
from omni_duplex.models.minicpmo.nn.conformer import LOOK_AHEAD, MAX_FRAMES, Conformer
from omni_duplex.models.minicpmo.nn.dit import BRANCHES, DiT
from omni_duplex.models.minicpmo.nn.hift import FRAME_SAMPLES, HiFT, Widths
from omni_duplex.platforms.operands import SCRATCH_PAGE, AttentionPlan, LayerCache

SILENCE_CODE = 4218
CODE_SAMPLES = FRAMES_PER_CODE * FRAME_SAMPLES
OVERLAP_FRAMES = 8  # HiFT sees these again, and the audio for them is cross-faded
OVERLAP_SAMPLES = OVERLAP_FRAMES * FRAME_SAMPLES

_ROW_BUCKETS = (1, 2, 4, 6, 8, 10, 12, 16, 20, 24)  # a row of padding costs a millisecond
_HISTORY_BUCKETS = (200, 484)  # codes: a voice of up to 6 s, or any
_VOICE_BUCKETS = (152, 400)  # codes
_SOURCE_NOISE_SAMPLES = 1 << 20


class Code2Wav:
    def __init__(self, flow: Weights, vocoder: Weights, config: FlowConfig, widths: Widths) -> None:
        self.platform, self.dtype = flow.platform, flow.dtype
        self.conformer = Conformer(flow, config)
        self.dit = DiT(flow, config)
        self.hift = HiFT(vocoder, widths)
        self.project_speaker = flow.linear(
            config.speaker_size, {"spk_embed_affine_layer": MEL_BINS}
        )
        # Fixed tables, so that a seed gives the same audio after a restart.
        generator, device = torch.Generator().manual_seed(0), self.platform.device
        self.flow_noise = torch.randn(MAX_FRAMES, MEL_BINS, generator=generator).to(device)
        self.source_noise = torch.randn(_SOURCE_NOISE_SAMPLES, generator=generator).to(device)
        self.fade = torch.hamming_window(2 * OVERLAP_SAMPLES, periodic=False).to(device)

    @property
    def slot_bytes(self) -> int:
        shape, conformer = self.dit.cache_shape, self.conformer
        conformer_bytes = conformer.layer_count * 2 * conformer.width * self.dtype.itemsize
        return BRANCHES * shape.token_bytes + conformer_bytes


class StreamState(NamedTuple):
    """What one chunk hands to the next, apart from the attention caches. Never changed in place."""

    speaker: Tensor  # [bins]
    look_ahead: Tensor
    upsampling: Tensor
    dit: Tensor
    vocoder: Tensor  # the last mel frames, source samples and output samples, end to end


@dataclass(frozen=True)
class Chunk:
    codes: Sequence[int]  # the look-ahead included, unless it is the last
    history: FlowCache
    slots: FlowCache  # where its own frames go
    state: StreamState
    is_first: bool = True
    is_last: bool = False
    noise_key: int = 0


class ChunkAudio(NamedTuple):
    samples: Samples
    state: StreamState


class Code2WavStage(Stage[Chunk, ChunkAudio]):
    name = "code2wav"
    depth = 5

    def __init__(self, networks: Code2Wav, slot_count: int, max_rows: int) -> None:
        self.max_rows = min(max_rows, _ROW_BUCKETS[-1])
        self.networks = networks
        self._platform = networks.platform
        self._graphs = Graphs(self._platform)
        shape, device = networks.dit.cache_shape, self._platform.device
        # A slot is two one-token pages of the DiT, one for each branch.
        pages = BRANCHES * (slot_count + 1), 1, shape.kv_heads, shape.head_size
        dit_memory = torch.empty(shape.layers, 2, *pages, dtype=shape.dtype, device=device)
        dit_memory[:, :, SCRATCH_PAGE].zero_()
        self._dit_caches = [LayerCache(keys, values) for keys, values in dit_memory]
        size = networks.conformer.layer_count, slot_count + 1, 2 * networks.conformer.width
        conformer_memory = torch.empty(size, dtype=networks.dtype, device=device)
        conformer_memory[:, SCRATCH_PAGE] = 0
        self._conformer_caches = conformer_memory.unbind()
        self._initial_state = StreamState(
            conformer_memory.new_zeros(MEL_BINS),
            *networks.conformer.no_tails(),
            networks.dit.no_tails(),
            torch.zeros(OVERLAP_FRAMES * MEL_BINS + 2 * OVERLAP_SAMPLES, device=device),
        )

    def run(self, items: Sequence[Chunk]) -> Sequence[ChunkAudio]:
        history = max(len(item.history.codes) for item in items)
        history = self._graphs.pad(history, _HISTORY_BUCKETS)
        rows = self._graphs.pad(len(items), _ROW_BUCKETS)
        width = min(each for each in _widths(rows) if each >= len(items[0].slots.codes))
        mel, state = self._flow(items, rows, width, history, None)
        wait_for_flow = self._platform.mark()
        waveforms, state = self._sound(items, mel, state)
        on_host = self._platform.download(waveforms[: len(items)])
        states = map(StreamState, *(each.unbind() for each in state))
        # What fills the gap behind this batch begins the next round, so it is chosen late.
        wait_for_flow()

        def cut(item: Chunk, waveform: Samples, kept: StreamState) -> ChunkAudio:
            frames = len(item.slots.mel) + OVERLAP_FRAMES * (item.is_last - item.is_first)
            return ChunkAudio(waveform[: frames * FRAME_SAMPLES].copy(), kept)

        return Deferred(lambda: list(map(cut, items, on_host(), states)))

    def prepare_voice(
        self, codes: Sequence[int], mel: Tensor, speaker: Tensor, slots: FlowCache
    ) -> StreamState:
        """Fill `slots` from a voice prompt. Every turn in that voice starts from the result."""
        like = self._initial_state.speaker
        speaker = self.networks.project_speaker(functional.normalize(speaker, dim=0).to(like))
        state = self._initial_state._replace(speaker=speaker)
        chunk = Chunk([*codes, *[SILENCE_CODE] * LOOK_AHEAD], FlowCache.empty(), slots, state)
        width = self._graphs.pad(len(codes), _VOICE_BUCKETS)
        known_mel = functional.pad(mel, (0, 0, 0, width * FRAMES_PER_CODE - len(mel))).to(like)
        _, stacked = self._flow([chunk], 1, width, 0, known_mel[None])
        return StreamState(*(each[0] for each in stacked))

    def warm_up(self) -> None:
        for rows in self._graphs.sizes_to_warm(self.max_rows, _ROW_BUCKETS):
            for history in self._graphs.sizes_to_warm(_HISTORY_BUCKETS[-1], _HISTORY_BUCKETS):
                for width in _widths(rows):
                    self._sound([], *self._flow([], rows, width, history, None))
        for width in self._graphs.sizes_to_warm(_VOICE_BUCKETS[-1], _VOICE_BUCKETS):
            known_mel = self._initial_state.speaker.new_zeros(1, width * FRAMES_PER_CODE, MEL_BINS)
            self._flow([], 1, width, 0, known_mel)

    def _sound(
        self, items: Sequence[Chunk], mel: Tensor, state: StreamState
    ) -> tuple[Tensor, StreamState]:
        facts = np.zeros((3, len(mel)), np.int32)
        for row, item in enumerate(items):
            facts[:, row] = len(item.slots.mel), not item.is_first, item.noise_key
        waveforms, vocoder = self._graphs.run(self._vocode, mel, state.vocoder, facts)
        return waveforms, state._replace(vocoder=vocoder)

    def _flow(
        self, items: Sequence[Chunk], rows: int, width: int, history: int, known_mel: Tensor | None
    ) -> tuple[Tensor, StreamState]:
        """Chunks padded to `width` codes -> mel [rows, 2 width, bins], and their new state."""
        each_row = [item.state for item in items] + [self._initial_state] * (rows - len(items))
        old = StreamState(*map(torch.stack, zip(*each_row, strict=True)))
        codes = np.full((rows, width + LOOK_AHEAD), -1, np.int32)
        counts, noise_starts = np.zeros((2, rows), np.int32)
        code_slots = np.zeros((rows, history + width), np.int32)
        mel_slots = np.zeros((rows, FRAMES_PER_CODE * (history + width)), np.int32)
        for row, item in enumerate(items):
            codes[row, : len(item.codes)] = item.codes
            counts[row], noise_starts[row] = len(item.slots.codes), len(item.history.dit)
            _place(code_slots[row], history, item.history.codes, item.slots.codes)
            _place(mel_slots[row], FRAMES_PER_CODE * history, item.history.mel, item.slots.mel)

        vectors, look_ahead, upsampling = self._graphs.run(
            self._encode, codes, counts, old.look_ahead, old.upsampling, code_slots, mel_slots
        )
        metadata = _dit_metadata(items, rows, width * FRAMES_PER_CODE)
        mel, dit = self._graphs.run(
            self._solve, vectors, old.speaker, known_mel, counts, noise_starts, old.dit, metadata
        )
        return mel, old._replace(look_ahead=look_ahead, upsampling=upsampling, dit=dit)

    def _encode(self, *operands: Tensor) -> Sequence[Tensor]:
        return self.networks.conformer(self._conformer_caches, *operands)

    def _solve(
        self,
        vectors: Tensor,
        speaker: Tensor,
        known_mel: Tensor | None,
        counts: Tensor,
        noise_starts: Tensor,
        tails: Tensor,
        plan: AttentionPlan,
    ) -> Sequence[Tensor]:
        known_mel = torch.zeros_like(vectors) if known_mel is None else known_mel
        conditions = torch.cat([vectors, speaker[:, None].expand_as(vectors), known_mel], -1)
        noise = self.networks.flow_noise[_ranges(noise_starts, vectors.shape[1])]
        lengths = counts * FRAMES_PER_CODE
        return self.networks.dit(noise, conditions, lengths, tails, self._dit_caches, plan)

    def _vocode(self, mel: Tensor, state: Tensor, facts: Tensor) -> Sequence[Tensor]:
        """Waveforms [B, samples], their carried frames first where there are any."""
        networks, (new_frames, continues, noise_keys) = self.networks, facts
        old_mel, old_source, old_speech = state.tensor_split(
            [-2 * OVERLAP_SAMPLES, -OVERLAP_SAMPLES], 1
        )
        frames = new_frames + OVERLAP_FRAMES * continues
        mel = torch.cat([old_mel.view(len(mel), OVERLAP_FRAMES, -1), mel], 1)
        mel = _take(mel, OVERLAP_FRAMES * (1 - continues), mel.shape[1])

        def replace_start(signal: Tensor, start: Tensor) -> Tensor:
            start = torch.where(continues[:, None] > 0, start, signal[:, :OVERLAP_SAMPLES])
            return torch.cat([start, signal[:, OVERLAP_SAMPLES:]], 1)

        noise_at = _ranges(noise_keys, mel.shape[1] * FRAME_SAMPLES) % _SOURCE_NOISE_SAMPLES
        pitch_hz = networks.hift.pitch_hz(mel, frames)
        source = networks.hift.source(pitch_hz, networks.source_noise[noise_at])
        source = replace_start(source, old_source)
        speech = networks.hift.waveform(mel, source, frames)
        fade_in, fade_out = networks.fade.chunk(2)
        speech = replace_start(
            speech, speech[:, :OVERLAP_SAMPLES] * fade_in + old_speech * fade_out
        )

        tail = frames - OVERLAP_FRAMES
        by_frame = (each.view(len(mel), mel.shape[1], -1) for each in (mel, source, speech))
        kept = [_take(each, tail, OVERLAP_FRAMES).flatten(1) for each in by_frame]
        return speech, torch.cat(kept, 1)


def _widths(rows: int) -> Sequence[int]:
    """In codes. A lone turn's first and last chunks are short, and its first is waited for."""
    return (MAX_CHUNK_CODES, EARLY_CODES) if rows == 1 else (MAX_CHUNK_CODES,)


def _ranges(starts: Tensor, count: int) -> Tensor:
    return starts[:, None] + torch.arange(count, device=starts.device)


def _take(x: Tensor, starts: Tensor, count: int) -> Tensor:
    """`count` frames of each row of `x` [B, T, C], from that row's own start."""
    frames = _ranges(starts, count).clamp(0, x.shape[1] - 1)
    return x.gather(1, frames[..., None].expand(-1, -1, x.shape[2]))


def _place(line: Ints, middle: int, before: Ints, after: Ints) -> None:
    line[middle - len(before) : middle] = before
    line[middle : middle + len(after)] = after


def _dit_metadata(items: Sequence[Chunk], rows: int, frames: int) -> BatchMetadata:
    """Frames past a chunk's end are queries like the others, but write to the scratch page."""
    rows *= BRANCHES
    metadata = BatchMetadata.empty(
        BatchShape(rows, rows * frames, frames, MAX_FRAMES), causal=False
    )
    metadata.query_starts[:] = np.arange(rows + 1).clip(max=BRANCHES * len(items)) * frames
    slots, branch = metadata.slots.reshape(rows, frames), np.arange(BRANCHES)[:, None]
    for index, item in enumerate(items):
        both = slice(BRANCHES * index, BRANCHES * (index + 1))
        pages = BRANCHES * np.concatenate([item.slots.dit, item.history.dit]) + branch
        metadata.page_table[both, : pages.shape[1]] = pages
        metadata.kv_lengths[both] = pages.shape[1]
        slots[both, : len(item.slots.dit)] = pages[:, : len(item.slots.dit)]
    return metadata
