"""A session's configuration: read from a client's JSON, and turned into core's Settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from omni_duplex.core import settings as core
from omni_duplex.core.errors import Refused
from omni_duplex.core.items import MAX_CHARACTERS, new_id
from omni_duplex.core.model import Capabilities, Conversations
from omni_duplex.core.pcm import OUTPUT_RATE_HZ
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.schema import Schema
from omni_duplex.entrypoints.api_keys import Caller
from omni_duplex.entrypoints.errors import invalid_field
from omni_duplex.entrypoints.realtime.protocol.audio import WireFormat
from omni_duplex.entrypoints.realtime.protocol.dialect import (
    FOREIGN,
    READ,
    RESPONSE_OVERRIDES,
    Dialect,
    Places,
    in_extra_body,
)
from omni_duplex.entrypoints.realtime.protocol.ignored import unread_fields
from omni_duplex.entrypoints.realtime.protocol.options import (
    Detection,
    Format,
    InputTranscription,
    Options,
)
from omni_duplex.entrypoints.service import Service
from omni_duplex.models.voice_catalog import VoiceCatalog, catalog_of
from omni_duplex.runtime.decoding import decode_reference

_Schema = TypeVar("_Schema", bound=Schema)

_MAX_LEAD_S = 30  # speech made further ahead of the playout would mostly be thrown away
_NEVER_BOUND = {"type", "model", "input_format", "output_format"}  # they grant nothing
_LANGUAGE_UNSET = {"language": None, "languages": None}  # either replaces the other
_SILENCE_MS_BY_EAGERNESS = {"high": 300, "medium": 500, "auto": 500, "low": 1000}
_LONGEST_SILENCE_MS_BY_EAGERNESS = {"high": 1500, "medium": 2500, "auto": 2500, "low": 5000}


@dataclass(frozen=True)
class Config:
    """Immutable, so a refused update changes nothing."""

    service: Service
    dialect: Dialect
    options: Options
    model_options: Schema  # the family's own
    voice: core.Voice = field(default_factory=core.Voice)  # what `options` choose of the model's
    reference: core.ReferenceClip | None = None
    caller: Caller = field(default_factory=Caller)
    has_track: bool = False  # its audio travels apart from its events
    bound: Mapping[str, Any] = field(default_factory=dict)  # options that a client secret has set
    overruled: tuple[str, ...] = ()  # where the last change tried to set one of those
    unread: tuple[str, ...] = ()  # the fields of the last update that mean nothing here
    session_id: str = field(default_factory=lambda: new_id("sess"))

    @classmethod
    async def default(
        cls,
        service: Service,
        dialect: Dialect,
        model_name: str | None,
        caller: Caller | None = None,
        has_track: bool = False,
        transcribes_only: bool = False,
    ) -> "Config":
        """A client secret that was made for transcription decides that by itself."""
        bound = caller and caller.bound_session
        transcribes_only |= bool(bound and bound.get("type") == "transcription")
        options = Options(
            type="transcription" if transcribes_only else "realtime",
            model=(model_name or service.model.name)[:256],
            turn_detection=None if dialect is Dialect.DUPLEX else Detection(),
            transcription=InputTranscription()
            if dialect is Dialect.LIVE or transcribes_only
            else None,
        )
        config = cls(service, dialect, options, Schema(), has_track=has_track)
        config = replace(config, model_options=config.facet.session_options())
        return await config._bound_to(caller) if caller else config

    @property
    def transcribes_only(self) -> bool:
        return self.options.type == "transcription"

    @property
    def facet(self) -> Conversations:
        if not self.transcribes_only:
            return self.service.model.conversations
        if self.dialect in (Dialect.DUPLEX, Dialect.LIVE):
            message = f"There are no transcription sessions under {self.dialect.value}."
            raise Refused("invalid_value", message, "session.type")
        return self.service.model.transcription_sessions

    @property
    def is_paced(self) -> bool:
        """The server plays the audio out, so the client has no buffer to speak of."""
        return self.has_track or self.dialect is Dialect.LIVE

    @property
    def model_places(self) -> Places:
        return in_extra_body(*type(self.model_options).model_fields)

    @property
    def catalog(self) -> VoiceCatalog:
        return catalog_of(self.service.model.voiced_facet)

    @property
    def unmet_language(self) -> str | None:
        return self.catalog.unmet_language(self.voice, self.options.language)

    async def updated(self, session: Mapping[str, Any]) -> "Config":
        changes = self._find(session, "session")
        config = await self._changed(changes)
        if self.transcribes_only and not config.transcribes_only:
            message = "A transcription session cannot become a conversation. Open another."
            raise Refused("invalid_value", message, "session.type")
        if self.dialect is not Dialect.LIVE:  # whose own fields are read elsewhere
            places = {**self.model_places, **READ[self.dialect]}
            config = replace(config, unread=unread_fields(session, places))
        # Each update is answered with the whole session, so its parts' limits are not enough.
        size = len(config.options.model_dump_json(exclude={"ref_audio"}))
        if size > MAX_CHARACTERS:
            message = f"A session has at most {MAX_CHARACTERS} characters of settings, not {size}."
            raise Refused("invalid_value", message, "session")
        if "ref_audio" not in changes or "ref_audio" in self.bound:
            return config
        data_url, ticket = config.options.ref_audio, Ticket.issue(Priority.SESSION)
        return replace(
            config,
            options=config.options.model_copy(update={"ref_audio": None}),
            reference=await decode_reference(data_url, ticket) if data_url else None,
        )

    async def for_response(self, response: Mapping[str, Any]) -> "Config":
        found = self._find(response, "response").items()
        names = {*RESPONSE_OVERRIDES, *self.model_places}
        return await self._changed(
            {name: at for name, at in found if name in names and at[1] is not None}
        )

    @cached_property
    def input_format(self) -> WireFormat:
        chosen = self.options.input_format
        model_hz = self.facet.rate_hz
        default_hz = model_hz if self.dialect is Dialect.DUPLEX else OUTPUT_RATE_HZ
        return WireFormat.of(
            chosen.encoding, self.options.input_rate_hz or chosen.rate or default_hz
        )

    @cached_property
    def output_format(self) -> WireFormat:
        chosen = self.options.output_format
        rate_hz = self.options.output_rate_hz or chosen.rate or OUTPUT_RATE_HZ
        return WireFormat.of(chosen.encoding, rate_hz)

    @property
    def idle_timeout_s(self) -> float:
        limit_s = self.service.limits.idle_timeout_s
        return min(self.options.idle_timeout_s or limit_s, limit_s)

    @property
    def leaves_turns_to_model(self) -> bool:
        options = self.options
        has_no_detector = self.dialect is Dialect.DUPLEX and not options.turn_detection
        return options.auto_response and (has_no_detector or self.dialect is Dialect.LIVE)

    @property
    def is_continuous(self) -> bool:
        """The client takes all the frames of a model that has no turns, in one response."""
        return self.leaves_turns_to_model and self.service.model.capabilities.speaks_continuously

    @property
    def turn_detection(self) -> Detection | None:
        """A model that cannot decide when to speak takes its turns by voice detection."""
        if self.is_continuous and self.options.turn_detection:  # only to time the user's words
            return Detection(create_response=False, interrupt_response=False)
        if self.leaves_turns_to_model and not self.service.model.capabilities.decides_to_listen:
            return self.options.turn_detection or Detection()
        return self.options.turn_detection

    @property
    def overlap_policy(self) -> str:
        """vllm-omni's name for whether the user's speech cancels a response."""
        detection = self.turn_detection
        return "barge_in_on_speech" if detection and detection.interrupt_response else "listen_only"

    @cached_property
    def settings(self) -> core.Settings:
        options = self.options
        capabilities = self.service.model.capabilities
        seeded = core.ReadAloud if options.task_type == "Base" else core.UserMessage
        tools = tuple(core.Tool(t.name, t.description, t.parameters) for t in options.tools)
        detection = _turn_detection(self.turn_detection)
        if detection and (self.transcribes_only or capabilities.speaks_continuously):
            detection = replace(detection, create_response=False)
        transcription = _transcription(options.transcription)
        if self.transcribes_only:
            transcription = transcription or core.Transcription()
            return core.Settings(turn_detection=detection, transcription=transcription)
        return core.Settings(
            instructions=core.Instructions(options.instructions)
            if options.instructions.strip()
            else None,
            opening=seeded(options.seeded_text) if options.seeded_text.strip() else None,
            speaks="audio" in options.modalities,
            voice=replace(
                self.voice,
                reference=self.reference or self.voice.reference,
                speed=options.speed,
                spoken_forms=options.spoken_forms,
            ),
            turn_detection=detection,
            transcription=transcription if capabilities.transcribes else None,
            sampling=core.Sampling(
                options.temperature,
                options.top_k and max(options.top_k, 0),
                options.top_p,
                options.talker_temperature,
                options.seed,
            ),
            max_output_tokens=options.max_output_tokens,
            tools=tools,
            tool_choice=_tool_choice(options.tool_choice, tools),
            parallel_tool_calls=options.parallel_tool_calls,
            duplex=core.Duplex(
                model_decides=capabilities.speaks_continuously
                or (self.leaves_turns_to_model and capabilities.decides_to_listen),
                force_listen_count=options.force_listen_count,
                silence_gate=options.silence_gate,
                is_continuous=self.is_continuous,
            ),
            max_lead_s=_MAX_LEAD_S if self.is_paced else None,
            model_options=self.model_options,
            session_id=self.session_id,
        )

    async def _bound_to(self, caller: Caller) -> "Config":
        """A secret's settings are in the GA dialect. Those that this one lacks do not apply."""
        given = replace(self, dialect=Dialect.GA)._find(caller.bound_session or {}, "session")
        names = {*READ[self.dialect], *self.model_places} - _NEVER_BOUND
        changes = {name: at for name, at in given.items() if name in names}
        bound = {name: value for name, (_, value) in changes.items()}
        if "voice" in bound:
            bound["ref_audio"] = None  # which would be another voice
        return replace(await self._changed(changes), caller=caller, bound=bound)

    def _find(self, data: Mapping[str, Any], where: str) -> dict[str, tuple[str, Any]]:
        """Each option that `data` sets or clears, with its path and its value."""
        places = {**self.model_places, **READ[self.dialect]}
        for name, (path, value) in _search(data, FOREIGN.get(self.dialect, {}), where).items():
            if value is not None and name in places and path[len(where) + 1 :] not in places[name]:
                raise Refused(
                    "unknown_parameter",
                    f"This socket speaks the {self.dialect.value} dialect, where {path} is "
                    f"{where}.{places[name][0]}. 'OpenAI-Beta: realtime=v1' chooses beta.",
                    path,
                )
        return _search(data, places, where)

    async def _changed(self, changes: Mapping[str, tuple[str, Any]]) -> "Config":
        capabilities, bound = self.service.model.capabilities, self.bound
        overruled = [at for name, (at, value) in changes.items() if bound.get(name, value) != value]
        changes = {name: at for name, at in changes.items() if name not in bound}
        options = _validated(self.options, changes, capabilities)
        model_options = _validated(self.model_options, changes, capabilities)
        config = replace(
            self, options=options, model_options=model_options, overruled=tuple(overruled)
        )
        config._check({name: path for name, (path, _) in changes.items()})
        if not (change := changes.get("voice") or changes.get("language")):
            return config
        param, ticket = change[0], Ticket.issue(Priority.SESSION)
        named = await self.service.voices.find(options.voice, ticket, param)
        voice = self.catalog.choose(named or core.Voice(options.voice), options.language, param)
        return replace(config, voice=voice)

    def _check(self, paths: Mapping[str, str]) -> None:
        options = self.options
        for name, chosen in (
            ("input_format", self.input_format),
            ("output_format", self.output_format),
        ):
            rates_hz = (16_000, 24_000) if self.dialect is Dialect.LIVE else (24_000,)
            is_openai = chosen in (WireFormat.of(chosen.encoding, rate) for rate in rates_hz)
            if self.dialect is not Dialect.DUPLEX and (
                chosen.encoding == "pcm_f32le" or not is_openai
            ):
                rates = " or ".join(map(str, rates_hz))
                message = f"Invalid {paths[name]}: without duplex=1, PCM is 16-bit at rate {rates}."
                raise Refused("invalid_value", message, paths[name])
        asks_to_barge_in = "overlap_policy" in paths and options.overlap_policy != "listen_only"
        if asks_to_barge_in and self.overlap_policy == "listen_only":
            message = "barge_in_on_speech needs turn_detection, with interrupt_response left on."
            raise Refused("invalid_value", message, paths["overlap_policy"])


