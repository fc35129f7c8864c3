"""POST /v1/audio/transcriptions and /v1/audio/translations, which take the same form."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Form, Request, Response, UploadFile
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import Field

from omni_duplex.audio.files import AudioTooLong
from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Captioner, Recognition
from omni_duplex.core.pcm import Samples
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import Transcription
from omni_duplex.entrypoints.service import Service
from omni_duplex.entrypoints.speech import transcript_formats as formats
from omni_duplex.entrypoints.speech.tasks import client_left, first_of
from omni_duplex.entrypoints.speech.transcript_stream import TranscriptStream
from omni_duplex.runtime.decoding import decode_upload

# A small upload can decode to a hundred megabytes, so only a few long ones are held at a time.
_SHORT_S = 120
_LONG_AT_ONCE = 8
_MAX_LANGUAGES = 128

_Language = Annotated[str, Field(max_length=64)]
_Format = Literal["json", "text", "verbose_json", "srt", "vtt"]
_Granularity = Literal["segment", "word"]


class Uploads:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._long_turns = asyncio.Semaphore(_LONG_AT_ONCE)

    @asynccontextmanager
    async def decoded(self, data: bytes, ticket: Ticket) -> AsyncIterator[Samples]:
        rate_hz = self._service.model.speech_to_text.rate_hz
        limit_s = self._service.limits.max_audio_s
        try:
            samples = await decode_upload(data, rate_hz, min(_SHORT_S, limit_s), ticket)
        except AudioTooLong:
            pass
        else:
            yield samples
            return
        async with self._long_turns:
            yield await decode_upload(data, rate_hz, limit_s, ticket)


@dataclass(frozen=True)
class _Job:
    data: bytes
    options: Transcription
    response_format: _Format
    granularities: Collection[_Granularity]
    ticket: Ticket


class Transcriptions:
    def __init__(self, service: Service, uploads: Uploads, *, translates: bool) -> None:
        self._service = service
        self._uploads = uploads
        self._translates = translates

    async def answer(
        self,
        request: Request,
        file: UploadFile,
        language: Annotated[str | None, Form(max_length=64)] = None,
        languages: Annotated[list[_Language] | None, Form(max_length=_MAX_LANGUAGES)] = None,
        bracketed_languages: Annotated[  # as OpenAI's SDKs name a list's items
            list[_Language] | None, Form(alias="languages[]", max_length=_MAX_LANGUAGES)
        ] = None,
        prompt: Annotated[str | None, Form(max_length=16_384)] = None,
        response_format: Annotated[_Format, Form()] = "json",
        timestamp_granularities: Annotated[list[_Granularity] | None, Form()] = None,
        bracketed_granularities: Annotated[
            list[_Granularity] | None, Form(alias="timestamp_granularities[]")
        ] = None,
        stream: Annotated[bool, Form(description="With `json` or `text`")] = False,
    ) -> Response:
        tags = dict.fromkeys(filter(None, [language, *(languages or bracketed_languages or [])]))
        job = _Job(
            await file.read(),
            Transcription(",".join(tags) or None, prompt),
            response_format,
            timestamp_granularities or bracketed_granularities or ["segment"],
            Ticket.issue(Priority.BACKGROUND),
        )
        if stream:
            if response_format not in ("json", "text"):
                message = f"{response_format} is not streamed; use json, or omit stream."
                raise Refused("invalid_value", message, "stream")
            return TranscriptStream(self._parts(self._captioner("stream", "stream"), job))
        return await first_of(self._whole(job), client_left(request.receive)) or Response()

    def _captioner(self, task: str, param: str) -> Captioner:
        if not isinstance(model := self._service.model.speech_to_text, Captioner):
            raise Refused("unsupported_model", f"This speech-to-text model cannot {task}.", param)
        return model

    async def _parts(self, model: Captioner, job: _Job) -> AsyncGenerator[Recognition, None]:
        async with (
            self._uploads.decoded(job.data, job.ticket) as samples,
            aclosing(self._transcribe_parts(model, samples, job)) as parts,
        ):
            async for part in parts:
                yield part

    def _transcribe_parts(
        self, model: Captioner, samples: Samples, job: _Job
    ) -> AsyncGenerator[Recognition, None]:
        is_timed = job.response_format not in ("json", "text")
        return model.transcribe_parts(
            samples, job.options, job.ticket, translates=self._translates, times_words=is_timed
        )

    async def _whole(self, job: _Job) -> Response:
        model = self._service.model.speech_to_text
        if self._translates:
            self._captioner("translate", "model")
        elif job.response_format in ("srt", "vtt"):
            self._captioner("time its words", "response_format")
        elif job.response_format == "verbose_json" and "word" in job.granularities:
            self._captioner("time its words", "timestamp_granularities")
        async with self._uploads.decoded(job.data, job.ticket) as samples:
            if isinstance(model, Captioner):
                async with aclosing(self._transcribe_parts(model, samples, job)) as parts:
                    heard = Recognition.join([part async for part in parts])
            else:
                heard = await model.transcribe(samples, job.options, job.ticket)
        # An hour has some ten thousand words.
        return await asyncio.to_thread(self._render, heard, len(samples) / model.rate_hz, job)

    def _render(self, heard: Recognition, duration_s: float, job: _Job) -> Response:
        match job.response_format:
            case "text":
                return PlainTextResponse(heard.text)
            case "json":
                return JSONResponse({"text": heard.text})
            case "srt":
                return PlainTextResponse(formats.srt(heard.captions))
            case "vtt":
                return PlainTextResponse(formats.vtt(heard.captions), media_type="text/vtt")
        asked = job.options.language
        language = asked if asked and "," not in asked else formats.language_name(heard.language)
        verbose = formats.Transcript(
            text=heard.text,
            task="translate" if self._translates else "transcribe",
            duration=duration_s,
            language="english" if self._translates else language,
            segments=formats.segments(heard.captions) if "segment" in job.granularities else None,
            words=formats.words(heard.captions) if "word" in job.granularities else None,
        )
        return Response(verbose.model_dump_json(exclude_none=True), media_type="application/json")
