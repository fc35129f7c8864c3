"""`omni_duplex.Omni`: text to speech and speech to text in the caller's process.

A model is used on one event loop, and callers may have several or none. So each `Omni` runs a loop
on a thread of its own, to which calls hand their work. That thread closes the models as it ends.
"""

import asyncio
import atexit
import math
import os
import threading
import warnings
import weakref
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar, cast, get_args

import numpy as np
from numpy.typing import ArrayLike

from omni_duplex.audio.encoders import FileFormat, encode_file
from omni_duplex.audio.files import decode_file, reference_clip
from omni_duplex.audio.resample import resample
from omni_duplex.core.errors import Refused, SpeechCutShort
from omni_duplex.core.model import Model, SpeechRequest, TextToSpeech
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import ReadAloud, Sampling, Transcription, Voice
from omni_duplex.core.spoken.markup import has_sound
from omni_duplex.entrypoints.deployment import model_options_of
from omni_duplex.models import registry
from omni_duplex.models.family import Facet
from omni_duplex.models.options import CASCADE
from omni_duplex.models.voice_catalog import catalog_of

_Path: TypeAlias = str | os.PathLike[str]
_Result = TypeVar("_Result")

CUT_SHORT = "the speech reached its length budget and was cut"
LEFT_OUT = "the voice cannot say this, and left it out"
_MAX_PEAK = 4  # filters overshoot full scale a little; far more means another scale


@dataclass(frozen=True, eq=False)
class Speech:
    samples: Samples = field(repr=False)  # mono float32
    rate_hz: int
    is_cut_short: bool = False
    left_out: str = ""  # what the voice could not say
    unmet_language: str | None = None  # a warning, if no voice speaks the language asked for

    def save(self, path: _Path) -> None:
        """The suffix sets the format: .wav, .mp3, .flac, .opus, .ogg, .aac or .pcm."""
        samples = resample(self.samples, self.rate_hz, OUTPUT_RATE_HZ)
        Path(path).write_bytes(encode_file(samples, file_format_of(Path(path))))


@dataclass(frozen=True)
class Transcript:
    text: str  # empty if nobody spoke
    language: str | None  # an ISO 639-1 code


