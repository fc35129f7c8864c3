"""Reads the body of an upstream's response in small slices, and only up to a limit."""

import asyncio
import zlib
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

import httpx
from httpx_sse import EventSource, ServerSentEvent

from omni_duplex.core.errors import ResponseFailed

MAX_STREAM_BYTES = 64 << 20
MAX_EVENT_BYTES = 1 << 20  # with the comments that precede it
_SLICE_BYTES = 4096


class BodyDecoder:
    """Undoes gzip and counts bytes. httpx would inflate a whole read at once, whatever its size."""

    def __init__(self, response: httpx.Response, max_bytes: int) -> None:
        is_plain = response.headers.get("Content-Encoding", "identity") == "identity"
        self._inflater = None if is_plain else zlib.decompressobj(zlib.MAX_WBITS | 32)
        self._max_bytes = max_bytes
        self._received_bytes = self._decoded_bytes = 0

    def feed(self, raw: bytes) -> Iterator[bytes]:
        self._received_bytes += len(raw)
        while True:
            if self._inflater:
                try:
                    data = self._inflater.decompress(raw, _SLICE_BYTES)
                except zlib.error as error:
                    raise httpx.DecodingError(f"The body is not gzip: {error}") from error
                raw = self._inflater.unconsumed_tail
            else:
                data, raw = raw[:_SLICE_BYTES], raw[_SLICE_BYTES:]
            self._decoded_bytes += len(data)
            if max(self._received_bytes, self._decoded_bytes) > self._max_bytes:
                raise ResponseFailed(
                    f"The language model's server sent more than {self._max_bytes} bytes."
                )
            if not data:
                return
            yield data


async def read_slices(response: httpx.Response, max_bytes: int) -> AsyncGenerator[bytes, None]:
    """Other tasks run between slices, even if the socket is always ready."""
    decoder = BodyDecoder(response, max_bytes)
    async for raw in response.aiter_raw():
        for data in decoder.feed(raw):
            yield data
            await asyncio.sleep(0)


async def read_events(response: httpx.Response) -> AsyncGenerator[ServerSentEvent, None]:
    event_bytes = 0

    async def bounded() -> AsyncGenerator[bytes, None]:
        nonlocal event_bytes
        async for data in read_slices(response, MAX_STREAM_BYTES):
            if (event_bytes := event_bytes + len(data)) > MAX_EVENT_BYTES:
                raise ResponseFailed(
                    f"The language model's server sent an event of over {MAX_EVENT_BYTES} bytes."
                )
            yield data

    # Events are UTF-8, with an optional byte order mark, whatever the upstream's header says.
    headers = {"Content-Type": "text/event-stream; charset=utf-8-sig"}
    source = EventSource(httpx.Response(200, headers=headers, content=bounded()))
    async with aclosing(source.aiter_sse()) as events:
        async for event in events:
            event_bytes = 0
            yield event
