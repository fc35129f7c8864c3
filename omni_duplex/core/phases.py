"""Named phases that change only as a table says."""

from collections.abc import Mapping
from enum import Enum
from typing import Generic, TypeVar

_Phase = TypeVar("_Phase", bound=Enum)


class Phases(Generic[_Phase]):
    """`table[phase][cause]` is the next phase. A cause that it does not list is a bug."""

    def __init__(self, table: Mapping[_Phase, Mapping[str, _Phase]], first: _Phase) -> None:
        self.now = first
        self._table = table

    def allows(self, cause: str) -> bool:
        return cause in self._table[self.now]

    def advance(self, cause: str) -> None:
        if not self.allows(cause):
            raise RuntimeError(f"{cause!r} cannot happen in {self.now}.")
        self.now = self._table[self.now][cause]
