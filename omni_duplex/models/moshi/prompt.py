"""The given frames that a call begins with. Moshi's are a placeholder alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from omni_duplex.engine.cache.kv_cache import Ints
from omni_duplex.models.moshi.config import AGENT, DELAYS, TEXT, USER, LmConfig

DEFAULT_ROLE = (  # NVIDIA's
    "You are a wise and friendly teacher. "
    "Answer questions or provide advice in a clear and engaging way."
)
PAUSE_FRAMES = 6  # before the role, and after it
_TAG = "<system>"
# PersonaPlex was trained with these. Mimi gives other codes for real silence and a real tone.
_SILENCE_CODES = np.array([948, 243, 1178, 546, 1736, 1030, 1978, 2008])
_SINE_CODES = np.array([430, 1268, 381, 1611, 1095, 1495, 56, 472])
_IS_DELAYED = np.array(DELAYS, bool)


class Prompt(NamedTuple):
    embedded: range  # its first positions, as the numbers of given embeddings
    frames: Ints  # [1 + the other positions, 17]; of the first, only the delayed ids count

    @property
    def columns(self) -> Ints:
        return column_of(self.frames[1:], self.frames[:-1])

    @property
    def positions(self) -> int:
        return len(self.embedded) + len(self.frames) - 1


def column_of(frame: Ints, frame_before: Ints) -> Ints:
    return np.where(_IS_DELAYED, frame_before, frame)


def placeholder(config: LmConfig) -> Prompt:
    frames = np.full((2, len(DELAYS)), config.card, np.int32)
    frames[:, TEXT] = config.text_card
    return Prompt(range(0), frames)


def voice_of_codes(config: LmConfig, codes: Ints) -> Prompt:
    """The placeholder takes the place of the clip's first frame."""
    frames = _given_frames(config, [config.existing_text_padding_id] * (len(codes) - 1))
    frames[:, AGENT] = codes[1:]
    return Prompt(range(0), np.concatenate([placeholder(config).frames, frames]))


def voice_of_columns(embedded: range, column: Ints, next_column: Ints) -> Prompt:
    """A bundled voice: the column behind its embeddings, and the delayed ids of the next."""
    return Prompt(embedded, np.stack([column, column_of(column, next_column)]))


def tagged(role: str) -> str:
    role = role.strip()
    return role if role.startswith(_TAG) and role.endswith(_TAG) else f"{_TAG} {role} {_TAG}"


def with_role(config: LmConfig, voice: Prompt, role_ids: Sequence[int]) -> Prompt:
    pause = [config.existing_text_padding_id] * PAUSE_FRAMES
    frames = _given_frames(config, [*pause, *role_ids, *pause])
    return Prompt(voice.embedded, np.concatenate([voice.frames, frames]))


def _given_frames(config: LmConfig, text_ids: Sequence[int]) -> Ints:
    frames = np.empty((len(text_ids), len(DELAYS)), np.int32)
    frames[:, TEXT] = text_ids
    frames[:, AGENT], frames[:, USER] = _SILENCE_CODES % config.card, _SINE_CODES % config.card
    return frames
