"""The app on Ray Serve, one replica to a card. Ray routes, scales and replaces the replicas.

`build_app` is the `import_path` of a Serve config file; deploy/ray.yaml is one.
"""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from pydantic import BaseModel, ConfigDict, Field
from ray import serve
from ray.serve.metrics import Gauge

from omni_duplex.core.errors import SetupError
from omni_duplex.entrypoints.app import create_app
from omni_duplex.entrypoints.collector import settle_collector
from omni_duplex.entrypoints.deployment import load_deployment
from omni_duplex.entrypoints.guards import Access
from omni_duplex.entrypoints.service import Service
from omni_duplex.entrypoints.telemetry.logs import configure_logging
from omni_duplex.entrypoints.telemetry.otlp import exporting
from omni_duplex.models import load_model

__all__ = ["build_app"]

logger = logging.getLogger(__name__)

_METRICS_INTERVAL_S = 5


class _Pool(BaseModel):
    """The `args` of one application."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, str_min_length=1)

    deploy_config: Path
    resource: str  # each replica takes one: GPU, NPU, CPU, or a custom resource of the nodes
    cpus: float = Field(4, gt=0)
    max_sessions: int | None = Field(None, ge=1)
    min_replicas: int = Field(1, ge=0)
    max_replicas: int = Field(1, ge=1)
    target_load: float = Field(0.7, gt=0, le=1)
    upscale_delay_s: float = Field(10, ge=0)
    downscale_delay_s: float = Field(600, ge=0)
    surge_percent: int = Field(0, ge=0, le=100)  # above 0, an update waits for spare cards
    drain_s: float = Field(900, gt=0)

    @property
    def actor_options(self) -> dict[str, Any]:
        match self.resource:
            case "CPU":
                return {"num_cpus": self.cpus}
            case "GPU":
                return {"num_cpus": self.cpus, "num_gpus": 1}
        return {"num_cpus": self.cpus, "resources": {self.resource: 1}}


def build_app(args: Mapping[str, Any]) -> Any:
    pool = _Pool.model_validate(args)
    flags = pool.model_dump(include={"max_sessions"}, exclude_none=True)
    deployment = load_deployment(pool.deploy_config, flags)
    sessions, limits = deployment.max_sessions, deployment.limits
    if sessions is None:
        raise SetupError(
            f"Set max_sessions in the application's args or in {pool.deploy_config}: "
            "Ray scales by it before any replica has measured its card."
        )
    replicas = serve.deployment(
        serve.ingress()(Replica),
        ray_actor_options=pool.actor_options,
        # Above all that the app admits, so that it refuses at once where Ray would queue.
        max_ongoing_requests=2 * (sessions + limits.max_speech_streams + limits.max_http_requests),
        autoscaling_config={
            "min_replicas": pool.min_replicas,
            "max_replicas": pool.max_replicas,
            "target_ongoing_requests": pool.target_load * sessions,  # a socket is one request
            "upscale_delay_s": pool.upscale_delay_s,
            "downscale_delay_s": pool.downscale_delay_s,
        },
        max_surge_percent=pool.surge_percent,
        graceful_shutdown_timeout_s=pool.drain_s,
        logging_config={"enable_access_log": False},
    )
    return replicas.bind(deployment.model_dump(exclude_none=True))


class Replica:
    """Ray calls these methods, all on the event loop that also runs the app."""

    async def __init__(self, settings: Mapping[str, Any]) -> None:  # type: ignore[misc]
        deployment = load_deployment(flags=settings)  # adds the keys in this node's environment
        configure_logging(deployment.log_level, deployment.log_format)
        if deployment.api_key is None:
            logger.warning("Anyone who can reach Ray's proxy can use it: set OMNI_DUPLEX_API_KEY.")
        model = await asyncio.to_thread(load_model, deployment.model_options)
        self._telemetry = ExitStack()
        self._telemetry.enter_context(exporting())
        self._service = Service(model, deployment.limits, deployment.voices_dir)
        self._access = Access(deployment.api_key, deployment.allowed_origins)
        self._ice = deployment.ice_options("0.0.0.0")  # media goes to the replica, past the proxy
        self._exporting = asyncio.create_task(_export(self._service.metrics.registry))
        settle_collector()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service, self._access, self._ice)

    async def check_health(self) -> None:
        if self._service.status == "failed":
            raise RuntimeError("The engine is dead.")

    async def __del__(self) -> None:
        """Ray has waited for the sockets to close; sessions that await a resume are left."""
        if hasattr(self, "_service"):  # else the model did not load
            self._exporting.cancel()
            await self._service.drain()
            await asyncio.to_thread(self._telemetry.close)
            await asyncio.to_thread(self._service.model.close)


async def _export(registry: CollectorRegistry) -> None:
    """Copy our series to Ray's, since `/metrics` through the proxy reaches one random replica."""
    gauges: dict[str, Gauge] = {}
    while True:
        for family in registry.collect():
            for name, labels, value, *_ in family.samples:
                if name.startswith("omni_duplex_") and not name.endswith("_created"):
                    labels = {_label_name(key): text for key, text in labels.items()}
                    if name not in gauges:
                        gauges[name] = Gauge(name, family.documentation, tuple(labels))
                    gauges[name].set(value, labels)
        await asyncio.sleep(_METRICS_INTERVAL_S)


def _label_name(name: str) -> str:
    return "endpoint" if name == "route" else name  # Ray Serve has a `route` of its own
