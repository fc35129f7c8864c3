"""A caller's RTP packets, put in order and decoded, with silence for those that are lost."""

from collections.abc import Iterator

from omni_duplex.audio.opus import RTP_RATE_HZ, OpusDecoder
from omni_duplex.core.pcm import Samples, silence

_REORDER_PACKETS = 3  # that wait behind a missing one before it counts as lost
_MAX_GAP_SAMPLES = RTP_RATE_HZ // 2  # in a longer gap, the session has made up silence itself
_RESTART_PACKETS = 100  # a number further back than this begins a new stream


class JitterBuffer:
    """Packets that come in order are not held at all."""

    def __init__(self) -> None:
        self._decoder = OpusDecoder()
        self._held: dict[int, tuple[int, bytes]] = {}  # by sequence number: timestamp and payload
        self._next_number: int | None = None
        self._next_timestamp: int | None = None

    def add(self, number: int, timestamp: int, payload: bytes) -> Iterator[Samples]:
        expected = number if self._next_number is None else self._next_number
        if 0 < (expected - number) % 2**16 <= _RESTART_PACKETS:
            return  # too late, or a duplicate
        self._held[number] = timestamp, payload
        while expected in self._held or len(self._held) > _REORDER_PACKETS:
            expected = min(((each - expected) % 2**16, each) for each in self._held)[1]
            yield from self._decode(*self._held.pop(expected))
            expected = (expected + 1) % 2**16
        self._next_number = expected

    def _decode(self, timestamp: int, payload: bytes) -> Iterator[Samples]:
        if not len(samples := self._decoder.decode(payload)):
            return
        gap = 0 if self._next_timestamp is None else (timestamp - self._next_timestamp) % 2**32
        if 0 < gap < 2**31:
            yield silence(min(gap, _MAX_GAP_SAMPLES))
        self._next_timestamp = timestamp + len(samples)
        yield samples
