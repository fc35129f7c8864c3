"""Text to token ids. Control tokens are not in this vocabulary, so no text can spell one."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import regex
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from omni_duplex.core.errors import SetupError
from omni_duplex.engine.hub import require

Encode: TypeAlias = Callable[[str], list[int]]

WORDS = regex.compile(PRETOKENIZE_REGEX)  # the pieces of a text that no token crosses


def read_tokenizer(folder: Path) -> Encode:
    """Qwen2's byte-level BPE. The checkpoint has no tokenizer.json."""
    vocabulary, merges = (str(require(folder / name)) for name in ("vocab.json", "merges.txt"))
    try:
        tokenizer = Tokenizer(models.BPE.from_file(vocabulary, merges))
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"{vocabulary} and {merges} are not a tokenizer: {error}") from error
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return lambda text: list(tokenizer.encode(text).ids)


def make_up_tokenizer(vocabulary: int) -> Encode:
    """For random weights: one token for each word, which is near the real count in English."""
    return lambda text: [zlib.crc32(word.encode()) % vocabulary for word in WORDS.findall(text)]
