"""Faster or slower speech at the same pitch."""

import contextlib
from fractions import Fraction

import av
import numpy as np
from av.filter import Graph

from omni_duplex.core.pcm import Samples, silence

_SLOWEST_STAGE, _FASTEST_STAGE = 0.5, 2.0  # beyond these FFmpeg's filter refuses or skips samples


class Tempo:
    """One stream, at a speed from 0.25 to 4."""

    def __init__(self, speed: float, rate_hz: int) -> None:
        self._speed = speed
        self._rate_hz = rate_hz
        self._graph = None if speed == 1 else self._build()

    def process(self, samples: Samples, last: bool = False) -> Samples:
        """`last` gives out what the filter still holds; the next call begins a new stream."""
        if self._graph is None:
            return samples
        if len(samples):
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], "flt", "mono")
            frame.sample_rate = self._rate_hz
            self._graph.push(frame)
        if last:
            self._graph.push(None)
        pieces = [silence(0)]
        with contextlib.suppress(av.BlockingIOError, av.EOFError):  # how a graph says "no more"
            while isinstance(pulled := self._graph.pull(), av.AudioFrame):
                pieces.append(pulled.to_ndarray()[0])
        if last:
            self._graph = self._build()
        return np.concatenate(pieces)

    def _build(self) -> Graph:
        one_stage = _SLOWEST_STAGE <= self._speed <= _FASTEST_STAGE
        stages = [self._speed] if one_stage else [self._speed**0.5] * 2
        graph = Graph()
        source = graph.add_abuffer(
            sample_rate=self._rate_hz,
            format="flt",
            layout="mono",
            time_base=Fraction(1, self._rate_hz),
        )
        filters = [graph.add("atempo", str(stage)) for stage in stages]
        graph.link_nodes(source, *filters, graph.add("abuffersink")).configure()
        return graph
