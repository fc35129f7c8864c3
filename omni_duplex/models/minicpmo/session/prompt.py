"""The Thinker's prompts. Text between two control tokens is encoded in one piece, as text."""

from collections.abc import Sequence
from dataclasses import dataclass

from omni_duplex.core.settings import Instructions, ReadAloud, UserMessage
from omni_duplex.engine.decoder_stage import Token
from omni_duplex.models.minicpmo.tokens import Tokens

# The authors' words.
DUPLEX_SYSTEM = "Streaming Omni Conversation."
MEMORY_MARKER = "\n\nprevious: "
_CLONE_BEFORE = "Clone the voice in the provided audio prompt."
_CLONE_AFTER = "As an assistant, you will speak using this voice style."
_CHAT_SYSTEM = (
    "You are a helpful assistant. You can accept audio and text input and output voice and text."
)
_READ_ALOUD = "Please read this aloud: "  # our own: the authors' code has no such request


@dataclass(frozen=True)
class Prompt:
    """Built once. Prefill, the context's room and the window all measure this object."""

    prefix: tuple[Token, ...]  # through the reference audio
    suffix: tuple[int, ...]  # a context window puts its memory before this

    def __len__(self) -> int:
        return len(self.prefix) + len(self.suffix)


def message(tokens: Tokens, role: str, text: str) -> list[int]:
    """A completed chat message that follows another."""
    return [*_header(tokens, role, text), tokens.id("<|im_end|>")]


def duplex_prompt(
    tokens: Tokens,
    instructions: Instructions | None,
    reference: Sequence[Token],
    opening: UserMessage | ReadAloud | None,
) -> Prompt:
    system = instructions.text if instructions and instructions.text else DUPLEX_SYSTEM
    suffix = [tokens.id("<|audio_end|>")] if reference else []
    suffix.append(tokens.id("<|im_end|>"))
    if opening:
        suffix += message(tokens, "user", opening.text)
    if isinstance(opening, ReadAloud):
        suffix += _speech_header(tokens)
    return Prompt(tuple(_system(tokens, system, reference)), tuple(suffix))


def tts_system(tokens: Tokens, reference: Sequence[Token]) -> list[Token]:
    system = _system(tokens, _CLONE_BEFORE if reference else _CHAT_SYSTEM, reference)
    if reference:
        system += [tokens.id("<|audio_end|>"), *tokens.encode(f"\n{_CLONE_AFTER}")]
    return [*system, tokens.id("<|im_end|>")]


def tts_prompt(tokens: Tokens, system: Sequence[Token], text: ReadAloud) -> Prompt:
    """Ordinary text to speech. The suffix is the assistant's answer: the text itself."""
    request = message(tokens, "user", _READ_ALOUD + text.text)
    return Prompt((*system, *request, *_speech_header(tokens)), tuple(tokens.encode(text.text)))


def _system(tokens: Tokens, text: str, reference: Sequence[Token]) -> list[Token]:
    start = tokens.id("<|im_start|>")
    if not reference:
        return [start, *tokens.encode(f"system\n{text}")]
    return [start, *tokens.encode(f"system\n{text}\n"), tokens.id("<|audio_start|>"), *reference]


def _header(tokens: Tokens, role: str, text: str) -> list[int]:
    return [*tokens.encode("\n"), tokens.id("<|im_start|>"), *tokens.encode(f"{role}\n{text}")]


def _speech_header(tokens: Tokens) -> list[int]:
    gap = tokens.encode("\n\n")
    no_thinking = [tokens.id("<think>"), *gap, tokens.id("</think>"), *gap]
    return [*_header(tokens, "assistant", ""), *no_thinking, tokens.tts_bos]
