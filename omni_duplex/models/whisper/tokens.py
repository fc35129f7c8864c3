"""Whisper's text and control tokens, from a checkpoint or made up for random weights."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from omni_duplex.engine.hub import read_json, require

MAX_PROMPT_TOKENS = 200
SCRIPT = " What is the weather like in the city today?"  # what random weights hear, over and over
_TIMESTAMP_TOKENS = 1501  # they end the vocabulary
_LAST_CONTROLS = "translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"
_MADE_UP_LANGUAGES = 99

_library: Any = transformers


class Tokens:
    def __init__(self, tokenizer: Any, generation: Mapping[str, Any]) -> None:
        """`tokenizer` is a `tokenizers.Tokenizer`."""

        def control(name: str) -> int:
            if (id_ := tokenizer.token_to_id(f"<|{name}|>")) is None:
                raise ValueError("its tokenizer.json is missing, or lacks Whisper's control tokens")
            return int(id_)

        self._tokenizer = tokenizer
        tokenizer.encode_special_tokens = True  # a prompt's text never becomes a control token
        self.end = control("endoftext")  # all tokens after it are controls and timestamps
        self.start = control("startoftranscript")
        self.no_speech = control("notimestamps") - 1  # its name varies
        self.suppressed: list[int] = generation.get("suppress_tokens") or []
        # An English-only checkpoint has no language or task tokens in its prompts.
        tags = generation.get("lang_to_id") or {}
        self.language_ids: dict[str, int] = {tag[2:-2]: id_ for tag, id_ in tags.items()}
        self._previous, self._no_timestamps = control("startofprev"), control("notimestamps")
        self._transcribe, self._translate = control("transcribe"), control("translate")

    def encode(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [id_ for id_ in ids if id_ < self.end]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    def pieces(self, ids: Sequence[int]) -> Iterator[tuple[str, range]]:
        """The text of each shortest run of `ids` that makes whole characters, and its indexes."""
        start = 0
        for end in range(1, len(ids) + 1):
            text = self.decode(ids[start:end])
            if not text.endswith("\ufffd") or end == len(ids):
                yield text, range(start, end)
                start = end

    def context(self, prompt: str | None) -> list[int]:
        """What goes before the start token: the end of `prompt`, as text that came earlier."""
        if not (prompt and prompt.strip()):
            return []
        tail = " " + prompt.strip()[-16 * MAX_PROMPT_TOKENS :].encode(errors="replace").decode()
        return [self._previous, *self.encode(tail)[-MAX_PROMPT_TOKENS:]]

    def task(self, language: str, translates: bool) -> list[int]:
        """What goes after the start token."""
        if not self.language_ids:
            return [self._no_timestamps]
        task = self._translate if translates else self._transcribe
        return [self.language_ids[language], task, self._no_timestamps]


def has_tokenizer(folder: Path) -> bool:
    return (folder / "vocab.json").exists() or (folder / "tokenizer.json").exists()


def read_tokens(folder: Path, generation: Mapping[str, Any]) -> Tokens:
    if not has_tokenizer(folder):  # the library would make up an empty vocabulary
        require(folder / "tokenizer.json")
    for pattern in ("*token*.json", "vocab.json"):
        for path in folder.glob(pattern):
            read_json(path)  # the library's own error would not name the file
    return Tokens(_library.AutoTokenizer.from_pretrained(folder).backend_tokenizer, generation)


def make_up_tokens(vocabulary: int) -> Tokens:
    """The control tokens in their usual order, and no text but the words of `SCRIPT`."""
    languages = list(LANGUAGES)[:_MADE_UP_LANGUAGES]
    controls = "endoftext", "startoftranscript", *languages, *_LAST_CONTROLS
    end = vocabulary - _TIMESTAMP_TOKENS - len(controls)
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = dict.fromkeys(["*", *(word for word, _ in splitter.pre_tokenize_str(SCRIPT))])
    if end < len(words):
        raise ValueError(f"its vocab_size of {vocabulary} cannot hold Whisper's control tokens")
    ids = {word: id_ for id_, word in enumerate(words)}
    ids |= {f"<|{name}|>": id_ for id_, name in enumerate(controls, end)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="*"))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, tokenizers.decoders.ByteLevel()
    tags = (f"<|{code}|>" for code in languages)
    return Tokens(tokenizer, {"lang_to_id": {tag: ids[tag] for tag in tags}})
