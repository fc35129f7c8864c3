"""Output audio as a file, whole or in pieces that join into one."""

import io
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import av
import numpy as np

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.audio.resample import Resampler
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples

FileFormat: TypeAlias = Literal["mp3", "wav", "flac", "opus", "aac", "pcm"]


@dataclass(frozen=True)
class _Recipe:
    media_type: str
    container: str = ""  # raw PCM has neither
    codec: str = ""
    bit_rate: int = 0
    options: dict[str, str] = field(default_factory=dict)


_RECIPES: dict[FileFormat, _Recipe] = {
    "mp3": _Recipe("audio/mpeg", "mp3", "libmp3lame", 96_000, {"id3v2_version": "0"}),
    "wav": _Recipe("audio/wav", "wav", "pcm_s16le"),
    "flac": _Recipe("audio/flac", "flac", "flac", options={"metadata_header_padding": "0"}),
    # By default Ogg holds back seconds of audio to fill a page.
    "opus": _Recipe("audio/ogg", "ogg", "libopus", 48_000, {"page_duration": "60000"}),
    "aac": _Recipe("audio/aac", "adts", "aac", 64_000),
    "pcm": _Recipe("audio/pcm"),
}


def media_type(file_format: FileFormat) -> str:
    return _RECIPES[file_format].media_type


class _Pipe(io.BytesIO):
    """Not seekable, so FFmpeg does not rewrite the header at the end."""

    def seekable(self) -> bool:
        return False


class Encoder:
    """One file of mono audio at `rate_hz`, from samples at 24 kHz.

    A streamed file comes out as it is encoded, under a header that leaves its length open.
    Any other comes out at the end, and states its length.
    """

    def __init__(
        self, file_format: FileFormat, *, streamed: bool, rate_hz: int = OUTPUT_RATE_HZ
    ) -> None:
        recipe = _RECIPES[file_format]
        self._sink = _Pipe() if streamed else io.BytesIO()
        self._resampler = Resampler(OUTPUT_RATE_HZ, rate_hz)
        self._muxer = _Muxer(self._sink, recipe, rate_hz) if recipe.container else None

    def process(self, samples: Samples, last: bool = False) -> bytes:
        """The bytes that are ready. `last` ends the file."""
        pcm = encode_pcm(self._resampler.process(samples, last), "pcm16")
        if self._muxer:
            self._muxer.write(pcm, last)
        else:
            self._sink.write(pcm)
        if self._sink.seekable() and not last:
            return b""
        ready = self._sink.getvalue()
        self._sink.seek(0)
        self._sink.truncate()
        return ready


class _Muxer:
    def __init__(self, sink: io.BytesIO, recipe: _Recipe, rate_hz: int) -> None:
        # bitexact: no random stream serial and no version tag, so equal audio gives equal bytes.
        options = {"fflags": "+bitexact", "flush_packets": "1", **recipe.options}
        self._container = av.open(sink, "w", recipe.container, container_options=options)
        stream = self._container.add_stream(recipe.codec, rate_hz, layout="mono")
        assert isinstance(stream, av.AudioStream)
        stream.bit_rate = recipe.bit_rate * rate_hz // OUTPUT_RATE_HZ
        self._rate_hz = rate_hz
        self._stream = stream
        self._sample_count = 0
        self._container.start_encoding()

    def write(self, pcm: bytes, last: bool) -> None:
        if len(levels := np.frombuffer(pcm, np.int16)):
            frame = av.AudioFrame.from_ndarray(levels[None], "s16", "mono")
            frame.sample_rate, frame.pts = self._rate_hz, self._sample_count
            self._sample_count += len(levels)
            self._container.mux(self._stream.encode(frame))
        if last:
            self._container.mux(self._stream.encode(None))
            self._container.close()


def encode_file(samples: Samples, file_format: FileFormat) -> bytes:
    return Encoder(file_format, streamed=False).process(samples, last=True)
