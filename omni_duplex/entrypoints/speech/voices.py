"""/v1/audio/voices. Each answer has the fields of vllm-omni's shape and of OpenAI's."""

import time
from typing import Annotated, Any, Literal

import pybase64
import regex
from fastapi import APIRouter, Form, UploadFile
from pydantic import BaseModel, Field, FiniteFloat, TypeAdapter, ValidationError

from omni_duplex.core.errors import Refused
from omni_duplex.entrypoints.limits import MIB
from omni_duplex.entrypoints.openapi import v1_route
from omni_duplex.entrypoints.service import Service
from omni_duplex.entrypoints.voice_files import VoiceRecord
from omni_duplex.models.voice_catalog import OPENAI_VOICES, catalog_of

MAX_SAMPLE_BYTES = 10 * MIB

_NAME = regex.compile(r"[\p{L}\p{N}][\p{L}\p{M}\p{N} ._'-]*(?<! )")
_EMBEDDING: TypeAdapter[list[float]] = TypeAdapter(
    Annotated[list[FiniteFloat], Field(min_length=1, max_length=8192)]
)


class Voices(BaseModel):
    voices: list[str]
    uploaded_voices: list[VoiceRecord]
    languages: dict[str, str | None]  # of each of `voices`: a BCP-47 tag, if it states one


class VoiceCreated(BaseModel):
    success: bool = True
    voice: VoiceRecord
    object: Literal["audio.voice"] = "audio.voice"
    type: Literal["audio_sample"] = "audio_sample"
    id: str
    name: str
    created_at: int


class VoiceDeleted(BaseModel):
    success: bool = True
    message: str
    object: Literal["audio.voice.deleted"] = "audio.voice.deleted"
    id: str
    deleted: bool = True


def router(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/voices")

    @routes.get("", **v1_route())
    async def voices() -> Voices:
        catalog = catalog_of(service.model.voiced_facet or service.model.text_to_speech)
        uploads = await service.voices.records()
        languages = {**catalog.languages, **dict.fromkeys(each.name for each in uploads)}
        for name in OPENAI_VOICES:
            languages.setdefault(name, languages.get(catalog.stand_in(name) or ""))
        return Voices(voices=list(languages), uploaded_voices=uploads, languages=languages)

    @routes.post("", **v1_route())
    async def create_voice(
        *,
        kind: Annotated[Literal["audio_sample"], Form(alias="type")] = "audio_sample",
        name: Annotated[str, Form(max_length=64)],
        consent: Annotated[str, Form(max_length=1000, description="Recorded, not checked")],
        audio_sample: UploadFile | None = None,
        speaker_embedding: Annotated[str | None, Form(description="A JSON list")] = None,
        ref_text: Annotated[str | None, Form(max_length=1000)] = None,
        speaker_description: Annotated[str | None, Form(max_length=1000)] = None,
    ) -> VoiceCreated:
        """Keep a voice to clone, from a clip or an embedding. It replaces one of the same name."""
        if not consent:
            raise Refused("missing_required_parameter", "consent is required.", "consent")
        if not _NAME.fullmatch(name):
            reason = "use letters and digits, and after the first also spaces and . _ ' -"
            raise Refused("invalid_value", f"Invalid name: {reason}", "name")
        if speaker_embedding is None:
            content, facts = await _read_clip(audio_sample)
        elif audio_sample or ref_text:
            message = "Invalid speaker_embedding: it stands in for audio_sample and ref_text."
            raise Refused("invalid_value", message, "speaker_embedding")
        else:
            content, facts = _read_embedding(speaker_embedding)
        record = VoiceRecord(
            name=name,
            consent=consent,
            created_at=int(time.time()),
            ref_text=ref_text,
            speaker_description=speaker_description,
            **facts,
        )
        await service.voices.add(record, content)
        return VoiceCreated(voice=record, id=name, name=name, created_at=record.created_at)

    @routes.delete("/{name:path}", **v1_route())
    async def delete_voice(name: str) -> VoiceDeleted:
        await service.voices.delete(name)
        return VoiceDeleted(message=f"The voice {name!r} was deleted.", id=name)

    return routes


async def _read_clip(sample: UploadFile | None) -> tuple[str, dict[str, Any]]:
    """A voice's content, and what its record says of it."""
    if sample is None:
        message = "audio_sample is required, or else speaker_embedding."
        raise Refused("missing_required_parameter", message, "audio_sample")
    if len(data := await sample.read(MAX_SAMPLE_BYTES + 1)) > MAX_SAMPLE_BYTES:
        message = f"audio_sample has at most {MAX_SAMPLE_BYTES} bytes."
        raise Refused("request_too_large", message, "audio_sample")
    mime_type = (sample.content_type or "application/octet-stream")[:100]
    facts = {"file_size": len(data), "mime_type": mime_type, "embedding_source": "audio"}
    return f"data:;base64,{pybase64.b64encode_as_string(data)}", facts


def _read_embedding(text: str) -> tuple[str, dict[str, Any]]:
    try:
        numbers = _EMBEDDING.validate_json(text, strict=True)
    except ValidationError:
        message = "Invalid speaker_embedding: it must be a JSON list of 1 to 8192 finite numbers."
        raise Refused("invalid_value", message, "speaker_embedding") from None
    facts = {"file_size": len(text), "mime_type": "application/json", "embedding_source": "direct"}
    return _EMBEDDING.dump_json(numbers).decode(), facts | {"embedding_dim": len(numbers)}
