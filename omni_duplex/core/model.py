"""The interface that every served model implements."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from omni_duplex.core.items import Item
from omni_duplex.core.outputs import Output
from omni_duplex.core.pcm import Samples
from omni_duplex.core.settings import ReadAloud, Sampling, Settings, Transcription, Voice


@dataclass(frozen=True)
class Capabilities:
    decides_to_listen: bool = False  # runs in one-second units and takes turns by itself
    clones_voices: bool = False
    sees_frames: bool = False
    calls_tools: bool = False
    transcribes: bool = False
    times_words: bool = False
    follows_scripts: bool = False  # its weights are random, so a client may script its turns


@dataclass(frozen=True)
class Heard:
    """One append from the client."""

    samples: Samples
    is_speech: bool | None = None  # None leaves it to the server's detector
    force_listen: bool = False
    frames: tuple[bytes, ...] = ()  # JPEG or PNG files
    max_slices: tuple[int, ...] = ()  # one per frame; empty means no slicing
    frame_sizes: tuple[tuple[int, int], ...] = ()  # one per frame: width and height


@dataclass(frozen=True)
class ResponseRequest:
    response_id: str
    settings: Settings  # the session's, with this response's overrides
    items: tuple[Item, ...]  # what to answer
    out_of_band: bool = False  # leaves the conversation untouched and may overlap others
    to_read: ReadAloud | None = None  # out of band only: speak this instead of answering


class Conversation(Protocol):
    """One session's share of a model.

    The plain methods never block. They act in the order called, or raise `Refused` and change
    nothing. Every response, requested or `Started`, yields one `Ended` unless it is cancelled.
    """

    def configure(self, settings: Settings) -> None: ...

    def hear(self, heard: Heard) -> None: ...

    def commit(self, clip_id: str, samples: Samples) -> None:
        """`samples` are a finished user turn: streamed audio, or an item made from a clip."""

    def flush(self) -> None:
        """The client ended its input: forget an unfinished utterance, use a partial unit."""

    def clear(self) -> None:
        """The client discarded its uncommitted input."""

    def tell(self, item: Item) -> None:
        """The client added an item to the conversation. A clip in it follows in `commit`."""

    def respond(self, request: ResponseRequest) -> None:
        """Start a response. It supersedes one that the model has just started by itself."""

    def cancel(self, response_id: str) -> None:
        """Stop all work on a response. An id that is not in progress is ignored."""

    async def next_output(self) -> Output:
        """Wait for the next output. While nobody asks, the model pauses."""

    async def close(self) -> None:
        """Stop all work and give back all memory."""


@dataclass(frozen=True)
class SpeechRequest:
    text: ReadAloud
    voice: Voice = field(default_factory=Voice)
    sampling: Sampling = field(default_factory=Sampling)
    max_new_tokens: int | None = None


@dataclass(frozen=True)
class WordTiming:
    word: str
    start_ms: int
    end_ms: int


@dataclass(frozen=True)
class SpeechChunk:
    samples: Samples
    words: tuple[WordTiming, ...] = ()  # timed from the start of the request's audio


@dataclass(frozen=True)
class Recognition:
    text: str  # empty if nobody spoke
    language: str | None = None  # an ISO 639-1 code: the one asked for, or else the one detected


@dataclass(frozen=True)
class Usage:
    """A model's own counters, for the metrics route."""

    cache_used_ratio: Mapping[str, float]  # by pool
    batches: Mapping[str, Mapping[int, int]]  # by stage: batch size -> how many ran
    device_memory_peak_bytes: int


class TextToSpeech(Protocol):
    """The part of a model that reads text aloud."""

    @property
    def name(self) -> str: ...

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def voices(self) -> Sequence[str]:
        """Voice names, the default first."""

    def speak(self, request: SpeechRequest) -> AsyncGenerator[SpeechChunk, None]:
        """Read text aloud. `Refused` comes before any audio, `SpeechCutShort` after it.

        Closing the generator stops the work.
        """

    def close(self) -> None:
        """End the model's threads and child processes."""


class Model(TextToSpeech, Protocol):
    """A loaded and warmed-up model. Its methods are called on one event loop at a time."""

    @property
    def max_sessions(self) -> int: ...

    @property
    def healthy(self) -> bool: ...

    def usage(self) -> Usage: ...

    async def open(self, settings: Settings) -> Conversation:
        """Admit a session, or raise `Exhausted` or another `Refused`."""

    async def transcribe(self, samples: Samples, options: Transcription) -> Recognition:
        """Audio of any length to text. `Refused` unless the model `transcribes`."""
