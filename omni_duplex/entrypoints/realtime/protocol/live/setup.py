"""A Live session's configuration. What Realtime has too is in `Config`; the rest is here."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, NoReturn

from pydantic import Field

from omni_duplex.core.errors import Refused
from omni_duplex.core.items import Message, new_id
from omni_duplex.core.schema import Name, Schema
from omni_duplex.entrypoints.errors import parse
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.objects import Json, unmet_requests, voice_name
from omni_duplex.entrypoints.realtime.protocol.options import MEDIA_TYPES, Detection

_MAX_MESSAGE_CHARACTERS = 40_000  # about the 8,192 tokens that OpenAI allows a whole history
_IGNORED = ("wake_policy", "idle_timeout_s")
_IGNORED_BY_BACKEND = ("reasoning", "text", "service_tier", "include_input_audio")
_BACKEND_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "max_output_tokens")
_FIXED = ("model", "instructions", "audio", "input", "speech_eagerness", "store", "client")


class _Part(Schema):
    type: Literal["input_text", "output_text", "text"] | None = None
    text: str = Field(max_length=_MAX_MESSAGE_CHARACTERS)


class _HistoryMessage(Schema):
    type: Literal["message"] = "message"
    role: Literal["developer", "user", "assistant"]
    content: list[_Part] = Field(min_length=1, max_length=1)


class _Backend(Schema):
    model: Name = ""
    instructions: str = Field(default="", max_length=100_000)


class _Delegation(Schema):
    type: Literal["client", "responses"] = "client"
    acknowledgement_delay_ms: int = Field(default=0, ge=0, le=600_000)
    responses: _Backend = _Backend()


class _Selector(Schema):
    type: Name
    response_event: Name | None = None


class Permissions(Schema):
    """What an untrusted page may send and see on a WebRTC data channel."""

    allowed_client_events: Literal["all"] | Annotated[list[Name], Field(max_length=256)] = "all"
    allowed_server_events: Literal["all"] | Annotated[list[_Selector], Field(max_length=256)] = (
        "all"
    )

    def check_sent(self, event: Json) -> None:
        allowed = self.allowed_client_events
        if allowed != "all" and event.get("type") not in allowed:
            raise Refused("event_not_allowed", "The data channel may not send this event.", "type")

    def may_see(self, event: Json) -> bool:
        kinds = event["type"], event.get("event", {}).get("type")
        allowed = self.allowed_server_events
        return allowed == "all" or any((s.type, s.response_event) == kinds for s in allowed)


class _Client(Schema):
    data_channel: Permissions = Permissions()


class Setup(Schema):
    input: list[_HistoryMessage] = Field(default=[], max_length=128)
    delegation: _Delegation = _Delegation()
    speech_eagerness: Literal["low", "medium", "high"] = "medium"
    overlap_policy: Literal["barge_in_on_speech", "listen_only"] = "barge_in_on_speech"
    client: _Client = _Client()
    ignored: tuple[str, ...] = ()  # the settings that were given and have no effect

    @property
    def history(self) -> list[Message]:
        return [
            Message(
                new_id("item"),
                "system" if each.role == "developer" else each.role,
                each.content[0].text,
            )
            for each in self.input
        ]


def refuse_feature(feature: str, param: str | None = None) -> NoReturn:
    raise Refused("unsupported_feature", f"This server does not support {feature}.", param)


async def read_start(default: Config, session: Mapping[str, Any]) -> tuple[Config, Setup]:
    _refuse_unsupported(session)
    setup = parse(Setup, {**session, "ignored": _ignored(session)}, "session")
    if setup.delegation.type == "client":
        session = {**session, "delegation": None}
    config = await default.updated(session)
    detection = Detection(
        type="semantic_vad",
        eagerness=setup.speech_eagerness,
        interrupt_response=setup.overlap_policy == "barge_in_on_speech",
    )
    options = config.options.model_copy(update={"turn_detection": detection})
    return replace(config, options=options), setup


async def read_update(
    config: Config, setup: Setup, session: Mapping[str, Any]
) -> tuple[Config, Setup]:
    _refuse_unsupported(session)
    for name in filter(session.get, _FIXED):
        message = f"session.{name} cannot change once the session has started."
        raise Refused("invalid_value", message, f"session.{name}")
    changes = parse(Setup, {"delegation": session.get("delegation")}, "session").delegation
    old = setup.delegation
    if session.get("delegation") and changes.type != old.type:
        message = f"The delegation's type is {old.type}, and cannot change."
        raise Refused("invalid_value", message, "session.delegation.type")
    given = changes.model_dump(exclude_unset=True)
    backend = old.responses.model_copy(update=given.pop("responses", {}))
    delegation = old.model_copy(update={**given, "responses": backend})
    if old.type == "responses":
        config = await config.updated({"delegation": session.get("delegation")})
    return config, setup.model_copy(update={"delegation": delegation, "ignored": _ignored(session)})


def notices(config: Config, setup: Setup) -> dict[str, str]:
    """What the client asked for and goes without, by code."""
    found = unmet_requests(config)
    for code in "no_turn_model", "murmurs_interrupt":  # this client asked for no kind of detection
        found.pop(code, None)
    if not config.service.model.capabilities.calls_tools:
        found.pop("tools_not_called", None)
        found["delegation_unavailable"] = "This model cannot call tools, so it never delegates."
    if setup.input and config.service.model.capabilities.speaks_continuously:
        found["history_not_read"] = "This model takes no typed messages, so it has no history."
    if setup.ignored:
        found["settings_ignored"] = f"These settings have no effect: {', '.join(setup.ignored)}."
    return found


def session_resource(session_id: str, config: Config, setup: Setup, expires_at_s: int) -> Json:
    options = config.options
    audio: Json = {"output": {"voice": voice_name(config)}}
    if not config.has_track:
        encoding, rate_hz = config.input_format
        audio["format"] = {"type": MEDIA_TYPES[encoding], "rate": rate_hz}
    delegation = setup.delegation.model_dump()
    if setup.delegation.type == "client":
        del delegation["responses"]
    else:
        delegation["responses"] |= options.model_dump(include=set(_BACKEND_OPTIONS))
    return {
        "id": session_id,
        "status": "active",
        "expires_at": expires_at_s,
        "model": options.model or config.service.model.name,
        "instructions": options.instructions or None,
        "audio": audio,
        "delegation": delegation,
        "speech_eagerness": setup.speech_eagerness,
        "client": setup.client.model_dump(exclude_none=True),
        "store": False,
    }


def _backend_of(session: Mapping[str, Any]) -> Mapping[str, Any]:
    match session:
        case {"delegation": {"responses": dict(backend)}}:
            return backend
    return {}


def _ignored(session: Mapping[str, Any]) -> tuple[str, ...]:
    of_backend = filter(_backend_of(session).get, _IGNORED_BY_BACKEND)
    return (*filter(session.get, _IGNORED), *(f"delegation.responses.{n}" for n in of_backend))


def _refuse_unsupported(session: Mapping[str, Any]) -> None:
    match session:
        case {"store": True}:
            refuse_feature("stored recordings", "session.store")
        case {"triggers": [_, *_]}:
            refuse_feature("Decisions", "session.triggers")
        case {"delegation": {"type": "decisions"}}:
            refuse_feature("Decisions", "session.delegation.type")
    tools = _backend_of(session).get("tools")
    for index, tool in enumerate(tools if isinstance(tools, list) else ()):
        match tool:
            case {"type": str(kind)} if kind != "function":
                param = f"session.delegation.responses.tools[{index}].type"
                refuse_feature(f"hosted tools such as {kind[:64]}, only functions", param)
