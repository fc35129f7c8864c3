"""Both sides' words as timed fragments, which a client joins without adding spaces."""

from collections.abc import Iterator

from omni_duplex.core import events
from omni_duplex.core.items import MAX_ITEMS
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.entrypoints.realtime.playout import Packet
from omni_duplex.entrypoints.realtime.protocol.objects import Json


class InputTranscript:
    """A fragment is a whole turn, timed by the voice detector."""

    def __init__(self) -> None:
        self._turns_ms: dict[str, tuple[int, int]] = {}  # until they are transcribed
        self._separator = ""

    def fragments(self, event: events.Event) -> Iterator[Json]:
        match event:
            case events.SpeechStarted(item_id, start_ms):
                self._turns_ms[item_id] = start_ms, start_ms
                if len(self._turns_ms) > MAX_ITEMS:
                    del self._turns_ms[next(iter(self._turns_ms))]
            case events.SpeechStopped(item_id, end_ms) if item_id in self._turns_ms:
                self._turns_ms[item_id] = self._turns_ms[item_id][0], end_ms
            case events.InputTranscribed(item_id, text) if item_id in self._turns_ms:
                times_ms = self._turns_ms.pop(item_id)
                if text.strip():
                    yield _fragment("input", self._separator + text.strip(), *times_ms)
                    self._separator = " "


class OutputTranscript:
    """A fragment is a word, sent as it begins to sound. Words that never sound are never sent."""

    def __init__(self) -> None:
        self._ends_in_word = self._begins_response = False

    def fragments(self, packet: Packet, start_s: float) -> Iterator[Json]:
        self._begins_response |= bool(packet.began)
        for word in packet.words:
            needs_space = (
                self._begins_response and self._ends_in_word and not word.text[0].isspace()
            )
            self._ends_in_word, self._begins_response = not word.text[-1].isspace(), False
            times_ms = (
                max(round(1000 * (start_s + sample / OUTPUT_RATE_HZ)), 0)
                for sample in (word.start_sample, word.end_sample)
            )
            yield _fragment("output", " " * needs_space + word.text, *times_ms)


def _fragment(side: str, delta: str, start_ms: int, end_ms: int) -> Json:
    kind = f"session.{side}_transcript.delta"
    return {"type": kind, "delta": delta, "start_ms": start_ms, "end_ms": end_ms}
