"""When a stream's frames become a chunk of audio, and how urgent the next ones are.

Chunks double, since each costs a call of the codec and a message. A chunk also ends once a third of
the listener's audio has played, so on a busy device they stay small rather than come late.
"""

import time

from omni_duplex.core.playback import PlaybackClock
from omni_duplex.core.priority import Priority, Ticket

MAX_CHUNK_FRAMES = 16


class Pacing:
    def __init__(self, ticket: Ticket, first_chunk_frames: int) -> None:
        self._ticket = ticket
        # A session's ticket says when its listener needs this speech. Other listeners need it now.
        self._needed_s = ticket.deadline_s if ticket.priority is Priority.SESSION else None
        self._playback = PlaybackClock(self._needed_s)
        self._chunk_frames = first_chunk_frames
        self._sent_frames = 0

    @property
    def ticket(self) -> Ticket:
        if self._sent_frames or self._needed_s is not None:
            return self._ticket
        return self._ticket.until(time.monotonic())

    def ends_chunk(self, frame_count: int) -> bool:
        is_late = self._sent_frames > 0 and time.monotonic() >= self._ticket.deadline_s
        return frame_count >= self._chunk_frames or is_late

    def record(self, frame_count: int, duration_s: float) -> None:
        """A chunk is on its way to the listener."""
        self._sent_frames += frame_count
        self._chunk_frames = min(self._sent_frames, MAX_CHUNK_FRAMES) or self._chunk_frames
        self._playback.add(duration_s)
        due_s = time.monotonic() + self._playback.left_s / 3
        self._ticket = self._ticket.until(max(due_s, self._needed_s or due_s))
