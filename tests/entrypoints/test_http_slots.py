"""A client that keeps exactly as many requests open as the limit is never refused."""

import asyncio

import httpx
import pytest
from starlette.responses import PlainTextResponse

from omni_duplex.entrypoints.guards import Access, Guards
from omni_duplex.entrypoints.limits import Limits
from omni_duplex.entrypoints.service import Service
from tests.support.scripted import ScriptedModel

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]


async def test_a_slot_is_free_once_its_answer_is_sent():
    answered, may_return = asyncio.Event(), asyncio.Event()

    async def app(scope, receive, send):
        await PlainTextResponse("Done.")(scope, receive, send)
        if not answered.is_set():
            answered.set()
            await may_return.wait()

    guarded = Guards(app, Service(ScriptedModel(), Limits(max_http_requests=1)), Access())
    transport = httpx.ASGITransport(guarded)
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
        first = asyncio.create_task(http.post("/v1/audio/speech"))
        await answered.wait()
        second = await http.post("/v1/audio/speech")
        may_return.set()
        assert ((await first).status_code, second.status_code) == (200, 200)
