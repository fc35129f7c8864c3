"""One request, from its text to its audio, as a series of short blocking steps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import regex

from omni_duplex.audio.resample import Resampler
from omni_duplex.audio.tempo import Tempo
from omni_duplex.core.model import SpeechChunk, SpeechRequest, WordTiming
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.splitter import has_speech
from omni_duplex.core.spoken import Passage, Word, read
from omni_duplex.models.piper.voice import Frames, PiperVoice
from omni_duplex.models.piper.words import word_spans
from omni_duplex.runtime.phonemizer import Phonemizer

# A frame is 12 ms. Each chunk is twice the last, so it is made while that one plays, and the
# context that every window repeats soon stops mattering.
_FIRST_CHUNK_FRAMES = 24
_MAX_CHUNK_FRAMES = 192
# The text stage cannot stream and is quadratic in phonemes. A sentence above the first count is
# halved at a pause if it has one, and above the second in any case.
_PAUSE_CUT_PHONEMES, _MAX_PHONEMES = 160, 400
_TOKEN = regex.compile(r"\S*?[，、；—]|\S+")
_ENDS_IN_PAUSE = regex.compile(r"[\p{Terminal_Punctuation}—]\Z")
_SENTENCE_PAUSE_S = 0.15
_ENDS_MID_SENTENCE = regex.compile(r"[,;，、；،؛]\W*\Z")


class Synthesis:
    def __init__(
        self, request: SpeechRequest, voice: PiperVoice, phonemizer: Phonemizer, gain: float
    ) -> None:
        self._request = request
        self._voice = voice
        self._phonemizer = phonemizer
        self._gain = np.float32(gain)
        self._speaker_id = voice.speaker_ids[request.voice.name or next(iter(voice.speaker_ids))]
        seed = request.sampling.seed
        self._random = np.random.default_rng(None if seed is None else seed % 2**64)
        self._resampler = Resampler(voice.rate_hz, OUTPUT_RATE_HZ)
        self._tempo = Tempo(request.voice.speed, OUTPUT_RATE_HZ)
        self._chunk_frames = _FIRST_CHUNK_FRAMES
        self._rendered_samples = 0  # at the voice's own rate and speed

    def chunks(self) -> Iterator[SpeechChunk]:
        """All of a passage's words come with its first chunk."""
        voice = self._request.voice
        reading = read(
            self._request.text.text, self._voice.language, spoken_forms=voice.spoken_forms
        )
        if reading.left_out:
            yield SpeechChunk(silence(0), left_out=reading.left_out)
        for sentence in reading.passages:
            for part, phonemes in self._parts(_tokens(sentence)):
                yield from self._read(part, phonemes)
            pause_s = sentence.pause_s * voice.speed  # a <break> is not stretched
            if sentence.words and not _ENDS_MID_SENTENCE.search(sentence.text):
                pause_s = _SENTENCE_PAUSE_S
            yield SpeechChunk(self._output(silence(int(pause_s * self._voice.rate_hz))))
        if self._rendered_samples:
            yield SpeechChunk(self._output(silence(0), last=True))

    def _parts(self, tokens: list[Word]) -> Iterator[tuple[list[Word], list[str]]]:
        (phonemes,) = self._phonemizer.phonemize([Passage(tokens).text])
        is_too_long = len(phonemes) > _MAX_PHONEMES
        if is_too_long and len(tokens) == 1 and (half := len(tokens[0].spoken) // 2):
            written, spoken = tokens[0]
            tokens = [Word(written, spoken[:half]), Word("", spoken[half:])]
        cuts: Sequence[int] = range(1, len(tokens))
        pauses = [cut for cut in cuts if _ENDS_IN_PAUSE.search(tokens[cut - 1].spoken)]
        cuts = pauses or (cuts if is_too_long else ())
        if len(phonemes) > _PAUSE_CUT_PHONEMES and cuts:
            middle = min(cuts, key=lambda cut: abs(2 * cut - len(tokens)))
            yield from self._parts(tokens[:middle])
            yield from self._parts(tokens[middle:])
        elif phonemes:
            yield tokens, phonemes

    def _read(self, tokens: list[Word], phonemes: list[str]) -> Iterator[SpeechChunk]:
        frames = self._voice.draw(phonemes, self._speaker_id, self._random)
        words = self._time_words(tokens, phonemes, frames)
        start = 0
        while start < len(frames):
            end = start + self._chunk_frames
            if len(frames) - end < _FIRST_CHUNK_FRAMES:
                end = len(frames)
            samples = self._output(self._voice.render(frames, start, end) * self._gain)
            yield SpeechChunk(samples, () if start else words)
            start, self._chunk_frames = end, min(2 * self._chunk_frames, _MAX_CHUNK_FRAMES)

    def _output(self, samples: Samples, last: bool = False) -> Samples:
        self._rendered_samples += len(samples)
        return self._tempo.process(self._resampler.process(samples, last), last).clip(-1, 1)

    def _time_words(
        self, tokens: list[Word], phonemes: list[str], frames: Frames
    ) -> tuple[WordTiming, ...]:
        alone = self._phonemizer.phonemize([Passage([token]).text for token in tokens])
        spans = word_spans(phonemes, alone)
        samples = self._rendered_samples + frames.phoneme_starts * self._voice.frame_samples
        times_ms = samples * 1000 / (self._voice.rate_hz * self._request.voice.speed)
        timings: list[WordTiming] = []
        said_ms = 0
        for token, (start, end) in zip(tokens, spans, strict=True):
            # A word begins to sound in the space, or the begin mark, before its first phoneme.
            start_ms, said_ms = max(int(times_ms[start]), said_ms), int(times_ms[end + 1])
            if token.written and has_speech(token.spoken):
                timings.append(WordTiming(token.written, start_ms, said_ms))
            elif timings and has_speech(token.spoken):
                timings[-1] = replace(timings[-1], end_ms=said_ms)
        return tuple(timings)


def _tokens(sentence: Passage) -> list[Word]:
    """One for each spoken word. The first of a written word's tokens carries it."""
    return [
        Word("" if index else word.written, token)
        for word in sentence.words
        for index, token in enumerate(_TOKEN.findall(word.spoken))
    ]
