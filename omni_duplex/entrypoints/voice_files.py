"""The folder of `--voices-dir`, which replicas may share. These calls block.

A voice is one file of two lines: its record as JSON, and then its content, which is a `data:` URL
of the clip as it was uploaded, or a JSON list of an embedding's numbers. The file is named by a
hash of the voice's name. It is written aside and renamed, so a reader sees one whole voice.
"""

import hashlib
import json
import logging
import os
import secrets
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, TextIO

from pydantic import BaseModel

from omni_duplex.core.errors import SetupError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SUFFIX = ".voice"


class VoiceRecord(BaseModel):
    """The names are vllm-omni's."""

    name: str
    consent: str  # as it was given
    created_at: int  # Unix time in seconds
    file_size: int  # of the upload, in bytes
    mime_type: str
    embedding_source: Literal["audio", "direct"]
    embedding_dim: int | None = None
    ref_text: str | None = None
    speaker_description: str | None = None


class VoiceFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.expanduser()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"Cannot use --voices-dir {folder}: {error.strerror}.") from None

    def records(self) -> list[VoiceRecord]:
        """By name. One bad file does not hide the others."""
        records = []
        for path in self._paths():
            try:
                with path.open(encoding="utf-8") as file:
                    records.append(_read_record(file))
            except FileNotFoundError:
                pass  # deleted meanwhile
            except (OSError, ValueError) as error:
                logger.warning("Cannot read the voice in %s: %s", path, error)
        return sorted(records, key=lambda record: record.name.casefold())

    def read(self, name: str) -> tuple[VoiceRecord, str] | None:
        """A voice's record and content. `ValueError` is a damaged file, or another version's."""
        try:
            with self._path(name).open(encoding="utf-8") as file:
                return _read_record(file), file.read()
        except FileNotFoundError:
            return None

    def count_others(self, name: str) -> int:
        own = self._path(name)
        return sum(path != own for path in self._paths())

    def write(self, record: VoiceRecord, content: str) -> None:
        draft = self._folder / f"{secrets.token_hex(8)}.tmp"
        try:
            with draft.open("x", encoding="utf-8") as file:
                file.write(json.dumps({"version": FORMAT_VERSION, **record.model_dump()}) + "\n")
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path(record.name))
        finally:
            draft.unlink(missing_ok=True)

    def delete(self, name: str) -> bool:
        try:
            self._path(name).unlink()
        except FileNotFoundError:
            return False
        return True

    def _paths(self) -> Iterator[Path]:
        return (path for path in self._folder.iterdir() if path.suffix == _SUFFIX)

    def _path(self, name: str) -> Path:
        key = unicodedata.normalize("NFC", name).casefold().encode(errors="surrogatepass")
        return self._folder / (hashlib.sha256(key).hexdigest() + _SUFFIX)


def _read_record(file: TextIO) -> VoiceRecord:
    fields = json.loads(file.readline())
    if (version := fields.get("version") if isinstance(fields, dict) else None) != FORMAT_VERSION:
        raise ValueError(f"it has version {version}; this release reads version {FORMAT_VERSION}")
    return VoiceRecord.model_validate(fields)
