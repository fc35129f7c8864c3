"""One request, from its text to its audio, as a series of blocking steps: one for each piece."""

from collections.abc import Iterator

import numpy as np
import onnxruntime
import regex

from omni_duplex.audio.tempo import Tempo
from omni_duplex.core.model import SpeechChunk, SpeechRequest
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.spoken import read
from omni_duplex.models.kokoro.network import Network
from omni_duplex.models.kokoro.phonemes import to_phonemes
from omni_duplex.models.kokoro.voices import Voices
from omni_duplex.runtime.phonemizer import Phonemizer

# A piece is rendered whole, and 16 phonemes last about a second. The limit grows by what has been
# said, which plays meanwhile. It stays far below the model's 510, since a piece holds its worker.
_FIRST_PIECE_PHONEMES = 56
_MAX_PIECE_PHONEMES = 200
_MIN_PIECE_PHONEMES = 12  # a shorter clause, as in a list, joins its neighbour
_CLAUSE_END = regex.compile(r"[,;:.!?…—] ")
# A long clause is cut before an unstressed word, which tends to begin a phrase, or at any space.
_CUTS = (regex.compile(r"ˈ\S* (?=[^\sˈ]+ )"), regex.compile(" "))
_SOUND = regex.compile(r"\p{L}")
_PAUSES_S = dict.fromkeys(".!?…", 0.35)
_CLAUSE_PAUSE_S = 0.15
# The model puts up to half a second of near silence at each end. All but a margin is cut.
_SILENT_BELOW_PEAK = 0.01
_MARGIN_SAMPLES = OUTPUT_RATE_HZ * 30 // 1000
_FADE_SAMPLES = OUTPUT_RATE_HZ * 5 // 1000


class Synthesis:
    def __init__(
        self, request: SpeechRequest, network: Network, voices: Voices, phonemizer: Phonemizer
    ) -> None:
        self._request = request
        self._network = network
        self._voices = voices
        self._phonemizer = phonemizer
        self._voice = voices.resolve(request.voice.name)
        self._tempo = Tempo(request.voice.speed, OUTPUT_RATE_HZ)
        self._most_phonemes = _FIRST_PIECE_PHONEMES
        self._run = onnxruntime.RunOptions()
        self._run.log_severity_level = 4  # or it logs each `stop`; real errors are raised anyway

    def chunks(self) -> Iterator[SpeechChunk]:
        language = self._voices.languages[self._voice]
        voice = self._request.voice
        reading = read(self._request.text.text, language, spoken_forms=voice.spoken_forms)
        if reading.left_out:
            yield SpeechChunk(silence(0), left_out=reading.left_out)
        for sentence in reading.passages:
            pause = silence(int(sentence.pause_s * voice.speed * OUTPUT_RATE_HZ))
            for samples in self._read(sentence.text, language) if sentence.words else [pause]:
                yield SpeechChunk(self._tempo.process(samples).clip(-1, 1))
        yield SpeechChunk(self._tempo.process(silence(0), last=True).clip(-1, 1))

    def stop(self) -> None:
        """From any thread: a step in progress fails at the model's next operation."""
        self._run.terminate = True

    def _read(self, sentence: str, language: str) -> Iterator[Samples]:
        rest = self._network.known(to_phonemes(sentence, language, self._phonemizer))
        while rest:
            cut = _cut(rest, self._most_phonemes)
            piece, rest = rest[:cut].strip(), rest[cut:]
            if not _SOUND.search(piece):
                continue
            self._most_phonemes = min(self._most_phonemes + len(piece), _MAX_PIECE_PHONEMES)
            style = self._voices.style(self._voice, len(piece))
            samples = _trim(self._network.render(piece, style, self._run))
            is_mid_clause = rest and _SOUND.match(piece[-1])
            pause_s = 0 if is_mid_clause else _PAUSES_S.get(piece[-1], _CLAUSE_PAUSE_S)
            yield np.concatenate([samples, silence(int(pause_s * OUTPUT_RATE_HZ))])


def _cut(phonemes: str, most: int) -> int:
    """Where the next piece ends. Neither it nor the rest is left very short."""
    latest = min(most, max(len(phonemes) - _MIN_PIECE_PHONEMES, 0))
    if clause_end := _CLAUSE_END.search(phonemes, _MIN_PIECE_PHONEMES, latest):
        return clause_end.end()
    if len(phonemes) <= most:
        return len(phonemes)
    for place in _CUTS:
        ends = [found.end() for found in place.finditer(phonemes, 0, 2 * most)]
        if fitting := [end for end in ends if most // 2 <= end <= latest]:
            return fitting[-1]
    return latest


def _trim(samples: Samples) -> Samples:
    """The sound alone, within full scale, and faded at both ends so that pieces join at zero."""
    levels = np.abs(samples)
    first, last = np.flatnonzero(levels >= _SILENT_BELOW_PEAK * levels.max())[[0, -1]]
    sound: Samples = samples[max(first - _MARGIN_SAMPLES, 0) : last + _MARGIN_SAMPLES]
    sound /= max(levels.max(), 1)
    fade = np.linspace(0, 1, _FADE_SAMPLES, dtype=np.float32)
    sound[:_FADE_SAMPLES] *= fade
    sound[-_FADE_SAMPLES:] *= fade[::-1]
    return sound
