"""POST /v1/audio/speech."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from enum import Enum, auto
from urllib.parse import quote

import pybase64
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from omni_duplex.audio.encoders import media_type
from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Model
from omni_duplex.entrypoints.errors import error_fields, parse, speech_warnings
from omni_duplex.entrypoints.service import Service
from omni_duplex.entrypoints.speech import sse
from omni_duplex.entrypoints.speech.schemas import SpeechBody, decode_json
from omni_duplex.entrypoints.speech.synthesis import Piece, synthesise, token_usage
from omni_duplex.entrypoints.speech.tasks import client_left, first_of

_DELTA_BYTES = 24_000  # some SSE readers refuse lines over 64 KiB


class _Delivery(Enum):
    WHOLE = auto()
    CHUNKED = auto()
    EVENTS = auto()


async def answer_speech(service: Service, request: Request) -> Response:
    try:
        body = parse(SpeechBody, decode_json(await request.body(), "request_too_large"))
    except ClientDisconnect:
        return Response()
    speech = await body.request(service, body.input)
    delivery = _delivery(body, request, service.model)
    streamed = delivery is not _Delivery.WHOLE
    pieces = synthesise(
        service, speech, body.response_format, streamed=streamed, rate_hz=body.sample_rate
    )
    response = _Speech(body, delivery, pieces, body.unmet_language(service.model, speech))
    if speech.voice.reference:
        response.headers["X-Voice-Cloned"] = json.dumps(service.model.capabilities.clones_voices)
    return response


def _delivery(body: SpeechBody, request: Request, model: Model) -> _Delivery:
    if body.stream_format:
        return _Delivery.EVENTS if body.stream_format == "sse" else _Delivery.CHUNKED
    if body.stream is not None:
        return _Delivery.EVENTS if body.stream else _Delivery.WHOLE
    if request.headers.get("x-stainless-raw-response") == "stream":  # OpenAI's Python SDK
        return _Delivery.CHUNKED
    # Nobody asked for a stream, so send one only where it loses nothing. WAV and FLAC would lose
    # their stated length. A model that cannot time its words does not know when it will end, and
    # a stream has no header left to say that it was cut short.
    is_free = body.response_format not in ("wav", "flac") and model.capabilities.times_words
    return _Delivery.CHUNKED if is_free else _Delivery.WHOLE


class _Speech(Response):
    """Sends no status before the first audio, so that a refusal is never an error inside 200."""

    def __init__(
        self,
        body: SpeechBody,
        delivery: _Delivery,
        pieces: AsyncGenerator[Piece, None],
        unmet_language: str | None,
    ) -> None:
        is_events = delivery is _Delivery.EVENTS
        super().__init__(
            headers=sse.UNBUFFERED,
            media_type="text/event-stream" if is_events else media_type(body.response_format),
        )
        del self.headers["Content-Length"]
        if unmet_language:
            self.headers["X-Speech-Language-Not-Spoken"] = quote(body.language or "")
        self._unmet_language = unmet_language
        self._body = body
        self._delivery = delivery
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._pieces):
            await first_of(self._deliver(send), client_left(receive))

    async def _deliver(self, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        piece = await anext(self._pieces)
        if piece.left_out:
            self.headers["X-Speech-Left-Out"] = quote(piece.left_out)
        if self._delivery is _Delivery.WHOLE:
            self.headers["Content-Length"] = str(len(piece.data))
            self.headers["X-Speech-Finish-Reason"] = str(piece.finish_reason)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        is_events = self._delivery is _Delivery.EVENTS
        try:
            while True:
                await write(_deltas(piece.data) if is_events else piece.data)
                if piece.finish_reason:
                    break
                piece = await anext(self._pieces)
        except Refused as failure:
            if is_events:
                await write(
                    sse.event("speech.audio.error", error=error_fields(failure)), more=False
                )
            return  # a chunked body that never ends is how HTTP says "incomplete"
        is_surprise = piece.finish_reason == "length" and self._body.max_new_tokens is None
        if is_events:
            await write(self._done(piece), more=False)
        elif self._delivery is _Delivery.WHOLE or not is_surprise:
            await write(b"", more=False)

    def _done(self, last: Piece) -> bytes:
        usage = token_usage(self._body.input, last)
        warnings = speech_warnings(last.left_out, self._unmet_language)
        return sse.event(
            "speech.audio.done", usage=usage, finish_reason=last.finish_reason, **warnings
        )


def _deltas(data: bytes) -> bytes:
    pieces = (data[at : at + _DELTA_BYTES] for at in range(0, len(data), _DELTA_BYTES))
    return b"".join(
        sse.event("speech.audio.delta", audio=pybase64.b64encode_as_string(each)) for each in pieces
    )
