"""MiniCPM-o's own options: for loading, and in a session's `extra_body`."""

from typing import Literal, Self

from pydantic import (
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from omni_duplex.core.errors import Refused
from omni_duplex.core.schema import Schema
from omni_duplex.core.settings import Settings
from omni_duplex.models.family import LoadOptions

_MAX_SCRIPT_UNITS = 3600
_WINDOW_CODE = "invalid_sliding_window_config"
_WINDOW_FIELDS = (
    *("sliding_window_mode", "basic_window_high_tokens", "basic_window_low_tokens"),
    *("context_previous_max_tokens", "context_max_units"),
)


class MiniCpmLoadOptions(LoadOptions):
    host_cache: bool
    max_image_pixels: int
    stt: str | None


class ScriptedUnit(Schema):
    tokens: int = Field(default=0, ge=0, le=18)  # of text; with none, the unit listens
    codes: int = Field(default=25, ge=0, le=25)  # with fewer, the Talker stops early
    misses_guess: bool = False  # it begins with another token than `speak`
    ends_turn: bool = False


class Script(Schema):
    """A cycle of units for a model with random weights: `units`, or else a pause and a turn."""

    listen_units: int = Field(default=5, ge=0, le=100_000)
    speak_units: int = Field(default=5, ge=0, le=100_000)
    offset_units: int = Field(default=0, ge=0)  # where in that cycle the session begins
    tokens_per_unit: int = Field(default=4, ge=1, le=18)
    units: tuple[ScriptedUnit, ...] = Field(default=(), max_length=_MAX_SCRIPT_UNITS, strict=False)
    # The session opens with this many in its caches, as if they had run, and goes on after them.
    history_units: int = Field(default=0, ge=0, le=_MAX_SCRIPT_UNITS)

    def unit(self, index: int) -> ScriptedUnit:
        """Index 0 is the first that the session runs. Those of its history are negative."""
        cycle = len(self.units) or self.listen_units + self.speak_units
        place = (self.offset_units + self.history_units + index) % cycle
        if self.units:
            return self.units[place]
        if place < self.listen_units:
            return ScriptedUnit()
        return ScriptedUnit(tokens=self.tokens_per_unit, ends_turn=place == cycle - 1)

    @model_validator(mode="after")
    def _has_a_cycle(self) -> Self:
        if not (self.units or self.listen_units + self.speak_units):
            raise ValueError("listen_units and speak_units cannot both be 0")
        return self


class SessionOptions(Schema):
    voice_in_prompt: bool = True  # without a reference clip, the prompt has the default voice
    # A turn's first audio comes from its first few codes. None: if nobody else is speaking, and
    # there is no seed, since the audio depends on its chunks.
    early_audio: bool | None = None
    listen_prob_scale: float = Field(default=1.0, ge=0, le=100)
    max_new_speak_tokens_per_chunk: int = Field(default=20, ge=2, le=20)
    script: Script | None = None

    sliding_window_mode: Literal["off", "basic", "context"] = "off"
    # basic: above the high mark, the oldest units go until at most the low mark remains.
    basic_window_high_tokens: int = Field(default=8000, ge=1)
    basic_window_low_tokens: int = Field(default=6000, ge=1)
    # context: beyond so many units, the oldest goes and what it said joins a short text memory.
    context_previous_max_tokens: int = Field(default=500, ge=0)
    context_max_units: int = Field(default=24, ge=1)

    @classmethod
    def of(cls, settings: Settings) -> "SessionOptions":
        return settings.model_options if isinstance(settings.model_options, cls) else cls()

    @field_validator("script")
    @classmethod
    def _needs_random_weights(cls, script: Script | None, info: ValidationInfo) -> Script | None:
        if script and info.context and not info.context.follows_scripts:
            message = "Only a duplex model loaded with --load-format dummy follows a script."
            raise Refused("unsupported_parameter", message, "script")
        return script

    @field_validator(*_WINDOW_FIELDS, mode="wrap")
    @classmethod
    def _with_the_windows_code(
        cls, value: object, handler: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> object:
        try:
            return handler(value)
        except ValidationError as error:
            message = f"Invalid {info.field_name}: {error.errors()[0]['msg']}."
            raise Refused(_WINDOW_CODE, message, info.field_name) from None

    @model_validator(mode="after")
    def _has_a_low_mark(self) -> Self:
        low, high = self.basic_window_low_tokens, self.basic_window_high_tokens
        if low >= high:
            message = (
                f"basic_window_low_tokens ({low}) must be below basic_window_high_tokens ({high})."
            )
            raise Refused(_WINDOW_CODE, message, "basic_window_low_tokens")
        return self
