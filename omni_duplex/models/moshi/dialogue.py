"""One session's ids: from its prompt on, each frame of the user's gives one of the agent's."""

import codecs

import numpy as np

from omni_duplex.core.pcm import Samples, silence
from omni_duplex.core.priority import Ticket
from omni_duplex.engine.cache.kv_cache import Ints
from omni_duplex.models.moshi.config import AGENT, CODES, FRAME_SAMPLES, TEXT, USER
from omni_duplex.models.moshi.prompt import Prompt, column_of
from omni_duplex.models.moshi.stages.frame import PENDING, FrameRequest, FrameResult, FrameSampling
from omni_duplex.models.moshi.stages.shared import Slot, Stages
from omni_duplex.models.moshi.window import Window
from omni_duplex.runtime.continuous import Said

_UNDELAYED = 2  # of the drawn ids: the text and the first code, which belong to the next frame


class Dialogue:
    def __init__(self, stages: Stages, slot: Slot, prompt: Prompt) -> None:
        self.position = prompt.positions - 1
        self._stages = stages
        self._slot = slot
        self._prompt = prompt
        self._window = Window(stages.pool, slot.pages, self.position)
        self._frame = prompt.frames[-1]  # the last whole one
        self._next_frame = np.full_like(self._frame, PENDING)
        self._heard_frames = self._said_frames = 0
        self._text = codecs.getincrementaldecoder("utf-8")("replace")

    async def begin(self, sampling: FrameSampling, history_frames: int, ticket: Ticket) -> None:
        """Run the prompt. Its last position draws, and needs nothing of the user."""
        await self._stages.prefill(self._prompt, self._slot, ticket)
        # PersonaPlex's audio goes on from its last given frame. Moshi's placeholder has none.
        has_audio = self._stages.config.takes_prompt
        codes = self._frame[AGENT] if has_audio else np.zeros(CODES, np.int32)
        column, samples = self._prompt.columns[-1], silence(FRAME_SAMPLES)
        await self._step(column, samples, codes, sampling, ticket.renewed())
        self.position += history_frames
        self._heard_frames, self._said_frames = history_frames, history_frames + has_audio

    async def exchange(self, samples: Samples, sampling: FrameSampling, ticket: Ticket) -> Said:
        frame = self._next_frame.copy()
        result = await self._step(
            column_of(frame, self._frame), samples, frame[AGENT], sampling, ticket
        )
        frame[_UNDELAYED : AGENT.stop], frame[USER] = result.drawn[_UNDELAYED:], result.heard
        self._frame = frame
        self._heard_frames += 1
        self._said_frames += 1
        text = self._text.decode(self._stages.tokenizer.pieces[frame[TEXT]])
        is_padding = frame[TEXT] == self._stages.config.existing_text_padding_id
        return Said(result.samples, text, has_word=not is_padding)

    async def _step(
        self, column: Ints, samples: Samples, codes: Ints, sampling: FrameSampling, ticket: Ticket
    ) -> FrameResult:
        request = FrameRequest(
            *(self._slot.number, self._window, self.position, column, sampling),
            *(samples, self._heard_frames, codes, self._said_frames),
        )
        result = await self._stages.scheduler.submit(self._stages.frame, request, ticket)
        self._next_frame[:_UNDELAYED] = result.drawn[:_UNDELAYED]
        self.position += 1
        return result
