"""A Piper voice on onnxruntime: phonemes to frames, and any window of frames to samples."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from omni_duplex.core.pcm import Samples

if TYPE_CHECKING:
    from omni_duplex.models.piper.graph import Part

_BEGIN, _PAD, _END = "^", "_", "$"


@dataclass(frozen=True)
class Frames:
    """A sentence with all its random draws made."""

    drawn: NDArray[np.float32]  # [1, channels, frames]
    phoneme_starts: NDArray[np.int64]  # in frames: the begin mark, each phoneme, the end mark
    speaker_id: int

    def __len__(self) -> int:
        return int(self.drawn.shape[2])


class _Stage:
    def __init__(self, part: "Part", threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Idle threads must leave their cores to the language model.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_mem_pattern = False  # it keeps a plan for every length it has seen
        self._session = onnxruntime.InferenceSession(part.model, options, ["CPUExecutionProvider"])
        self._inputs = part.inputs
        self._has_speakers = any(each.name == "sid" for each in self._session.get_inputs())
        self.reach_frames = part.reach_frames

    def run(self, speaker_id: int, *at_cut: NDArray[Any], **named: NDArray[Any]) -> list[Any]:
        if self._has_speakers:
            named["sid"] = np.array([speaker_id], np.int64)
        return list(self._session.run(None, named | dict(zip(self._inputs, at_cut, strict=True))))


class PiperVoice:
    """Holds no state between calls, so threads share it."""

    def __init__(self, model: Path, config: Path, threads: int) -> None:
        from omni_duplex.models.piper.graph import cut_voice

        settings = json.loads(config.read_bytes())
        if (kind := settings.get("phoneme_type", "espeak")) not in ("espeak", "text"):
            raise ValueError(f"its phoneme type is {kind!r}; only espeak and text are supported")
        self.rate_hz: int = settings["audio"]["sample_rate"]
        self.language: str = settings["espeak"]["voice"]
        self.speaker_ids: dict[str, int] = settings.get("speaker_id_map") or {model.stem: 0}
        self.frame_samples: int = settings.get("hop_length", 256)
        self._ids: dict[str, list[int]] = settings["phoneme_id_map"]
        scales = [settings["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
        self._scales = np.array(scales, np.float32)
        self._text, self._flow, self._decoder = (_Stage(part, threads) for part in cut_voice(model))

    def draw(self, phonemes: list[str], speaker_id: int, random: np.random.Generator) -> Frames:
        ids, pad = self._ids, self._ids[_PAD]
        groups = [ids[each] + pad if each in ids else [] for each in (_BEGIN, *phonemes)]
        sequence = [each for group in groups for each in group] + ids[_END]
        durations, mean, deviation = self._text.run(
            speaker_id,
            random.standard_normal((1, 2, len(sequence)), np.float32),
            input=np.array([sequence], np.int64),
            input_lengths=np.array([len(sequence)], np.int64),
            scales=self._scales,
        )
        noise = random.standard_normal(mean.shape, np.float32)
        id_ends = durations.ravel().astype(np.int64).cumsum()
        starts = np.append(0, id_ends[np.cumsum([len(group) for group in groups]) - 1])
        return Frames(mean + noise * deviation * self._scales[0], starts, speaker_id)

    def render(self, frames: Frames, start: int, end: int) -> Samples:
        """The samples of frames `start` to `end`, as if the whole sentence were rendered."""
        latent_start = max(start - self._decoder.reach_frames, 0)
        latent_end = end + self._decoder.reach_frames
        drawn_start = max(latent_start - self._flow.reach_frames, 0)
        drawn = frames.drawn[:, :, drawn_start : latent_end + self._flow.reach_frames]
        (latent,) = self._flow.run(frames.speaker_id, drawn, np.ones_like(drawn[:, :1]))
        latent = latent[:, :, latent_start - drawn_start : latent_end - drawn_start]
        (audio,) = self._decoder.run(frames.speaker_id, latent)
        samples: Samples = audio.reshape(-1, self.frame_samples)[start - latent_start :]
        return samples[: end - start].ravel()
