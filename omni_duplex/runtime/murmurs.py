"""Tells a listener's "mm-hm" or cough from an interruption, by its length and its words."""

import asyncio
import re
from collections.abc import Callable
from functools import partial

from omni_duplex.core.outputs import Audio, Ended, Output, SpeechBegan, Started
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.core.playback import PlaybackClock
from omni_duplex.core.settings import Transcription

FIRST_CHECK_S = 0.6  # of unbroken speech, after which its words so far are looked at
LONGEST_S = 1.3
LONGEST_NOISE_S = 6  # both times start anew after a laugh or sneeze, until it has lasted this long

_PROMPT = "Mm-hmm. Stop. Uh-huh. Oh. Wait. Hmm. Sure. No."  # both kinds, so that it favours neither
_NOISE = re.compile(r"(?:ha)+h?|(?:he){2,}|heh|h?a+t?choo+|t?ch|pf+t?|ugh|ahem")
_SOUND_LABEL = re.compile(r"\[.*?\]|\(.*?\)|\*.*?\*")  # as Whisper writes "[coughs]"
_MURMUR = re.compile(
    r"""(?:(?:
        [mnh]+ | [aeou]+[hm]+ | h+[aeu]+[hm]* | o+ | aha | uhhuh
        | yeah? | yes | ye?[ae]?p | yup | ya | ok(?:ay)? | k | (?:all[ ]?|al)?right | sure | true
        | i[ ]see | got[ ]it | gotcha | wow | cool | nice | good | great | exactly | indeed
        | ja | genau | oui | ouais | d[ ]accord | s[iíì] | vale | claro | sim
        | [嗯哦啊哈对好是]+ | うん | はい | ええ
    )[ ])*""",
    re.VERBOSE,
)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", _SOUND_LABEL.sub(" ", text[:1000]).casefold())


def is_murmur(text: str) -> bool:
    """Also if it has no words at all."""
    words = [word for word in _words(text) if not _NOISE.fullmatch(word)]
    return len(words) <= 6 and bool(_MURMUR.fullmatch("".join(f"{word} " for word in words)))


def with_hints(options: Transcription, last_language: str | None) -> Transcription:
    """A syllable alone is often misheard, and even its language is a guess."""
    language = options.language or last_language
    return Transcription(language, options.prompt or (_PROMPT if language == "en" else None))


class AnswerState:
    """Whether the latest response is being made, or is still playing at the client."""

    def __init__(self) -> None:
        self._response_id: str | None = None
        self._is_being_made = False
        self._playback = PlaybackClock()

    @property
    def is_under_way(self) -> bool:
        return self._is_being_made or self._playback.left_s > 0

    def begin(self, response_id: str) -> None:
        self._response_id, self._is_being_made = response_id, True

    def cancel(self, response_id: str) -> None:
        if response_id == self._response_id:
            self._response_id, self._is_being_made, self._playback = None, False, PlaybackClock()

    def note(self, output: Output) -> None:
        match output:
            case Started(response_id) if not self._is_being_made:
                self.begin(response_id)
            case Audio(self._response_id, samples):
                self._playback.add(len(samples) / OUTPUT_RATE_HZ)
            case Ended(self._response_id):
                self._is_being_made = False
            case SpeechBegan():  # at which a client stops its player
                self._playback = PlaybackClock()


class HeldSpeech:
    """The start of speech during an answer, which the session is not told of until it counts."""

    def __init__(self, began: SpeechBegan, tell: Callable[[SpeechBegan], None]) -> None:
        self.began = began
        self.is_held = True
        self.since_sample = began.detected_sample  # or the end of what was only a laugh or sneeze
        self.was_checked = False  # since then
        self._tell = tell

    def check(self, end_sample: int, transcript: asyncio.Future[str | None]) -> None:
        self.was_checked = True
        transcript.add_done_callback(partial(self.judge, end_sample))

    def judge(self, end_sample: int, transcript: asyncio.Future[str | None]) -> None:
        """What could not be transcribed counts."""
        if transcript.cancelled():
            return
        if (text := transcript.result()) is None or not is_murmur(text):
            self.release()
        elif (words := _words(text)) and all(map(_NOISE.fullmatch, words)):
            self.since_sample, self.was_checked = max(self.since_sample, end_sample), False

    def release(self) -> None:
        if self.is_held:
            self.is_held = False
            self._tell(self.began)
