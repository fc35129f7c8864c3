"""Refusals in OpenAI's shape, for HTTP bodies and socket events alike."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException

from omni_duplex.core.errors import Refused
from omni_duplex.entrypoints.metrics import Metrics
from omni_duplex.entrypoints.telemetry.request_ids import HEADER, request_id

_Schema = TypeVar("_Schema", bound=BaseModel)

_STATUS_BY_CODE = {
    "invalid_api_key": 401,
    "origin_not_allowed": 403,
    "model_not_found": 404,
    "voice_not_found": 404,
    "session_not_found": 404,
    "request_timeout": 408,
    "request_too_large": 413,
    "resource_exhausted": 429,
    "server_error": 500,
}
_TYPE_BY_CODE = {"resource_exhausted": "rate_limit_error", "server_error": "server_error"}
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
_CODE_BY_STATUS = {status: code for code, status in _STATUS_BY_CODE.items()} | {404: "not_found"}
_MAX_MESSAGE_CHARACTERS = 1000  # messages quote the client's values, which may be huge


def error_fields(refusal: Refused) -> dict[str, str | None]:
    """The object that goes under `error`."""
    return {
        "message": _printable(refusal.message),
        "type": _TYPE_BY_CODE.get(refusal.code, "invalid_request_error"),
        "param": refusal.param and _printable(refusal.param),
        "code": refusal.code,
    }


def error_response(refusal: Refused, status: int | None = None) -> JSONResponse:
    status = status or _STATUS_BY_CODE.get(refusal.code, 400)
    return JSONResponse({"error": error_fields(refusal)}, status, _HEADERS_BY_STATUS.get(status))


def parse(schema: type[_Schema], data: object, where: str = "") -> _Schema:
    """Validate decoded JSON, or raise a `Refused` that names the field, below `where`."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise invalid_field(first, [where, *first["loc"]]) from None


def handle_errors(app: FastAPI, metrics: Metrics) -> None:
    """Let routes raise `Refused`, and keep the framework's own error bodies off the wire."""

    def refuse(refusal: Refused, status: int | None = None) -> JSONResponse:
        metrics.refusals.labels(refusal.code).inc()
        return error_response(refusal, status)

    @app.exception_handler(Refused)
    async def refused(_: Request, refusal: Refused) -> JSONResponse:
        return refuse(refusal)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            return refuse(Refused("invalid_json", "The request body is not valid JSON."))
        return refuse(invalid_field(first, first["loc"][1:]))

    @app.exception_handler(HTTPException)
    async def unserved(_: Request, error: HTTPException) -> JSONResponse:
        code = _CODE_BY_STATUS.get(error.status_code, "invalid_request")
        return refuse(Refused(code, error.detail), error.status_code)

    @app.exception_handler(Exception)
    async def failed(_: Request, __: Exception) -> JSONResponse:
        response = error_response(Refused("server_error", "The server failed; its log says why."))
        if current := request_id.get():  # this handler runs outside all middleware
            response.headers[HEADER] = current
        return response


def invalid_field(error: Mapping[str, Any], path: Sequence[str | int]) -> Refused:
    """One of pydantic's errors, about the field at `path`."""
    param = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path).lstrip(".") or None
    if error["type"] == "missing":
        return Refused("missing_required_parameter", f"{param or 'The body'} is required.", param)
    reason = "Input should be an object" if error["type"] == "model_type" else error["msg"]
    reason = reason.removeprefix("Value error, ").rstrip(".")
    return Refused("invalid_value", f"Invalid {param or 'request'}: {reason}.", param)


def _printable(text: str) -> str:
    return text[:_MAX_MESSAGE_CHARACTERS].encode(errors="replace").decode()


def speech_warnings(
    left_out: str, unmet_language: str | None = None
) -> dict[str, list[dict[str, str]]]:
    """The field that tells a client what a voice could not say, or that none has its language."""
    message = f"The voice cannot say {left_out!r}, so that was left out."
    found = [{"code": "text_not_spoken", "message": message, "text": left_out}] if left_out else []
    if unmet_language:
        found.append({"code": "language_not_spoken", "message": unmet_language})
    return {"warnings": found} if found else {}
