"""The server under test, and what it tells about itself over HTTP."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx

from omni_duplex.bench.results import BenchError
from omni_duplex.client import Realtime, ServerError

_PEAK_MEMORY = re.compile(r"^omni_duplex_device_memory_peak_bytes(?:\{.*\})? (\S+)", re.MULTILINE)
_OPEN_TIMEOUT_S = 120
_tls_context = cache(httpx.create_ssl_context)  # making one takes 20 ms


@dataclass(frozen=True)
class Target:
    url: str
    api_key: str | None = None

    def http(self, timeout_s: float = 30) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            base_url=self.url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
            timeout=timeout_s,
            verify=_tls_context(),
            # Drop an idle connection well before the server does, or a request may meet its close.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
        )

    async def open_duplex(self, stack: AsyncExitStack, settings: Mapping[str, Any]) -> Realtime:
        """A `duplex=1` session that closes with `stack`, or a `ServerError`."""
        try:
            async with asyncio.timeout(_OPEN_TIMEOUT_S):
                connecting = Realtime.connect(self.url, settings, duplex=True, api_key=self.api_key)
                return await stack.enter_async_context(connecting)
        except TimeoutError:
            message = f"The session did not open in {_OPEN_TIMEOUT_S} s."
            raise ServerError("timeout", message) from None

    async def model(self) -> dict[str, Any]:
        """The first entry of `/v1/models`."""
        try:
            async with self.http() as http:
                reply = (await http.get("/v1/models")).raise_for_status()
                return dict(reply.json()["data"][0])
        except httpx.HTTPStatusError as refusal:
            status, text = refusal.response.status_code, refusal.response.text[:300]
            raise BenchError(f"{self.url} answered with status {status}: {text}") from refusal
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError) as failure:
            raise BenchError(f"No server lists its models at {self.url}: {failure}") from failure

    async def peak_memory_bytes(self) -> int | None:
        """The device's peak since the server started; None if it does not say."""
        try:
            async with self.http() as http:
                found = _PEAK_MEMORY.search((await http.get("/metrics")).text)
        except httpx.HTTPError:
            return None
        return int(float(found[1])) if found else None
