"""The session, response and item objects that server events carry, in each dialect."""

from dataclasses import asdict
from typing import Any, TypeAlias

from omni_duplex.core.events import Response, ResponseDone
from omni_duplex.core.items import FunctionCall, FunctionOutput, Item, Message
from omni_duplex.core.outputs import Ended, Ending
from omni_duplex.entrypoints.errors import speech_warnings
from omni_duplex.entrypoints.realtime.protocol import dialect as tables
from omni_duplex.entrypoints.realtime.protocol.audio import WireFormat
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.dialect import Dialect, Places
from omni_duplex.entrypoints.realtime.protocol.ignored import ineffective_options
from omni_duplex.entrypoints.realtime.protocol.options import MEDIA_TYPES

Json: TypeAlias = dict[str, Any]

STATUS_BY_ENDING = {
    Ending.COMPLETED: "completed",
    Ending.TURN_DETECTED: "cancelled",
    Ending.CLIENT_CANCELLED: "cancelled",
    Ending.MAX_OUTPUT_TOKENS: "incomplete",
    Ending.FAILED: "failed",
}

_SERVER_VAD_ONLY = {"threshold", "prefix_padding_ms", "silence_duration_ms", "idle_timeout_ms"}
_OF_INPUT = ("input_format", "transcription", "turn_detection", "noise_reduction")


def session_object(session_id: str, config: Config) -> Json:
    """The options as they are applied, which is not always as they were asked for."""
    capabilities = config.service.model.capabilities
    values = (
        config.model_options.model_dump() | config.options.model_dump() | _output_values(config)
    )
    values["input_format"] = _format(config, config.input_format)
    transcription = config.options.transcription if capabilities.transcribes else None
    values["transcription"] = transcription and transcription.model_dump(exclude_none=True)
    if detection := config.turn_detection:
        unused = _SERVER_VAD_ONLY if detection.type == "semantic_vad" else {"eagerness"}
        values["turn_detection"] = detection.model_dump(exclude=unused)

    session: Json = {"object": "realtime.session", "id": session_id}
    if config.transcribes_only:
        places = tables.NESTED if config.dialect is Dialect.GA else tables.FLAT
        _place(session, values, {name: places[name] for name in _OF_INPUT})
        session |= {"object": "realtime.transcription_session", "type": "transcription"}
    elif config.dialect is Dialect.GA:
        _place(session, values, {**tables.COMMON, **tables.NESTED})
    else:
        _place(session, values, {**tables.COMMON, **tables.FLAT})
        session["temperature"] = values["temperature"]
    if config.dialect is Dialect.DUPLEX:
        values["input_rate_hz"] = session["sample_rate_hz"] = config.input_format.rate_hz
        values["output_rate_hz"] = config.output_format.rate_hz
        values["idle_timeout_s"] = config.idle_timeout_s
        values["overlap_policy"] = config.overlap_policy
        _place(session, values, {**tables.DUPLEX_ONLY, **tables.EXTRA_BODY, **config.model_places})
        session |= {"type": "realtime", "capabilities": _capabilities(config)}
    if warnings := unmet_requests(config):
        session["warnings"] = [{"code": code, "message": text} for code, text in warnings.items()]
    return session


def _capabilities(config: Config) -> Json:
    """The model's own, and some under the names that vllm-omni's clients read."""
    own, has_several = config.service.model.capabilities, config.facet.max_sessions > 1
    level = "model_native_duplex" if own.decides_to_listen else "turn_based_duplex"
    period = {"chunk_period_ms": round(1000 * s)} if (s := config.facet.frame_s) else {}
    return {
        **asdict(own),
        **period,
        "implementation_level": level,
        "supports_barge_in": not own.speaks_continuously,
        "supports_multi_session": has_several,
        "supports_multi_session_same_replica": has_several,
        "session_admission_mode": "engine_managed",  # the model's slots are the limit
    }


def unmet_requests(config: Config) -> dict[str, str]:
    """What the client asked for and this model goes without, by code."""
    capabilities = config.service.model.capabilities
    unmet = {}
    if config.options.transcription and not capabilities.transcribes:
        unmet["no_input_transcripts"] = "No input transcripts: the server runs without --stt."
    if config.reference and not capabilities.clones_voices:
        unmet["ref_audio_not_cloned"] = "This model cannot clone ref_audio and uses its own voice."
    if config.options.tools and not capabilities.calls_tools:
        unmet["tools_not_called"] = "This model cannot call tools and is not shown them."
    if config.settings.instructions and capabilities.ignores_instructions:
        unmet["instructions_not_read"] = "This model takes no instructions."
    if capabilities.speaks_continuously and not config.transcribes_only:
        unmet |= _unmet_by_continuous_model(config)
    if message := config.unmet_language:
        unmet["language_not_spoken"] = message
    if config.turn_detection and config.turn_detection.type == "semantic_vad":
        if not config.service.model.has_turn_model:
            unmet["no_turn_model"] = "A timer ends the turns: the server runs without --turn-model."
        if not capabilities.transcribes:
            unmet["murmurs_interrupt"] = "Any speech interrupts: the server runs without --stt."
    if ignored := [*ineffective_options(config.options), *config.unread]:
        unmet["settings_ignored"] = f"These settings have no effect: {', '.join(ignored)}."
    return unmet | _overruled(config)


