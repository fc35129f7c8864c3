"""What `/openapi.json` says beyond the routes' own signatures."""

from typing import Any, Literal

from fastapi import Depends
from fastapi.security import HTTPBearer
from pydantic import BaseModel

DESCRIPTION = """\
OpenAI's audio API. A server holds one model, and any `model` in a request means it.
A route that the model cannot serve answers 400 with the code `unsupported_model`.

OpenAPI cannot describe the WebSockets, which take the same key:

- `/v1/realtime`: conversations, in OpenAI's Realtime protocol or, with `?duplex=1`, vllm-omni's.
  With `?call_id=` it is a sideband of a call.
- `/v1/live/sessions`: conversations in OpenAI's Live protocol. `/{id}/attach` is a sideband.
- `/v1/audio/speech/stream`: speech from text that is still being written.
"""


class Error(BaseModel):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: Error


_BEARER = HTTPBearer(description="Needed if the server has an --api-key.", auto_error=False)
_REFUSED = (
    "400 a bad request, 401 a wrong key, 403 a page of another origin, 404 an unknown name, "
    "408 a slow upload, 413 a large one, 429 a full server (see `Retry-After`)"
)


def v1_route(success: dict[str, Any] | None = None) -> dict[str, Any]:
    """A `/v1` route's arguments. They only describe it: `Guards` checks the key."""
    responses = {
        200: success or {},
        "4XX": {"model": ErrorBody, "description": _REFUSED},
        500: {"model": ErrorBody, "description": "The server failed; its log says why"},
    }
    return {"dependencies": [Depends(_BEARER)], "responses": responses}


def json_body(example: dict[str, Any]) -> dict[str, Any]:
    """The `openapi_extra` of a route that parses its own body."""
    media = {"schema": {"type": "object"}, "example": example}
    return {"requestBody": {"content": {"application/json": media}}}
