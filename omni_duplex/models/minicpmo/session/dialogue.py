"""One session's units, as straight-line logic: hear a second, decide, and speak."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from omni_duplex.core.pcm import Samples, silence
from omni_duplex.core.priority import Ticket
from omni_duplex.core.settings import Instructions, Settings
from omni_duplex.core.turns import Kind, Opening, Phase, TurnPolicy
from omni_duplex.engine.decoder_stage import Embedded, ExtendResult, Token, embedded
from omni_duplex.engine.sampling import fresh_seed, noise_key
from omni_duplex.models.minicpmo.memory.flow_cache import CHUNK_CODES
from omni_duplex.models.minicpmo.options import SessionOptions
from omni_duplex.models.minicpmo.session import prompt
from omni_duplex.models.minicpmo.session.context import Context
from omni_duplex.models.minicpmo.session.script import ScriptedSampler, encode_history
from omni_duplex.models.minicpmo.session.speech_stream import SpeechOptions, SpeechStream
from omni_duplex.models.minicpmo.stages import thinker
from omni_duplex.models.minicpmo.stages.audio_encoder import AudioStream
from omni_duplex.models.minicpmo.stages.code2wav import CODE_SAMPLES
from omni_duplex.models.minicpmo.stages.images import Tile
from omni_duplex.models.minicpmo.stages.shared import SessionSlot, Stages
from omni_duplex.models.minicpmo.stages.talker import TalkerInput
from omni_duplex.models.minicpmo.stages.voices import VoicePrompt
from omni_duplex.runtime.frame_loop import FrameOutput
from omni_duplex.runtime.frame_queue import Frame

MAX_UNIT_CHARACTERS = 28  # more than a second of speech can say
_TERMINATORS = Kind.LISTEN, Kind.END_UNIT
_CLOSING_TOKENS = 3  # at most: the turn's end, a terminator and the unit's end


@dataclass
class Outcome(FrameOutput):
    words: list[TalkerInput] = field(default_factory=list)  # all but the first and the terminator


class Dialogue:
    """Call one coroutine at a time; `interrupt` may come at any moment."""

    def __init__(self, stages: Stages, slot: SessionSlot, settings: Settings) -> None:
        self.policy = TurnPolicy(settings.duplex, settings.opening)
        self.unit_index = 0
        self.history: deque[int] = deque(maxlen=thinker.REPETITION_WINDOW)
        self.audio = AudioStream(stages.audio, slot.audio, slot.prefetch_audio)
        marker = stages.tokens.encode(prompt.MEMORY_MARKER)
        self.context = Context(
            stages.scheduler, stages.thinker, slot.thinker, stages.max_context, marker
        )
        self._stages = stages
        self._session_voice = slot.voice
        self._tokens = stages.tokens
        self._options = SessionOptions.of(settings)
        self._max_unit_tokens = self._options.max_new_speak_tokens_per_chunk
        self._scripted: ScriptedSampler | None = None
        if script := self._options.script:
            self._scripted = ScriptedSampler(script, stages.tokens, self._max_unit_tokens)
        self._unit_room = 0  # the tokens that the last unit could have taken
        self._owes_history = bool(script and script.history_units)
        self._opening = settings.opening
        self._seed = fresh_seed(None)
        self._prompted: tuple[Instructions | None, str | None] | None = None
        self._voice: VoicePrompt
        self._speech: SpeechStream | None = None
        self._is_interrupted = False
        self._ticket: Ticket  # of the unit under way

    async def prepare(self, settings: Settings, ticket: Ticket) -> None:
        """Do ahead of the first unit what would otherwise delay it."""
        await self._follow(settings, ticket)
        if self._owes_history:
            self._owes_history = False
            await self._add_history(ticket)
        await self.context.make_room(0, ticket)
        await self.context.feed(ticket)
        if settings.speaks:
            rehearsal = SpeechStream(self._stages.speech, SpeechOptions(self._voice))
            try:
                rehearsal.stop_waiting()
                await rehearsal.begin(ticket)
            finally:
                rehearsal.close()

    async def add_message(self, role: str, text: str, settings: Settings, ticket: Ticket) -> None:
        await self._follow(settings, ticket)
        tokens = prompt.message(self._tokens, role, text)
        await self.context.make_room(len(tokens), ticket)
        self.context.tokens += tokens
        self.context.close_segment()
        if role == "user":
            self.policy.note_text()

    def interrupt(self) -> None:
        """Stop speaking. A unit under way ends early, and the next one closes the turn."""
        self._is_interrupted = True
        self.policy.withdraw()
        if self._speech:
            self._speech.stop_waiting()

    @property
    def is_interrupted(self) -> bool:
        return self._is_interrupted

    def end_speech(self) -> None:
        """Give back the turn's memory. Not while a unit is under way."""
        if self._speech:
            self._speech.close()
            self._speech = None

    async def run_unit(
        self,
        unit: Frame,
        settings: Settings,
        token_budget: int | None,
        ticket: Ticket,
        images: Sequence[Sequence[Tile]] = (),
    ) -> Outcome:
        """If this raises, the unit is forgotten and the next one rebuilds the cache.

        After a unit that ends the turn, call `finish_turn`.
        """
        self._ticket = ticket
        try:
            await self._follow(settings, ticket)
            outcome = await self._think(unit, images, settings, token_budget)
            if not outcome.is_listen and settings.speaks:
                outcome.samples = await self._speak(outcome, settings)
        except Exception:
            self.context.drop_open_segment()
            self.context.forget_cache()
            self.interrupt()
            raise
        finally:
            self.unit_index += 1
        if outcome.is_listen:
            self.end_speech()
        return outcome

    async def finish_turn(self, ticket: Ticket) -> Samples:
        """The rest of the turn's audio."""
        try:
            if self._speech is None or self._is_interrupted:
                return silence(0)
            return await self._speech.sound_rest(ticket)
        finally:
            self.end_speech()

    async def slide_window(self, ticket: Ticket) -> None:
        """After a unit's output. Room is made for another like it, so that none waits for that."""
        await self.context.apply(self._options, ticket)
        await self.context.make_room(self._unit_room, ticket)

    async def _follow(self, settings: Settings, ticket: Ticket) -> None:
        """New instructions or a new voice replace the prompt, and the units are read again."""
        clip = self._stages.voices.clip_in_prompt(settings)
        wanted = settings.instructions, clip.digest if clip else None
        if wanted != self._prompted:
            self._voice = await self._stages.voices.get(clip, ticket)
            self._session_voice.voice_digest = self._voice.digest
            reference = self._voice.reference if clip else ()
            self.context.set_prompt(
                prompt.duplex_prompt(self._tokens, settings.instructions, reference, self._opening)
            )
            self._prompted = wanted

    async def _think(
        self,
        unit: Frame,
        images: Sequence[Sequence[Tile]],
        settings: Settings,
        token_budget: int | None,
    ) -> Outcome:
        tokens, context = self._tokens, self.context
        heard = await self._perceive(unit.samples, images)
        if not unit.is_scanned:  # its round must not wait for it
            await unit.has_speech()
            self._ticket = self._ticket.renewed()
        scripted = self._scripted.proposals(self.unit_index) if self._scripted else None
        must_stop = self._is_interrupted or scripted == [tokens.listen]
        must_close = must_stop and self.policy.phase is Phase.SPEAKING
        self._is_interrupted = False
        opening = self.policy.begin_unit(
            has_speech=unit.is_speech,
            has_frame=bool(images),
            force_listen=unit.force_listen or must_close,
        )
        await self._open_unit(heard, self._ticket)

        outcome = Outcome()
        if must_close or (opening is Opening.LISTEN and not scripted):
            if self.policy.phase is Phase.SPEAKING:
                self._commit(tokens.turn_eos)
            self._commit(tokens.listen)
            await context.feed(self._ticket)
        else:
            outcome = await self._generate(opening, settings, token_budget, scripted)
        context.tokens.append(tokens.unit_end)
        said = [word.table_row for word in outcome.words]
        context.close_segment([token for token in said if token not in tokens.special])
        outcome.text, outcome.tokens = tokens.decode(said), len(said)
        return outcome

    async def _open_unit(self, heard: Sequence[Token], ticket: Ticket) -> None:
        self._unit_room = len(heard) + self._max_unit_tokens + _CLOSING_TOKENS
        await self.context.make_room(self._unit_room, ticket)
        self.context.tokens += heard

    async def _perceive(self, samples: Samples, images: Sequence[Sequence[Tile]]) -> list[Token]:
        stages, control = self._stages, self._tokens.id
        heard: list[Token] = [self._tokens.unit]
        audio = await self.audio.encode(stages.scheduler, samples, self._ticket)
        for tiles in images:
            seen = (stages.scheduler.submit(stages.vision, tile, self._ticket) for tile in tiles)
            for index, rows in enumerate(await asyncio.gather(*seen)):
                tag = "slice" if index else "image"
                heard += [control(f"<{tag}>"), *embedded(rows), control(f"</{tag}>")]
        return heard + embedded(audio)

    async def _generate(
        self,
        opening: Opening,
        settings: Settings,
        token_budget: int | None,
        scripted: Sequence[int] | None,
    ) -> Outcome:
        """Sample up to the terminator, which is committed but left for the next unit to feed."""
        tokens, outcome = self._tokens, Outcome(is_listen=self.policy.phase is Phase.LISTENING)
        said: list[int] = []  # this unit's tokens so far
        if opening is Opening.START and not scripted:
            said.append(self._commit(tokens.speak))
        proposals: list[int] = []
        while True:
            is_open = self.policy.phase is Phase.SPEAKING
            is_spent = token_budget is not None and max(len(said), is_open) > token_budget
            is_full = len(said) >= self._max_unit_tokens - 1
            if len(proposals) == 2 and said == [tokens.speak]:
                self.context.confirm_guess()
                del proposals[0]
            else:
                samples = not (is_spent or is_full)
                result = await self._propose(settings, tuple(said), scripted, samples=samples)
                proposals = list(result.proposals)
                if len(said) > 1:
                    outcome.words.append(
                        TalkerInput(said[-1], Embedded(result.hidden, len(result.hidden) - 1))
                    )

            drawn = None
            if is_spent and is_open:
                token, outcome.is_cut_short = tokens.turn_eos, True
            elif is_spent or is_full or self._is_interrupted:
                token = tokens.chunk_eos
            else:
                proposal = scripted[len(said)] if scripted else proposals[0]
                token, drawn = self._accept(proposal, said)
            self._commit(token, drawn)
            if tokens.kind(token) in _TERMINATORS:
                outcome.is_listen &= not said
                outcome.ends_turn = said[-1:] == [tokens.turn_eos]
                return outcome
            said.append(token)

    async def _propose(
        self,
        settings: Settings,
        said: Sequence[int],
        scripted: Sequence[int] | None,
        *,
        samples: bool,
    ) -> ExtendResult:
        """Feed what is committed, and propose the token after those that the unit has `said`.

        A speaking unit nearly always begins with `speak`. So that is fed as a guess along with
        the audio, and the token after it proposed as well, which saves a pass over the weights.
        """
        tokens, scale = self._tokens, self._options.listen_prob_scale
        guess = tokens.speak if samples and not said else None
        histories: list[Sequence[int]] = [self.history] if samples else []
        if guess is not None:
            histories.append([*self.history, guess][-thinker.REPETITION_WINDOW :])
        seed = self._seed_of(settings)
        steps = [
            thinker.next_step(
                tokens, settings.sampling, history, scale, noise_key(seed, self.unit_index, at)
            )
            for at, history in enumerate(histories, len(said))
        ]
        foresee = partial(self._foresee, said, scripted)
        result = await self.context.feed(self._ticket, *steps, guess=guess, foresee=foresee)
        assert result is not None
        return result

    def _foresee(
        self, said: Sequence[int], scripted: Sequence[int] | None, proposals: Sequence[int]
    ) -> list[int]:
        """What `_generate` is likely to commit. It changes nothing, and a miss costs one pass."""
        likely = list(said)
        for proposal in proposals:
            token, _ = self._accept(scripted[len(likely)] if scripted else proposal, likely)
            if self._tokens.kind(token) in _TERMINATORS:
                return []
            likely.append(token)
            if token != self._tokens.speak:
                break
        return likely[len(said) :]

    def _accept(self, proposal: int, said: Sequence[int]) -> tuple[int, int | None]:
        """The token that a proposal becomes, and what the repetition history is to remember."""
        tokens = self._tokens
        kind = tokens.kind(proposal)
        if proposal == tokens.chunk_eos:  # only the first draw gives this, and it has no history
            return proposal, None
        if self.policy.admit(kind) is not kind:
            return tokens.tts_bos, proposal
        is_text = bool(said) and kind is Kind.CONTENT
        if is_text and len(tokens.decode([*said[1:], proposal])) >= MAX_UNIT_CHARACTERS:
            return tokens.chunk_eos, None
        return proposal, proposal

    def _commit(self, token: int, drawn: int | None = None) -> int:
        """The only way that a generated token changes the session."""
        self.policy.commit(self._tokens.kind(token))
        self.context.tokens.append(token)
        if drawn is not None:
            self.history.append(drawn)
        return token

    async def _speak(self, outcome: Outcome, settings: Settings) -> Samples:
        if self._is_interrupted:
            return silence(0)
        is_first = self._speech is None
        if self._speech is None:
            seed = noise_key(self._seed_of(settings), self.unit_index)
            temperature = settings.sampling.talker_temperature
            speech_options = SpeechOptions(self._voice, settings.voice.speed, temperature, seed)
            self._speech = SpeechStream(self._stages.speech, speech_options)
            if not await self._speech.begin(self._ticket):
                return silence(0)
        script = self._options.script
        scripted_codes = script.unit(self.unit_index).codes if script else None
        goes_on = is_first and not outcome.ends_turn
        codes = await self._speech.speak_unit(
            outcome.words,
            self._ticket,
            may_end=is_first or outcome.ends_turn,
            scripted_codes=scripted_codes,
            is_early=goes_on and self._starts_early(settings),
        )
        if self.is_interrupted:
            return silence(0)
        samples = await self._speech.sound(codes, self._ticket)
        if self._speech.has_more_codes:
            outcome.rest = partial(self._speak_on, self._speech, scripted_codes)
            outcome.rest_samples = (CHUNK_CODES - len(codes)) * CODE_SAMPLES
        elif goes_on:
            outcome.short_by_samples = (CHUNK_CODES - self._speech.sounded_codes) * CODE_SAMPLES
        if outcome.ends_turn and not len(samples):
            samples = await self._speech.sound_rest(self._ticket)
            self.end_speech()
        return samples

    def _starts_early(self, settings: Settings) -> bool:
        """Beside other turns it would cost them all another pass of the Talker and the flow."""
        if self._options.early_audio is not None:
            return self._options.early_audio
        is_alone = self._stages.speech.memory.turn_count == 1
        return is_alone and settings.sampling.seed is None

    async def _speak_on(self, speech: SpeechStream, scripted_codes: int | None) -> FrameOutput:
        codes = await speech.speak_on(self._ticket, scripted_codes)
        if self.is_interrupted:
            return FrameOutput()
        samples = await speech.sound(codes, self._ticket)
        missing = (CHUNK_CODES - speech.sounded_codes) * CODE_SAMPLES
        return FrameOutput(is_listen=False, samples=samples, short_by_samples=missing)

    def _seed_of(self, settings: Settings) -> int:
        return self._seed if settings.sampling.seed is None else settings.sampling.seed

    async def _add_history(self, ticket: Ticket) -> None:
        """Pass the script's earlier units through the window. The next feed caches what is left."""
        assert self._scripted is not None
        tokens, count = self._tokens, self._scripted.script.history_units
        audio = await encode_history(self._stages, self.audio, count, ticket)
        for index in range(-count, 0):
            said = self._scripted.proposals(index)
            await self._open_unit([tokens.unit, *audio[index % len(audio)]], ticket)
            self.context.tokens += [*said, tokens.unit_end]
            self.context.close_segment([token for token in said if token not in tokens.special])
            self.history.extend(token for token in said if token != tokens.chunk_eos)
            await self.slide_window(ticket)
