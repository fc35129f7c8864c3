"""The ASGI app. It owns no process state, so any ASGI host can run it."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from omni_duplex.core.errors import Refused
from omni_duplex.entrypoints import realtime, speech
from omni_duplex.entrypoints.errors import handle_errors
from omni_duplex.entrypoints.guards import Access, Guards
from omni_duplex.entrypoints.realtime.session_manager import SessionManager
from omni_duplex.entrypoints.service import Service

_PLAYGROUND = Path(__file__).parent / "playground"


def create_app(service: Service, access: Access | None = None) -> FastAPI:
    """The host loads the model before, and awaits `service.drain()` and closes the model after."""
    access = access or Access()
    app = FastAPI(openapi_url=None)
    handle_errors(app, service.metrics)
    app.add_middleware(Guards, service=service, access=access)
    if access.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
    app.include_router(realtime.router(SessionManager(service)))
    app.include_router(speech.router(service))
    app.include_router(_status_router(service))
    app.include_router(_playground_router())
    return app


def _status_router(service: Service) -> APIRouter:
    router = APIRouter()
    model = service.model
    entry = {
        "id": model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "omni-duplex",
        "capabilities": asdict(model.capabilities),
    }

    @router.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": service.status}, 200 if service.status == "ready" else 503)

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [entry]}

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        if name != model.name:
            raise Refused("model_not_found", f"This server has only {model.name!r}.", "model")
        return entry

    return router


def _playground_router() -> APIRouter:
    """One route per file: a mount at `/` would also catch mistyped sockets and API paths."""
    router = APIRouter()

    def serve(url: str, file: Path) -> None:
        @router.get(url)
        async def read() -> Response:
            return FileResponse(file, headers={"Cache-Control": "no-cache"})

    serve("/", _PLAYGROUND / "index.html")
    for file in _PLAYGROUND.rglob("*.*"):
        serve(f"/{file.relative_to(_PLAYGROUND).as_posix()}", file)
    return router
