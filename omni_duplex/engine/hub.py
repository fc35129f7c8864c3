"""Model files by hub name or folder."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError

from omni_duplex.core.errors import SetupError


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
    except GatedRepoError as error:
        raise SetupError(
            f"{name_or_folder} is gated. Accept its terms on Hugging Face, and then run "
            "'hf auth login' or set HF_TOKEN."
        ) from error
    except Exception as error:  # the hub client's own errors, its HTTP library's and the disk's
        raise SetupError(
            f"{name_or_folder!r} is not a folder, and fetching it from Hugging Face failed: {error}"
        ) from error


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
