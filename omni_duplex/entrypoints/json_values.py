"""Bounds the work of parsing a client's JSON, which runs on the event loop."""

from typing import Any

from pydantic_core import from_json

from omni_duplex.core.errors import Refused

_MAX_VALUES = 100_000


def check_value_count(text: str, code: str) -> None:
    """Refuse megabytes of tiny values, whose parsing would stall every session."""
    if len(text) <= 2 * _MAX_VALUES:  # a value and its separator are two characters
        return
    count = 0
    for mark in ",[{":
        at = -1
        # `find` leaps over base64 several times as fast as `count` reads it.
        while (at := text.find(mark, at + 1)) >= 0:
            if (count := count + 1) > _MAX_VALUES:
                raise Refused(code, f"A message holds at most {_MAX_VALUES} JSON values.")


def read_object(data: bytes, what: str) -> dict[str, Any]:
    check_value_count(data.decode(errors="replace"), "invalid_json")
    try:
        value = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise Refused("invalid_json", f"{what} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise Refused("invalid_value", f"{what} must be a JSON object.")
    return value
