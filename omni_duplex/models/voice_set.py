"""The voices of several models as one facet. Each model is loaded when a voice of it first speaks.

Requests count themselves in and out on the event loop. One thread loads and closes models, in the
order asked, so that an evicted model is gone before the one that takes its memory comes.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from omni_duplex.core.errors import Exhausted, Refused, SetupError
from omni_duplex.core.model import Capabilities, SpeechChunk, SpeechRequest, TextToSpeech
from omni_duplex.core.priority import Ticket
from omni_duplex.core.schema import Schema
from omni_duplex.core.settings import Voice
from omni_duplex.models.family import VoiceListing
from omni_duplex.models.speech_options import read_options
from omni_duplex.models.voice_catalog import DEFAULT_ALIAS, VoiceCatalog, catalog_of
from omni_duplex.runtime.resources import Resources

if TYPE_CHECKING:
    from omni_duplex.engine.scheduler import Scheduler

logger = logging.getLogger(__name__)

_MB = 2**20
_ROOM_PATIENCE_S, _ROOM_POLL_S = 10.0, 0.02  # a request waits for other voices to stop speaking


class _OwnResources(Resources):
    """On the server's engine, but closed by themselves."""

    def __init__(self, server: Resources) -> None:
        super().__init__(lambda: server.scheduler.platform)
        self.policy, self._server = server.policy, server

    @property
    def scheduler(self) -> "Scheduler":
        return self._server.scheduler


@dataclass(eq=False)
class Member:
    """One model of the set."""

    model: str
    listing: VoiceListing
    load: Callable[[Resources], TextToSpeech]
    loading: Future[TextToSpeech] | None = field(default=None, init=False)
    speaking_count: int = field(default=0, init=False)
    used_at_s: float = field(default=0, init=False)
    resident_tts: TextToSpeech | None = field(default=None, init=False)

    @classmethod
    def resident(cls, model: str, tts: TextToSpeech) -> "Member":
        """A model that was loaded at the start. It stays, and takes nothing from the bound."""
        member = cls(model, VoiceListing(catalog_of(tts), tts.capabilities, 0), lambda _: tts)
        member.resident_tts, member.loading = tts, Future()
        member.loading.set_result(tts)
        return member

    @property
    def is_present(self) -> bool:
        """It is loaded, or on its way."""
        return self.loading is not None and not (self.loading.done() and self.loading.exception())


class VoiceSet:
    def __init__(self, members: Sequence[Member], resources: Resources, memory_mb: int) -> None:
        self._members = members
        self._memory_bytes = memory_mb * _MB
        for member in members:
            if (size_bytes := member.listing.memory_bytes) > self._memory_bytes:
                raise SetupError(
                    f"{member.model} takes about {-(-size_bytes // _MB)} MB once it is loaded, "
                    f"which is more than --voice-memory-mb ({memory_mb})."
                )
        self._owners = _owners_by_name(members)
        listings = [member.listing for member in members]
        self.catalog = VoiceCatalog(
            {name: of.listing.catalog.languages[own] for name, (of, own) in self._owners.items()},
            {start: why for each in listings for start, why in each.catalog.unserved.items()},
        )
        self.voices = tuple(self._owners)
        self._cloning = next((m for m in members if m.listing.capabilities.clones_voices), None)
        self.capabilities = Capabilities(
            clones_voices=self._cloning is not None,
            times_words=all(each.capabilities.times_words for each in listings),
        )
        self._resources = {member: _OwnResources(resources) for member in members}
        self._loader = ThreadPoolExecutor(1, "voice-loader")
        resources.on_close(self._close)

    def read_options(self, fields: Mapping[str, object], voice: Voice) -> Schema | None:
        """A model that loads on first use has none."""
        member, voice = self._route(voice)
        return read_options(member.resident_tts, fields, voice) if member.resident_tts else None

    async def speak(
        self, request: SpeechRequest, ticket: Ticket
    ) -> AsyncGenerator[SpeechChunk, None]:
        name = request.voice.name or self.voices[0]
        member, voice = self._route(request.voice)
        request = replace(request, voice=voice)
        member.speaking_count += 1
        try:
            tts = await self._loaded(member, name)
            async with aclosing(tts.speak(request, ticket)) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            member.speaking_count -= 1
            member.used_at_s = time.monotonic()

    def _route(self, voice: Voice) -> tuple[Member, Voice]:
        """The model that speaks in a voice, and the voice as that model knows it."""
        if (name := voice.name or self.voices[0]) not in self._owners:
            raise self.catalog.refusal(name)
        member, own_name = self._owners[name]
        is_cloned = voice.reference or voice.embedding
        if is_cloned and self._cloning and not member.listing.capabilities.clones_voices:
            return self._cloning, replace(voice, name=None)
        return member, replace(voice, name=own_name)

    async def _loaded(self, member: Member, name: str) -> TextToSpeech:
        deadline_s = time.monotonic() + _ROOM_PATIENCE_S
        while not (member.is_present or self._begin_loading(member)):
            if time.monotonic() > deadline_s:
                raise Exhausted(f"The voice {name} has no memory while other voices are speaking.")
            await asyncio.sleep(_ROOM_POLL_S)
        loading = member.loading
        assert loading
        try:
            return loading.result() if loading.done() else await asyncio.wrap_future(loading)
        except SetupError:
            message = f"The voice {name} could not be loaded; the server's log says why."
            raise Refused("server_error", message, "voice") from None

    def _begin_loading(self, member: Member) -> bool:
        """False, with nothing evicted, if the models that are in use leave no room."""
        present = [each for each in self._members if each.is_present and each.listing.memory_bytes]
        idle = [m for m in present if not m.speaking_count and m.loading and m.loading.done()]
        excess_bytes = sum(m.listing.memory_bytes for m in (*present, member)) - self._memory_bytes
        if excess_bytes > sum(each.listing.memory_bytes for each in idle):
            return False
        for evicted in sorted(idle, key=lambda each: each.used_at_s):
            if excess_bytes > 0:
                excess_bytes -= evicted.listing.memory_bytes
                evicted.loading = None
                self._loader.submit(self._unload, evicted)
        loading: Future[TextToSpeech] = Future()
        loading.set_running_or_notify_cancel()  # a request that leaves cannot cancel it
        self._loader.submit(self._load, member, loading)
        member.loading = loading
        return True

    def _load(self, member: Member, outcome: Future[TextToSpeech]) -> None:
        try:
            outcome.set_result(member.load(self._resources[member]))
            logger.info("Loaded the voices of %s", member.model)
        except Exception:
            logger.exception("Could not load the voices of %s", member.model)
            outcome.set_exception(SetupError(member.model))  # the cause would hold its weights
            self._resources[member].close()

    def _unload(self, member: Member) -> None:
        self._resources[member].close()
        logger.info("Unloaded the voices of %s to make room", member.model)

    def _close(self) -> None:
        self._loader.shutdown()
        for resources in self._resources.values():
            resources.close()


def _owners_by_name(members: Sequence[Member]) -> dict[str, tuple[Member, str]]:
    """Each voice's model and its name there. A name that is taken gets its model's before it."""
    owners: dict[str, tuple[Member, str]] = {}
    for member in members:
        taken = {name.lower() for name in owners} | ({DEFAULT_ALIAS} if owners else set())
        label = Path(member.model).name.removesuffix(".onnx")
        for own in member.listing.catalog.languages:
            name = f"{label}:{own}" if own.lower() in taken and own != label else own
            if name.lower() in taken:
                raise SetupError(
                    f"Two voices are named {name}. Leave out --tts {member.model}, or rename it."
                )
            owners[name] = member, own
    return owners
