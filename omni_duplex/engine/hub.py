"""Model files by hub name or folder."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from pydantic import BaseModel, ValidationError

from omni_duplex.core.errors import SetupError

_Config = TypeVar("_Config", bound=BaseModel)


def fetch(name_or_folder: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """The folder itself, or the hub's cached copy of the files that match, with progress shown."""
    folder = Path(name_or_folder).expanduser()
    if folder.is_dir():
        if revision:
            raise SetupError(
                f"--revision chooses among a hub's versions, but {folder} is a folder."
            )
        return folder
    try:
        return Path(
            snapshot_download(name_or_folder, revision=revision, allow_patterns=list(patterns))
        )
    except Exception as error:  # the hub client's own errors, its HTTP library's and the disk's
        raise SetupError(_explain(error, name_or_folder, revision)) from error


def _explain(error: Exception, name: str, revision: str | None) -> str:
    log_in = "run 'hf auth login' or set HF_TOKEN"
    match error:
        case GatedRepoError():
            return f"{name} is gated. Accept its terms on Hugging Face, and then {log_in}."
        case RevisionNotFoundError():
            return f"{name} has no branch, tag or commit named {revision!r}."
        case RepositoryNotFoundError():
            return f"{name!r} is not a folder, nor on Hugging Face. If it is private, {log_in}."
        case LocalEntryNotFoundError() if constants.HF_HUB_OFFLINE:
            return (
                f"{name!r} is not a folder, and HF_HUB_OFFLINE is set but the cache lacks files of "
                f"its revision {revision or 'main'}. Run 'omni-duplex download' online first."
            )
    return f"{name!r} is not a folder, and fetching it from Hugging Face failed: {error}"


def require(path: Path) -> Path:
    if not path.is_file():
        raise SetupError(f"The checkpoint lacks the file {path}.")
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(require(path).read_bytes())
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return content


def read_config_file(schema: type[_Config], path: Path) -> _Config:
    try:
        return schema.model_validate(read_json(path))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        key = ".".join(map(str, first["loc"]))
        raise SetupError(f"{path} has no usable {key}: {first['msg']}.") from None
