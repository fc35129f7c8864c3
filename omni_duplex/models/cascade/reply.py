"""One response of the cascade: text as the chat model writes it, and its speech."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from omni_duplex.core.errors import Refused, SpeechCutShort
from omni_duplex.core.items import Span
from omni_duplex.core.model import SpeechRequest, TextToSpeech, WordTiming
from omni_duplex.core.outputs import Audio, CallArguments, Ended, Ending, FirstToken, Text
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples
from omni_duplex.core.phrasing import Haste, Phrases
from omni_duplex.core.playback import PlaybackClock
from omni_duplex.core.priority import Ticket
from omni_duplex.core.settings import ReadAloud, Settings
from omni_duplex.core.splitter import has_speech
from omni_duplex.core.spoken import MAX_LEFT_OUT_CHARACTERS
from omni_duplex.core.spoken.markup import Blocks, has_sound, pictures, without_markup
from omni_duplex.models.cascade.chat import CallPiece, Finish, Piece
from omni_duplex.models.cascade.language import ReplyVoice
from omni_duplex.runtime.output_queue import OutputQueue

logger = logging.getLogger(__name__)

# With this little audio left to play, the next phrase is a clause, or whatever words there are.
CLAUSE_LEAD_S = 1.5
WORDS_LEAD_S = 0.6
# The first clause is not waited for longer than this, once it has some words.
FIRST_CLAUSE_PATIENCE_S = 0.3
# A model on the engine that is this fast is not waited for that long, once the listener waits too.
FAST_PIECE_S = FAST_PATIENCE_S = 0.025
FIRST_PHRASE_WORDS, LATER_PHRASE_WORDS = 4, 2
# A model slower than this cannot write its next words while a mere "Well," plays.
SLOW_PIECE_S = 0.05
TEXT_TOKEN_PATIENCE_S = 0.5  # text-only output has no listener who could run dry


class Reply:
    """Writing and speaking take turns, so that on a small CPU each has all of it.

    The client is taken to play audio as it arrives. That gives the moment at which it runs dry,
    which sets both the chat model's deadline and the size of the next phrase.
    It may begin before it has a response, and then stops at its first output until `claim`.
    """

    def __init__(
        self,
        settings: Settings,
        tts: TextToSpeech,
        outputs: OutputQueue,
        ticket: Ticket,
        voice: ReplyVoice | None,  # None keeps to the voice of the settings
        is_local: bool,  # its chat model
    ) -> None:
        self.text = ""
        self._id = ""
        self._is_claimed = asyncio.Event()
        self._has_token = False
        self._settings = settings
        self._tts = tts
        self._voice = voice
        self._is_local = is_local
        self._outputs = outputs
        self._ticket = ticket
        self._phrases = Phrases()
        self._blocks = Blocks()
        self._left_out = ""
        self._first_text_s: float | None = None
        self._piece_count = 0
        self._playback: PlaybackClock | None = None  # None until there is audio
        self._refusal: Refused | None = None

    def claim(self, response_id: str, ticket: Ticket) -> None:
        self._id = response_id
        self._ticket = ticket.until(time.monotonic())  # the first audio cannot come too soon
        self._is_claimed.set()
        if self._has_token:
            self._outputs.put_nowait(FirstToken(response_id))

    def next_ticket(self) -> Ticket:
        if not self._settings.speaks:
            return self._ticket.until(time.monotonic() + TEXT_TOKEN_PATIENCE_S)
        if self._playback is None:
            return self._ticket
        return self._ticket.until(self._playback.dry_s - WORDS_LEAD_S)

    async def deliver(
        self, pieces: AsyncGenerator[Piece, None], is_generated: bool = True
    ) -> Ended:
        finish = Finish()
        async with aclosing(pieces):
            async for piece in pieces:
                if is_generated and not (self._has_token or isinstance(piece, Finish)):
                    self._has_token = True
                    if self._id:
                        await self._outputs.put(FirstToken(self._id))
                match piece:
                    case str():
                        await self._write(piece)
                    case CallPiece(call_id, name, delta):
                        await self._speak_phrases(is_complete=True)
                        await self._outputs.put(
                            CallArguments(await self._claimed_id(), call_id, name, delta)
                        )
                    case Finish():
                        finish = piece
        await self._speak_phrases(is_complete=True)
        if self._refusal and self._playback is None:
            raise self._refusal
        ending = Ending.MAX_OUTPUT_TOKENS if finish.cut_short else Ending.COMPLETED
        return Ended(
            await self._claimed_id(),
            ending,
            None,
            finish.input_tokens,
            finish.output_tokens,
            self._left_out,
        )

    async def _claimed_id(self) -> str:
        await self._is_claimed.wait()
        return self._id

    async def _write(self, text: str) -> None:
        self.text += text
        if self._settings.speaks:
            self._first_text_s = self._first_text_s or time.monotonic()
            self._piece_count += 1
            self._phrases.feed(text)
            await self._speak_phrases(is_complete=False)
        else:
            await self._outputs.put(Text(await self._claimed_id(), text))

    async def _speak_phrases(self, is_complete: bool) -> None:
        while phrase := self._next_phrase(is_complete):
            # A comma keeps the voice from falling as if the sentence were over.
            await self._speak(phrase, "," if self._phrases.stopped_mid_clause else "")

    def _next_phrase(self, is_complete: bool) -> str:
        now_s = time.monotonic()
        if self._playback is None:
            waited_s = now_s - (self._first_text_s or now_s)
            is_slow = waited_s > SLOW_PIECE_S * self._piece_count
            is_short = len(self.text.split(maxsplit=FIRST_PHRASE_WORDS)) <= FIRST_PHRASE_WORDS
            if is_slow and is_short and not is_complete:
                return ""
            hurries = self._is_local and self._id and waited_s < FAST_PIECE_S * self._piece_count
            patience_s = FAST_PATIENCE_S if hurries else FIRST_CLAUSE_PATIENCE_S
            haste = Haste.WORDS if waited_s > patience_s else Haste.CLAUSE
            return self._phrases.take(haste, FIRST_PHRASE_WORDS, is_complete)
        lead_s = self._playback.left_s
        haste = Haste(sum(lead_s < bound_s for bound_s in (CLAUSE_LEAD_S, WORDS_LEAD_S)))
        return self._phrases.take(haste, LATER_PHRASE_WORDS, is_complete)

    async def _speak(self, phrase: str, mark: str) -> None:
        settings, untold, sent_samples = self._settings, phrase, 0
        to_read = self._blocks.outside(phrase)
        if not has_sound(to_read):
            self._note_left_out(pictures(to_read))
            await self._outputs.put(Text(await self._claimed_id(), phrase))
            return
        voice = self._voice.for_phrase(to_read) if self._voice else settings.voice
        request = SpeechRequest(ReadAloud(to_read + mark), voice, settings.sampling)
        try:
            async with aclosing(self._tts.speak(request, self.next_ticket())) as chunks:
                async for chunk in chunks:
                    self._note_left_out(chunk.left_out)
                    if chunk.words and untold:  # they come with the first audio that speaks them
                        spans = _spans_of_words(untold, chunk.words, sent_samples)
                        text = "".join(span.text for span in spans)
                        await self._outputs.put(Text(await self._claimed_id(), text, spans=spans))
                        untold = untold[len(text) :]
                    if len(chunk.samples):
                        await self._play(chunk.samples)
                        sent_samples += len(chunk.samples)
        except Refused as refusal:  # a quotation in another script should not end the answer
            if refusal.code in ("server_error", "resource_exhausted"):  # the voice did not load
                raise
            self._refusal = refusal
            self._note_left_out(to_read.strip())
        except SpeechCutShort:
            logger.warning("Response %s: a phrase reached its length budget", self._id)
        if untold:  # all of it, from a voice that does not time its words
            span = Span(untold, -sent_samples if untold == phrase else 0, 0)
            await self._outputs.put(Text(await self._claimed_id(), untold, spans=(span,)))

    def _note_left_out(self, text: str) -> None:
        self._left_out = f"{self._left_out} {text}".strip()[:MAX_LEFT_OUT_CHARACTERS]

    async def _play(self, samples: Samples) -> None:
        await self._outputs.put(Audio(await self._claimed_id(), samples))
        self._playback = self._playback or PlaybackClock()
        self._playback.add(len(samples) / OUTPUT_RATE_HZ)
        if (max_lead_s := self._settings.max_lead_s) is not None:
            await asyncio.sleep(self._playback.left_s - max_lead_s)


def _spans_of_words(text: str, words: Sequence[WordTiming], sent_samples: int) -> tuple[Span, ...]:
    """The start of `text`, cut behind each word. It still has the markup that they have lost."""
    spans, start = [], 0
    for word in words:
        end = start
        for letters in re.findall(r"[^\W_]+", word.word) or [word.word]:
            if (found := text.find(letters, end)) >= 0:
                end = found + len(letters)
        end = len(text) - len(re.sub(r"^[^\w\s]+", "", text[end:])) if end > start else start
        if word is words[-1] and not has_speech(without_markup(text[end:])):
            end = len(text)
        times = (ms * OUTPUT_RATE_HZ // 1000 - sent_samples for ms in (word.start_ms, word.end_ms))
        spans.append(Span(text[start:end], *times))
        start = end
    return tuple(spans)
