"""The server under test, and what it tells about itself over HTTP."""

import re
from dataclasses import dataclass
from typing import Any

import httpx

from omni_duplex.bench.results import BenchError

_PEAK_MEMORY = re.compile(r"^omni_duplex_device_memory_peak_bytes(?:\{.*\})? (\S+)", re.MULTILINE)


@dataclass(frozen=True)
class Target:
    url: str
    api_key: str | None = None

    def http(self, timeout_s: float = 30) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            base_url=self.url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
            timeout=timeout_s,
            # Drop an idle connection well before the server does, or a request may meet its close.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
        )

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
