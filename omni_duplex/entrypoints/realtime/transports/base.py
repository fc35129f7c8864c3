"""The seam between a session and its client: events as JSON, and audio as samples.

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


class AudioSink(Protocol):
    def write(self, samples: Samples, event: Mapping[str, Any], last: bool) -> None:
        """`event` is the delta that would carry them, for a transport that has no audio track."""


class Transport(Protocol):
    last_sent_s: float  # on `time.monotonic`
    stalled_since_s: float | None  # while the client is not taking what is sent

    @property
    def credentials(self) -> Mapping[str, str]:
        """Its own fields of `session.created`."""

    def send_event(self, event: dict[str, Any]) -> None:
        """It never blocks: the connection waits for `writable` before it makes more."""

    def open_audio(self, wire_format: WireFormat) -> AudioSink:
        """For one response."""

    async def writable(self) -> None: ...

    def stop_reading(self) -> None: ...

    def close(self, reason: CloseReason) -> None:
        """End the link once all that was sent has left."""
