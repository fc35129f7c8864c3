"""What a model is: any of three facets. The routes that a server has follow from them."""

from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar, runtime_checkable

from omni_duplex.core.errors import Refused
from omni_duplex.core.items import Item
from omni_duplex.core.outputs import Output
from omni_duplex.core.pcm import Samples
from omni_duplex.core.priority import Ticket
from omni_duplex.core.schema import Schema
from omni_duplex.core.settings import (
    ReadAloud,
    Sampling,
    Settings,
    Transcription,
    TurnDetection,
    Voice,
)
from omni_duplex.core.upstream import UpstreamHealth

_Facet = TypeVar("_Facet")


@dataclass(frozen=True)
class Capabilities:
    decides_to_listen: bool = False  # runs frame by frame and takes turns by itself
    clones_voices: bool = False
    sees_frames: bool = False
    calls_tools: bool = False
    transcribes: bool = False
    times_words: bool = False
    follows_scripts: bool = False  # its weights are random, so a client may script its turns
    converses: bool = True
    speaks: bool = True  # reads text aloud on the speech routes
    # It answers every frame with a frame, and can be neither typed to nor made to answer.
    speaks_continuously: bool = False
    ignores_instructions: bool = False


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
    to_read: ReadAloud | None = None  # speak this instead of answering


class Conversation(Protocol):
    """One session's share of a model.

    The plain methods never block. They act in the order called, or raise `Refused` and change
    nothing. Every response, requested or `Started`, yields one `Ended` unless it is cancelled.
    """

    rate_hz: int  # of its input, in which positions are counted
    is_duplex: bool  # it runs frame by frame, and acts on seeded text by itself

    def configure(self, settings: Settings) -> None: ...

    def hear(self, heard: Heard) -> None: ...

    def discard(self, before_sample: int) -> None:
        """That input will not be committed."""

    def commit(self, clip_id: str, start_sample: int, end_sample: int) -> None:
        """That stretch of the input is a finished user turn."""

    def add_clip(self, clip_id: str, samples: Samples) -> None:
        """A user turn that came whole, in an item."""

    def flush(self) -> None:
        """The client ended its input: forget an unfinished utterance, use a partial frame."""

    def clear(self) -> None:
        """The client discarded its uncommitted input."""

    def tell(self, item: Item) -> None:
        """The client added an item to the conversation. A clip in it follows in `add_clip`."""

    def respond(self, request: ResponseRequest) -> None:
        """Start a response. It supersedes one that the model has just started by itself."""

    def cancel(self, response_id: str) -> None:
        """Stop all work on a response. An id that is not in progress is ignored."""

    async def next_output(self) -> Output:
        """Wait for the next output. While nobody asks, the model pauses."""

    async def close(self) -> None:
        """Stop all work and give back all memory."""


class MoreText(Protocol):
    def take(self) -> str | None:
        """The next short piece: empty while none waits, and None once the text has ended."""

    async def wait(self) -> None:
        """Until `take` would give a piece or None."""


@dataclass(frozen=True)
class SpeechRequest:
    text: ReadAloud
    voice: Voice = field(default_factory=Voice)
    sampling: Sampling = field(default_factory=Sampling)
    max_new_tokens: int | None = None
    model_options: object = None  # from the facet's `read_options`, which core never reads
    more_text: MoreText | None = None  # continues `text`, if those options took `stream_text`


@dataclass(frozen=True)
class WordTiming:
    word: str
    start_ms: int
    end_ms: int


@dataclass(frozen=True)
class SpeechChunk:
    samples: Samples
    words: tuple[WordTiming, ...] = ()  # timed from the start of the request's audio
    left_out: str = ""  # what the voice cannot say of the whole request, in its first chunk


@dataclass(frozen=True)
class Caption:
    """A sentence or a part of one, timed from the start of the recording."""

    text: str
    words: tuple[WordTiming, ...]  # at least one
    token_ids: tuple[int, ...]
    # Signs of how far it can be trusted. They are those of all the text that was decoded with it.
    mean_log_probability: float
    no_speech_probability: float
    compression_ratio: float


@dataclass(frozen=True)
class Recognition:
    text: str  # empty if nobody spoke
    language: str | None = None  # an ISO 639-1 code: the one asked for, or else the one detected
    captions: tuple[Caption, ...] = ()

    @classmethod
    def join(cls, parts: Sequence["Recognition"]) -> "Recognition":
        """Its language is the one with the most text."""
        bytes_by_language: Counter[str | None] = Counter()
        for part in parts:
            bytes_by_language += {part.language: len(part.text.encode())}
        return cls(
            "".join(part.text for part in parts).strip(),
            max(bytes_by_language, key=bytes_by_language.__getitem__, default=None),
            tuple(caption for part in parts for caption in part.captions),
        )


