"""A family's own fields of a speech request, which the routes hand over unread."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from omni_duplex.core.model import TextToSpeech
from omni_duplex.core.schema import Schema
from omni_duplex.core.settings import Voice


@runtime_checkable
class _TakesOptions(Protocol):
    def read_options(self, fields: Mapping[str, object], voice: Voice) -> Schema | None:
        """The request's `model_options`. Raises pydantic's `ValidationError`, or `Refused`."""


def read_options(tts: TextToSpeech, fields: Mapping[str, object], voice: Voice) -> Schema | None:
    """None from a facet that has no options."""
    return tts.read_options(fields, voice) if isinstance(tts, _TakesOptions) else None
