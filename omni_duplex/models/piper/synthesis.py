"""One request, from its text to its audio, as a series of short blocking steps."""

from collections.abc import Iterator

import numpy as np
import regex

from omni_duplex.audio.resample import Resampler
from omni_duplex.audio.tempo import Tempo
from omni_duplex.core.model import SpeechChunk, SpeechRequest, WordTiming
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.speakable import speakable
from omni_duplex.core.splitter import TextSplitter, has_speech
from omni_duplex.models.piper.scripts import check_script
from omni_duplex.models.piper.voice import Frames, PiperVoice
from omni_duplex.models.piper.words import word_spans
from omni_duplex.runtime.phonemizer import Phonemizer

# A frame is 12 ms. Each chunk is twice the last, so it is made while that one plays, and the
# context that every window repeats soon stops mattering.
_FIRST_CHUNK_FRAMES = 24
_MAX_CHUNK_FRAMES = 192
# The text stage cannot stream and is quadratic in phonemes. Above each count, a sentence is
# halved at the matching place: a pause if it has one, a space, anywhere.
_CUTS = (
    (160, regex.compile(r"\p{Terminal_Punctuation}\s|[，、；—]")),
    (400, regex.compile(r"\s")),
    (400, regex.compile(r"\X")),
)
_SENTENCE_PAUSE_S = 0.15
_ENDS_MID_SENTENCE = regex.compile(r"[,;，、；،؛]\W*\Z")
_FEED_CHARACTERS = 512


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
        text = speakable(self._request.text.text)
        check_script(text, self._voice.language)
        for sentence in filter(has_speech, _sentences(text)):
            for passage, phonemes in self._passages(sentence):
                yield from self._read(passage, phonemes)
            if not _ENDS_MID_SENTENCE.search(sentence):
                pause = silence(int(_SENTENCE_PAUSE_S * self._voice.rate_hz))
                yield SpeechChunk(self._output(pause))
        if self._rendered_samples:
            yield SpeechChunk(self._output(silence(0), last=True))

    def _passages(self, text: str) -> Iterator[tuple[str, list[str]]]:
        (phonemes,) = self._phonemizer.phonemize([text])
        for most_phonemes, place in _CUTS:
            if len(phonemes) > most_phonemes and (cut := _nearest_middle(place, text)):
                yield from self._passages(text[:cut])
                yield from self._passages(text[cut:])
                return
        if phonemes:
            yield text, phonemes

    def _read(self, passage: str, phonemes: list[str]) -> Iterator[SpeechChunk]:
        frames = self._voice.draw(phonemes, self._speaker_id, self._random)
        words = self._time_words(passage, phonemes, frames)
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
        self, passage: str, phonemes: list[str], frames: Frames
    ) -> tuple[WordTiming, ...]:
        words = passage.split()
        spans = word_spans(phonemes, self._phonemizer.phonemize(words))
        samples = self._rendered_samples + frames.phoneme_starts * self._voice.frame_samples
        times_ms = samples * 1000 / (self._voice.rate_hz * self._request.voice.speed)
        timings, said_ms = [], 0
        for word, (start, end) in zip(words, spans, strict=True):
            # A word begins to sound in the space, or the begin mark, before its first phoneme.
            start_ms, said_ms = max(int(times_ms[start]), said_ms), int(times_ms[end + 1])
            if has_speech(word):
                timings.append(WordTiming(word, start_ms, said_ms))
        return tuple(timings)


def _sentences(text: str) -> Iterator[str]:
    splitter = TextSplitter("sentence")
    for at in range(0, len(text), _FEED_CHARACTERS):
        yield from splitter.feed(text[at : at + _FEED_CHARACTERS])
    yield from splitter.flush()


def _nearest_middle(place: regex.Pattern[str], text: str) -> int | None:
    cuts = (found.end() for found in place.finditer(text) if found.end() < len(text))
    return min(cuts, key=lambda cut: abs(2 * cut - len(text)), default=None)