@dataclass(frozen=True)
class Usage:
    """A model's own counters, for the metrics route."""

    cache_used_ratio: Mapping[str, float]  # by pool
    batches: Mapping[str, Mapping[int, int]]  # by stage: batch size -> how many ran
    device_memory_peak_bytes: int
    upstream: UpstreamHealth | None = None  # if its chat model is on another server


class Conversations(Protocol):
    capabilities: Capabilities
    rate_hz: int  # of the input
    frame_s: float | None  # None for a turn-based model
    session_options: type[Schema]  # the family's own fields of a session's `extra_body`

    @property
    def max_sessions(self) -> int: ...

    async def open(self, settings: Settings) -> Conversation:
        """Admit a session, or raise `Exhausted` or another `Refused`."""


@runtime_checkable
class Voiced(Protocol):
    @property
    def voices(self) -> Sequence[str]:
        """Voice names, the default first."""


class TextToSpeech(Voiced, Protocol):
    capabilities: Capabilities

    def speak(self, request: SpeechRequest, ticket: Ticket) -> AsyncGenerator[SpeechChunk, None]:
        """Read text aloud. `Refused` comes before any audio, `SpeechCutShort` after it.

        Closing the generator stops the work.
        """


class SpeechToText(Protocol):
    rate_hz: int

    def check(self, options: Transcription) -> None:
        """Refuse a language that the model does not know."""

    async def transcribe(
        self,
        samples: Samples,
        options: Transcription,
        ticket: Ticket,
        detection: TurnDetection | None = None,
    ) -> Recognition:
        """Audio of any length to text. `detection` says what the session takes for speech."""


@runtime_checkable
class Captioner(Protocol):
    """What a `SpeechToText` may also offer, for recordings."""

    def transcribe_parts(
        self,
        samples: Samples,
        options: Transcription,
        ticket: Ticket,
        *,
        translates: bool,
        times_words: bool,
    ) -> AsyncGenerator[Recognition, None]:
        """The transcript, or its English translation, in final parts that bring their own spaces.

        With `times_words` they have captions. `Refused` comes before any part, and closing the
        generator stops the work.
        """


class Engine(Protocol):
    """What the facets run on."""

    @property
    def healthy(self) -> bool: ...

    def usage(self) -> Usage: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Facets:
    conversations: Conversations | None = None
    text_to_speech: TextToSpeech | None = None
    speech_to_text: SpeechToText | None = None


class Model:
    """A loaded and warmed-up model. It is used on one event loop at a time.

    Asking for a facet that it lacks raises a `Refused` that says so.
    """

    # The registry adds these to what a family has loaded.
    has_turn_model = False
    transcribing: Conversations | None = None  # sessions on its speech to text alone

    def __init__(self, name: str, facets: Facets, engine: Engine) -> None:
        self.name = name
        self.facets = facets
        self._engine = engine
        talking, reading = (
            each.capabilities if each else Capabilities()
            for each in (facets.conversations, facets.text_to_speech)
        )
        self.capabilities = replace(
            talking,  # a voice may come from a model that can do more than read aloud
            clones_voices=talking.clones_voices or reading.clones_voices,
            times_words=talking.times_words or reading.times_words,
            converses=facets.conversations is not None,
            speaks=facets.text_to_speech is not None,
            transcribes=facets.speech_to_text is not None,
        )

    @property
    def conversations(self) -> Conversations:
        return self._required(self.facets.conversations, "hold conversations")

    @property
    def text_to_speech(self) -> TextToSpeech:
        return self._required(self.facets.text_to_speech, "read text aloud")

    @property
    def speech_to_text(self) -> SpeechToText:
        return self._required(self.facets.speech_to_text, self._transcription_task)

    @property
    def transcription_sessions(self) -> Conversations:
        return self._required(self.transcribing, self._transcription_task)

    @property
    def _transcription_task(self) -> str:
        remedy = ": the server was started without --stt" if self.facets.conversations else ""
        return f"transcribe{remedy}"

    @property
    def voiced_facet(self) -> Voiced | None:
        """Conversations have the voices of the text to speech, or else may name their own."""
        facet = self.facets.text_to_speech or self.facets.conversations
        return facet if isinstance(facet, Voiced) else None

    @property
    def voices(self) -> Sequence[str]:
        return facet.voices if (facet := self.voiced_facet) else ()

    @property
    def max_sessions(self) -> int:
        return self.facets.conversations.max_sessions if self.facets.conversations else 0

    @property
    def healthy(self) -> bool:
        return self._engine.healthy

    def usage(self) -> Usage:
        return self._engine.usage()

    def close(self) -> None:
        """End the model's threads and child processes."""
        self._engine.close()

    def _required(self, facet: _Facet | None, task: str) -> _Facet:
        if facet is None:
            raise Refused("unsupported_model", f"{self.name} cannot {task}.", "model")
        return facet
