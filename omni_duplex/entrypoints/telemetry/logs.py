"""The server's log on standard error, as text or as one JSON object on each line."""

import logging
import re
from typing import Literal

from omni_duplex.entrypoints.telemetry.request_ids import request_id

_SESSION_ID = re.compile(r"sess_[0-9a-f]+")  # the first argument of a line about a session


def configure_logging(level: str, log_format: Literal["text", "json"]) -> None:
    """A host that has given the root logger a handler keeps it."""
    logging.basicConfig(handlers=[log_handler(log_format)])
    logging.getLogger("omni_duplex").setLevel(level.upper())
    if log_format == "json":
        logging.captureWarnings(True)


def log_handler(log_format: Literal["text", "json"]) -> logging.Handler:
    handler = logging.StreamHandler()
    handler.addFilter(_add_ids)
    if log_format == "text":
        handler.setFormatter(_TextFormatter("%(asctime)s %(levelname)s %(message)s"))
    else:
        from pythonjsonlogger.json import JsonFormatter

        names = {"levelname": "level", "name": "logger"}
        fields = "%(levelname)s %(name)s %(message)s"
        handler.setFormatter(JsonFormatter(fields, rename_fields=names, timestamp=True))
    return handler


def _add_ids(record: logging.LogRecord) -> bool:
    if current := request_id.get():
        record.request_id = current
    first = record.args[0] if isinstance(record.args, tuple) and record.args else None
    if isinstance(first, str) and _SESSION_ID.fullmatch(first):
        record.session_id = first
    return True


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line, current = super().formatMessage(record), vars(record).get("request_id")
        return f"{line} request_id={current}" if current else line
