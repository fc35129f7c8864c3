"""One frame for each session: Mimi's encoder, the temporal step with its nine draws, the decoder.

They are three graphs, since an Ascend graph holds one attention plan. Nothing returns to the host
between them.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_duplex.core.pcm import Samples
from omni_duplex.engine import sampling
from omni_duplex.engine.cache.kv_cache import Ints, PagePool
from omni_duplex.engine.graphs import Graphs
from omni_duplex.engine.sampling import SamplingStep
from omni_duplex.engine.scheduler import Stage
from omni_duplex.models.moshi.config import CODES, DELAYS, FRAME_SAMPLES
from omni_duplex.models.moshi.networks import MAX_ROWS, Networks
from omni_duplex.models.moshi.nn.rotary import rotary_angles, rotation_by
from omni_duplex.models.moshi.stages.mimi import MimiStreams
from omni_duplex.models.moshi.window import Window, window_metadata
from omni_duplex.platforms.operands import AttentionPlan, LayerCache, Rotation

PENDING = -1  # an id that this step itself gives
MAX_TOP_K = 256  # one size of graph serves every session


class FrameSampling(NamedTuple):
    text: SamplingStep
    audio: SamplingStep
    key: int  # with a draw's number, all that its noise depends on


class FrameRequest(NamedTuple):
    slot: int
    window: Window
    position: int
    column: Ints  # [17]; the user's first code may be pending
    sampling: FrameSampling
    samples: Samples  # the user's
    heard_frames: int  # before these, in the encoder's stream
    codes: Ints  # [CODES] to decode; those that are pending are the drawn ones
    said_frames: int


class FrameResult(NamedTuple):
    drawn: Ints  # text and codes: the agent's part of the next column
    heard: Ints  # the user's codes
    samples: Samples


class FrameStage(Stage[FrameRequest, FrameResult]):
    name = "frame"

    def __init__(self, networks: Networks, pool: PagePool, context: int, slot_count: int) -> None:
        self.max_rows = min(slot_count, MAX_ROWS)
        self._temporal, self._depth = networks.temporal, networks.depth
        self._encoder = MimiStreams(networks.encoder, slot_count)
        self._decoder = MimiStreams(networks.decoder, slot_count)
        self._pool = pool
        self._context = context
        self._config = networks.temporal.config
        self._platform = networks.temporal.decoder.platform
        self._graphs = Graphs(self._platform)

    def run(self, items: Sequence[FrameRequest]) -> Sequence[FrameResult]:
        ids, samples = self._step(items, self._graphs.pad(len(items)))
        on_host = zip(ids.cpu().numpy(), samples.cpu().numpy(), items, strict=False)
        return [FrameResult(each[:-CODES], each[-CODES:], audio) for each, audio, _ in on_host]

    def encode(self, slot: int, first_frame: int, frames: Samples) -> Ints:
        """[T, FRAME_SAMPLES] of one stream -> [T, CODES]. For the device's thread."""
        places = enumerate(frames[:, None], first_frame)
        codes = [self._encoder.run(frame, [slot], [index]) for index, frame in places]
        return torch.cat(codes).int().cpu().numpy()

    def warm_up(self) -> None:
        """Capture every shape. The rows are all padding, so no session's state is touched."""
        for rows in self._graphs.sizes_to_warm(self.max_rows):
            self._step([], rows)

    def _step(self, items: Sequence[FrameRequest], rows: int) -> tuple[Tensor, Tensor]:
        """Drawn and heard ids [rows, 17], and the agent's samples."""
        samples, slots = np.zeros((rows, FRAME_SAMPLES), np.float32), [each.slot for each in items]
        columns, codes = (np.zeros((rows, width), np.int32) for width in (len(DELAYS), CODES))
        for row, item in enumerate(items):
            samples[row], columns[row], codes[row] = item.samples, item.column, item.codes
        heard = self._encoder.run(samples, slots, [each.heard_frames for each in items])

        windows, positions = [each.window for each in items], [each.position for each in items]
        metadata = window_metadata(
            self._pool, self._context, windows, positions, rows, is_paired=self._config.takes_prompt
        )
        now = metadata.positions[:rows]
        turns = np.stack([now, now.clip(max=self._context - 1) - now])
        head_size = self._temporal.decoder.config.head_size
        angles = rotary_angles(turns, head_size, self._config.max_period)
        settings = [each.sampling for each in items]
        text, audio = [each.text for each in settings], [each.audio for each in settings]
        steps = np.stack([sampling.pack_steps(each, rows) for each in (text, audio)])
        keys = np.zeros((1 + CODES, steps.shape[2]), np.int32)
        keys[:, : len(items)] = [each.key for each in settings]
        numbers = now * len(keys) + np.arange(len(keys), dtype=np.int32)[:, None]
        keys[:, :rows] += numbers * sampling.KEY_STRIDE
        operands = columns, self._temporal.stream_starts, codes, angles, steps, keys, metadata
        ids, said = self._graphs.run(self._forward, heard, *operands)
        return ids, self._decoder.run(said, slots, [each.said_frames for each in items])

    def _forward(
        self,
        heard: Tensor,  # [B, CODES]
        columns: Tensor,  # [B, 17]
        stream_starts: Tensor,
        codes: Tensor,  # [B, CODES]
        angles: Tensor,  # [2, B, D/2]: of the positions, and from there back to the window's end
        steps: Tensor,  # for the text and for the codes
        keys: Tensor,  # [1 + CODES, B or more]
        plan: AttentionPlan,
    ) -> list[Tensor]:
        rows, temporal = len(heard), self._temporal
        x = temporal.embed(torch.where(columns == PENDING, heard[:, :1], columns) + stream_starts)
        attend = None
        if self._config.takes_prompt:
            attend = partial(self._attend_pinned, rotation_by(angles[1]))
        plan = replace(plan, slots=plan.slots[:rows])
        hidden = temporal.decoder(x, self._pool.layers, plan, attend, rotation_by(angles[0]))
        is_real = plan.kv_lengths.view(rows, -1)[:, :1] > 0
        hidden = torch.where(is_real, hidden, 0)  # so that nothing is drawn from garbage
        text, audio = (sampling.unpack_steps(each, rows, MAX_TOP_K) for each in steps)

        def draw(logits: Tensor, stream: int) -> Tensor:
            operands = (audio if stream else text)._replace(keys=keys[stream, :rows])
            return self._platform.sample(logits, operands)

        drawn = self._depth(hidden, draw(temporal.text_head(hidden), 0), draw)
        said = torch.where(codes == PENDING, drawn[:, 1:], codes)
        return [torch.cat([drawn, heard], 1).int(), said]

    def _attend_pinned(
        self, back: Rotation, queries: Tensor, cache: LayerCache, plan: AttentionPlan
    ) -> Tensor:
        pairs = torch.stack([self._platform.rotate(queries, back), queries], 1).flatten(0, 1)
        return self._platform.paired_attention(pairs, cache, plan)
