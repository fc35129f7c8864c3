"""Opus packets of mono speech, as RTP carries them."""

from fractions import Fraction
from typing import Any, TypeAlias

import av
import numpy as np

from omni_duplex.audio.pcm import encode_pcm
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence

OpusPacket: TypeAlias = "av.Packet[Any]"

RTP_RATE_HZ = 48_000  # of Opus's timestamps and of its decoder, whatever was encoded
PACKET_S = 0.02
_BIT_RATE = 32_000
_OPTIONS = {"application": "voip", "compression_level": "3", "fec": "1", "packet_loss": "5"}
_SETTLING_PACKETS = 10  # of silence, after which the encoder's packets no longer change much


class OpusEncoder:
    """With forward error correction. Most of a call is silence, which is encoded only once."""

    def __init__(self) -> None:
        self._codec = av.CodecContext.create("libopus", "w")
        self._codec.sample_rate, self._codec.layout = OUTPUT_RATE_HZ, "mono"
        self._codec.format, self._codec.bit_rate = "s16", _BIT_RATE
        self._codec.options = dict(_OPTIONS)
        self._payload = b""
        self._silent_packets = self._sent_samples = 0

    def encode(self, samples: Samples) -> OpusPacket:
        """`PACKET_S` of audio at the output rate."""
        self._silent_packets = 0 if samples.any() else self._silent_packets + 1
        if self._silent_packets <= _SETTLING_PACKETS:
            levels = np.frombuffer(encode_pcm(samples, "pcm16"), np.int16)
            frame = av.AudioFrame.from_ndarray(levels[None], format="s16", layout="mono")
            frame.sample_rate = OUTPUT_RATE_HZ
            (self._payload,) = map(bytes, self._codec.encode(frame))
        packet: OpusPacket = av.Packet(self._payload)
        packet.pts, packet.time_base = self._sent_samples, Fraction(1, OUTPUT_RATE_HZ)
        self._sent_samples += len(samples)
        return packet


class OpusDecoder:
    def __init__(self) -> None:
        self._codec = av.CodecContext.create("libopus", "r")
        self._codec.sample_rate, self._codec.layout = RTP_RATE_HZ, "mono"
        self._codec.format = "s16"

    def decode(self, payload: bytes) -> Samples:
        """At `RTP_RATE_HZ`. A damaged packet is a lost one, and gives nothing."""
        try:
            frames = self._codec.decode(av.Packet(payload)) if payload else []
        except av.FFmpegError:
            frames = []
        levels = [frame.to_ndarray()[0].astype(np.float32) / 32768 for frame in frames]
        return np.concatenate([silence(0), *levels])
