"""What an operator chooses about the served model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

CASCADE = "cascade"
# Options of single families that have flags of their own. Others go in `family_options`.
FAMILY_FLAGS = frozenset(
    {"host_cache", "max_image_pixels", "llm", "llm_url", "llm_api_key", "llm_command", "stt", "tts"}
)


@dataclass(frozen=True)
class ModelOptions:
    """None leaves a value to the model or the platform."""

    model: str = CASCADE  # or the hub id, folder or name of a model of any family
    platform: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    max_sessions: int | None = None
    max_context: int | None = None  # positions of the language model per session
    memory_fraction: float | None = None  # of the device's free memory, for caches
    host_cache: bool = False  # keep idle caches in pinned host memory
    graphs: bool | None = None
    max_pending_input_s: float = 360  # audio that a session may send ahead of the model
    max_image_pixels: int = 4096 * 4096
    llm: str | None = None
    llm_url: str | None = None
    llm_api_key: str | None = None
    llm_command: tuple[str, ...] | None = None  # a child that serves `llm_url`
    stt: str | None = None
    tts: str | tuple[str, ...] | None = None  # the first is the default
    revision: str | None = None  # of `model` on the hub
    family_options: Mapping[str, object] = field(default_factory=dict, hash=False)
    voice_memory_mb: int = 2048  # for the voices that load on first use
    turn_model: str | None = None  # Smart Turn, for semantic_vad
    quantization: Literal["none", "fp8"] = "none"  # of the shared decoder's linear layers
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"

    @property
    def tts_models(self) -> tuple[str, ...]:
        return (self.tts,) if self.tts and isinstance(self.tts, str) else tuple(self.tts or ())
