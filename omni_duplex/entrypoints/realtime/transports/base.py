"""The seam between a session and its clients: events as JSON, and audio as samples.

Outward, a `Connection` calls these methods. Inward, a transport calls the connection's
`receive_event` and `receive_audio`, and tells it of the link with `suspend`, `resume` and `end`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from omni_duplex.core.pcm import Samples
from omni_duplex.entrypoints.realtime.protocol.audio import WireFormat


@dataclass(frozen=True)
class CloseReason:
    code: str
    message: str


CLOSED = CloseReason("client_closed", "The client closed the session.")
HUNG_UP = CloseReason("hung_up", "The caller hung up.")
DISCONNECTED = CloseReason("disconnected", "The client went away.")
LEFT = (CLOSED, HUNG_UP, DISCONNECTED)  # the client's own doing, of which it need not be told
IDLE = CloseReason("idle_timeout", "The session was idle for too long.")
EXPIRED = CloseReason("session_expired", "The session reached its maximum length.")
SLOW_READER = CloseReason("slow_reader", "The client stopped reading its events.")
SHUTDOWN = CloseReason("server_shutdown", "The server is shutting down.")
FAILED = CloseReason("server_error", "The session failed; the server's log says why.")


class AudioSink(Protocol):
    def write(self, samples: Samples, event: Mapping[str, Any], last: bool) -> None:
        """`event` is the delta that would carry them, for a transport that has no audio track."""


class Transport(Protocol):
    packet_s: float  # how much audio it is given at a time, where the server paces that
    last_sent_s: float  # on `time.monotonic`
    stalled_since_s: float | None  # while the client is not taking what is sent

    @property
    def credentials(self) -> Mapping[str, object]:
        """Its own fields of `session.created`."""

    def send_event(self, event: dict[str, Any]) -> None:
        """It never blocks: the connection waits for `writable` before it makes more."""

    def open_audio(self, wire_format: WireFormat) -> AudioSink:
        """For one response, or for the whole session where the server paces the audio."""

    async def writable(self) -> None: ...

    def stop_reading(self) -> None: ...

    def close(self, reason: CloseReason) -> None:
        """End the link once all that was sent has left."""


class Links:
    """The caller's transport, and the sidebands through which an application's server joins in."""

    def __init__(self, primary: Transport) -> None:
        self.primary = primary
        self.sidebands: list[Transport] = []

    def send_event(self, event: dict[str, Any]) -> None:
        self.send_to_sidebands(event)
        self.primary.send_event(event)

    def send_to_sidebands(self, event: Mapping[str, Any]) -> None:
        for sideband in self.sidebands:
            sideband.send_event(dict(event))

    def stop_reading(self) -> None:
        for link in (self.primary, *self.sidebands):
            link.stop_reading()

    def close(self, reason: CloseReason) -> None:
        for link in (self.primary, *self.sidebands):
            link.close(reason)
