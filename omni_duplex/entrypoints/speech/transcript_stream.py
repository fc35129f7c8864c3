"""A transcript as server-sent events, while it is being made."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from omni_duplex.core.errors import Refused
from omni_duplex.core.model import Recognition
from omni_duplex.entrypoints.errors import error_fields
from omni_duplex.entrypoints.speech import sse
from omni_duplex.entrypoints.speech.tasks import client_left, first_of

_logger = logging.getLogger(__name__)


class TranscriptStream(Response):
    """Sends no status before the first text, so that a refusal is never an error inside 200."""

    def __init__(self, parts: AsyncGenerator[Recognition, None]) -> None:
        super().__init__(headers=sse.UNBUFFERED, media_type="text/event-stream")
        del self.headers["Content-Length"]
        self._parts = parts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._parts):
            await first_of(self._deliver(send), client_left(receive))

    async def _deliver(self, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        part = await anext(self._parts, None)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        deltas: list[str] = []
        codes: dict[str | None, None] = {}  # in the order in which they were heard
        while part:
            deltas.append(part.text if deltas else part.text.lstrip())
            codes[part.language] = None
            await write(sse.event("transcript.text.delta", delta=deltas[-1]))
            try:
                part = await anext(self._parts, None)
            except Exception:
                _logger.exception("transcription failed")
                failure = Refused(
                    "server_error", "Transcription failed; the server's log says why."
                )
                return await write(sse.event("error", error=error_fields(failure)), more=False)
        languages = [{"code": code} for code in codes if code]
        done = sse.event("transcript.text.done", text="".join(deltas), languages=languages)
        return await write(done, more=False)
