"""Moshi on the runtime's continuous conversation: settings to a prompt, and frames to steps."""

from typing import NamedTuple

from omni_duplex.core.errors import Refused
from omni_duplex.core.pcm import Samples
from omni_duplex.core.priority import Ticket
from omni_duplex.core.settings import ReferenceClip, Sampling, Settings
from omni_duplex.engine.sampling import SamplingStep, fresh_seed, noise_key
from omni_duplex.models.moshi import prompt
from omni_duplex.models.moshi.config import FRAME_S
from omni_duplex.models.moshi.dialogue import Dialogue
from omni_duplex.models.moshi.options import SessionOptions
from omni_duplex.models.moshi.prompt import Prompt
from omni_duplex.models.moshi.stages.frame import MAX_TOP_K, FrameSampling
from omni_duplex.models.moshi.stages.shared import Stages
from omni_duplex.models.moshi.voices import count_frames
from omni_duplex.runtime.continuous import ContinuousConversation, Said
from omni_duplex.runtime.input_pipeline import InputConfig

_TEXT_TEMPERATURE, _TEXT_TOP_K = 0.7, 25
_AUDIO_TEMPERATURE, _AUDIO_TOP_K = 0.8, 250
_MOST_CHARACTERS_PER_TOKEN = 16  # a longer role is refused without being tokenized


class _Persona(NamedTuple):
    voice: str | ReferenceClip
    role: str


class MoshiConversation(ContinuousConversation):
    frame_s = FRAME_S

    def __init__(self, stages: Stages, config: InputConfig, settings: Settings) -> None:
        super().__init__(config, settings)
        self._stages = stages
        self._fresh_seed = fresh_seed(None)
        self._check(settings)
        self._sampling = self._sampling_of(settings.sampling)
        self._dialogue: Dialogue | None = None
        self._starts_anew = False
        self._slot = stages.take_slot()
        self._holds_slot = True

    @property
    def max_lag_s(self) -> float:
        return SessionOptions.of(self.settings).max_lag_s

    def count_context_tokens(self) -> int:
        return min(self._dialogue.position, self._stages.context) if self._dialogue else 0

    def configure(self, settings: Settings) -> None:
        self._check(settings)
        old, new = self._persona_of(self.settings), self._persona_of(settings)
        # A stock client's first update may come behind its first audio, as it does over WebRTC.
        is_fixed = self.has_responded or (self.has_input and self.settings.duplex.is_continuous)
        if is_fixed and old and new and old.voice != new.voice:
            message = "The voice cannot change once the model has begun. Open another session."
            raise Refused("voice_update_unsupported", message, "session.voice")
        if is_fixed and old != new:
            message = "The role cannot change once the model has begun. Open another session."
            raise Refused("persona_update_unsupported", message, "session.instructions")
        before = self._sampling, SessionOptions.of(self.settings).history_frames
        super().configure(settings)
        self._sampling = self._sampling_of(settings.sampling)
        starts_otherwise = before != (self._sampling, SessionOptions.of(settings).history_frames)
        self._starts_anew |= old != new or (starts_otherwise and not self.has_input)

    async def prepare(self, ticket: Ticket) -> None:
        await self._begun_dialogue(ticket)

    async def exchange(self, samples: Samples, ticket: Ticket) -> Said:
        dialogue = await self._begun_dialogue(ticket)
        return await dialogue.exchange(samples, self._sampling, ticket)

    async def close(self) -> None:
        if self._holds_slot:
            self._holds_slot = False
            self.tasks.cancel()  # which drops their waiting items, so the pages can go at once
            self._stages.release_slot(self._slot)
        await super().close()

    async def _begun_dialogue(self, ticket: Ticket) -> Dialogue:
        """One that has run the prompt of the present settings."""
        if self._starts_anew or not self._dialogue:
            self._starts_anew, self._dialogue = False, None
            history_frames = SessionOptions.of(self.settings).history_frames
            dialogue = Dialogue(self._stages, self._slot, await self._prompt(ticket))
            await dialogue.begin(self._sampling, history_frames, ticket)
            self._dialogue = dialogue
        return self._dialogue

    async def _prompt(self, ticket: Ticket) -> Prompt:
        stages = self._stages
        if not (persona := self._persona_of(self.settings)):
            return prompt.placeholder(stages.config)
        if isinstance(persona.voice, str):
            voice = stages.voices[persona.voice]
        else:
            voice = await stages.clone_voice(persona.voice, self._slot, ticket)
        return prompt.with_role(stages.config, voice, stages.tokenizer.encode(persona.role))

    def _persona_of(self, settings: Settings) -> _Persona | None:
        if not self._stages.config.takes_prompt:
            return None
        voice = settings.voice.reference or settings.voice.name or next(iter(self._stages.voices))
        role = settings.instructions.text if settings.instructions else prompt.DEFAULT_ROLE
        return _Persona(voice, prompt.tagged(role))

    def _sampling_of(self, asked: Sampling) -> FrameSampling:
        text = SamplingStep(
            _TEXT_TEMPERATURE if asked.temperature is None else asked.temperature,
            _TEXT_TOP_K if asked.top_k is None else asked.top_k,
            asked.top_p or 1,
        )
        temperature = asked.talker_temperature
        audio = SamplingStep(
            _AUDIO_TEMPERATURE if temperature is None else temperature, _AUDIO_TOP_K
        )
        seed = self._fresh_seed if asked.seed is None else asked.seed
        return FrameSampling(text, audio, noise_key(seed))

    def _check(self, settings: Settings) -> None:
        if (settings.sampling.top_k or 0) > MAX_TOP_K:
            raise Refused("invalid_value", f"This model's top_k is at most {MAX_TOP_K}.", "top_k")
        if not (persona := self._persona_of(settings)):
            return
        stages, (voice, role) = self._stages, persona
        if isinstance(voice, ReferenceClip):
            voice_frames = count_frames(voice.samples_24k)
        else:
            voice_frames = stages.voices[voice].positions
        room = stages.context - voice_frames - 2 * prompt.PAUSE_FRAMES
        is_far_too_long = len(role) > room * _MOST_CHARACTERS_PER_TOKEN
        if is_far_too_long or len(stages.tokenizer.encode(role)) > room:
            raise Refused(
                "context_length_exceeded",
                f"Behind this voice, the context of {stages.context} has room for {max(room, 0)} "
                "tokens of instructions. The server's --max-context sets that.",
                "instructions",
            )
