"""The audio routes: speech over HTTP and a socket, transcription, and the list of voices."""

from fastapi import APIRouter, Request, Response, WebSocket

from omni_duplex.entrypoints.service import Service
from omni_duplex.entrypoints.speech.http import answer_speech
from omni_duplex.entrypoints.speech.names import OPENAI_VOICES
from omni_duplex.entrypoints.speech.stream import serve_stream
from omni_duplex.entrypoints.speech.transcriptions import Transcriptions


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1/audio")
    routes.add_api_route("/transcriptions", Transcriptions(service).answer, methods=["POST"])

    @routes.post("/speech")
    async def speech(request: Request) -> Response:
        return await answer_speech(service, request)

    @routes.websocket("/speech/stream")
    async def speech_stream(socket: WebSocket) -> None:
        await serve_stream(service, socket)

    @routes.get("/voices")
    async def voices() -> dict[str, list[str]]:
        names = dict.fromkeys([*service.model.text_to_speech.voices, *OPENAI_VOICES])
        return {"voices": list(names), "uploaded_voices": []}

    return routes
