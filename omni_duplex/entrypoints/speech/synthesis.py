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


@dataclass(frozen=True)
class Piece:
    data: bytes
    end_ms: int  # of all the audio so far
    words: tuple[WordTiming, ...] = ()  # all of them, on the last piece
    finish_reason: Literal["stop", "length"] | None = None  # on the last piece, which may be empty
    left_out: str = ""  # on every piece


async def synthesise(
    service: Service, request: SpeechRequest, file_format: FileFormat, *, streamed: bool
) -> AsyncGenerator[Piece, None]:
    """One piece in all, unless `streamed`. Every failure is raised as `Refused`."""
    began_s, ticket = time.monotonic(), Ticket.issue(Priority.BACKGROUND)
    encoder = Encoder(file_format, streamed=streamed)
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
                if not streamed and sample_count > service.limits.max_audio_s * OUTPUT_RATE_HZ:
                    raise SpeechCutShort  # a whole file waits in memory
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


def _milliseconds(sample_count: int) -> int:
    return round(sample_count * 1000 / OUTPUT_RATE_HZ)
