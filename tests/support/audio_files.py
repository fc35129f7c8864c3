"""Audio files in any container and codec, made in memory."""

import base64
import io

import av
import numpy as np


def tone(seconds=1.0, rate_hz=16_000):
    times_s = np.arange(int(seconds * rate_hz)) / rate_hz
    return (0.5 * np.sin(2 * np.pi * 440 * times_s)).astype(np.float32)


def saved(samples, rate_hz=16_000, container="wav", codec="pcm_s16le", layout="mono"):
    sink = io.BytesIO()
    with av.open(sink, "w", container) as file:
        stream = file.add_stream(codec, rate_hz, layout=layout)
        interleaved = np.repeat(samples, stream.layout.nb_channels)[None]
        frame = av.AudioFrame.from_ndarray(interleaved, "flt", layout)
        frame.sample_rate, frame.pts = rate_hz, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return sink.getvalue()


def data_url(data):
    return "data:audio/wav;base64," + base64.b64encode(data).decode()
