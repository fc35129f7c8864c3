"""Bounds the work of parsing a client's JSON, which runs on the event loop."""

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
