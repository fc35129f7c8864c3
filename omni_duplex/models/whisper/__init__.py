"""Speech to text with Whisper."""

from omni_duplex.models.whisper.transcriber import Transcriber

__all__ = ["Transcriber"]
