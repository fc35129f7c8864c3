"""One utterance of streamed text: what has come, and which units of it are ready to speak."""

from collections import deque
from enum import Enum, auto
from typing import NamedTuple

from omni_duplex.core.splitter import Granularity, TextSplitter, has_speech
from omni_duplex.core.spoken.markup import Blocks

_STEP_CHARACTERS = 256  # split in one step: about a millisecond at worst


class Unit(NamedTuple):
    written: str
    to_read: str  # without what lies in a block that an earlier unit may have opened


class UtterancePhase(Enum):
    OPEN = auto()  # more text may come, whether or not any is held
    COMPLETE = auto()
    CANCELLED = auto()


class Utterance:
    """OPEN --complete--> COMPLETE, and either --cancel--> CANCELLED.

    Text is split when its units are wanted and a step at a time, so no message, however long,
    holds up its caller.
    """

    def __init__(self, granularity: Granularity) -> None:
        self.phase = UtterancePhase.OPEN
        self.held_characters = 0  # added, and not yet given out in a unit
        self._granularity = granularity
        self._splitter: TextSplitter | None = TextSplitter(granularity)  # None once flushed
        self._unsplit: deque[str] = deque()
        self._blocks = Blocks()

    @property
    def is_exhausted(self) -> bool:
        """No more units will come."""
        return self._splitter is None

    @property
    def awaits_text(self) -> bool:
        return self.phase is UtterancePhase.OPEN and not self._unsplit

    def add(self, text: str) -> None:
        self.held_characters += len(text)
        steps = range(0, len(text), _STEP_CHARACTERS)
        self._unsplit.extend(text[at : at + _STEP_CHARACTERS] for at in steps)

    def complete(self) -> None:
        self.phase = UtterancePhase.COMPLETE

    def cancel(self) -> None:
        self.phase = UtterancePhase.CANCELLED
        self._unsplit.clear()
        self._splitter, self.held_characters = None, 0

    def take_text(self) -> str | None:
        """In place of `step`, as `MoreText.take`."""
        if not self._unsplit:
            return "" if self.phase is UtterancePhase.OPEN else None
        self.held_characters -= len(self._unsplit[0])
        return self._unsplit.popleft()

    def step(self) -> list[Unit]:
        """Split a little more. Often that completes no unit, and one that is all markup is none."""
        if self._splitter is None or self.awaits_text:
            return []
        if self._unsplit:
            text = self._unsplit.popleft()
            units = self._splitter.feed(text)
            if self._granularity != "none":  # otherwise the splitter keeps it all
                self.held_characters -= len(text)
        else:
            units = self._splitter.flush()
            self._splitter, self.held_characters = None, 0
        outside = (Unit(unit, self._blocks.outside(unit)) for unit in units)
        return [unit for unit in outside if has_speech(unit.to_read)]
