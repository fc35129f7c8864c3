"""Voice activity: Silero's network on a thread of its own, and each session's speech boundaries."""

import asyncio
import importlib.metadata
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeAlias

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from omni_duplex.audio.resample import Resampler
from omni_duplex.core.outputs import Scanned, SpeechBegan, SpeechEnded
from omni_duplex.core.pcm import Samples, silence
from omni_duplex.core.priority import Ticket
from omni_duplex.core.settings import TurnDetection
from omni_duplex.engine.priority import PROCESS_POLICY
from omni_duplex.engine.workers import Workers, usable_cores
from omni_duplex.runtime.turn_model import WINDOW_SAMPLES, TurnModel

RATE_HZ = 16_000  # the network's
FRAME_SAMPLES = 512  # 32 ms
CONTEXT_SAMPLES = 64  # the network sees the end of the frame before, too
MAX_JOB_FRAMES = 32  # a long append takes turns with other sessions, a second at a time
MIN_SPEECH_FRAMES = 4  # anything shorter is a click or a knock
_HYSTERESIS = 0.15
# Cap a turn's length, since background speech may never stop, and the input buffer would fill.
MAX_UTTERANCE_SAMPLES = 120 * RATE_HZ
_JUDGED_PAUSE_SAMPLES = 6 * FRAME_SAMPLES  # the turn model was trained with about this much
_IDLE_REPORT_SAMPLES = 4 * FRAME_SAMPLES  # how closely an idle timeout is kept to
# A batch costs the event loop as much as several jobs, so those of many streams gather first.
_MANY_STREAMS, _GATHER_S = 32, 0.003
# A stripe of a recording has 32 s, is read in steps of 8 s, and first hears the 2 s before it.
_STRIPE_FRAMES, _STEP_FRAMES, _LEAD_IN_FRAMES = 1000, 266, 64
_SPARED_CORES, _MOST_WORKERS = 3, 16  # the event loop, the device and live streams keep theirs

_Floats: TypeAlias = NDArray[np.float32]
_Rated: TypeAlias = tuple[_Floats, _Floats]  # speech probabilities [frames], state after them
_STATE_SHAPE = (2, 1, 128)  # the LSTM's hidden and cell state


class _Framer:
    """One stream's input, cut into the network's frames. That is done on the detector's thread."""

    def __init__(self, rate_hz: int) -> None:
        self.state: _Floats = np.zeros(_STATE_SHAPE, np.float32)
        self.frames = np.empty((0, CONTEXT_SAMPLES + FRAME_SAMPLES), np.float32)  # the last cut
        self._rate_hz = rate_hz
        self._resampler = Resampler(rate_hz, RATE_HZ)
        self._pieces: list[Samples] = []  # at `rate_hz`
        self._unread = silence(CONTEXT_SAMPLES)  # the context, then less than a frame

    def add(self, samples: Samples) -> bool:
        """Whether there is enough for a frame."""
        self._pieces.append(samples)
        added = sum(map(len, self._pieces)) * RATE_HZ // self._rate_hz
        return len(self._unread) + added >= CONTEXT_SAMPLES + FRAME_SAMPLES

    def cut(self) -> int:
        """Replace `frames` by the next ones, and count them."""
        pieces, self._pieces = self._pieces, []
        unread = np.concatenate([self._unread, *map(self._resampler.process, pieces)])
        self.frames = _frames_of(unread)
        self._unread = unread[len(self.frames) * FRAME_SAMPLES :]
        return len(self.frames)


