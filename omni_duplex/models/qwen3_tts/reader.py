"""One request's passages, each from its tokens through frames to chunks of samples."""

import sys
from collections.abc import AsyncGenerator
from functools import partial
from typing import NamedTuple

import numpy as np

from omni_duplex.audio.tempo import Tempo
from omni_duplex.core.errors import Refused, SpeechCutShort
from omni_duplex.core.model import SpeechRequest
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples
from omni_duplex.engine.sampling import fresh_seed
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.qwen3_tts.config import Config
from omni_duplex.models.qwen3_tts.options import SpeechOptions
from omni_duplex.models.qwen3_tts.pacing import Pacing
from omni_duplex.models.qwen3_tts.passages import Passage
from omni_duplex.models.qwen3_tts.prompt import Conditioning, Frame, build_prompt, next_input
from omni_duplex.models.qwen3_tts.sampling import choose_sampling
from omni_duplex.models.qwen3_tts.slots import Slots
from omni_duplex.models.qwen3_tts.stages.cloning import Cloning
from omni_duplex.models.qwen3_tts.stages.codec import CodecRequest, CodecStage, CodecState
from omni_duplex.models.qwen3_tts.stages.talker import MAX_CONTEXT, TalkerRequest, TalkerStage
from omni_duplex.models.qwen3_tts.text_feed import TextFeed


class Stages(NamedTuple):
    scheduler: Scheduler
    slots: Slots
    talker: TalkerStage
    codec: CodecStage
    cloning: Cloning | None  # of a Base model


class Reader:
    def __init__(
        self,
        config: Config,
        stages: Stages,
        request: SpeechRequest,
        given: Conditioning,
        pacing: Pacing,
        feed: TextFeed | None,  # completes the passages that are still open
    ) -> None:
        self._config = config
        self._stages = stages
        self._given = given
        self._pacing = pacing
        self._feed = feed
        options, sampling = SpeechOptions.of(request), request.sampling
        self._scripted_frames = options.script.frames if options.script else None
        self._sampling_of_passage = partial(
            choose_sampling,
            *(config.generation, options, sampling.talker_temperature, fresh_seed(sampling.seed)),
        )
        self._tempo = Tempo(request.voice.speed, OUTPUT_RATE_HZ)
        # `max_new_tokens` counts draws of a first code, and the last of them is not a frame.
        self._frames_left = request.max_new_tokens - 1 if request.max_new_tokens else sys.maxsize

    async def read(
        self, passage: Passage, index: int, state: CodecState | None
    ) -> AsyncGenerator[Samples, None]:
        """`state` is the codec's behind the reference frames."""
        model, stages, given, pacing = self._config.model, self._stages, self._given, self._pacing
        await self._wait_for(passage, given.fed_tokens(0))
        inputs = build_prompt(model, given, passage.ids)
        if (tokens := len(inputs) + self._budget_frames(passage)) > MAX_CONTEXT:
            param = "ref_text" if given.reference_frames else "instructions"
            raise Refused("invalid_value", f"{param} leaves no room for the speech.", param)

        sampling, end_code = (
            self._sampling_of_passage(index),
            model.talker_config.codec_eos_token_id,
        )
        async with stages.slots.hold(tokens, pacing.ticket.priority) as slot:
            chunk: list[Frame] = []
            position, cached_len, frame_count = len(given.reference_frames), 0, 0
            while True:
                # To end before the text has all been fed would drop the rest of it.
                min_frames = max(sampling.min_frames, given.frames_to_feed(len(passage.ids)))
                settings = sampling._replace(min_frames=min_frames)
                request = TalkerRequest(slot, cached_len, inputs, frame_count, settings)
                frame = await stages.talker.draw_frame(stages.scheduler, request, pacing.ticket)
                has_ended = frame[0] == end_code or frame_count == self._scripted_frames
                if has_ended or frame_count >= self._budget_frames(passage):
                    break
                chunk.append(frame)
                frame_count += 1
                needed = given.fed_tokens(frame_count)
                if pacing.ends_chunk(len(chunk)) or not self._has_now(passage, needed):
                    yield await self._sound(CodecRequest(slot.number, position, chunk, state))
                    chunk, position, state = [], position + len(chunk), None
                await self._wait_for(passage, needed)
                cached_len += len(inputs)
                inputs = [next_input(model, given, passage.ids, frame, frame_count)]
            last = await self._sound(CodecRequest(slot.number, position, chunk, state), last=True)
        yield last
        self._frames_left -= frame_count
        if not has_ended:
            raise SpeechCutShort("The speech reached its length budget before the model ended it.")

    def _budget_frames(self, passage: Passage) -> int:
        return min(self._scripted_frames or passage.budget_frames, self._frames_left)

    def _has_now(self, passage: Passage, token_count: int) -> bool:
        return not self._feed or self._feed.take_until(partial(passage.has, token_count))

    async def _wait_for(self, passage: Passage, token_count: int) -> None:
        if self._feed:
            await self._feed.wait_until(partial(passage.has, token_count))

    async def _sound(self, request: CodecRequest, last: bool = False) -> Samples:
        stages = self._stages
        samples = await stages.codec.decode(stages.scheduler, request, self._pacing.ticket)
        # A change of speed blends windows, which can pass full scale by a rounding.
        samples = np.clip(self._tempo.process(samples, last), -1, 1)
        self._pacing.record(len(request.frames), len(samples) / OUTPUT_RATE_HZ)
        return samples