def _unmet_by_continuous_model(config: Config) -> dict[str, str]:
    options, unmet = config.options, {}
    detection = options.turn_detection
    expects_answers = options.auto_response and detection and detection.create_response
    if not (config.is_continuous or expects_answers):
        unmet["responses_not_requested"] = (
            "This model speaks when it chooses to: response.create is not awaited, nor obeyed."
        )
    if options.speed != 1:
        unmet["speed_not_applied"] = "This model speaks at its own speed."
    return unmet


def _overruled(config: Config) -> dict[str, str]:
    message = f"The client secret has set {', '.join(config.overruled)}, so its values stay."
    return {"bound_by_client_secret": message} if config.overruled else {}


def response_object(
    response: Response, config: Config, conversation_id: str, done: ResponseDone | None = None
) -> Json:
    values = _output_values(config)
    body: Json = {
        "object": "realtime.response",
        "id": response.id,
        "conversation_id": None if response.out_of_band else conversation_id,
        "metadata": response.metadata,
        "max_output_tokens": values["max_output_tokens"],
        "status": "in_progress",
        "status_details": None,
        "output": [],
        "usage": None,
    }
    places = tables.NESTED if config.dialect is Dialect.GA else tables.FLAT
    _place(body, values, {name: places[name] for name in ("modalities", "output_format", "voice")})
    if done:
        body["status"] = STATUS_BY_ENDING[done.outcome.ending]
        body["status_details"] = _status_details(done.outcome)
        body["output"] = [item_object(item, config.dialect) for item in done.output]
        body["usage"] = _usage(done.outcome)
        body |= speech_warnings(done.outcome.left_out, config.unmet_language)
        if any(path.startswith("response.") for path in config.overruled):
            for code, message in _overruled(config).items():
                body.setdefault("warnings", []).append({"code": code, "message": message})
    return body


def item_object(item: Item, dialect: Dialect) -> Json:
    body: Json = {"object": "realtime.item", "id": item.id, "status": item.status}
    match item:
        case FunctionCall():
            call = {"call_id": item.call_id, "name": item.name, "arguments": item.arguments}
            return body | {"type": "function_call"} | call
        case FunctionOutput():
            output = {"call_id": item.call_id, "output": item.output}
            return body | {"type": "function_call_output"} | output
    part = content_part(item)
    if item.role != "assistant":
        part["type"] = f"input_{part['type']}"
    elif dialect is not Dialect.BETA:
        part["type"] = f"output_{part['type']}"
    has_content = item.status != "in_progress" or item.text
    return body | {"type": "message", "role": item.role, "content": [part] if has_content else []}


def content_part(message: Message) -> Json:
    if message.is_audio:
        return {"type": "audio", "transcript": message.text}
    return {"type": "text", "text": message.text}


def voice_name(config: Config) -> str:
    default = next(iter(config.service.model.voices), "default")
    return config.options.voice or config.voice.name or default


def _output_values(config: Config) -> Json:
    spoken = ["audio"] if config.dialect is Dialect.GA else ["text", "audio"]
    return {
        "modalities": spoken if config.settings.speaks else ["text"],
        "output_format": _format(config, config.output_format),
        "voice": voice_name(config),
        "max_output_tokens": config.options.max_output_tokens or "inf",
    }


def _format(config: Config, chosen: WireFormat) -> str | Json:
    if config.dialect is not Dialect.GA:
        return chosen.encoding
    rate = {"rate": chosen.rate_hz} if chosen.encoding == "pcm16" else {}
    return {"type": MEDIA_TYPES[chosen.encoding], **rate}


def _place(body: Json, values: Json, places: Places) -> None:
    for name, paths in places.items():
        *parents, leaf = paths[0].split(".")
        holder = body
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[leaf] = values[name]


def _status_details(outcome: Ended) -> Json | None:
    if outcome.ending is Ending.COMPLETED:
        return None
    if outcome.ending is Ending.FAILED:
        error = {"type": "server_error", "code": "response_failed", "message": outcome.error}
        return {"type": "failed", "error": error}
    return {"type": STATUS_BY_ENDING[outcome.ending], "reason": outcome.ending.value}


def _usage(outcome: Ended) -> Json:
    return {
        "input_tokens": outcome.input_tokens,
        "output_tokens": outcome.output_tokens,
        "total_tokens": outcome.input_tokens + outcome.output_tokens,
        # Clients require the details. Models count no audio tokens apart from the rest.
        "input_token_details": {
            "text_tokens": outcome.input_tokens,
            "audio_tokens": 0,
            "cached_tokens": 0,
        },
        "output_token_details": {"text_tokens": outcome.output_tokens, "audio_tokens": 0},
    }
