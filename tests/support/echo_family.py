"""A whole duplex family, with 80 ms frames at 24 kHz: it plays back what it last heard.

It imports nothing of the tests, so it can be installed as a package of its own.
"""

from collections import deque
from pathlib import Path

import numpy as np
from pydantic import Field

from omni_duplex.core.errors import Exhausted
from omni_duplex.core.model import Capabilities, Facets
from omni_duplex.core.schema import Schema
from omni_duplex.engine.scheduler import Stage
from omni_duplex.models.family import Family, LoadOptions
from omni_duplex.runtime.frame_loop import DuplexConversation, FrameOutput
from omni_duplex.runtime.input_pipeline import InputConfig

RATE_HZ, FRAME_S = 24_000, 0.08
PAUSE_FRAMES = 6  # after speech: the user has stopped
BEEP = np.sin(np.arange(round(FRAME_S * RATE_HZ), dtype=np.float32) * np.pi / 24) / 4


class EchoLoadOptions(LoadOptions):
    gain: float = Field(default=1.0, gt=0, le=1)


class EchoSessionOptions(Schema):
    echo_frames: int = Field(default=50, ge=1, le=500)  # how much it remembers


class GainStage(Stage):
    name = "gain"

    def __init__(self, platform, gain, max_rows):
        self.platform, self.gain, self.max_rows = platform, gain, max_rows

    def run(self, items):
        batch = self.platform.upload(np.stack(items))  # [rows, samples]
        return list((batch * self.gain).cpu().numpy())


class EchoConversation(DuplexConversation):
    frame_s = FRAME_S
    silence_lead_s = FRAME_S

    def __init__(self, model, settings):
        super().__init__(model.input_config, settings)
        self._model = model
        self._heard, self._to_say = deque(), deque()
        self._quiet_frames = None  # since speech that has not been answered

    async def step(self, frame, settings, token_budget, ticket):
        samples = await self._model.scheduler.submit(self._model.stage, frame.samples, ticket)
        if frame.force_listen:
            self.interrupt()
        if not self._to_say:
            self._heard.append(samples)
            while len(self._heard) > (settings.model_options or EchoSessionOptions()).echo_frames:
                self._heard.popleft()
            if settings.duplex.model_decides and await self._user_has_stopped(frame):
                self.request_start()
            return FrameOutput()
        said = self._to_say.popleft()
        is_cut_short = bool(self._to_say) and token_budget is not None and token_budget <= 1
        if is_cut_short:
            self.interrupt()
        return FrameOutput(False, not self._to_say, is_cut_short, samples=said, tokens=1)

    def request_start(self):
        self._to_say, self._heard = self._heard or deque([BEEP]), deque()
        self._quiet_frames = None

    def interrupt(self):
        self._to_say.clear()

    def admit_messages(self, messages):
        return ()  # it takes them, and has nothing to read in them

    async def close(self):
        self._model.sessions.discard(self)
        await super().close()

    async def _user_has_stopped(self, frame):
        if await frame.has_speech():
            self._quiet_frames = 0
        elif self._quiet_frames is not None:
            self._quiet_frames += 1
        return self._quiet_frames == PAUSE_FRAMES


class Echo:
    capabilities = Capabilities(decides_to_listen=True)
    rate_hz, frame_s = RATE_HZ, FRAME_S
    session_options = EchoSessionOptions
    conversation = EchoConversation

    def __init__(self, options, resources):
        self.max_sessions = options.max_sessions or 32
        self.sessions = set()
        self.scheduler = resources.scheduler
        gain = EchoLoadOptions.of(options).gain
        self.stage = GainStage(self.scheduler.platform, gain, self.max_sessions)
        self.input_config = InputConfig(RATE_HZ, resources.detector, options.max_pending_input_s)
        resources.cache_gauges.append(lambda: {"echo": len(self.sessions) / self.max_sessions})

    async def open(self, settings):
        if len(self.sessions) >= self.max_sessions:
            raise Exhausted(f"All {self.max_sessions} sessions are in use.")
        opened = self.conversation(self, settings)
        self.sessions.add(opened)
        await opened.start()
        return opened


class EchoFamily(Family):
    load_options = EchoLoadOptions
    session_options = EchoSessionOptions

    def matches_name(self, model):
        return model == "echo"

    def fetch(self, options):
        return Path(__file__).parent  # it has no weights

    def load(self, options, resources, only):
        return Facets(conversations=Echo(options, resources))
