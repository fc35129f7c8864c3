"""OpenAI's voice names, which clients send whatever the server is.

Model names need no table: a server holds one model, and any name means it.
"""

from collections.abc import Sequence

from omni_duplex.core.errors import Refused

OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
_DEFAULT_ALIASES = ("default", *OPENAI_VOICES)


def resolve_voice(voices: Sequence[str], name: str | None, param: str = "voice") -> str | None:
    """One of the model's voices, or None for its default. An unknown name is `Refused`."""
    if name is None or name in voices:
        return name
    for voice in voices:
        if voice.lower() == name.lower():
            return voice
    if name.lower() in _DEFAULT_ALIASES:
        return None
    known = ", ".join(voices[:8])
    message = f"Unknown voice {name[:80]!r}. Use one of OpenAI's voice names, or: {known}."
    raise Refused("invalid_value", message, param)
