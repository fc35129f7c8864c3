"""POST /v1/audio/transcriptions."""

import asyncio
from typing import Annotated, Literal

from fastapi import Form, Request, Response, UploadFile
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import BaseModel, Field

from omni_duplex.audio.files import AudioTooLong
from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Recognition
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import Transcription
from omni_duplex.entrypoints.service import Service
from omni_duplex.entrypoints.speech.tasks import client_left, first_of
from omni_duplex.runtime.decoding import decode_upload

# A small upload can decode to a hundred megabytes, so only a few long ones are held at a time.
_SHORT_S = 120
_LONG_AT_ONCE = 2
_MAX_LANGUAGES = 128

_Language = Annotated[str, Field(max_length=64)]


class Transcript(BaseModel):
    text: str
    duration: float | None = Field(None, description="In seconds; only in `verbose_json`")
    language: str | None = Field(None, description="Only in `verbose_json`")


class Transcriptions:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._long_turns = asyncio.Semaphore(_LONG_AT_ONCE)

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
        response_format: Annotated[Literal["json", "text", "verbose_json"], Form()] = "json",
        stream: Annotated[bool, Form(description="`true` is refused")] = False,
    ) -> Response:
        if stream:
            raise Refused("invalid_value", "Transcripts are not streamed; omit stream.", "stream")
        tags = dict.fromkeys(filter(None, [language, *(languages or bracketed_languages or [])]))
        work = self._transcribe(await file.read(), Transcription(",".join(tags) or None, prompt))
        if (outcome := await first_of(work, client_left(request.receive))) is None:
            return Response()
        recognition, duration_s = outcome
        text = recognition.text
        if response_format == "text":
            return PlainTextResponse(text)
        if response_format == "json":
            return JSONResponse({"text": text})
        language = next(iter(tags)) if len(tags) == 1 else _language_name(recognition.language)
        return JSONResponse({"text": text, "duration": duration_s, "language": language})

    async def _transcribe(
        self, data: bytes, options: Transcription
    ) -> tuple[Recognition, float] | None:
        model, ticket = self._service.model.speech_to_text, Ticket.issue(Priority.BACKGROUND)

        async def within(max_s: float) -> tuple[Recognition, float]:
            samples = await decode_upload(data, model.rate_hz, max_s, ticket)
            return await model.transcribe(samples, options, ticket), len(samples) / model.rate_hz

        limit_s = self._service.limits.max_audio_s
        try:
            return await within(min(_SHORT_S, limit_s))
        except AudioTooLong:
            pass
        async with self._long_turns:
            return await within(limit_s)


def _language_name(code: str | None) -> str:
    """OpenAI reports a detected language by Whisper's name for it, such as "english"."""
    if not code:
        return ""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return LANGUAGES.get(code, code)
