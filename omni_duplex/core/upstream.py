"""How a chat model on another server is doing."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

UpstreamState: TypeAlias = Literal["ok", "failing", "unreachable"]
Outcome: TypeAlias = Literal["completed", "cancelled", "refused", "failed"]  # of one request


@dataclass(frozen=True)
class UpstreamHealth:
    state: UpstreamState
    requests: Mapping[Outcome, int]