def _load_network(file_name: str) -> onnxruntime.InferenceSession:
    # Located, not imported: `import silero_vad` limits torch to one thread in the whole process.
    path = importlib.metadata.distribution("silero-vad").locate_file(f"silero_vad/data/{file_name}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


class VoiceDetector:
    """Rates frames for all of a model's sessions. It shares no thread with any slower stage."""

    def __init__(self, turn_model: TurnModel | None = None) -> None:
        self.turn_model = turn_model
        # One network in two exports: a frame from each of many streams, or many frames of one.
        self._across_streams = _load_network("silero_vad_16k_op15.onnx")
        self._along_stream = _load_network("silero_vad_16k_sequence.onnx")
        self.streams: weakref.WeakSet[VadStream] = weakref.WeakSet()
        self._waiting: dict[_Framer, asyncio.Future[list[float]]] = {}
        self._pump: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "voice-detector")
        count = min(max(usable_cores() - _SPARED_CORES, 1), _MOST_WORKERS)
        self._workers = Workers(count, "voice-detector", PROCESS_POLICY)  # for recordings

    async def rate(self, framer: _Framer) -> list[float]:
        """The probability of speech in each of the frames that it has next."""
        self._waiting[framer] = asyncio.get_running_loop().create_future()
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run_batches())
        return await self._waiting[framer]

    async def rate_recording(
        self, read: Callable[[int, int], Samples], sample_count: int, ticket: Ticket
    ) -> list[float]:
        """Each whole frame's probability of speech. `read` is called on other threads.

        The network is recurrent, so a long recording is rated as stripes, side by side.
        """
        frame_count = sample_count // FRAME_SAMPLES

        def rate_step(first: int, end: int, state: _Floats) -> _Rated:
            start = first * FRAME_SAMPLES - CONTEXT_SAMPLES
            parts = silence(max(-start, 0)), read(max(start, 0), end * FRAME_SAMPLES)
            return self._rate_along(_frames_of(np.concatenate(parts)), state)

        async def rate_stripe(first: int) -> list[float]:
            start, end = max(first - _LEAD_IN_FRAMES, 0), min(first + _STRIPE_FRAMES, frame_count)
            state, rated = np.zeros(_STATE_SHAPE, np.float32), []
            for at in range(start, end, _STEP_FRAMES):
                step = partial(rate_step, at, min(at + _STEP_FRAMES, end), state)
                probabilities, state = await self._workers.run(step, ticket)
                rated += probabilities.tolist()
            return rated[first - start :]

        stripes = await asyncio.gather(*map(rate_stripe, range(0, frame_count, _STRIPE_FRAMES)))
        return list(chain.from_iterable(stripes))

    def close(self) -> None:
        self._thread.shutdown()
        self._workers.close()

    async def _run_batches(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            if len(self.streams) >= _MANY_STREAMS:
                await asyncio.sleep(_GATHER_S)
            batch, self._waiting = self._waiting, {}
            try:
                rated = await loop.run_in_executor(self._thread, self._advance, list(batch))
                for framer, result in batch.items():
                    if not result.done():
                        result.set_result(rated.get(framer, []))
            except Exception as error:
                for result in batch.values():
                    if not result.done():
                        result.set_exception(error)

    def _advance(self, framers: list[_Framer]) -> dict[_Framer, list[float]]:
        """Those whose resampler still holds a frame back are left out."""
        jobs = sorted((each for each in framers if each.cut()), key=lambda job: len(job.frames))
        rated = dict(zip(jobs, self._rate_all(jobs), strict=True))
        for framer, (_, state) in rated.items():
            framer.state = state
        return {framer: probabilities.tolist() for framer, (probabilities, _) in rated.items()}

    def _rate_all(self, jobs: list[_Framer]) -> list[_Rated]:
        """`jobs` come shortest first. Each call of a network has to win the GIL back."""
        count = sum(len(job.frames) < len(jobs) for job in jobs)
        rated = self._rate_in_step(jobs[:count]) if count else []
        return rated + [self._rate_along(job.frames, job.state) for job in jobs[count:]]

    def _rate_in_step(self, jobs: list[_Framer]) -> list[_Rated]:
        """One call for all first frames, one for all second frames, and so on."""
        lengths = [len(job.frames) for job in jobs]
        states = np.concatenate([job.state for job in jobs], axis=1)  # [2, B, 128]
        probabilities = np.empty((len(jobs), lengths[-1]), np.float32)
        for step in range(lengths[-1]):
            first = bisect_right(lengths, step)  # of the jobs that have this frame
            frames = np.array([job.frames[step] for job in jobs[first:]])
            inputs = {"input": frames, "state": states[:, first:].copy(), "sr": np.array(RATE_HZ)}
            rated, states[:, first:] = self._across_streams.run(None, inputs)
            probabilities[first:, step] = rated[:, 0]
        return [(probabilities[row, :n], states[:, row : row + 1]) for row, n in enumerate(lengths)]

    def _rate_along(self, frames: _Floats, state: _Floats) -> _Rated:
        inputs = {"input": frames, "h": state[:1], "c": state[1:]}
        probabilities, hidden, cell = self._along_stream.run(None, inputs)
        return probabilities, np.concatenate([hidden, cell])


def lowered(threshold: float) -> float:
    """A run of speech must reach the threshold to start, and then goes on at this."""
    return max(threshold - _HYSTERESIS, threshold / 2)


def _frames_of(samples: Samples) -> _Floats:
    """[frames, CONTEXT_SAMPLES + FRAME_SAMPLES], from samples that begin with a context."""
    shape = (len(samples) - CONTEXT_SAMPLES) // FRAME_SAMPLES, CONTEXT_SAMPLES + FRAME_SAMPLES
    strides = FRAME_SAMPLES * samples.itemsize, samples.itemsize
    return np.ndarray(shape, samples.dtype, samples, 0, strides).copy()


@dataclass(frozen=True)
class Scan:
    outputs: list[SpeechBegan | SpeechEnded | Scanned]
    has_speech: bool


class VadStream:
    """One session's input, read in order: await each `scan` before the next.

    Boundaries do not depend on how the audio was cut into appends. They count samples at `rate_hz`.
    """

    def __init__(self, detector: VoiceDetector, rate_hz: int = RATE_HZ) -> None:
        self._detector = detector
        self._rate_hz = rate_hz
        self._framer = _Framer(rate_hz)
        self._read_samples = 0
        self._reported_samples = 0
        self._skipped_samples = 0  # at `rate_hz`, since the last scan
        self._speech_frames = 0  # in a row
        self._began_sample: int | None = None
        self._pause_samples = 0
        self._recent: deque[Samples] = deque(maxlen=WINDOW_SAMPLES // FRAME_SAMPLES)  # frames
        self._sounds_finished: asyncio.Future[bool] | None = None  # of the present pause

    @property
    def is_in_utterance(self) -> bool:
        return self._began_sample is not None

    @property
    def is_quiet(self) -> bool:
        return not self._speech_frames

    @property
    def pause_samples(self) -> int:
        """How long the speaker has been quiet inside an utterance that has not ended yet."""
        return self._position(self._pause_samples)

    def reset(self) -> None:
        """Forget the current utterance. Positions keep counting from the session's start."""
        self._speech_frames = self._pause_samples = 0
        self._began_sample = None
        self._withdraw_question()

    def skip(self, sample_count: int) -> None:
        """Input that nobody needs scanned. It only counts towards later positions."""
        self.reset()
        self._skipped_samples += sample_count

    async def scan(self, samples: Samples, detection: TurnDetection | None) -> Scan:
        """Read more input. Without `detection` it finds no boundaries."""
        if detection is None and self._began_sample is not None:
            self.reset()
        self._read_samples += self._skipped_samples * RATE_HZ // self._rate_hz
        self._skipped_samples = 0
        outputs: list[SpeechBegan | SpeechEnded | Scanned] = []
        has_speech, block_samples = False, self._position(MAX_JOB_FRAMES * FRAME_SAMPLES)
        threshold = (detection or TurnDetection()).threshold
        for offset in range(0, len(samples), block_samples):
            probabilities = await self._rate(samples[offset : offset + block_samples])
            for index, probability in enumerate(probabilities):
                self._count(probability, threshold)
                has_speech |= self._speech_frames >= MIN_SPEECH_FRAMES
                if detection is None:
                    continue
                frame = self._framer.frames[index, CONTEXT_SAMPLES:]
                enough_pause = await self._enough_pause(frame, detection)
                if boundary := self._find_boundary(detection, enough_pause):
                    outputs.append(boundary)
            interval = _IDLE_REPORT_SAMPLES if detection and detection.idle_timeout_ms else RATE_HZ
            if self._read_samples - self._reported_samples >= interval:
                self._reported_samples = self._read_samples
                outputs.append(Scanned(self._position(self._read_samples)))
        return Scan(outputs, has_speech)

    async def _rate(self, samples: Samples) -> list[float]:
        if not self._framer.add(samples):
            return []
        self._detector.streams.add(self)
        return await self._detector.rate(self._framer)

    def _count(self, probability: float, threshold: float) -> None:
        self._read_samples += FRAME_SAMPLES
        is_speech = probability >= (lowered(threshold) if self._speech_frames else threshold)
        self._speech_frames = self._speech_frames + 1 if is_speech else 0
        in_pause = self._began_sample is not None and not is_speech
        self._pause_samples = self._pause_samples + FRAME_SAMPLES if in_pause else 0

    async def _enough_pause(self, frame: Samples, detection: TurnDetection) -> int:
        """In samples. The turn model can only lengthen the wait, since it errs both ways."""
        usual = max(detection.silence_duration_ms * RATE_HZ // 1000, 1)
        if not (detection.longest_silence_ms and (model := self._detector.turn_model)):
            return usual
        self._recent.append(frame)
        if not self._pause_samples:
            self._withdraw_question()
        elif self._pause_samples == _JUDGED_PAUSE_SAMPLES and self._began_sample is not None:
            padding = detection.prefix_padding_ms * RATE_HZ // 1000
            turn_samples = self._read_samples - self._began_sample + padding
            self._sounds_finished = model.ask(np.concatenate(self._recent)[-turn_samples:])
        if self._pause_samples < usual or not self._sounds_finished or await self._sounds_finished:
            return usual
        return detection.longest_silence_ms * RATE_HZ // 1000

    def _withdraw_question(self) -> None:
        if self._sounds_finished:
            self._sounds_finished.cancel()
        self._sounds_finished = None

    def _find_boundary(
        self, detection: TurnDetection, enough_pause: int
    ) -> SpeechBegan | SpeechEnded | None:
        now = self._read_samples
        if self._began_sample is None:
            if self._speech_frames < MIN_SPEECH_FRAMES:
                return None
            self._began_sample = now - self._speech_frames * FRAME_SAMPLES
            padding = detection.prefix_padding_ms * RATE_HZ // 1000
            return SpeechBegan(
                self._position(max(self._began_sample - padding, 0)), self._position(now)
            )
        if self._pause_samples < enough_pause and now - self._began_sample < MAX_UTTERANCE_SAMPLES:
            return None
        ended = SpeechEnded(self._position(now), self.pause_samples)
        self.reset()
        return ended

    def _position(self, sample: int) -> int:
        return sample * self._rate_hz // RATE_HZ
