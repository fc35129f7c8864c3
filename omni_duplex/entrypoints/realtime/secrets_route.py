"""`POST /v1/realtime/client_secrets`"""

import time
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from omni_duplex.core.errors import Refused
from omni_duplex.core.schema import Schema
from omni_duplex.entrypoints.access import caller_of
from omni_duplex.entrypoints.client_secrets import make_secret
from omni_duplex.entrypoints.errors import parse
from omni_duplex.entrypoints.json_values import read_object
from omni_duplex.entrypoints.openapi import json_body, v1_route
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.dialect import Dialect
from omni_duplex.entrypoints.realtime.protocol.objects import session_object
from omni_duplex.entrypoints.service import Service


class _Expiry(Schema):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(default=600, ge=10, le=7200)


class _SecretRequest(Schema):
    expires_after: _Expiry = _Expiry()
    session: dict[str, Any] = Field(default_factory=dict)


class ClientSecret(BaseModel):
    value: str
    expires_at: int
    session: dict[str, Any]


def router(service: Service) -> APIRouter:
    routes = APIRouter()
    example = {"expires_after": {"seconds": 60}, "session": {"instructions": "Be brief."}}

    @routes.post("/v1/realtime/client_secrets", **v1_route(), openapi_extra=json_body(example))
    async def create_client_secret(request: Request) -> ClientSecret:
        """A short-lived key for a browser, which only opens sessions with these settings."""
        asked = parse(_SecretRequest, read_object(await request.body() or b"{}", "The body"))
        only = asked.session.get("type") == "transcription"
        default = await Config.default(service, Dialect.GA, None, transcribes_only=only)
        config = await default.updated(asked.session)
        if config.reference:
            message = "A client secret is too small to hold ref_audio. Send it in session.update."
            raise Refused("unsupported_parameter", message, "session.ref_audio")
        expires_at_s = int(time.time()) + asked.expires_after.seconds
        return ClientSecret(
            value=make_secret(caller_of(request).signing_key, asked.session, expires_at_s),
            expires_at=expires_at_s,
            session=session_object(config.session_id, config),
        )

    return routes
