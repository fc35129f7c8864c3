"""What the Realtime and the Live protocol share as translations onto core's Session."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from omni_duplex.core import events
from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Heard
from omni_duplex.core.outputs import UnitEnded
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.playback import PlaybackClock
from omni_duplex.core.session import Session
from omni_duplex.entrypoints.realtime.playout import Cut, Packet, Playout
from omni_duplex.entrypoints.realtime.protocol.audio import AudioDecoder
from omni_duplex.entrypoints.realtime.protocol.config import Config
from omni_duplex.entrypoints.realtime.protocol.objects import STATUS_BY_ENDING, Json
from omni_duplex.entrypoints.realtime.transports.base import CloseReason, Links, Transport
from omni_duplex.entrypoints.telemetry.turn_timer import TurnTimer

logger = logging.getLogger(__name__)

_DELAY_FRAMES = 0.3  # by which a duplex model's speech is held back, to ride out late frames
_INPUT_PATIENCE_S = 0.5  # a paced session that gets no audio for longer hears silence


class Translation(ABC):
    def __init__(self, session_id: str, session: Session, config: Config, links: Links) -> None:
        self.config = config
        self.asks_to_close = False
        self.asks_to_reopen: Config | None = None  # as another type of session
        self.links = links
        frame_s = config.facet.frame_s
        self.playout = Playout(_DELAY_FRAMES * (frame_s or 0))  # stays empty unless it is paced
        self.last_played_s = time.monotonic()
        self.turns = TurnTimer(session_id, config.service.metrics.turns.report)
        self._session_id = session_id
        self._session = session
        self._send = links.send_event
        self._metrics = config.service.metrics
        self._decoder = AudioDecoder(config.input_format.rate_hz, session.rate_hz)
        self._speech_hint: bool | None = None  # of the last append, for the resampler's tail
        self._microphone = PlaybackClock()
        self._stream_is_refused = False
        self._silent_since_s: dict[str, float] = {}  # responses that have yet to make a sound
        self._logged_warnings: set[str] = set()

    # What a protocol supplies

    @abstractmethod
    def begin(self) -> None:
        """Send the first event, or raise `Refused`."""

    @abstractmethod
    async def handle(self, event: Json) -> None:
        """Carry out a client's event, or raise `Refused`."""

    @abstractmethod
    def refuse(self, refusal: Refused, client_event_id: object = None) -> None: ...

    @abstractmethod
    def finish(self, reason: CloseReason) -> None:
        """Send the last events."""

    @abstractmethod
    def _report(self, told: Sequence[events.Event], config: Config) -> None: ...

    @abstractmethod
    def _report_packet(self, packet: Packet, start_s: float) -> None: ...

    def describe(self, kind: str) -> None:  # noqa: B027
        """Send the whole session."""

    def greet(self, sideband: Transport) -> None:  # noqa: B027
        """Send a sideband its first event."""

    def _report_cleared(self, response_ids: Sequence[str], cuts: Sequence[Cut]) -> None:  # noqa: B027
        """Those responses fell silent, and those items now end where the listener stopped."""

    def _admit_stream(self, samples: Samples, rate_hz: int) -> Samples:
        """What the model is to hear of continuous input."""
        return samples

    # Output

    @property
    def is_speaking(self) -> bool:
        is_playing = self.playout.is_playing and not self.config.is_continuous
        return is_playing or self._session.is_speaking

    def tell(self, told: Sequence[events.Event], config: Config | None = None) -> None:
        """`config` is what a response that begins among these events runs with."""
        self._count(told)
        self.turns.note_events(told)
        if self.config.is_paced:
            self.playout.add(told)
        self._report(told, config or self.config)
        detection = self._session.settings.turn_detection
        is_talked_over = any(isinstance(event, events.SpeechStarted) for event in told)
        if is_talked_over and detection and detection.interrupt_response:
            self._clear_output()

    def tick(self, start_s: float, packet_s: float) -> None:
        """Play the packet that is due `start_s` into a paced session."""
        packet = self.playout.take(round(packet_s * OUTPUT_RATE_HZ))
        if packet.words if self.config.is_continuous else packet.has_speech:
            self.last_played_s = time.monotonic()
        self._report_packet(packet, start_s)
        if self._microphone.left_s < -_INPUT_PATIENCE_S:
            self._append_stream(silence(round(packet_s * self._session.rate_hz)))

    def _clear_output(self) -> None:
        """Stop the playout, and cut the conversation to what was heard."""
        response_ids, cuts = self.playout.clear()
        for response_id in response_ids:
            with suppress(Refused):  # it is over
                self.tell(self._session.cancel_response(response_id))
        made = []
        for cut in cuts:
            with suppress(Refused):  # the item is out of band, deleted or shorter already
                self._session.truncate_item(cut.item_id, cut.played_ms)
                made.append(cut)
        self._report_cleared(response_ids, made)

    def _count(self, told: Sequence[events.Event]) -> None:
        for event in told:
            match event:
                case events.ResponseCreated(response):
                    self._silent_since_s[response.id] = time.monotonic()
                case events.AudioDelta(place, samples) if len(samples):
                    if (since_s := self._silent_since_s.pop(place.response_id, None)) is not None:
                        waited_s = time.monotonic() - since_s
                        self._metrics.first_audio_seconds.labels("realtime").observe(waited_s)
                case events.ResponseDone(response, _, outcome):
                    self._silent_since_s.pop(response.id, None)
                    self._metrics.responses.labels(STATUS_BY_ENDING[outcome.ending]).inc()
                case UnitEnded():
                    self._metrics.count_unit(event.latency_s)

    def _log_warnings(self, warnings: Mapping[str, str]) -> None:
        for code, message in warnings.items():
            if code not in self._logged_warnings:
                self._logged_warnings.add(code)
                logger.warning("%s: %s", self._session_id, message)

    # Input

    async def hear(self, heard: Heard, rate_hz: int) -> None:
        """One append, which the client may learn was refused and send again."""
        samples = heard.samples
        if len(samples):
            self._microphone.add(len(samples) / rate_hz)
            samples = await self._decoder_at(rate_hz).resample(samples)
        self._speech_hint = heard.is_speech
        self.tell(self._session.append_audio(replace(heard, samples=samples)))

    def hear_track(self, samples: Samples, rate_hz: int) -> None:
        self._microphone.add(len(samples) / rate_hz)
        admitted = self._admit_stream(samples, rate_hz)
        self._append_stream(self._decoder_at(rate_hz).resample_packet(admitted))

    def _append_stream(self, samples: Samples) -> None:
        """A stream cannot wait for room, so the client is told once that it is being dropped."""
        try:
            self.tell(self._session.append_audio(Heard(samples)))
        except Refused as refusal:
            if not self._stream_is_refused:
                self.refuse(refusal)
            self._stream_is_refused = True
        else:
            self._stream_is_refused &= not len(samples)

    def _decoder_at(self, rate_hz: int) -> AudioDecoder:
        if rate_hz != self._decoder.rate_hz:
            self._flush_decoder()
            self._decoder = AudioDecoder(rate_hz, self._session.rate_hz)
        return self._decoder

    def _flush_decoder(self) -> None:
        if len(tail := self._decoder.flush()):
            # A full buffer has no room for these few milliseconds, and must still be committed.
            with suppress(Refused):
                self.tell(self._session.append_audio(Heard(tail, self._speech_hint)))
