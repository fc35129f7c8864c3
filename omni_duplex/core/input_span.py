"""The input side of a session: which audio is uncommitted, and whether the user is speaking."""

from enum import Enum, auto

from omni_duplex.core.items import new_id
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

    def __len__(self) -> int:
        return self.end_sample - self.start_sample

    def begin_speech(self, start_sample: int) -> None:
        self.phase = InputPhase.SPEAKING
        self.drop_before(start_sample)

    def finish(self, end_sample: int) -> None:
        """End the utterance at `end_sample`; later audio belongs to the next item."""
        self.drop_before(end_sample)
        self.phase = InputPhase.QUIET
        self.item_id = new_id("item")

    def drop_before(self, sample: int) -> None:
        if sample > self.start_sample:
            self.start_sample = min(sample, self.end_sample)
            self._conversation.discard(self.start_sample)
