"""The text-to-speech facet: one request, from its text to chunks of audio."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import NamedTuple

import numpy as np
import torch

from omni_duplex.audio.tempo import Tempo
from omni_duplex.core.errors import Refused, SpeechCutShort
from omni_duplex.core.model import Capabilities, SpeechChunk, SpeechRequest
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, Samples, silence
from omni_duplex.core.priority import Ticket
from omni_duplex.core.settings import Voice
from omni_duplex.engine.sampling import fresh_seed
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.qwen3_tts.config import Config
from omni_duplex.models.qwen3_tts.options import SpeechOptions
from omni_duplex.models.qwen3_tts.pacing import Pacing
from omni_duplex.models.qwen3_tts.passages import budget_frames, passages_and_pauses
from omni_duplex.models.qwen3_tts.prompt import Conditioning, Frame, build_prompt, find_language
from omni_duplex.models.qwen3_tts.sampling import choose_sampling
from omni_duplex.models.qwen3_tts.slots import Slots
from omni_duplex.models.qwen3_tts.stages.cloning import ClonedVoice, Cloning
from omni_duplex.models.qwen3_tts.stages.codec import CodecRequest, CodecStage
from omni_duplex.models.qwen3_tts.stages.talker import MAX_CONTEXT, TalkerStage
from omni_duplex.models.qwen3_tts.tokens import Encode
from omni_duplex.models.voice_catalog import DEFAULT_ALIAS, VoiceCatalog


class Stages(NamedTuple):
    scheduler: Scheduler
    slots: Slots
    talker: TalkerStage
    codec: CodecStage
    cloning: Cloning | None  # of a Base model


class Qwen3Tts:
    def __init__(
        self, config: Config, encode: Encode, stages: Stages, *, follows_scripts: bool
    ) -> None:
        self.config = config
        self.encode = encode
        self.stages = stages
        self.capabilities = Capabilities(
            clones_voices=stages.cloning is not None, follows_scripts=follows_scripts
        )
        speakers = config.model.talker_config.spk_id
        self.voices = tuple(speakers or [DEFAULT_ALIAS])
        # Every voice speaks every language. Clients name a speaker even to a model that has none.
        self.catalog = VoiceCatalog(dict.fromkeys(self.voices), takes_any_name=not speakers)

    def read_options(self, fields: Mapping[str, object], voice: Voice) -> SpeechOptions:
        options = SpeechOptions.model_validate(fields).filled_from(voice)
        options.check(voice, self.config.model)
        find_language(self.config.model, voice.language)
        if options.script and not self.capabilities.follows_scripts:
            message = "Only a model loaded with --load-format dummy follows a script."
            raise Refused("unsupported_parameter", message, "script")
        return options

    async def speak(
        self, request: SpeechRequest, ticket: Ticket
    ) -> AsyncGenerator[SpeechChunk, None]:
        options = SpeechOptions.of(request)
        pacing = Pacing(ticket, options.initial_codec_chunk_frames or 1)
        parts = await asyncio.to_thread(passages_and_pauses, request.text.text, self.encode)
        if not parts:
            raise Refused("invalid_value", "There is nothing to speak in the text.", "input")
        cloned = await self._clone(request.voice, options, pacing.ticket)
        reader = _Reader(self, request, self._condition(request.voice, options, cloned), pacing)
        for index, part in enumerate(parts):
            if not isinstance(part, list):
                pacing.record(0, part)
                yield SpeechChunk(silence(int(part * OUTPUT_RATE_HZ)))
                continue
            async with aclosing(reader.read(part, index, cloned)) as pieces:
                async for samples in pieces:
                    if len(samples):
                        yield SpeechChunk(samples)

    async def _clone(self, voice: Voice, options: SpeechOptions, ticket: Ticket) -> ClonedVoice:
        if self.stages.cloning and voice.reference:
            in_context = not options.x_vector_only_mode
            return await self.stages.cloning.voice(voice.reference, in_context, ticket)
        if options.speaker_embedding:
            return ClonedVoice(torch.tensor(options.speaker_embedding))
        return ClonedVoice()

    def _condition(self, voice: Voice, options: SpeechOptions, cloned: ClonedVoice) -> Conditioning:
        model = self.config.model
        if (name := voice.name or self.voices[0]) not in self.voices:
            raise self.catalog.refusal(name)
        is_whole = options.non_streaming_mode
        return Conditioning(
            language=find_language(model, voice.language),
            speaker=name if model.talker_config.spk_id else None,
            x_vector=cloned.x_vector,
            instructions=options.instructions.strip(),
            reference_text=options.ref_text.strip() if cloned.frames else "",
            reference_frames=cloned.frames,
            is_text_whole=model.tts_model_type != "base" if is_whole is None else is_whole,
        )


class _Reader:
    """What the passages of one request share."""

    def __init__(
        self, tts: Qwen3Tts, request: SpeechRequest, given: Conditioning, pacing: Pacing
    ) -> None:
        self._tts = tts
        self._request = request
        self._options = SpeechOptions.of(request)
        self._given = given
        self._pacing = pacing
        self._seed = fresh_seed(request.sampling.seed)
        self._tempo = Tempo(request.voice.speed, OUTPUT_RATE_HZ)
        # `max_new_tokens` counts draws of a first code, and the last of them is not a frame.
        self._frames_left = request.max_new_tokens - 1 if request.max_new_tokens else sys.maxsize

    async def read(
        self, text_ids: Sequence[int], index: int, cloned: ClonedVoice
    ) -> AsyncGenerator[Samples, None]:
        config, stages, pacing = self._tts.config, self._tts.stages, self._pacing
        script, temperature = self._options.script, self._request.sampling.talker_temperature
        prompt = build_prompt(config.model, self._tts.encode, self._given, text_ids)
        sampling = choose_sampling(config.generation, self._options, temperature, self._seed, index)
        budget = min(script.frames if script else budget_frames(len(text_ids)), self._frames_left)
        if (tokens := len(prompt.inputs) + budget) > MAX_CONTEXT:
            param = "ref_text" if cloned.frames else "instructions"
            raise Refused("invalid_value", f"{param} leaves no room for the speech.", param)

        end_code = config.model.talker_config.codec_eos_token_id
        async with stages.slots.hold(tokens, pacing.ticket.priority) as slot:
            chunk: list[Frame] = []
            position, state, frame_count = len(cloned.frames), cloned.codec_state, 0
            frames = stages.talker.draw_frames(
                stages.scheduler, slot, prompt, sampling, lambda: pacing.ticket
            )
            async with aclosing(frames):
                async for frame in frames:
                    has_ended = frame[0] == end_code or frame_count == (script and script.frames)
                    if has_ended or frame_count == budget:
                        break
                    chunk.append(frame)
                    frame_count += 1
                    if pacing.ends_chunk(len(chunk)):
                        yield await self._sound(CodecRequest(slot.number, position, chunk, state))
                        chunk, position, state = [], position + len(chunk), None
            last = await self._sound(CodecRequest(slot.number, position, chunk, state), last=True)
        yield last
        self._frames_left -= frame_count
        if not has_ended:
            raise SpeechCutShort("The speech reached its length budget before the model ended it.")

    async def _sound(self, request: CodecRequest, last: bool = False) -> Samples:
        stages = self._tts.stages
        samples = await stages.codec.decode(stages.scheduler, request, self._pacing.ticket)
        # A change of speed blends windows, which can pass full scale by a rounding.
        samples = np.clip(self._tempo.process(samples, last), -1, 1)
        self._pacing.record(len(request.frames), len(samples) / OUTPUT_RATE_HZ)
        return samples
