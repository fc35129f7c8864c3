"""POST /v1/audio/speech/batch: several texts to whole files, in vllm-omni's shape."""

import asyncio
from typing import Any, Literal

import pybase64
from fastapi import Request, Response
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from omni_duplex.audio.encoders import media_type
from omni_duplex.core.errors import Refused
from omni_duplex.core.items import new_id
from omni_duplex.entrypoints.errors import error_fields, parse, speech_warnings
from omni_duplex.entrypoints.service import Service
from omni_duplex.entrypoints.speech.schemas import BatchBody, BatchItem, decode_json, flatten
from omni_duplex.entrypoints.speech.synthesis import AudioBudget, synthesise, token_usage
from omni_duplex.entrypoints.speech.tasks import client_left, first_of

_ITEMS_AT_ONCE = 8  # a batch holds only one of the server's HTTP slots


class ItemResult(BaseModel):
    index: int
    status: Literal["success", "error"]
    audio_data: str | None = None  # base64
    media_type: str | None = None
    finish_reason: Literal["stop", "length"] | None = None
    usage: dict[str, int] | None = None
    warnings: list[dict[str, str]] | None = None
    error: str | None = None
    code: str | None = None
    param: str | None = None


class BatchResult(BaseModel):
    id: str
    results: list[ItemResult]
    total: int
    succeeded: int
    failed: int


async def answer_batch(service: Service, request: Request) -> Response:
    try:
        body = parse(BatchBody, decode_json(await request.body(), "request_too_large"))
    except ClientDisconnect:
        return Response()
    batch = _Batch(service, body)
    result = await first_of(batch.speak(), client_left(request.receive))
    if result is None:
        return Response()
    return Response(result.model_dump_json(exclude_none=True), media_type="application/json")


class _Batch:
    """An item that is refused or fails leaves the others as they are."""

    def __init__(self, service: Service, body: BatchBody) -> None:
        service.model.text_to_speech  # noqa: B018 - a model without it refuses the whole batch
        self._service = service
        self._items = body.items
        self._defaults = _fields(body.model_extra or {})
        self._budget = AudioBudget.of(service)
        self._turns = asyncio.Semaphore(_ITEMS_AT_ONCE)

    async def speak(self) -> BatchResult:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._result(index)) for index in range(len(self._items))]
        results = [task.result() for task in tasks]
        failed = sum(each.status == "error" for each in results)
        counts = {"total": len(results), "succeeded": len(results) - failed, "failed": failed}
        return BatchResult(id=new_id("speech-batch"), results=results, **counts)

    async def _result(self, index: int) -> ItemResult:
        try:
            async with self._turns:
                await asyncio.sleep(0)  # items that are refused at once would never yield
                return await self._speak_item(index)
        except Refused as refusal:
            self._service.metrics.refusals.labels(refusal.code).inc()
            error = error_fields(refusal)
            message, code, param = error["message"], error["code"], error["param"]
            return ItemResult(index=index, status="error", error=message, code=code, param=param)

    async def _speak_item(self, index: int) -> ItemResult:
        service, budget = self._service, self._budget
        item = parse(BatchItem, self._defaults | _fields(self._items[index]))
        if budget.left_samples < 0:
            message = f"A batch has at most {service.limits.max_audio_s:g} s of audio."
            raise Refused("audio_too_long", f"{message} Send this item again.")
        request, rate_hz = await item.request(service, item.input), item.sample_rate
        pieces = synthesise(
            service, request, item.response_format, streamed=False, rate_hz=rate_hz, budget=budget
        )
        (whole,) = [piece async for piece in pieces]
        warnings = speech_warnings(whole.left_out, item.unmet_language(service.model, request))
        return ItemResult(
            index=index,
            status="success",
            audio_data=pybase64.b64encode_as_string(whole.data),
            media_type=media_type(item.response_format),
            finish_reason=whole.finish_reason,
            usage=token_usage(item.input, whole),
            warnings=warnings.get("warnings"),
        )


def _fields(given: dict[str, Any]) -> dict[str, Any]:
    """With one name for the voice, so that an item's `speaker` overrides the batch's `voice`."""
    fields = flatten(given)
    return {"voice": fields["speaker"]} | fields if "speaker" in fields else fields
