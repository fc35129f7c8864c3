"""Text to ids, and each id to the bytes that it shows."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from sentencepiece import SentencePieceProcessor

from omni_duplex.core.errors import SetupError
from omni_duplex.engine.hub import require
from omni_duplex.models.moshi.config import WORD_NEXT_ID, LmConfig

_MADE_UP_TOKEN_CHARACTERS = 4


class Tokenizer(NamedTuple):
    encode: Callable[[str], list[int]]
    pieces: Sequence[bytes]  # a character may take several


def read_tokenizer(path: Path, config: LmConfig) -> Tokenizer:
    model = SentencePieceProcessor()
    try:
        model.LoadFromSerializedProto(require(path).read_bytes())
    except RuntimeError as error:
        raise SetupError(f"{path} is not a SentencePiece model: {error}") from error
    if len(model) != config.text_card:
        raise SetupError(f"{path} has {len(model)} pieces, but the model has {config.text_card}.")

    def shown(token: int) -> bytes:
        piece: str = model.id_to_piece(token)
        if token in (WORD_NEXT_ID, config.existing_text_padding_id) or model.is_control(token):
            return b""
        if model.is_byte(token):
            return bytes([int(piece.strip("<>"), 16)])
        return piece.replace("▁", " ").encode()

    def encode(text: str) -> list[int]:
        return list(model.encode(text.encode(errors="replace").decode()))

    return Tokenizer(encode, [shown(token) for token in range(len(model))])


def make_up_tokenizer(config: LmConfig) -> Tokenizer:
    """For random weights that come without one. Texts take about as many tokens as real ones."""
    return Tokenizer(
        lambda text: [ord(each) % config.text_card for each in text[::_MADE_UP_TOKEN_CHARACTERS]],
        [f" {token}".encode() for token in range(config.text_card)],
    )
