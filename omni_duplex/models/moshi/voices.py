"""PersonaPlex's voices: those in its archive, and clips made ready for Mimi."""

import io
import math
import pickle
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_duplex.core.errors import SetupError
from omni_duplex.core.pcm import Samples
from omni_duplex.engine.hub import require
from omni_duplex.models.moshi import prompt
from omni_duplex.models.moshi.config import DELAYS, FRAME_SAMPLES, RATE_HZ, LmConfig
from omni_duplex.models.moshi.prompt import Prompt

DEFAULT_VOICE, FILE_SUFFIX = "NATF2", ".pt"
_LOUDNESS_LUFS = -24
_MADE_UP_POSITIONS = 51  # as many as the real default has
_RING_COLUMNS = 4


class BundledVoices(NamedTuple):
    prompts: dict[str, Prompt]  # the default first
    embeddings: list[Tensor]  # of each [N, C]; the prompts number their rows end to end

    def add(self, name: str, embeddings: Tensor, ring: Tensor) -> None:
        """`ring` [17, 4] holds the latest columns, each at its position modulo 4."""
        start, count = sum(map(len, self.embeddings)), len(embeddings)
        columns = (ring[:, at % _RING_COLUMNS].int().numpy() for at in (count, count + 1))
        self.prompts[name] = prompt.voice_of_columns(range(start, start + count), *columns)
        self.embeddings.append(embeddings)


def read_voices(path: Path, config: LmConfig) -> BundledVoices:
    """The archive is read in place: its names never become paths."""
    voices, files = BundledVoices({}, []), {}
    try:
        with tarfile.open(require(path)) as archive:
            for member in archive:
                name = PurePosixPath(member.name)
                is_voice = member.isfile() and name.suffix == FILE_SUFFIX and name.name[0] != "."
                if is_voice and (file := archive.extractfile(member)):
                    files[name.stem] = file.read()
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise SetupError(f"{path} is damaged: {error}") from error
    if not files:
        raise SetupError(f"{path} holds no {FILE_SUFFIX} voice.")
    for stem in sorted(files, key=lambda stem: (stem != DEFAULT_VOICE, stem)):
        try:
            saved = torch.load(io.BytesIO(files[stem]), map_location="cpu", weights_only=True)
            embeddings = saved["embeddings"].detach()
            ring = saved["cache"].view(len(DELAYS), _RING_COLUMNS)
            voices.add(stem, embeddings.view(len(embeddings), config.dim), ring)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
            raise SetupError(f"{stem} in {path} is no voice of this model: {error}") from error
    return voices


def make_up_voices(config: LmConfig) -> BundledVoices:
    """For random weights that come without the archive."""
    voices, generator = BundledVoices({}, []), torch.Generator().manual_seed(0)
    embeddings = torch.randn(_MADE_UP_POSITIONS, config.dim, generator=generator)
    voices.add(DEFAULT_VOICE, embeddings, torch.zeros(len(DELAYS), _RING_COLUMNS))
    return voices


def count_frames(clip: Samples) -> int:
    return -(-len(clip) // FRAME_SAMPLES)


def clip_frames(clip: Samples) -> Samples:
    """[T, FRAME_SAMPLES], as loud as the voices that the model was trained on."""
    from pyloudnorm import Meter  # it takes SciPy a second to load

    loudness_lufs = Meter(RATE_HZ).integrated_loudness(clip)
    # A clip that is all below the meter's gate has no loudness.
    gain = 10 ** ((_LOUDNESS_LUFS - loudness_lufs) / 20) if math.isfinite(loudness_lufs) else 1
    padded = np.pad(clip * np.float32(gain), (0, -len(clip) % FRAME_SAMPLES))
    return padded.reshape(-1, FRAME_SAMPLES)
