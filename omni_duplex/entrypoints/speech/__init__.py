"""The audio routes: speech over HTTP and a socket, transcription, translation, and the voices."""

from typing import Any, get_args

from fastapi import APIRouter, Request, Response, WebSocket

from omni_duplex.audio.encoders import FileFormat, media_type
from omni_duplex.entrypoints.openapi import v1_route
from omni_duplex.entrypoints.service import Service
from omni_duplex.entrypoints.speech import voices
from omni_duplex.entrypoints.speech.batch import BatchResult, answer_batch
from omni_duplex.entrypoints.speech.http import answer_speech
from omni_duplex.entrypoints.speech.schemas import BatchBody, SpeechBody
from omni_duplex.entrypoints.speech.stream import serve_stream
from omni_duplex.entrypoints.speech.transcript_formats import Transcript
from omni_duplex.entrypoints.speech.transcriptions import Transcriptions, Uploads

_TEXT = {"schema": {"type": "string"}}
_SPEECH = {
    "description": "Audio at `sample_rate`. With `stream` or the `stream_format` `sse`, the events "
    "`speech.audio.delta`, and then `speech.audio.done` or `speech.audio.error`",
    "content": {media_type(each): {} for each in get_args(FileFormat)}
    | {"text/event-stream": _TEXT},
    "headers": {
        "X-Speech-Finish-Reason": {"description": "Of a whole file: `stop` or `length`", **_TEXT},
        "X-Speech-Language-Not-Spoken": {"description": "`language`, if no voice has it", **_TEXT},
        "X-Voice-Cloned": {"description": "With `ref_audio`: `true` or `false`", **_TEXT},
    },
}
_TRANSCRIPT = {
    "description": "The text in its `response_format`. With `stream`, the events "
    "`transcript.text.delta`, and then `transcript.text.done` or `error`",
    "model": Transcript,
    "content": dict.fromkeys(("text/plain", "text/vtt", "text/event-stream"), _TEXT),
}


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1/audio")
    uploads = Uploads(service)
    for name, translates in ("transcriptions", False), ("translations", True):
        answer = Transcriptions(service, uploads, translates=translates).answer
        routes.post(f"/{name}", name=name, **v1_route(_TRANSCRIPT))(answer)

    @routes.post("/speech", response_class=Response, openapi_extra=_body(), **v1_route(_SPEECH))
    async def speech(request: Request) -> Response:
        return await answer_speech(service, request)

    batch = v1_route({"model": BatchResult})

    @routes.post("/speech/batch", openapi_extra=_batch_body(), **batch)
    async def speech_batch(request: Request) -> Response:
        return await answer_batch(service, request)

    @routes.websocket("/speech/stream")
    async def speech_stream(socket: WebSocket) -> None:
        await serve_stream(service, socket)

    routes.include_router(voices.router(service))
    return routes


def _body() -> dict[str, Any]:
    """The speech route parses its own body, so FastAPI cannot see it."""
    schema = SpeechBody.model_json_schema()
    fields = schema["properties"]
    fields["voice"]["anyOf"].append({"type": "object", "properties": {"id": {"type": "string"}}})
    fields["ref_audio"]["description"] = "A voice to clone, as a base64 `data:` URL"
    return _json_body(schema, {"input": "Hello there.", "voice": "alloy"})


def _batch_body() -> dict[str, Any]:
    example = {"voice": "alloy", "items": [{"input": "Hello."}, {"input": "Bye.", "speed": 1.5}]}
    return _json_body(BatchBody.model_json_schema(), example)


def _json_body(schema: dict[str, Any], example: dict[str, Any]) -> dict[str, Any]:
    content = {"schema": schema, "example": example}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}
