"""The operator's API keys, and who a request comes from."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

_HAS_FIELDS = re.compile(r"(name|key|max[-_]sessions)=[^=]")
_FIELD = re.compile(r"(?:^|,)\s*([a-z_-]+)=")


class ApiKey(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_min_length=1)

    name: Annotated[str, Field(pattern=r"^[\w.@-]{1,64}$")]  # for logs and metrics
    key: str = Field(repr=False)
    max_sessions: int | None = Field(default=None, ge=1)


@dataclass(frozen=True)
class Caller:
    key_name: str = "none"
    max_sessions: int | None = None
    bound_session: Mapping[str, Any] | None = None  # if it came with a client secret
    signing_key: bytes = field(default=b"", repr=False)  # of the client secrets that it may make


def read_api_keys(given: object) -> tuple[ApiKey, ...]:
    """From a key, `name=…,key=…,max_sessions=…`, a mapping of those, or a list of any of them.

    Raises a ValueError that quotes no key.
    """
    entries = given if isinstance(given, list | tuple) else [given]
    keys = tuple(_read(entry, f"key-{number}") for number, entry in enumerate(entries, 1))
    if not keys:
        raise ValueError("the list of keys is empty")
    for name, count in Counter(each.name for each in keys).items():
        if count > 1:
            raise ValueError(f"two keys are named {name}")
    names_by_key: dict[str, str] = {}
    for each in keys:
        if (first := names_by_key.setdefault(each.key, each.name)) != each.name:
            raise ValueError(f"{first} and {each.name} are the same key")
    return keys


def _read(entry: object, default_name: str) -> ApiKey:
    if isinstance(entry, str) and _HAS_FIELDS.match(entry):
        _, *parts = _FIELD.split(entry)
        entry = {k.replace("-", "_"): v for k, v in zip(parts[::2], parts[1::2], strict=True)}
        if 2 * len(entry) < len(parts):
            raise ValueError(f"{default_name} sets a field twice; give each key on its own")
    elif isinstance(entry, str):
        entry = {"key": entry}
    if not isinstance(entry, Mapping):
        raise ValueError(f"{default_name} must be text, or have a name, a key and max_sessions")
    try:
        return ApiKey.model_validate({"name": default_name, **entry})
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise ValueError(f"{default_name}, {first['loc'][0]}: {first['msg']}") from None
