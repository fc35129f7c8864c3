"""Finds what a client has set to no effect, so that it can be told."""

import json
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Any

from omni_duplex.entrypoints.realtime.protocol.dialect import Places
from omni_duplex.entrypoints.realtime.protocol.options import (
    Detection,
    InputTranscription,
    Options,
)

_MAX_NAMES, _MAX_NAME_CHARACTERS = 16, 64
_ECHOED = ("id", "object", "type", "expires_at", "warnings", "capabilities")  # of our own objects
_FIELDS_WITHIN = {
    "turn_detection": Detection.model_fields,
    "transcription": InputTranscription.model_fields,
}
_WITHOUT_EFFECT = ("noise_reduction", "tracing", "truncation", "reasoning", "prompt", "include")
_OF_CONVERSATIONS = ("instructions", "tools", "voice", "max_output_tokens")


def unread_fields(session: Mapping[str, Any], places: Places) -> tuple[str, ...]:
    """The paths of those that no option has its place at."""
    paths = {*_ECHOED}
    for name, of_option in places.items():
        within = _FIELDS_WITHIN.get(name, ())
        paths.update([f"{at}.{each}" for at in of_option for each in within] or of_option)
    found = islice(_unknown(session, "", paths), _MAX_NAMES)
    return tuple(json.dumps(path[:_MAX_NAME_CHARACTERS])[1:-1] for path in found)


def ineffective_options(options: Options) -> list[str]:
    names = _WITHOUT_EFFECT + _OF_CONVERSATIONS * (options.type == "transcription")
    found = [name for name in names if getattr(options, name)]
    if options.truncation == "auto":  # which is what happens
        found.remove("truncation")
    if detection := options.turn_detection:
        is_semantic, usual = detection.type == "semantic_vad", Detection()
        others = ("silence_duration_ms", "idle_timeout_ms") if is_semantic else ("eagerness",)
        found += [
            f"turn_detection.{n}" for n in others if getattr(detection, n) != getattr(usual, n)
        ]
    return found


def _unknown(data: Mapping[str, Any], prefix: str, paths: Collection[str]) -> Iterator[str]:
    for name, value in data.items():
        if value is None or (path := prefix + name) in paths:
            continue
        if isinstance(value, dict) and any(each.startswith(f"{path}.") for each in paths):
            yield from _unknown(value, f"{path}.", paths)
        else:
            yield path
