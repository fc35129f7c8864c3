"""Who may call: the origin of a page, and an API key or a client secret."""

import hmac
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from starlette.datastructures import Headers, QueryParams
from starlette.requests import HTTPConnection
from starlette.types import Scope

from omni_duplex.core.errors import Refused
from omni_duplex.entrypoints import client_secrets
from omni_duplex.entrypoints.api_keys import Caller, read_api_keys

CALLER = "omni_duplex.caller"  # where a request's scope holds it
_KEY_SUBPROTOCOL = "openai-insecure-api-key."
_OPENING_ROUTES = {  # all that a client secret is good for
    ("websocket", "/v1/realtime"),
    ("websocket", "/v1/live/sessions"),
    ("http", "/v1/realtime/calls"),
    ("http", "/v1/live/sessions"),
}


@dataclass(frozen=True)
class Access:
    # One key, or several; each is text as `--api-key` takes it, or a mapping as in a deploy file.
    api_key: str | Sequence[str | Mapping[str, object]] | None = field(default=None, repr=False)
    allowed_origins: tuple[str, ...] = ()  # beside the server's own; "*" allows any
    _callers: dict[bytes, Caller] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        for each in () if self.api_key is None else read_api_keys(self.api_key):
            signing_key = client_secrets.signing_key_of(each.key)
            self._callers[each.key.encode()] = Caller(
                each.name, each.max_sessions, signing_key=signing_key
            )

    def check(self, scope: Scope) -> Caller:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is not None and not self._allows(origin, headers.get("host", "")):
            raise Refused(
                "origin_not_allowed",
                f"Pages from {origin} may not use this server. See --allowed-origins.",
            )
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [bearer.strip()] if scheme.lower() == "bearer" else []
        for subprotocol in scope.get("subprotocols", ()):
            if subprotocol.startswith(_KEY_SUBPROTOCOL):
                offered.append(subprotocol.removeprefix(_KEY_SUBPROTOCOL))
        for key, caller in self._callers.items():
            if any(hmac.compare_digest(each.encode(errors="replace"), key) for each in offered):
                return caller
        if secret := next((s for s in offered if s.startswith(client_secrets.PREFIX)), None):
            return self._bearer_of(secret, scope)
        if self._callers:
            raise Refused("invalid_api_key", "The API key is missing or wrong.")
        return Caller()

    def _bearer_of(self, secret: str, scope: Scope) -> Caller:
        for caller in self._callers.values() or [Caller()]:
            if (session := client_secrets.read_secret(caller.signing_key, secret)) is None:
                continue
            route = scope["type"], scope["path"].removeprefix(scope.get("root_path", ""))
            if route not in _OPENING_ROUTES or "call_id" in QueryParams(scope["query_string"]):
                raise Refused("invalid_api_key", "A client secret can only open a session.")
            return replace(caller, bound_session=session)
        raise Refused("invalid_api_key", "The client secret is not one of this server's.")

    def _allows(self, origin: str, host: str) -> bool:
        if "*" in self.allowed_origins or origin in self.allowed_origins:
            return True
        return origin.partition("://")[2].lower() == host.lower()


def caller_of(request: HTTPConnection) -> Caller:
    caller: Caller = request.scope[CALLER]
    return caller
