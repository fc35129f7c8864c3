"""Audio files in any container and codec, made in memory."""

import base64
import io

import av
import numpy as np


def tone(seconds=1.0, rate_hz=16_000):
    times_s = np.arange(int(seconds * rate_hz)) / rate_hz
    return (0.5 * np.sin(2 * np.pi * 440 * times_s)).astype(np.float32)


def saved(samples, rate_hz=16_000, container="wav", codec="pcm_s16le", layout="mono"):
    """`samples` are [samples, channels], or [samples] for the same in every channel."""
    sink = io.BytesIO()
    with av.open(sink, "w", container) as file:
        stream = file.add_stream(codec, rate_hz, layout=layout)
        shape = len(samples), stream.layout.nb_channels
        interleaved = np.broadcast_to(samples.reshape(shape[0], -1), shape).flatten()[None]
        frame = av.AudioFrame.from_ndarray(interleaved, "flt", layout)
        frame.sample_rate, frame.pts = rate_hz, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return sink.getvalue()


def music(seconds):
    """Plucked notes at 16 kHz, two to the second."""
    times_s = np.arange(8_000) / 16_000
    steps = np.random.default_rng(0).choice([0, 2, 4, 5, 7, 9, 12], 2 * seconds)
    notes = [
        sum(
            np.sin(2 * np.pi * 220 * 2 ** (step / 12) * ratio * times_s) for ratio in (1, 1.25, 1.5)
        )
        for step in steps
    ]
    return (0.1 * np.array(notes) * np.exp(-3 * times_s)).flatten().astype(np.float32)


def data_url(data):
    return "data:audio/wav;base64," + base64.b64encode(data).decode()
