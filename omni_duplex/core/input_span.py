"""The input side of a session: which audio is uncommitted, and whether the user is speaking."""

from collections import deque
from enum import Enum, auto

from omni_duplex.core.items import MAX_ITEMS, new_id
from omni_duplex.core.model import Conversation


class InputPhase(Enum):
    QUIET = auto()
    SPEAKING = auto()


class InputSpan:
    """Samples `start_sample` to `end_sample` of the input. The conversation holds the audio.

    QUIET --begin_speech--> SPEAKING --finish--> QUIET. `item_id` names the item that the next
    commit makes, so that speech events and the item share one id.
    """

    def __init__(self, conversation: Conversation) -> None:
        self.phase = InputPhase.QUIET
        self.item_id = new_id("item")
        self.start_sample = 0
        self.end_sample = 0
        self._conversation = conversation
        self._committed: deque[tuple[int, int, str]] = deque(maxlen=MAX_ITEMS)  # start, end, id

    def __len__(self) -> int:
        return self.end_sample - self.start_sample

    def begin_speech(self, start_sample: int) -> None:
        self.phase = InputPhase.SPEAKING
        self.drop_before(start_sample)

    def commit(self, end_sample: int) -> None:
        self._committed.append((self.start_sample, end_sample, self.item_id))
        self.finish(end_sample)

    def item_before(self, sample: int) -> str | None:
        """The id of the item that holds, or will hold, the input just before that position."""
        if sample > self.start_sample:
            return self.item_id
        return next((id_ for at, end, id_ in reversed(self._committed) if at < sample <= end), None)

    def finish(self, end_sample: int) -> None:
        """End the utterance at `end_sample`; later audio belongs to the next item."""
        self.drop_before(end_sample)
        self.phase = InputPhase.QUIET
        self.item_id = new_id("item")

    def drop_before(self, sample: int) -> None:
        if sample > self.start_sample:
            self.start_sample = min(sample, self.end_sample)
            self._conversation.discard(self.start_sample)
