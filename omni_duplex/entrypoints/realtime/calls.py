"""The HTTP side of WebRTC calls: an offer and its answer, and hanging up."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.datastructures import UploadFile

from omni_duplex.core.errors import Refused
from omni_duplex.core.schema import Schema
from omni_duplex.entrypoints.access import caller_of
from omni_duplex.entrypoints.errors import parse
from omni_duplex.entrypoints.ice_options import IceOptions
from omni_duplex.entrypoints.json_values import read_object
from omni_duplex.entrypoints.openapi import json_body, v1_route
from omni_duplex.entrypoints.realtime.connection import Translator
from omni_duplex.entrypoints.realtime.protocol.client_events import ClientEvents
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.dialect import Dialect
from omni_duplex.entrypoints.realtime.protocol.live.events import LiveEvents
from omni_duplex.entrypoints.realtime.protocol.live.setup import (
    Permissions,
    read_start,
    refuse_feature,
)
from omni_duplex.entrypoints.realtime.session_manager import SessionManager
from omni_duplex.entrypoints.realtime.transports.base import CLOSED

_SDP = "application/sdp"
_UNSUPPORTED_ROUTES = {
    **{f"/v1/realtime/calls/{{id}}/{verb}": "SIP" for verb in ("accept", "reject", "refer")},
    **{f"/v1/live/sessions/{{id}}/{verb}": "SIP" for verb in ("accept", "reject", "refer")},
    "/v1/live/sessions/{id}/fork": "forks",
    "/v1/live/sessions/{id}/content": "stored recordings",
    "/v1/realtime/translations/client_secrets": "translation sessions",
}


class WebRtcDescription(Schema):
    type: Literal["webrtc"]
    sdp: str


class _LiveCall(Schema):
    session: dict[str, Any]
    transport: WebRtcDescription


class LiveAnswer(BaseModel):
    session: dict[Literal["id"], str]
    transport: WebRtcDescription


def router(sessions: SessionManager, ice: IceOptions) -> APIRouter:
    routes, service = APIRouter(), sessions.service
    # Imported now, since that would stall running sessions later.
    webrtc = import_module(f"{__package__}.transports.webrtc") if find_spec("aiortc") else None

    async def answer(
        request: Request,
        offer: str,
        config: Config,
        translator: Translator,
        permissions: Permissions,
    ) -> tuple[str, str]:
        """The session's id and the answer."""
        if webrtc is None:
            message = "This server was installed without WebRTC: add the extra `webrtc`."
            raise Refused("unsupported_feature", message)
        host = ice.host or (request.scope.get("server") or ["0.0.0.0"])[0]
        open_session = partial(sessions.open, config, translator=translator)
        transport = webrtc.WebRtcTransport(service, permissions)
        answered: tuple[str, str] = await transport.answer(offer, host, ice, open_session)
        return answered

    offer_body = {"content": {_SDP: {"schema": {"type": "string"}}, "multipart/form-data": {}}}

    @routes.post(
        "/v1/realtime/calls",
        **v1_route(),
        status_code=201,
        response_class=_SdpResponse,
        openapi_extra={"requestBody": offer_body},
    )
    async def create_call(request: Request) -> Response:
        """Answer a WebRTC offer: the whole body, or the part `sdp` beside a part `session`."""
        offer, session = await _offer_and_session(request)
        dialect, model = Dialect.of(request), request.query_params.get("model")
        only = "transcription" in (request.query_params.get("intent"), session.get("type"))
        default = await Config.default(service, dialect, model, caller_of(request), True, only)
        config = await default.updated(session)
        call_id, sdp = await answer(request, offer, config, ClientEvents, Permissions())
        return _SdpResponse(sdp, 201, {"Location": f"{request.url.path}/{call_id}"})

    example = {"session": {"model": "gpt-live-1"}, "transport": {"type": "webrtc", "sdp": "v=0…"}}

    @routes.post(
        "/v1/live/sessions", **v1_route(), status_code=201, openapi_extra=json_body(example)
    )
    async def create_live_session(request: Request) -> LiveAnswer:
        """Answer a WebRTC offer with a Live session."""
        match body := read_object(await request.body(), "The body"):
            case {"transport": {"type": "sip"}}:
                refuse_feature("SIP", "transport.type")
        call = parse(_LiveCall, body)
        default = await Config.default(
            service, Dialect.LIVE, None, caller_of(request), has_track=True
        )
        config, setup = await read_start(default, call.session)
        translator, permissions = partial(LiveEvents, setup=setup), setup.client.data_channel
        session_id, sdp = await answer(request, call.transport.sdp, config, translator, permissions)
        transport = WebRtcDescription(type="webrtc", sdp=sdp)
        return LiveAnswer(session={"id": session_id}, transport=transport)

    @routes.post("/v1/realtime/calls/{session_id}/hangup", **v1_route(), response_class=Response)
    @routes.post("/v1/live/sessions/{session_id}/hangup", **v1_route(), response_class=Response)
    async def hang_up(request: Request, session_id: str) -> None:
        is_live = "/v1/live/" in request.url.path
        connection = sessions.find_for(caller_of(request), session_id, is_live)
        connection.end(CLOSED)
        await connection.released.wait()

    for path, feature in _UNSUPPORTED_ROUTES.items():
        routes.add_api_route(
            path, _refusing(feature), methods=["GET", "POST"], include_in_schema=False
        )
    return routes


class _SdpResponse(Response):
    media_type = _SDP


def _refusing(feature: str) -> Callable[[], None]:
    return lambda: refuse_feature(feature)


async def _offer_and_session(request: Request) -> tuple[str, dict[str, Any]]:
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        return (await request.body()).decode(errors="replace"), {}
    async with request.form(max_files=2, max_fields=8) as form:
        parts = {
            name: await part.read() if isinstance(part, UploadFile) else part.encode()
            for name, part in form.items()
        }
    if "sdp" not in parts:
        raise Refused("missing_required_parameter", "sdp is required.", "sdp")
    session = read_object(parts.get("session", b"{}"), "session")
    return parts["sdp"].decode(errors="replace"), session
