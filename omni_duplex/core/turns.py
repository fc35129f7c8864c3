"""When a duplex model may, must and must not speak. Knows kinds of token, never their ids.

Sampling only proposes. `TurnPolicy.commit` is the one place where a token changes turn state, so
a proposal that is rejected or discarded leaves no trace.
"""

from enum import Enum, auto

from omni_duplex.core.settings import Duplex, ReadAloud, UserMessage


class Kind(Enum):
    LISTEN = auto()  # ends the unit in silence
    START = auto()  # opens or continues speech, and says nothing yet
    CONTENT = auto()
    END_UNIT = auto()  # ends the unit; the turn may go on
    END_TURN = auto()  # ends the turn; the unit goes on


class Phase(Enum):
    LISTENING = auto()
    SPEAKING = auto()


class Opening(Enum):
    """How a unit begins."""

    LISTEN = auto()  # without sampling; an open turn is closed first
    START = auto()  # one forced start
    SAMPLE = auto()


_TRANSITIONS = {
    (Phase.LISTENING, Kind.LISTEN): Phase.LISTENING,
    (Phase.LISTENING, Kind.START): Phase.SPEAKING,
    (Phase.LISTENING, Kind.CONTENT): Phase.SPEAKING,
    (Phase.LISTENING, Kind.END_UNIT): Phase.LISTENING,
    (Phase.LISTENING, Kind.END_TURN): Phase.LISTENING,
    # SPEAKING has no LISTEN: a turn must be ended before the model can listen.
    (Phase.SPEAKING, Kind.START): Phase.SPEAKING,
    (Phase.SPEAKING, Kind.CONTENT): Phase.SPEAKING,
    (Phase.SPEAKING, Kind.END_UNIT): Phase.SPEAKING,
    (Phase.SPEAKING, Kind.END_TURN): Phase.LISTENING,
}


class TurnPolicy:
    """One session's turn state. It outlives the session's caches, so no rebuild replays a start."""

    def __init__(self, duplex: Duplex, opening: UserMessage | ReadAloud | None) -> None:
        self.phase = Phase.LISTENING
        self.input_pending = opening is not None and bool(opening.text.strip())
        self.start_owed = self.input_pending and isinstance(opening, ReadAloud)
        self._duplex = duplex
        self._forced_listens_left = duplex.force_listen_count

    def note_text(self) -> None:
        """The user typed something mid-session."""
        self.input_pending = True

    def request_start(self) -> None:
        """The client asked for a response, which overrules the opening units of listening."""
        self._forced_listens_left = 0
        self.start_owed = True

    def withdraw(self) -> None:
        """The response was cancelled: what it was to answer does not start another."""
        self.start_owed = False
        self.input_pending = False

    def begin_unit(
        self, *, has_speech: bool = False, has_frame: bool = False, force_listen: bool = False
    ) -> Opening:
        self.input_pending |= has_speech
        if self._forced_listens_left:
            self._forced_listens_left -= 1
            return Opening.LISTEN
        if force_listen:
            return Opening.LISTEN
        if self.start_owed:
            return Opening.START
        if self.phase is Phase.SPEAKING:
            return Opening.SAMPLE
        has_reason = self.input_pending or has_frame or not self._duplex.silence_gate
        return Opening.SAMPLE if self._duplex.model_decides and has_reason else Opening.LISTEN

    def admit(self, proposed: Kind) -> Kind:
        """What a proposal counts as: inside a turn, listening means going on."""
        if proposed is Kind.LISTEN and self.phase is Phase.SPEAKING:
            return Kind.START
        return proposed

    def commit(self, kind: Kind) -> None:
        self.phase = _TRANSITIONS[self.phase, kind]
        if kind is Kind.START:
            self.start_owed = False
        elif kind is Kind.CONTENT:
            self.input_pending = False
