"""A model's speech as the bytes of one file. HTTP and the socket both send these."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Literal

from omni_duplex.audio.encoders import Encoder, FileFormat
from omni_duplex.core.errors import Refused, SpeechCutShort
from omni_duplex.core.model import SpeechRequest, WordTiming
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.entrypoints.service import Service

_logger = logging.getLogger(__name__)

_OUTPUT_TOKEN_MS = 40


@dataclass(frozen=True)
class Piece:
    data: bytes
    end_ms: int  # of all the audio so far
    words: tuple[WordTiming, ...] = ()  # all of them, on the last piece
    finish_reason: Literal["stop", "length"] | None = None  # on the last piece, which may be empty
    left_out: str = ""  # on every piece


@dataclass
class AudioBudget:
    """How much more audio may wait in memory for its answer."""

    left_samples: float

    @classmethod
    def of(cls, service: Service) -> "AudioBudget":
        return cls(service.limits.max_audio_s * OUTPUT_RATE_HZ)


async def synthesise(
    service: Service,
    request: SpeechRequest,
    file_format: FileFormat,
    *,
    streamed: bool,
    rate_hz: int = OUTPUT_RATE_HZ,
    budget: AudioBudget | None = None,  # by default, a whole file has one of its own
) -> AsyncGenerator[Piece, None]:
    """One piece in all, unless `streamed`. Every failure is raised as `Refused`."""
    began_s, ticket = time.monotonic(), Ticket.issue(Priority.BACKGROUND)
    encoder = Encoder(file_format, streamed=streamed, rate_hz=rate_hz)
    budget = budget or AudioBudget.of(service)
    words: list[WordTiming] = []
    sample_count, left_out = 0, ""
    finish_reason: Literal["stop", "length"] = "stop"

    async def encode(samples: Samples, last: bool = False) -> bytes:
        if file_format in ("pcm", "wav"):
            return encoder.process(samples, last)
        return await asyncio.to_thread(encoder.process, samples, last)

    try:
        async with aclosing(service.model.text_to_speech.speak(request, ticket)) as chunks:
            async for chunk in chunks:
                if len(chunk.samples) and not sample_count:
                    first_audio = service.metrics.first_audio_seconds.labels("speech")
                    first_audio.observe(time.monotonic() - began_s)
                sample_count += len(chunk.samples)
                words += chunk.words
                left_out = left_out or chunk.left_out
                if len(chunk.samples) and (data := await encode(chunk.samples)):
                    yield Piece(data, _milliseconds(sample_count), left_out=left_out)
                budget.left_samples -= len(chunk.samples)
                if not streamed and budget.left_samples < 0:
                    raise SpeechCutShort
    except SpeechCutShort:
        finish_reason = "length"
    except Refused:
        raise
    except Exception:
        _logger.exception("speech synthesis failed")
        raise Refused(
            "server_error", "Speech synthesis failed; the server's log says why."
        ) from None
    data = await encode(silence(0), last=True)
    yield Piece(data, _milliseconds(sample_count), tuple(words), finish_reason, left_out)


def token_usage(text: str, last: Piece) -> dict[str, int]:
    read, spoken = len(text), last.end_ms // _OUTPUT_TOKEN_MS
    return {"input_tokens": read, "output_tokens": spoken, "total_tokens": read + spoken}


def _milliseconds(sample_count: int) -> int:
    return round(sample_count * 1000 / OUTPUT_RATE_HZ)
