"""Text to speech with a Piper voice, streamed from inside each sentence."""

from omni_duplex.models.piper.text import speakable
from omni_duplex.models.piper.tts import PiperTts, load_piper

__all__ = ["PiperTts", "load_piper", "speakable"]
