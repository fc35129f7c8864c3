"""Text that is still being written, as passages that grow while they are spoken.

Text is taken only when the Talker needs a token, so what waits stays within the caller's bound.
The tokens and cuts do not depend on how the text was chunked.
"""

import asyncio
import unicodedata
from collections import deque
from collections.abc import AsyncGenerator, Callable

import regex

from omni_duplex.core.model import MoreText
from omni_duplex.core.splitter import has_speech
from omni_duplex.models.qwen3_tts.passages import MAX_PASSAGE_TOKENS, Passage
from omni_duplex.models.qwen3_tts.tokens import WORDS, Encode

PATIENCE_S = 10.0  # a passage holds a slot, so it ends when no text has come for this long
_SENTENCE_CUT_TOKENS, _WORD_CUT_TOKENS = 110, 140  # from here a passage ends at the next of these
_MAX_WORD_CHARACTERS = 256
_TAKES_AT_ONCE = 16  # between two turns of the event loop

_SPACES = regex.compile(r"[^\S\n]+")
_MARK = regex.compile(r"\p{M}")
_WIDE_PUNCTUATION = regex.compile(r"(?V1)[\p{Terminal_Punctuation}--\p{ASCII}]")
_SENTENCE_END = regex.compile(r"[\p{Sentence_Terminal}\n]\P{L}*\Z")


class TextFeed:
    def __init__(self, opening: str, more: MoreText, encode: Encode) -> None:
        self._more = more
        self._encode = encode
        self._held = ""  # more text could still change its tokens
        self._last_word = ""
        self._open = Passage([], is_complete=False)
        self._open_has_speech = False  # only then is it given out
        self._unread: deque[Passage] = deque()
        self._is_over = False
        self._add_text(opening)

    async def passages(self) -> AsyncGenerator[Passage, None]:
        while True:
            await self.wait_until(lambda: bool(self._unread))
            if not self._unread:
                return
            yield self._unread.popleft()

    def take_until(self, is_enough: Callable[[], bool]) -> bool:
        """False if that takes a wait."""
        for _ in range(_TAKES_AT_ONCE):
            if self._is_over or is_enough() or (text := self._more.take()) == "":
                break
            if text is None:
                self._is_over = True
                self._finish()
            else:
                self._add_text(text)
        return self._is_over or is_enough()

    async def wait_until(self, is_enough: Callable[[], bool]) -> None:
        while not self.take_until(is_enough):
            await asyncio.sleep(0)
            try:
                async with asyncio.timeout(PATIENCE_S if self._held or self._open.ids else None):
                    await self._more.wait()
            except TimeoutError:
                self._finish()

    def _add_text(self, text: str) -> None:
        text = _SPACES.sub(" ", unicodedata.normalize("NFC", self._held + text))
        text = text if self._open.ids else text.lstrip()
        # A word is settled once it is followed by something that cannot combine with it. Space at
        # the end is not, since it is stripped if the text ends there.
        limit = min(len(text.rstrip()), len(text) - 1)
        words = list(WORDS.finditer(text))
        ends = (word.end() for word in words if word.end() <= limit)
        settled = max((end for end in ends if not _MARK.match(text, end)), default=0)
        if len(text) - settled > _MAX_WORD_CHARACTERS:
            settled = len(text)
        for word in words:
            if word.end() <= settled:
                self._add_word(word[0])
        self._held = text[settled:]

    def _add_word(self, word: str) -> None:
        # The tokenizer joins a full-width mark to the words behind it.
        mark = word[0] if _WIDE_PUNCTUATION.match(word) else ""
        follows_gap = mark or word[0].isspace() or self._last_word.endswith("\n")
        ends_sentence = _SENTENCE_END.search(self._last_word + mark)
        enough_tokens = _SENTENCE_CUT_TOKENS if ends_sentence else _WORD_CUT_TOKENS
        self._last_word = word
        if len(self._open.ids) >= enough_tokens and follows_gap and has_speech(word):
            self._add_tokens(mark)
            self._close()
            word = word.removeprefix(mark)
        self._add_tokens(word if self._open.ids else word.lstrip())

    def _add_tokens(self, word: str) -> None:
        is_speech = has_speech(word)
        for token in self._encode(word):
            if len(self._open.ids) == MAX_PASSAGE_TOKENS:
                self._close()
            self._open.ids.append(token)
            if is_speech and not self._open_has_speech:
                self._open_has_speech = True
                self._unread.append(self._open)

    def _finish(self) -> None:
        for word in WORDS.findall(self._held.rstrip()):
            self._add_word(word)
        self._held = ""
        self._close()

    def _close(self) -> None:
        self._open.is_complete = True
        self._open, self._open_has_speech = Passage([], is_complete=False), False
