"""Text to speech with a Piper voice, streamed from inside each sentence."""

from omni_duplex.models.cascade.piper.speaker import PiperSpeaker, load_piper
from omni_duplex.models.cascade.piper.text import speakable

__all__ = ["PiperSpeaker", "load_piper", "speakable"]