class Omni:
    """`options` are the model flags of `omni-duplex serve`, or the family's own options.

    Each method loads what it needs when it is first called. Threads may share an instance.
    """

    def __init__(self, model: _Path = CASCADE, **options: object) -> None:
        self._options = model_options_of({"model": model, **options})
        registry.find_family(self._options).load_options.of(self._options)
        self._models: list[Model] = []
        self._lock = threading.Lock()  # for loading, handing work over, and closing
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = loop = runner.get_loop()
        thread = threading.Thread(target=_serve, args=(runner, self._models), daemon=True)
        thread.start()
        self._stop = weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        self._closing = ExitStack()
        self._closing.callback(thread.join)
        self._closing.callback(self._stop)
        atexit.register(self._closing.close)

    def speak(
        self,
        text: str,
        *,
        voice: str | None = None,
        language: str | None = None,
        ref_audio: _Path | bytes | None = None,
        speed: float = 1.0,
        seed: int | None = None,
        spoken_forms: bool = True,
    ) -> Speech:
        """Read text aloud. `language` picks a voice, and `ref_audio` is a file of one to clone."""
        if not has_sound(text):
            raise Refused("invalid_value", "The text has nothing to speak.", "text")
        if not 0.25 <= speed <= 4:
            raise Refused("invalid_value", "The speed must be between 0.25 and 4.", "speed")
        clip = None if ref_audio is None else reference_clip(*_read(ref_audio))
        model = self._model("text_to_speech")
        if clip and not model.capabilities.clones_voices:
            message = f"{model.name} cannot clone a voice. Leave out the reference audio."
            raise Refused("invalid_value", message, "ref_audio")
        catalog = catalog_of(model.text_to_speech)
        chosen = catalog.choose(Voice(voice, clip, speed, spoken_forms), language)
        request = SpeechRequest(ReadAloud(text), chosen, Sampling(seed=seed))
        speech = self._run(_speak(model.text_to_speech, request))
        if speech.is_cut_short:
            warnings.warn(f"{CUT_SHORT}: {text[:80]!r}", RuntimeWarning, stacklevel=2)
        if speech.left_out:
            warnings.warn(f"{LEFT_OUT}: {speech.left_out!r}", RuntimeWarning, stacklevel=2)
        if unmet := catalog.unmet_language(chosen, language):
            warnings.warn(unmet, RuntimeWarning, stacklevel=2)
        return replace(speech, unmet_language=unmet)

    def transcribe(
        self,
        audio: _Path | bytes | ArrayLike,
        *,
        rate_hz: int | None = None,
        language: str | None = None,
        prompt: str | None = None,
    ) -> Transcript:
        """`audio` is a file's path or bytes, or else mono samples at `rate_hz`."""
        if isinstance(audio, str | os.PathLike | bytes) and rate_hz is None:
            data, name = _read(audio)
            model = self._model("speech_to_text").speech_to_text
            samples = decode_file(data, model.rate_hz, math.inf, name)
        else:
            if rate_hz is None or not 4000 <= rate_hz <= 384_000:
                message = "Samples need their rate_hz, from 4000 to 384000."
                raise Refused("invalid_value", message, "rate_hz")
            samples = _as_samples(audio)
            model = self._model("speech_to_text").speech_to_text
            samples = resample(samples, rate_hz, model.rate_hz)
        options, ticket = Transcription(language, prompt), Ticket.issue(Priority.BACKGROUND)
        recognition = self._run(model.transcribe(samples, options, ticket))
        return Transcript(recognition.text, recognition.language)

    def close(self) -> None:
        """Cancel calls in progress, and end the models' threads and child processes."""
        with self._lock:
            self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _model(self, facet: Facet) -> Model:
        def load() -> None:
            self._models.append(registry.load(self._options, facet))

        with self._lock:
            if not self._stop.alive:
                raise RuntimeError("This Omni is closed.")
            for model in self._models:  # one checkpoint may have brought both facets
                if getattr(model.facets, facet):
                    return model
            if asyncio._get_running_loop() is None:
                load()  # on this thread, where Ctrl-C reaches it
            else:
                with ThreadPoolExecutor(1) as thread:  # a warm-up may run a loop of its own
                    thread.submit(load).result()
            return self._models[-1]

    def _run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        with self._lock:
            if not self._stop.alive:
                work.close()
                raise RuntimeError("This Omni is closed.")
            outcome = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return outcome.result()
        finally:
            outcome.cancel()  # after Ctrl-C


def file_format_of(path: Path) -> FileFormat:
    suffix = path.suffix.lower().removeprefix(".").replace("ogg", "opus")
    if suffix not in get_args(FileFormat):
        message = f"{path} must end in one of .{', .'.join(get_args(FileFormat))}."
        raise Refused("invalid_value", message, "path")
    return cast(FileFormat, suffix)


def _serve(runner: asyncio.Runner, models: list[Model]) -> None:
    with runner:  # it cancels the tasks that are left
        runner.get_loop().run_forever()
    while models:
        models.pop().close()


async def _speak(model: TextToSpeech, request: SpeechRequest) -> Speech:
    pieces, is_cut_short, left_out = [silence(0)], False, ""
    try:
        async for chunk in model.speak(request, Ticket.issue(Priority.BACKGROUND)):
            pieces.append(chunk.samples)
            left_out = left_out or chunk.left_out
    except SpeechCutShort:
        is_cut_short = True
    return Speech(np.concatenate(pieces), OUTPUT_RATE_HZ, is_cut_short, left_out)


def _read(file: _Path | bytes) -> tuple[bytes, str]:
    """Its content, and its name in a refusal."""
    return (file, "the file") if isinstance(file, bytes) else (Path(file).read_bytes(), str(file))


def _as_samples(audio: object) -> Samples:
    array = np.asarray(audio)
    if array.dtype == np.int16:
        array = array / np.float32(32768)
    if array.ndim != 1 or array.dtype.kind != "f" or not (np.abs(array) <= _MAX_PEAK).all():
        message = "With rate_hz, audio is a one-dimensional array: floats from -1 to 1, or int16."
        raise Refused("invalid_value", message, "audio")
    return array.astype(np.float32)
