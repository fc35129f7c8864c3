"""The fields of a speech request that only a model's family can judge."""

from collections.abc import Mapping

from pydantic import ValidationError

from omni_duplex.core.errors import Refused
from omni_duplex.core.model import TextToSpeech
from omni_duplex.core.settings import Voice
from omni_duplex.entrypoints.errors import invalid_field
from omni_duplex.models.speech_options import read_options


def read_family_fields(
    tts: TextToSpeech | None, fields: Mapping[str, object], voice: Voice
) -> object:
    """The request's `model_options`, or a `Refused` that names the field."""
    try:
        options = tts and read_options(tts, fields, voice)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise invalid_field(first, first["loc"]) from None
    # To ignore it would give another voice than the one asked for.
    if (name := "speaker_embedding") in fields and not hasattr(options, name):
        message = f"Invalid {name}: this model takes none; send the voice as ref_audio."
        raise Refused("invalid_value", message, name)
    if fields.get(name := "stream_text") and not hasattr(options, name):
        message = f"Invalid {name}: this voice needs whole sentences; use split_granularity."
        raise Refused("invalid_value", message, name)
    return options
