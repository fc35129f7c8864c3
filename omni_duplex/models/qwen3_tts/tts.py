"""The text-to-speech facet: one request, from its text to chunks of audio."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial
from itertools import count

import torch

from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Capabilities, SpeechChunk, SpeechRequest
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, silence
from omni_duplex.core.priority import Ticket
from omni_duplex.core.settings import Voice
from omni_duplex.models.qwen3_tts.config import Config
from omni_duplex.models.qwen3_tts.options import SpeechOptions
from omni_duplex.models.qwen3_tts.pacing import Pacing
from omni_duplex.models.qwen3_tts.passages import Passage, passages_and_pauses
from omni_duplex.models.qwen3_tts.prompt import Conditioning, encode_header, find_language
from omni_duplex.models.qwen3_tts.reader import Reader, Stages
from omni_duplex.models.qwen3_tts.stages.cloning import ClonedVoice
from omni_duplex.models.qwen3_tts.text_feed import TextFeed
from omni_duplex.models.qwen3_tts.tokens import Encode
from omni_duplex.models.voice_catalog import DEFAULT_ALIAS, VoiceCatalog

_SHORT_CHARACTERS = 300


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
        text, more = request.text.text, request.more_text
        feed = TextFeed(text, more, self.encode) if more else None
        cloned = await self._clone(request.voice, options, pacing.ticket)
        given = self._condition(request.voice, options, cloned)
        reader, indexes = Reader(self.config, self.stages, request, given, pacing, feed), count()
        async with aclosing(feed.passages() if feed else self._parts(text)) as parts:
            async for part in parts:
                if not isinstance(part, Passage):
                    pacing.record(0, part)
                    yield SpeechChunk(silence(int(part * OUTPUT_RATE_HZ)))
                    continue
                async with aclosing(reader.read(part, next(indexes), cloned.codec_state)) as pieces:
                    async for samples in pieces:
                        if len(samples):
                            yield SpeechChunk(samples)

    async def _parts(self, text: str) -> AsyncGenerator[Passage | float, None]:
        cut = partial(passages_and_pauses, text, self.encode)
        # Two changes of thread would take longer than a short text does.
        if not (parts := cut() if len(text) <= _SHORT_CHARACTERS else await asyncio.to_thread(cut)):
            raise Refused("invalid_value", "There is nothing to speak in the text.", "input")
        for part in parts:
            yield part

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
        is_whole = False if options.stream_text else options.non_streaming_mode
        return Conditioning(
            header_ids=encode_header(model, self.encode, options.instructions.strip()),
            language=find_language(model, voice.language),
            speaker=name if model.talker_config.spk_id else None,
            x_vector=cloned.x_vector,
            reference_ids=self.encode(options.ref_text.strip()) if cloned.frames else (),
            reference_frames=cloned.frames,
            is_text_whole=model.tts_model_type != "base" if is_whole is None else is_whole,
        )
