"""The frames of an audio file, decoded packet by packet so that a bad packet is skipped."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import av
import numpy as np

from omni_duplex.core.errors import Refused
from omni_duplex.core.pcm import Samples

_RATES_HZ = range(4_000, 384_001)
_MAX_PACKET_S = 1  # a bad packet that claims a longer duration is not replaced by silence
_MAX_READ_ERRORS = 100
# These demuxers pass over damage without an error, which leaves a hole between or after packets.
_RESYNCING = {"aac", "asf", "flac", "matroska,webm", "mpeg", "mpegts", "ogg"}
_MAX_OVERHEAD_BYTES = 4096  # that a container needs between two packets
_MAX_OGG_LINKS = 256
_OGG_FIRST_PAGE = re.compile(b"OggS\0\2\0{8}")

# FFmpeg also reads playlists, which name other files and URLs. It gets no format or protocol
# that could follow one.
_SELF_CONTAINED = {
    "format_whitelist": "wav,w64,aiff,au,caf,flac,mp3,aac,ogg,mov,matroska,amr,asf,mpeg,mpegts",
    "protocol_whitelist": "none",
}

Frame = tuple[int, Samples]  # a rate in Hz, and [samples, channels]: both may change in a file


def invalid_audio(param: str, fault: str) -> Refused:
    return Refused("invalid_audio", f"The audio in {param} {fault}.", param)


def read_frames(data: bytes, param: str, stop_s: float = np.inf) -> Iterator[Frame]:
    """A lost packet becomes silence. At the end, refuses a file that was mostly lost."""
    reader, seconds = _Reader(), 0.0
    for rate_hz, channels in reader.frames(data):
        yield rate_hz, channels
        if (seconds := seconds + len(channels) / rate_hz) >= stop_s:
            break
    if reader.lost_bytes > reader.decoded_bytes or not data:
        raise invalid_audio(param, reader.fault)
    if not seconds:
        raise invalid_audio(param, "holds no samples")


def _ogg_links(data: bytes) -> Iterator[bytes]:
    """Joined Ogg files one by one, since FFmpeg stops where their formats differ."""
    start = 0
    if data.startswith(b"OggS"):
        for page in islice(_OGG_FIRST_PAGE.finditer(data, 1), _MAX_OGG_LINKS):
            # A file of several tracks begins with several such pages in a row.
            if not _OGG_FIRST_PAGE.match(data, data.rfind(b"OggS", 0, page.start())):
                yield data[start : page.start()]
                start = page.start()
    yield data[start:]


class _Reader:
    def __init__(self) -> None:
        self.decoded_bytes = self.lost_bytes = 0
        self.fault = "is damaged, or not WAV, MP3, FLAC, Ogg, WebM, MP4 or another common format"
        self._format: tuple[int, str, str] | None = None
        self._to_float: Any = None

    def frames(self, data: bytes) -> Iterator[Frame]:
        """At least one for each packet, so that the caller can bound its steps."""
        rate_hz, channel_count = 8_000, 1
        for packet in (each for link in _ogg_links(data) for each in self._packets(link)):
            frames, gap_s = [], 0.0
            try:
                frames = [each for frame in packet.decode() for each in self._convert(frame)]
                if _is_flac_junk(packet):
                    self.lost_bytes += packet.size
                else:
                    self.decoded_bytes += packet.size
            except (av.FFmpegError, ValueError):
                self.lost_bytes += 0 if _is_amr_pause(packet) else packet.size
                duration_s = (packet.duration or 0) * packet.time_base
                gap_s = duration_s if self.decoded_bytes and 0 < duration_s <= _MAX_PACKET_S else 0
            if frames:
                yield from frames
                rate_hz, channel_count = frames[-1][0], frames[-1][1].shape[1]
            else:
                yield rate_hz, np.zeros((round(gap_s * rate_hz), channel_count), np.float32)

    def _packets(self, data: bytes) -> Iterator[Any]:
        position = end = 0  # of the latest packet; those of one Ogg page share a position
        try:
            # Tags are never read, so their encoding is no reason to refuse a file.
            with av.open(
                io.BytesIO(data), "r", container_options=_SELF_CONTAINED, metadata_errors="ignore"
            ) as container:
                if not container.streams.audio:
                    self.fault = "has no audio track"
                    raise ValueError(self.fault)
                may_skip = len(container.streams) == 1 and container.format.name in _RESYNCING
                for packet in _demux(container):
                    if packet.pos not in (None, position):
                        if may_skip and end and packet.pos - end > _MAX_OVERHEAD_BYTES:
                            self.lost_bytes += packet.pos - end
                        position = end = packet.pos
                    end += packet.size
                    yield packet
                if may_skip and len(data) - end > _MAX_OVERHEAD_BYTES:
                    self.lost_bytes += len(data) - end
        except (av.FFmpegError, ValueError):  # the latter also for a seek to a false offset
            self.lost_bytes += max(len(data) - end, 0)

    def _convert(self, frame: Any) -> Iterator[Frame]:
        rate_hz = frame.sample_rate
        if rate_hz not in _RATES_HZ:
            self.fault = f"has a rate of {rate_hz} Hz, outside 4 to 384 kHz"
            raise ValueError(self.fault)
        if self._format != (format_ := (rate_hz, frame.format.name, frame.layout.name)):
            self._format, self._to_float = format_, av.AudioResampler(format="flt")
        for converted in self._to_float.resample(frame):
            channels = converted.to_ndarray().reshape(converted.samples, -1)
            is_finite = np.isfinite(channels)
            if 2 * np.count_nonzero(is_finite) < channels.size:
                self.fault = "holds mostly samples that are NaN or infinite"
                raise ValueError(self.fault)
            yield rate_hz, np.where(is_finite, channels, 0).clip(-1, 1)


def _demux(container: Any) -> Iterator[Any]:
    # IndexError: PyAV ends with one if a track was added in mid-stream.
    with suppress(IndexError):
        for _ in range(_MAX_READ_ERRORS):
            with suppress(av.FFmpegError):  # most demuxers then find the next packet
                yield from container.demux(audio=0)
                return
        yield from container.demux(audio=0)


def _is_flac_junk(packet: Any) -> bool:
    """FLAC's parser hands damage on as one packet without a time, of which the start may decode."""
    return packet.pts is None and packet.stream.container.format.name == "flac"


def _is_amr_pause(packet: Any) -> bool:
    """AMR codes a pause as comfort noise or as no data, neither of which FFmpeg decodes."""
    codec = packet.stream.codec_context
    return bool(codec and codec.name.startswith("amr") and packet.size <= 6)
