"""The family's own options: for loading, and in a session's `extra_body`."""

from pydantic import Field, ValidationInfo, field_validator

from omni_duplex.core.errors import Refused
from omni_duplex.core.schema import Schema
from omni_duplex.core.settings import Settings
from omni_duplex.models.family import LoadOptions


class MoshiLoadOptions(LoadOptions):
    stt: str | None


class SessionOptions(Schema):
    max_lag_s: float = Field(default=3, ge=0.5)
    # For benchmarks: the session opens as if so many frames had run, on whatever its caches hold.
    history_frames: int = Field(default=0, ge=0, le=10**8)

    @classmethod
    def of(cls, settings: Settings) -> "SessionOptions":
        return settings.model_options if isinstance(settings.model_options, cls) else cls()

    @field_validator("history_frames")
    @classmethod
    def _needs_random_weights(cls, frames: int, info: ValidationInfo) -> int:
        if frames and info.context and not info.context.follows_scripts:
            message = "Only a model loaded with --load-format dummy takes history_frames."
            raise Refused("unsupported_parameter", message, "history_frames")
        return frames
