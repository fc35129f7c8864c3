"""The clients that overload.py sets beside its sessions, from a process of their own."""

import asyncio
import base64
import itertools
import json
import multiprocessing
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import httpx

from omni_duplex import bench
from omni_duplex.bench.clips import CLIP_RATE_HZ, data_url, read_clip, wav_file
from omni_duplex.bench.target import Target
from omni_duplex.client import Realtime, ServerError, SpeechStream

SPEECH_FILE = Path(bench.__file__).parent / "data/speech.flac"
HTTP_CALLERS = 96  # half as many again as the default limit
SPEECH_STREAMS = 64
RETRY_S = 1
HEAD_STARTS_S = {"speech_first": 3}  # the others wait for the sessions to open
TIMEOUT_S = 600
TEXTS = (
    "Hi there.",
    "The river runs down to the sea, past the mill and the old stone bridge. " * 4,
)
LARGEST_APPEND_BYTES = 15 * 2**20


class Flood:
    def __init__(self, target: Target, sessions: int, http: httpx.AsyncClient) -> None:
        self.outcomes: Counter[str] = Counter()
        self.slowest_health_s = 0.0
        self._target = target
        self._sessions = sessions
        self._http = http
        self._speech = read_clip(SPEECH_FILE)
        self._turns = itertools.count()

    async def none(self) -> None:
        """The quiet that the others are compared with."""

    async def newcomers(self) -> None:
        """Three times the sessions in all, and a flood of text to speech beside them."""

        async def knock() -> None:
            async with Realtime.connect(self._target.url, api_key=self._target.api_key):
                self.outcomes["served"] += 1
                await asyncio.Event().wait()

        await asyncio.gather(self._repeat(knock, 2 * self._sessions + 2), self.speech())

    async def speech(self) -> None:
        async def post() -> None:
            await self._post("/v1/audio/speech", json=self._speech_request())

        await self._repeat(post, HTTP_CALLERS)

    async def speech_first(self) -> None:
        """It has a head start, and so holds what it can before the sessions open."""
        await self.speech()

    async def streams(self) -> None:
        async def read_aloud() -> None:
            async with SpeechStream.connect(
                self._target.url, api_key=self._target.api_key, max_new_tokens=250
            ) as stream:
                await stream.add_text(self._speech_request()["input"])
                await stream.finish()
                async for _ in stream.until("session.done"):
                    pass
                self.outcomes["served"] += 1

        await self._repeat(read_aloud, SPEECH_STREAMS)

    async def voices(self) -> None:
        """No two requests have the same reference clip."""

        async def post() -> None:
            clip = self._speech[next(self._turns) :][: 6 * CLIP_RATE_HZ]
            voice = {"ref_audio": data_url(wav_file(clip, CLIP_RATE_HZ))}
            await self._post("/v1/audio/speech", json=self._speech_request() | voice)

        await self._repeat(post, HTTP_CALLERS)

    async def uploads(self) -> None:
        files = {"file": ("a.wav", wav_file(self._speech[: 5 * CLIP_RATE_HZ], CLIP_RATE_HZ))}
        await self._repeat(
            lambda: self._post("/v1/audio/transcriptions", files=files), HTTP_CALLERS
        )

    async def large_frames(self) -> None:
        audio = base64.b64encode(bytes(LARGEST_APPEND_BYTES)).decode()
        await self._send_for_ever({"type": "input_audio_buffer.append", "audio": audio})

    async def small_frames(self) -> None:
        await self._send_for_ever(
            *(
                {"type": "session.update", "session": {"instructions": text}}
                for text in TEXTS  # each replaces the prompt
            )
        )

    async def watch_health(self) -> None:
        async with self._target.http(TIMEOUT_S) as http:
            while True:
                await asyncio.sleep(RETRY_S)
                began_s = time.monotonic()
                (await http.get("/health")).raise_for_status()
                self.slowest_health_s = max(self.slowest_health_s, time.monotonic() - began_s)

    def _speech_request(self) -> dict[str, Any]:
        text = TEXTS[next(self._turns) % len(TEXTS)]
        return {"input": text, "response_format": "pcm", "max_new_tokens": 2 * len(text)}

    async def _post(self, path: str, **content: Any) -> None:
        reply = await self._http.post(path, **content)
        if reply.is_error:
            raise ServerError(reply.json()["error"]["code"], reply.text)
        self.outcomes["served"] += 1

    async def _repeat(self, attempt: Callable[[], Awaitable[None]], callers: int) -> None:
        async def call(index: int) -> None:
            await asyncio.sleep(RETRY_S * index / callers)
            while True:
                try:
                    await attempt()
                except ServerError as refusal:
                    self.outcomes[refusal.code] += 1
                    await asyncio.sleep(RETRY_S)

        await asyncio.gather(*map(call, range(callers)))

    async def _send_for_ever(self, *events: dict[str, Any]) -> None:
        frames = [json.dumps(event).encode() for event in events]

        async def read(client: Realtime) -> None:
            with suppress(ServerError):  # the sender meets it too
                while True:
                    await client.receive()

        async def send() -> None:
            async with Realtime.connect(self._target.url, api_key=self._target.api_key) as client:
                reading = asyncio.create_task(read(client))
                try:
                    for frame in itertools.cycle(frames):
                        await client.send_encoded(frame)
                        self.outcomes["sent"] += 1
                        await asyncio.sleep(0)
                finally:
                    reading.cancel()

        # Its pings wait behind its own frames, so after a minute it may give up and reconnect.
        await self._repeat(send, 1)


async def wait_for_load(http: httpx.AsyncClient, sessions: int) -> None:
    """Until the server has just these sessions, and no other work."""
    wanted = {"sessions": sessions, "speech_streams": 0, "http_requests": 0}
    lines = [f"omni_duplex_{name}_active {count:.1f}\n" for name, count in wanted.items()]
    while not all(map((await http.get("/metrics")).text.__contains__, lines)):  # noqa: ASYNC110
        await asyncio.sleep(0.2)


async def _flood(name: str, target: Target, sessions: int, parent: Connection) -> None:
    async with target.http(TIMEOUT_S) as http, asyncio.TaskGroup() as group:
        flood, head_start_s = Flood(target, sessions, http), HEAD_STARTS_S.get(name, 0)

        async def begin() -> None:
            if not head_start_s:
                await wait_for_load(http, sessions)
                await asyncio.sleep(1)  # the last of them is still opening
            group.create_task(flood.watch_health())
            await getattr(flood, name)()

        group.create_task(begin())
        await asyncio.sleep(head_start_s)
        parent.send("ready")
        await asyncio.to_thread(parent.recv)
        parent.send({**flood.outcomes, "slowest_health_ms": round(1000 * flood.slowest_health_s)})


def _run(name: str, target: Target, sessions: int, parent: Connection) -> None:
    asyncio.run(_flood(name, target, sessions, parent))


@asynccontextmanager
async def flooding(name: str, target: Target, sessions: int) -> AsyncIterator[dict[str, int]]:
    """Most begin once `sessions` are open. After the block, the dict says how it fared."""
    context = multiprocessing.get_context("spawn")
    child, parent = context.Pipe()
    process = context.Process(target=_run, args=(name, target, sessions, parent))
    process.start()
    parent.close()
    outcomes: dict[str, int] = {}
    try:
        child.recv()
        yield outcomes
        child.send("stop")
        outcomes |= child.recv()
    finally:
        process.kill()
        process.join()
