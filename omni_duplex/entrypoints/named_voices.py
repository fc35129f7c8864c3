"""Voices that clients upload, as the served model can use them.

Each use reads the voice's file, and all caches behind it are keyed by content. So a voice that was
replaced or deleted, here or by another replica, is never served again.
"""

import asyncio
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Model
from omni_duplex.core.priority import Priority, Ticket
from omni_duplex.core.settings import Voice
from omni_duplex.entrypoints.family_fields import read_family_fields
from omni_duplex.entrypoints.voice_files import VoiceFiles, VoiceRecord
from omni_duplex.models.voice_catalog import catalog_of
from omni_duplex.runtime.decoding import decode_reference

logger = logging.getLogger(__name__)

MAX_VOICES = 1000

_Result = TypeVar("_Result")


class NamedVoices:
    def __init__(self, model: Model, folder: Path | None) -> None:
        self._model = model
        self._files = VoiceFiles(folder) if folder and model.capabilities.clones_voices else None
        self._turn = asyncio.Lock()  # of work on the whole folder, which so takes only one thread
        if folder and not self._files:
            logger.warning(
                "%s cannot clone a voice, so it has no use for --voices-dir.", model.name
            )

    async def find(self, name: str | None, ticket: Ticket, param: str = "voice") -> Voice | None:
        """The voice to clone, if `name` is that of an upload."""
        if not (name and (files := self._files)) or self._is_built_in(name):
            return None
        if not (stored := await _on_disk(lambda: files.read(name))):
            return None
        try:
            return await self._voice(*stored, ticket)
        except Refused as refusal:  # a server of another model took it
            message = f"The voice {name!r} does not suit this model. {refusal.message}"
            raise Refused("invalid_value", message, param) from None

    async def records(self) -> list[VoiceRecord]:
        if not self._files:
            return []
        async with self._turn:
            records = await _on_disk(self._files.records)
        return [record for record in records if not self._is_built_in(record.name)]

    async def add(self, record: VoiceRecord, content: str) -> None:
        """It replaces an upload of the same name."""
        files = self._required_files()
        if self._is_built_in(record.name):
            message = f"Invalid name: {record.name!r} is a built-in voice. Choose another."
            raise Refused("invalid_value", message, "name")
        try:
            await self._voice(record, content, Ticket.issue(Priority.BACKGROUND))
        except Refused as refusal:
            message = refusal.message.replace("ref_audio", "audio_sample")
            param = "audio_sample" if refusal.param == "ref_audio" else refusal.param
            raise Refused(refusal.code, message, param) from None
        async with self._turn:
            if await _on_disk(lambda: files.count_others(record.name)) >= MAX_VOICES:
                message = f"The server keeps at most {MAX_VOICES} voices. Delete one first."
                raise Refused("too_many_voices", message)
            await _on_disk(lambda: files.write(record, content))

    async def delete(self, name: str) -> None:
        files = self._required_files()
        async with self._turn:
            if not await _on_disk(lambda: files.delete(name)):
                raise Refused("voice_not_found", f"No uploaded voice is named {name!r}.", "name")

    async def _voice(self, record: VoiceRecord, content: str, ticket: Ticket) -> Voice:
        """`Refused`, unless the model can speak in it."""
        if record.embedding_source == "direct":
            numbers = json.loads(content)
            fields = {"speaker_embedding": numbers}
            voice = Voice(embedding=tuple(numbers))
        else:
            clip, fields = await decode_reference(content, ticket), {}
            voice = Voice(reference=replace(clip, transcript=record.ref_text or ""))
        read_family_fields(self._model.facets.text_to_speech, fields, voice)
        return voice

    def _is_built_in(self, name: str) -> bool:
        return catalog_of(self._model.voiced_facet).knows(name)

    def _required_files(self) -> VoiceFiles:
        if not self._model.capabilities.clones_voices:
            raise Refused("unsupported_model", f"{self._model.name} cannot clone a voice.", "model")
        if not self._files:
            message = "The server keeps no voices: it was started without --voices-dir."
            raise Refused("unsupported_feature", message)
        return self._files


async def _on_disk(call: Callable[[], _Result]) -> _Result:
    try:
        return await asyncio.to_thread(call)
    except (OSError, ValueError) as error:
        logger.error("A voice's file in --voices-dir cannot be used: %s", error)
        message = "A stored voice could not be read or written; the server's log says why."
        raise Refused("server_error", message) from None
