"""A model family: what an entry point of the group `omni_duplex.models` names.

Every installed family is imported to find the one that matches, so its module imports nothing heavy
until `load`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, ValidationError

from omni_duplex.core.errors import SetupError
from omni_duplex.core.model import Capabilities, Facets
from omni_duplex.core.schema import Schema
from omni_duplex.models.options import ModelOptions
from omni_duplex.models.voice_catalog import VoiceCatalog
from omni_duplex.runtime.resources import Resources

Facet: TypeAlias = Literal["conversations", "text_to_speech", "speech_to_text"]


class LoadOptions(BaseModel):
    """A family's own options for loading. Each is set by `--family-option`, or by its own flag."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def of(cls, options: ModelOptions) -> Self:
        flags = {name: value for name, value in vars(options).items() if name in cls.model_fields}
        try:
            return cls.model_validate({**flags, **options.family_options})
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            reason = first["msg"].removeprefix("Value error, ")
            if first["type"] == "extra_forbidden":
                reason = f"{options.model} has only these: {', '.join(cls.model_fields) or 'none'}"
            where = "".join(f"The option {name}: " for name in first["loc"][:1])
            raise SetupError(f"{where}{reason}.") from None


@dataclass(frozen=True)
class VoiceListing:
    """What is known of a model's speech before it is loaded."""

    catalog: VoiceCatalog
    capabilities: Capabilities
    memory_bytes: int  # an estimate, once it is loaded


class Family(ABC):
    needs_torch: ClassVar[bool] = True
    load_options: ClassVar[type[LoadOptions]] = LoadOptions
    session_options: ClassVar[type[Schema]] = Schema

    def matches_name(self, model: str) -> bool:
        """For models that have no config.json. It must not use the network."""
        return False

    def matches_config(self, config: Mapping[str, Any]) -> bool:
        return False

    def list_voices(self, options: ModelOptions) -> VoiceListing | None:
        """Fetch and check the files, but load no network. None: only `load` can tell the voices."""
        return None

    @abstractmethod
    def fetch(self, options: ModelOptions) -> Path:
        """Download all that `load` reads."""

    @abstractmethod
    def load(self, options: ModelOptions, resources: Resources, only: Facet | None) -> Facets:
        """Load and warm up, or raise `SetupError`. With `only`, other facets may be left out."""
