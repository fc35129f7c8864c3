"""The ASGI app. It owns no process state, so any ASGI host can run it."""

import time
from pathlib import Path
from typing import Literal

from fastapi import APIRouter, FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from omni_duplex import __version__
from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Capabilities
from omni_duplex.core.upstream import UpstreamState
from omni_duplex.entrypoints import realtime, speech
from omni_duplex.entrypoints.errors import handle_errors
from omni_duplex.entrypoints.guards import Access, Guards
from omni_duplex.entrypoints.ice_options import IceOptions
from omni_duplex.entrypoints.openapi import DESCRIPTION, v1_route
from omni_duplex.entrypoints.realtime.session_manager import SessionManager
from omni_duplex.entrypoints.service import Service
from omni_duplex.entrypoints.telemetry import request_ids

_PLAYGROUND = Path(__file__).parent / "playground"


class Health(BaseModel):
    status: Literal["ready", "loading", "draining", "failed"]
    llm_upstream: UpstreamState | None = None  # only with --llm-url


class ServedModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "omni-duplex"
    root: str  # where `vllm bench serve` looks for a tokenizer
    capabilities: Capabilities


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ServedModel]


def create_app(
    service: Service, access: Access | None = None, ice: IceOptions | None = None
) -> FastAPI:
    """The host loads the model before, and awaits `service.drain()` and closes the model after."""
    access = access or Access()
    app = FastAPI(title="omni-duplex", version=__version__, description=DESCRIPTION, redoc_url=None)
    handle_errors(app, service.metrics)
    app.add_middleware(Guards, service=service, access=access)
    if access.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Location", request_ids.HEADER],  # the first has a WebRTC call's id
        )
    app.add_middleware(request_ids.RequestIds)
    app.include_router(realtime.router(SessionManager(service), ice or IceOptions()))
    app.include_router(speech.router(service))
    app.include_router(_status_router(service))
    app.include_router(_playground_router(), include_in_schema=False)
    return app


def _status_router(service: Service) -> APIRouter:
    router = APIRouter()
    model = service.model
    entry = ServedModel(
        id=model.name, root=model.name, created=int(time.time()), capabilities=model.capabilities
    )

    @router.get(
        "/health",
        responses={503: {"model": Health, "description": "Not ready"}},
        response_model_exclude_none=True,
    )
    async def health(response: Response) -> Health:
        response.status_code = 200 if service.status == "ready" else 503
        upstream = model.usage().upstream if model.healthy else None
        return Health(status=service.status, llm_upstream=upstream.state if upstream else None)

    @router.get("/metrics", response_class=PlainTextResponse, summary="Prometheus metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/v1/models", **v1_route())
    async def models() -> ModelList:
        return ModelList(data=[entry])

    @router.get("/v1/models/{name:path}", **v1_route())
    async def one_model(name: str) -> ServedModel:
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
