"""A Model with no weights, for tests of the wire. It records what it is given.

Any loud audio is speech. Every reply is `reply`, a word at a time, each with 0.1 s of a tone.
"""

import asyncio
import itertools
import threading

import numpy as np

from omni_duplex.core import outputs
from omni_duplex.core.errors import Refused
from omni_duplex.core.items import FunctionOutput, new_id
from omni_duplex.core.model import Capabilities, Facets, Model, Recognition, SpeechChunk, Usage
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, silence
from omni_duplex.models.minicpmo.options import SessionOptions

INPUT_RATE_HZ = 16_000
REPLY = "One two three four five."
TRANSCRIPT = "What the user said."
WORD_SAMPLES = OUTPUT_RATE_HZ // 10
_FRAME_SAMPLES = INPUT_RATE_HZ // 50


def tone(seconds, rate_hz, pitch_hz=440):
    times = np.arange(round(seconds * rate_hz)) / rate_hz
    return (0.5 * np.sin(2 * np.pi * pitch_hz * times)).astype(np.float32)


class Double(Model):
    """A Model that is its own engine and all its own facets."""

    capabilities = voices = max_sessions = healthy = None  # a test sets these
    rate_hz, frame_s, session_options = INPUT_RATE_HZ, 1.0, SessionOptions

    @property
    def facets(self):
        return Facets(self, self, self if self.capabilities.transcribes else None)

    def close(self):
        pass


class ScriptedModel(Double):
    name = "scripted"
    voices = ("plain", "bright")

    def __init__(self, max_sessions=4, **capabilities):
        self.capabilities = Capabilities(**{"transcribes": True} | capabilities)
        self.max_sessions = max_sessions
        self.healthy = True
        self.reply = REPLY
        self.is_endless = False  # the reply repeats as fast as it is taken
        self.may_finish = threading.Event()  # cleared, a reply is said but does not end
        self.may_finish.set()
        self.unit_latency_s = 0.25
        self.opened = []

    @property
    def open_conversations(self):
        return sum(not conversation.is_closed for conversation in self.opened)

    def usage(self):
        ratio = self.open_conversations / self.max_sessions
        return Usage({"llm": ratio}, {"decode": {1: 5, 3: 2}}, 1234)

    async def open(self, settings):
        self.opened.append(ScriptedConversation(self, settings))
        return self.opened[-1]

    async def speak(self, request, ticket):
        for _ in itertools.count() if self.is_endless else request.text.text.split():
            yield SpeechChunk(tone(0.1, OUTPUT_RATE_HZ))
            await asyncio.sleep(0)

    async def transcribe(self, samples, options, ticket):
        return Recognition(TRANSCRIPT, options.language)


class CaptioningModel(ScriptedModel):
    """Hears its `parts`. An event among them is waited for, and an error is raised."""

    def __init__(self, *parts, **capabilities):
        super().__init__(**capabilities)
        self.parts = parts
        self.running = 0

    async def transcribe_parts(self, samples, options, ticket, *, translates, times_words):
        self.running += 1
        try:
            for part in self.parts:
                if isinstance(part, Exception):
                    raise part
                if isinstance(part, Recognition):
                    yield part
                while isinstance(part, threading.Event) and not part.is_set():  # noqa: ASYNC110
                    await asyncio.sleep(0.005)
        finally:
            self.running -= 1