def _search(data: Mapping[str, Any], places: Places, where: str) -> dict[str, tuple[str, Any]]:
    found: dict[str, tuple[str, Any]] = {}
    for name, paths in places.items():
        for path in paths:
            *parents, leaf = path.split(".")
            holder = data
            for depth, parent in enumerate(parents, 1):
                holder = {} if holder.get(parent) is None else holder[parent]
                if not isinstance(holder, dict):
                    param = ".".join([where, *parents[:depth]])
                    raise Refused("invalid_value", f"Invalid {param}: not an object.", param)
            if leaf in holder and (name not in found or found[name][1] is None):
                found[name] = (f"{where}.{path}", holder[leaf])
    return found


def _turn_detection(detection: Detection | None) -> core.TurnDetection | None:
    if detection is None:
        return None
    common = core.TurnDetection(
        detection.threshold,
        detection.prefix_padding_ms,
        detection.silence_duration_ms,
        detection.create_response,
        detection.interrupt_response,
    )
    if detection.type == "server_vad":
        return replace(common, idle_timeout_ms=max(detection.idle_timeout_ms or 0, 0) or None)
    return replace(
        common,
        silence_duration_ms=_SILENCE_MS_BY_EAGERNESS[detection.eagerness],
        longest_silence_ms=_LONGEST_SILENCE_MS_BY_EAGERNESS[detection.eagerness],
        ignores_murmurs=True,
    )


