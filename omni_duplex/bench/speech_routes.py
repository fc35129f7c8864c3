"""One text on each of the speech routes, as 16-bit PCM in the pieces in which it arrives."""

from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

import httpx

from omni_duplex.bench.target import Target
from omni_duplex.client import ServerError, SpeechStream


async def over_http(
    http: httpx.AsyncClient, text: str, fields: Mapping[str, Any]
) -> AsyncIterator[bytes]:
    """Every failure is raised as `ServerError`."""
    body = {"input": text, "response_format": "pcm", "stream_format": "audio", **fields}
    try:
        async with http.stream("POST", "/v1/audio/speech", json=body, timeout=None) as reply:
            if not reply.is_success:
                await reply.aread()
                full = reply.status_code == httpx.codes.TOO_MANY_REQUESTS
                code = "resource_exhausted" if full else f"http_{reply.status_code}"
                raise ServerError(code, reply.text[:500])
            async for pcm in reply.aiter_bytes():
                yield pcm
    except httpx.HTTPError as error:
        raise ServerError("connection_failed", repr(error)) from error


async def over_socket(target: Target, text: str, fields: Mapping[str, Any]) -> AsyncIterator[bytes]:
    """On a socket of its own. As over HTTP, speech that is cut short unasked is a failure."""
    config = {"response_format": "pcm", "stream_audio": True, **fields}
    async with SpeechStream.connect(target.url, api_key=target.api_key, **config) as stream:
        with suppress(ServerError):  # a server that refused has left its reason to be read
            await stream.add_text(text)
            await stream.finish()
        async for event in stream.until("session.done"):
            if pcm := event.audio:
                yield pcm
            if event.data.get("finish_reason") == "length" and not config.get("max_new_tokens"):
                raise ServerError("length", "The speech reached the model's length budget.")