class ScriptedConversation:
    rate_hz = INPUT_RATE_HZ
    is_duplex = True  # seeded text is left to it, and it ignores that

    def __init__(self, model, settings):
        self.settings = settings
        self.heard = []
        self.commits = []
        self.requests = []
        self.outputs_taken = 0
        self.is_closed = False
        self._model = model
        self._outputs = asyncio.Queue()
        self._replies = {}
        self._unscanned = silence(0)
        self._scanned = 0
        self._last_loud = None  # a sample position, while the user speaks
        self._unit_has_speech = self._question_is_open = False

    @property
    def samples(self):
        return np.concatenate([silence(0), *(heard.samples for heard in self.heard)])

    def configure(self, settings):
        if self.heard and settings.duplex != self.settings.duplex:
            raise Refused("session_already_started", "Duplex options are fixed once audio flows.")
        self.settings = settings

    def hear(self, heard):
        self.heard.append(heard)
        self._unscanned = np.concatenate([self._unscanned, heard.samples])
        while len(self._unscanned) >= _FRAME_SAMPLES:
            frame, self._unscanned = np.split(self._unscanned, [_FRAME_SAMPLES])
            self._scanned += _FRAME_SAMPLES
            self._scan(bool(np.abs(frame).max() > 0.1))

    def discard(self, before_sample):
        pass

    def commit(self, item_id, start_sample, end_sample):
        self.add_clip(item_id, self.samples[start_sample:end_sample])

    def add_clip(self, item_id, samples):
        self.commits.append(samples)
        text = TRANSCRIPT if np.abs(samples).max(initial=0) > 0.1 else ""
        self._outputs.put_nowait(outputs.Transcript(item_id, text))

    def flush(self):
        self._last_loud = None

    clear = flush

    def tell(self, item):
        pass

    def respond(self, request):
        self.requests.append(request)
        self._replies[request.response_id] = asyncio.create_task(self._reply(request))

    def cancel(self, response_id):
        if response_id in self._replies:
            self._replies.pop(response_id).cancel()

    def inject(self, output):
        """Make `next_output` return this, or raise it. Call it on the server's loop."""
        self._outputs.put_nowait(output)

    async def next_output(self):
        output = await self._outputs.get()
        self._outputs.task_done()
        self.outputs_taken += 1
        if isinstance(output, Exception):
            raise output
        return output

    async def close(self):
        for reply in self._replies.values():
            reply.cancel()
        await asyncio.gather(*self._replies.values(), return_exceptions=True)
        self.is_closed = True

    def _scan(self, is_loud):
        put = self._outputs.put_nowait
        self._unit_has_speech |= is_loud
        if self._scanned % INPUT_RATE_HZ == 0:
            put(outputs.Scanned(self._scanned))
            if self._model.capabilities.decides_to_listen:
                self._end_unit()
        if not (detection := self.settings.turn_detection):
            return
        if is_loud:
            if self._last_loud is None:
                start = self._scanned - _FRAME_SAMPLES - detection.prefix_padding_ms * 16
                put(outputs.SpeechBegan(max(start, 0), self._scanned))
            self._last_loud = self._scanned
        elif (
            self._last_loud
            and self._scanned - self._last_loud >= detection.silence_duration_ms * 16
        ):
            put(outputs.SpeechEnded(self._scanned))
            self._last_loud = None

    def _end_unit(self):
        """The first quiet unit after a loud one holds a whole reply."""
        put = self._outputs.put_nowait
        answers = self._question_is_open and not self._unit_has_speech
        speaks = answers and self.settings.duplex.model_decides
        self._question_is_open, self._unit_has_speech = self._unit_has_speech, False
        if speaks:
            response_id = new_id("resp")
            put(outputs.Started(response_id))
            put(outputs.Text(response_id, self._model.reply, OUTPUT_RATE_HZ))
            put(outputs.Audio(response_id, tone(1, OUTPUT_RATE_HZ)))
            put(outputs.Ended(response_id))
        index = self._scanned // INPUT_RATE_HZ - 1
        text = self._model.reply if speaks else ""
        put(outputs.UnitEnded(index, not speaks, text, speaks, self._model.unit_latency_s))

    async def _reply(self, request):
        model, settings, response_id = self._model, request.settings, request.response_id
        put = self._outputs.put_nowait
        has_result = any(isinstance(item, FunctionOutput) for item in request.items)
        if settings.tools and model.capabilities.calls_tools and not has_result:
            for delta in ('{"city": ', '"Oslo"}'):
                put(outputs.CallArguments(response_id, "call_1", settings.tools[0].name, delta))
            put(outputs.Ended(response_id))
            return
        first, *rest = model.reply.split(" ")
        words = [first, *(f" {word}" for word in rest)]
        said = words[: settings.max_output_tokens]
        audio = tone(5 if model.is_endless else 0.1, OUTPUT_RATE_HZ)
        for word in itertools.cycle(said) if model.is_endless else said:
            put(outputs.Text(response_id, word, len(audio)))
            if settings.speaks:
                put(outputs.Audio(response_id, audio))
            await self._outputs.join()
        while not model.may_finish.is_set():  # noqa: ASYNC110 (another thread sets it)
            await asyncio.sleep(0.01)
        ending = outputs.Ending.COMPLETED if said == words else outputs.Ending.MAX_OUTPUT_TOKENS
        put(outputs.Ended(response_id, ending, None, len(request.items), len(said)))