def _transcription(asked: InputTranscription | None) -> core.Transcription | None:
    if asked is None:
        return None
    tags = dict.fromkeys(filter(None, [asked.language, *(asked.languages or ())]))
    return core.Transcription(",".join(tags) or None, asked.prompt or None)


def _tool_choice(
    choice: str | Mapping[str, Any], tools: tuple[core.Tool, ...]
) -> Literal["auto", "none", "required"] | core.Tool:
    match choice:
        case "none" | "required":
            return choice
        case {"name": name}:
            # Clients send tools and tool_choice in separate updates, in either order.
            return next((tool for tool in tools if tool.name == name), core.Tool(name))
    return "auto"


def _validated(
    old: _Schema, changes: Mapping[str, tuple[str, Any]], capabilities: Capabilities
) -> _Schema:
    """`old` with those of the changes that are its fields. An object changes only what it names."""
    values = dict(old)
    if not (changes := {name: at for name, at in changes.items() if name in values}):
        return old
    for name, (_, value) in changes.items():
        is_merged = isinstance(values[name], BaseModel) and not isinstance(values[name], Format)
        if is_merged and isinstance(value, dict):
            if not _LANGUAGE_UNSET.keys().isdisjoint(value):
                value = _LANGUAGE_UNSET | value
            value = dict(values[name]) | value
        values[name] = value
    last_change = next(reversed(changes.values()))
    try:
        return old.model_validate(values, context=capabilities)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        failed, *within = first["loc"] or ("",)
        raise invalid_field(first, [changes.get(str(failed), last_change)[0], *within]) from None
    except Refused as refusal:  # a family's own check, which knows only its field's name
        refusal.param = changes.get(refusal.param or "", last_change)[0]
        raise
