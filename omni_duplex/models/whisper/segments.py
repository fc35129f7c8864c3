"""Chooses the audio that Whisper gets, since it makes up words for silence, noise and music.

A segment is the speech between two pauses, with a margin. A window is a run of segments that
are decoded together.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from omni_duplex.core.pcm import Samples
from omni_duplex.core.priority import Ticket
from omni_duplex.models.whisper import RATE_HZ
from omni_duplex.models.whisper.config import FULL_WINDOW_S
from omni_duplex.runtime import vad

_WINDOW_SAMPLES = FULL_WINDOW_S * RATE_HZ
_MIN_PAUSE_FRAMES = 3  # of the detector: 96 ms
_MARGIN_SAMPLES = RATE_HZ // 2  # the detector misses the soft edges of words
_GAIN_SAMPLES = RATE_HZ // 2  # the detector's input is amplified in blocks of this size
_TARGET_PEAK, _MAX_GAIN = 0.3, 100
_MIN_SPLIT_SAMPLES = 4 * RATE_HZ  # less speech than this is only split at a pause
_STEP_SAMPLES = RATE_HZ // 10

Span = tuple[int, int]  # the first sample, and the one after the last


class Segment(NamedTuple):
    samples: Samples
    start_sample: int  # in the recording
    speech: Span  # what the detector found there; it reaches further if the segment was cut


async def find_speech(
    detector: vad.VoiceDetector, samples: Samples, threshold: float, ticket: Ticket
) -> list[Span]:
    def read(start: int, end: int) -> Samples:
        skipped = start % _GAIN_SAMPLES
        piece = samples[start - skipped : end + -end % _GAIN_SAMPLES]
        blocks = np.pad(piece, (0, -len(piece) % _GAIN_SAMPLES)).reshape(-1, _GAIN_SAMPLES)
        return _amplified(blocks).reshape(-1)[skipped : skipped + end - start]

    probabilities = await detector.rate_recording(read, len(samples), ticket)
    spans: list[Span] = []
    run, pause, lowered = 0, _MIN_PAUSE_FRAMES, vad.lowered(threshold)  # the first two in frames
    for count, probability in enumerate(probabilities, 1):
        run = run + 1 if probability >= (lowered if run else threshold) else 0
        if pause < _MIN_PAUSE_FRAMES:
            pause = 0 if run else pause + 1
            if pause == _MIN_PAUSE_FRAMES:
                spans[-1] = spans[-1][0], (count - pause) * vad.FRAME_SAMPLES
        elif run == vad.MIN_SPEECH_FRAMES:
            spans.append(((count - run) * vad.FRAME_SAMPLES, len(samples)))
            pause = 0
    return spans


def cut_segments(samples: Samples, speech: list[Span]) -> Iterator[Segment]:
    """Margins that would overlap meet in the middle of the pause."""
    for index, (start, end) in enumerate(speech):
        earliest = (speech[index - 1][1] + start) // 2 if index else 0
        latest = (end + speech[index + 1][0]) // 2 if index + 1 < len(speech) else len(samples)
        start, end = max(start - _MARGIN_SAMPLES, earliest), min(end + _MARGIN_SAMPLES, latest)
        segment = samples[start:end]
        while len(segment) > _WINDOW_SAMPLES:
            cut = _quietest(segment, (FULL_WINDOW_S - 10) * RATE_HZ, 9 * RATE_HZ)
            yield Segment(_amplified(segment[:cut]), start, speech[index])
            segment, start = segment[cut:], start + cut
        yield Segment(_amplified(segment), start, speech[index])


def pack_windows(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    window: list[Segment] = []
    for segment in segments:
        if sum(len(each.samples) for each in (*window, segment)) > _WINDOW_SAMPLES:
            yield window
            window = []
        window.append(segment)
    if window:
        yield window


def split_window(window: list[Segment]) -> list[list[Segment]]:
    """Two windows that meet at a clear pause near the middle, or none if it is too short."""
    if len(window) == 1:
        ((samples, start, speech),) = window
        if len(samples) < _MIN_SPLIT_SAMPLES:
            return []
        cut = _quietest(samples, len(samples) // 4, len(samples) // 2)
        first = Segment(samples[:cut], start, speech)
        return [[first], [Segment(samples[cut:], start + cut, speech)]]

    def energy_around(index: int) -> float:
        before, after = window[index - 1].samples, window[index].samples
        edges = before[-2 * _STEP_SAMPLES :], after[: 2 * _STEP_SAMPLES]
        return float(np.square(np.concatenate(edges)).mean())

    outer = max(len(window) // 4, 1)
    cut = min(range(outer, len(window) - outer + 1), key=energy_around)
    return [window[:cut], window[cut:]]


def _quietest(samples: Samples, start: int, length: int) -> int:
    """The middle of the quietest step in that range."""
    steps = samples[start : start + length - length % _STEP_SAMPLES].reshape(-1, _STEP_SAMPLES)
    return start + int(np.square(steps).sum(axis=1).argmin()) * _STEP_SAMPLES + _STEP_SAMPLES // 2


def _amplified(samples: Samples) -> Samples:
    """The detector misses soft speech, and Whisper mishears it beside loud speech."""
    peaks = np.abs(samples).max(-1, keepdims=True, initial=_TARGET_PEAK / _MAX_GAIN)  # by row
    amplified: Samples = samples * np.maximum(_TARGET_PEAK / peaks, 1)
    return amplified
