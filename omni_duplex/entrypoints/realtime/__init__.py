"""`/v1/realtime`: three wire dialects in front of core's one Session."""

from fastapi import APIRouter

from omni_duplex.entrypoints.realtime.session_manager import SessionManager
from omni_duplex.entrypoints.realtime.transports.handshake import Handshakes


def router(sessions: SessionManager) -> APIRouter:
    routes = APIRouter()
    routes.add_api_websocket_route("/v1/realtime", Handshakes(sessions).serve)
    return routes
