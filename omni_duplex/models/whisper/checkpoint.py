"""Loads a Whisper checkpoint onto the device, and names what an incomplete one lacks."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from omni_duplex.core.errors import SetupError
from omni_duplex.engine.hub import read_json
from omni_duplex.engine.weights import RandomWeights, Weights, open_safetensors
from omni_duplex.models.whisper.config import Config
from omni_duplex.models.whisper.network import Network
from omni_duplex.models.whisper.tokens import Tokens, has_tokenizer, make_up_tokens, read_tokens
from omni_duplex.platforms.base import Platform


class WhisperCheckpoint(NamedTuple):
    network: Network
    tokens: Tokens


class _CheckedTensors:
    def __init__(self, folder: Path) -> None:
        self._stored = open_safetensors(folder)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._stored.names:
            raise ValueError(f"it is missing the tensor {name}")
        tensor = self._stored.tensor(name)
        if tensor.shape != shape:
            raise ValueError(
                f"config.json asks for the shape {list(shape)}, but {name} has {list(tensor.shape)}"
            )
        if tensor.ndim > 1 and not tensor.any():  # some downloaders give a file its full size first
            raise ValueError(f"its tensor {name} is all zeros")
        return tensor


def load_checkpoint(folder: Path, platform: Platform, *, dummy: bool) -> WhisperCheckpoint:
    """With `dummy`, the folder needs only its config.json."""
    try:
        makes_up = dummy and not has_tokenizer(folder)
        generation = {} if makes_up else read_json(folder / "generation_config.json")
        config = Config.parse(read_json(folder / "config.json"), generation)
        tokens = make_up_tokens(config.vocabulary) if makes_up else read_tokens(folder, generation)
        source = RandomWeights(platform.device) if dummy else _CheckedTensors(folder)
        weights = Weights(source, platform, platform.dtype, may_quantize=True)
        return WhisperCheckpoint(Network(weights, config), tokens)
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise SetupError(f"{folder} is not a usable Whisper checkpoint: {error}") from error
