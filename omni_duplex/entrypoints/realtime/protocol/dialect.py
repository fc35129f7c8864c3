"""The dialects, and where each keeps a session option in its JSON."""

from collections.abc import Mapping
from enum import Enum
from typing import TypeAlias

from starlette.requests import HTTPConnection

# A field of `Options` -> its dotted places in a `session` object. The first that is set wins.
Places: TypeAlias = Mapping[str, tuple[str, ...]]


class Dialect(Enum):
    GA = "GA"
    BETA = "beta"
    DUPLEX = "duplex=1"  # GA's event names with flat session fields, and more events
    LIVE = "Live"

    @classmethod
    def of(cls, request: HTTPConnection) -> "Dialect":
        """Of a request to `/v1/realtime`."""
        if request.query_params.get("duplex", "").lower() in ("1", "true"):
            return cls.DUPLEX
        asks_for_beta = "realtime=v1" in request.headers.get("openai-beta", "")
        if asks_for_beta or "openai-beta.realtime-v1" in request.scope.get("subprotocols", ()):
            return cls.BETA
        return cls.GA


def _at_top(*names: str) -> Places:
    return {name: (name,) for name in names}


COMMON: Places = _at_top("model", "instructions", "tools", "tool_choice", "tracing")

NESTED: Places = {
    **_at_top("type", "truncation", "reasoning", "prompt", "include", "parallel_tool_calls"),
    "modalities": ("output_modalities",),
    "max_output_tokens": ("max_output_tokens",),
    "input_format": ("audio.input.format",),
    "transcription": ("audio.input.transcription",),
    "turn_detection": ("audio.input.turn_detection",),
    "noise_reduction": ("audio.input.noise_reduction",),
    "output_format": ("audio.output.format",),
    "voice": ("audio.output.voice",),
    "speed": ("audio.output.speed",),
}

FLAT: Places = {
    **_at_top("modalities", "turn_detection", "voice", "speed"),
    "max_output_tokens": ("max_response_output_tokens", "max_output_tokens"),
    "input_format": ("input_audio_format",),
    "transcription": ("input_audio_transcription",),
    "noise_reduction": ("input_audio_noise_reduction",),
    "output_format": ("output_audio_format",),
}

DUPLEX_ONLY: Places = {
    **_at_top("overlap_policy", "playback_commit_policy", "idle_timeout_s"),
    "input_rate_hz": ("audio.input.sample_rate_hz", "sample_rate_hz"),
    "output_rate_hz": ("audio.output.sample_rate_hz",),
}

LIVE: Places = {
    **_at_top("model", "instructions"),
    "voice": ("audio.output.voice",),
    "input_format": ("audio.format",),
    "output_format": ("audio.format",),
    **{
        name: (f"delegation.responses.{name}",)
        for name in ("tools", "tool_choice", "parallel_tool_calls", "max_output_tokens")
    },
}


def in_extra_body(*names: str) -> Places:
    """Read in every dialect, from `extra_body` or, where an SDK has merged it in, from the top."""
    return {name: (f"extra_body.{name}", name) for name in names}


EXTRA_BODY = in_extra_body(
    *("auto_response", "task_type", "force_listen_count", "silence_gate", "max_slice_nums"),
    *("temperature", "top_k", "top_p", "seed", "talker_temperature", "spoken_forms", "language"),
)

_UNECHOED: Places = {
    "ref_audio": ("ref_audio", "extra_body.ref_audio"),
    "seeded_text": ("extra_body.duplex_initial_user_text", "initial_user_text"),
}


def _joined(*tables: Places) -> Places:
    places: dict[str, tuple[str, ...]] = {}
    for table in tables:
        for name, paths in table.items():
            places[name] = places.get(name, ()) + paths
    return places


READ: Mapping[Dialect, Places] = {
    Dialect.GA: _joined(COMMON, NESTED, EXTRA_BODY, _UNECHOED),
    Dialect.BETA: _joined(COMMON, FLAT, EXTRA_BODY, _UNECHOED),
    Dialect.DUPLEX: _joined(COMMON, FLAT, NESTED, DUPLEX_ONLY, EXTRA_BODY, _UNECHOED),
    Dialect.LIVE: _joined(LIVE, EXTRA_BODY, _UNECHOED),
}

# Ignoring the other dialect's names would silently drop, say, a client's audio format.
FOREIGN: Mapping[Dialect, Places] = {Dialect.GA: FLAT, Dialect.BETA: NESTED}

RESPONSE_OVERRIDES = frozenset(
    {"instructions", "modalities", "max_output_tokens", "tools", "tool_choice"}
    | {"parallel_tool_calls", "spoken_forms", "language"}
    | {"output_format", "voice", "speed"}
    | {"temperature", "top_k", "top_p", "seed", "talker_temperature"}
)
