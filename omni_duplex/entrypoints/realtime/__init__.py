"""Conversations: the Realtime and Live protocols, on WebSockets and WebRTC, onto core's Session."""

from fastapi import APIRouter

from omni_duplex.entrypoints.ice_options import IceOptions
from omni_duplex.entrypoints.realtime import calls, secrets_route
from omni_duplex.entrypoints.realtime.session_manager import SessionManager
from omni_duplex.entrypoints.realtime.transports.handshake import Handshakes


def router(sessions: SessionManager, ice: IceOptions) -> APIRouter:
    routes, handshakes = APIRouter(), Handshakes(sessions)
    for path, serve in {
        "/v1/realtime": handshakes.serve_realtime,
        "/v1/live/sessions": handshakes.serve_live,
        "/v1/live/sessions/{session_id}/attach": handshakes.serve_live_sideband,
        "/v1/live/sessions/{session_id}/fork": handshakes.refuse_fork,
    }.items():
        routes.add_api_websocket_route(path, serve)  # type: ignore[arg-type]
    routes.include_router(calls.router(sessions, ice))
    routes.include_router(secrets_route.router(sessions.service))
    return routes
