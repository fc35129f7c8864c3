"""Which cached frames a turn's next chunk attends to.

A slot holds one frame for all of the flow's layers. A turn's caches are lists of slots: the
voice's, which all its turns share, and the turn's own. Trimming a cache only edits a list.
"""

from dataclasses import dataclass

import numpy as np

from omni_duplex.engine.cache.kv_cache import Ints
from omni_duplex.models.minicpmo.config import FRAMES_PER_CODE
from omni_duplex.models.minicpmo.nn.conformer import LOOK_AHEAD

CHUNK_CODES = 25
EARLY_CODES = 6  # their audio is that of the silence codes that every turn opens with
MAX_CHUNK_CODES = CHUNK_CODES + LOOK_AHEAD - 1  # a last chunk consumes all that is left
MAX_CHUNK_FRAMES = MAX_CHUNK_CODES * FRAMES_PER_CODE
KEPT_END_FRAMES = 100

_NONE: Ints = np.zeros(0, np.int32)


def turn_slots(voice_frames: int) -> int:
    """The most that a turn ever holds of its own."""
    return max(voice_frames, KEPT_END_FRAMES) + MAX_CHUNK_FRAMES


@dataclass(frozen=True)
class FlowCache:
    codes: Ints  # the conformer's code-rate layers, oldest first
    mel: Ints  # its mel-rate layers, oldest first
    dit: Ints  # newest chunk first

    @classmethod
    def empty(cls) -> "FlowCache":
        return cls(_NONE, _NONE, _NONE)

    def free(self, own: Ints, code_count: int) -> "FlowCache":
        """Slots among `own` that a chunk of `code_count` codes can be written to."""
        frames = code_count * FRAMES_PER_CODE
        lists = self.codes, self.mel, self.dit
        is_free = np.ones((len(lists), np.concatenate([own, *lists]).max() + 1), bool)
        for line, held in zip(is_free, lists, strict=True):
            line[held] = False
        codes, mel, dit = (own[line[own]] for line in is_free)
        return FlowCache(codes[:code_count], mel[:frames], dit[:frames])

    def extended(self, chunk: "FlowCache", voice_frames: int) -> "FlowCache":
        """With a chunk added, then trimmed exactly as the authors do, for the model expects it."""

        def trimmed(slots: Ints) -> Ints:
            if len(slots) <= voice_frames + KEPT_END_FRAMES:
                return slots
            return np.concatenate([slots[:voice_frames], slots[-KEPT_END_FRAMES:]])

        # They store the code-rate layers twice over, trim that as frames, and read back half.
        doubled = trimmed(np.tile(np.concatenate([self.codes, chunk.codes]), 2))
        return FlowCache(
            doubled[: len(doubled) // 2],
            trimmed(np.concatenate([self.mel, chunk.mel])),
            trimmed(np.concatenate([chunk.dit, self.dit])),
        )
