"""An async client for the server's two WebSockets. It needs only the `websockets` package."""

import asyncio
import base64
import json
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlencode, urlsplit, urlunsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidHandshake, InvalidStatus, InvalidURI

__all__ = ["Event", "Realtime", "ServerError", "SpeechStream"]

_DEFAULT_URL = "http://127.0.0.1:8000"
_MAX_FRAME_BYTES = 64 << 20  # the speech stream sends a whole file in one frame
_CLOSE_TIMEOUT_S = 5


class ServerError(Exception):
    """The server refused, reported an error, or could not be reached."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


@dataclass(frozen=True)
class Event:
    """One message from the server. A binary frame has the type `audio`."""

    type: str
    data: Mapping[str, Any]
    received_at: float  # time.monotonic()
    _binary: bytes = field(default=b"", repr=False)

    @property
    def audio(self) -> bytes:
        """The audio that it carries, in the session's output format; empty if none."""
        if self.type == "response.output_audio.delta":
            return base64.b64decode(self.data["delta"])
        if self.type == "audio.chunk":
            return base64.b64decode(self.data["audio_b64"])
        return self._binary

    @property
    def text(self) -> str:
        """The piece of a response's text or transcript that it carries; empty if none."""
        is_text = self.type in (
            "response.output_audio_transcript.delta",
            "response.output_text.delta",
        )
        return str(self.data["delta"]) if is_text else ""

    def raise_for_error(self) -> None:
        """Raise `ServerError` if this is an `error`, or the end of a failed response."""
        if self.type == "error":
            error = self.data.get("error", self.data)
        elif self.type == "response.done" and self.data["response"]["status"] == "failed":
            error = (self.data["response"].get("status_details") or {}).get("error") or {}
        else:
            return
        raise ServerError(error.get("code") or "error", error.get("message", "The request failed."))


class _Socket:
    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection

    async def send(self, event_type: str, /, **fields: Any) -> None:
        """Send any client event."""
        await self.send_encoded(json.dumps({"type": event_type, **fields}).encode())

    async def send_encoded(self, event_json: bytes) -> None:
        """Send an event that is already JSON, to encode once and send many times."""
        try:
            await self._connection.send(event_json, text=True)
        except ConnectionClosed as closed:
            raise _closed(closed) from closed

    async def receive(self) -> Event:
        """The next event. An `error` is an event like any other, since the socket outlives it."""
        try:
            frame = await self._connection.recv()
        except ConnectionClosed as closed:
            raise _closed(closed) from closed
        received_at = time.monotonic()
        if isinstance(frame, bytes):
            return Event("audio", {}, received_at, frame)
        data = json.loads(frame)
        return Event(data["type"], data, received_at)

    async def until(self, last_type: str) -> AsyncIterator[Event]:
        """Events up to and including one of `last_type`. An error is raised as `ServerError`."""
        while True:
            event = await self.receive()
            event.raise_for_error()
            yield event
            if event.type == last_type:
                return


class Realtime(_Socket):
    """A session on `/v1/realtime`."""

    session: Mapping[str, Any]  # as the server described it at opening

    @classmethod
    @asynccontextmanager
    async def connect(
        cls,
        url: str = _DEFAULT_URL,
        session: Mapping[str, Any] | None = None,
        *,
        duplex: bool = False,
        model: str | None = None,
        api_key: str | None = None,
    ) -> AsyncIterator[Self]:
        """Open a session with the fields of `session`: GA ones, or flat ones under `duplex`."""
        query = {"model": model} if model else {}
        if duplex:
            query |= {"duplex": "1", "autostart": "0"}
        async with await _dial(url, "/v1/realtime", query, api_key) as connection:
            self = cls(connection)
            fields = {**({} if duplex else {"type": "realtime"}), **(session or {})}
            # A full server may already have closed; its reason is then waiting to be read.
            with suppress(ServerError):
                await self.send("session.update", session=fields)
            async for event in self.until("session.updated"):
                self.session = event.data.get("session", {})
            try:
                yield self
            finally:
                if duplex:
                    await self._close_session()

    async def append_audio(self, audio: bytes, **hints: Any) -> None:
        """Send microphone audio in the session's input format."""
        await self.send(
            "input_audio_buffer.append", audio=base64.b64encode(audio).decode(), **hints
        )

    async def ask(self, text: str) -> None:
        """Add a typed user message and request a response."""
        content = [{"type": "input_text", "text": text}]
        item = {"type": "message", "role": "user", "content": content}
        await self.send("conversation.item.create", item=item)
        await self.send("response.create")

    async def _close_session(self) -> None:
        """Wait for the server to end the session, so that its slot is free on return."""
        with suppress(ServerError, TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await self.send("session.close")
                while (await self.receive()).type != "session.closed":
                    pass


class SpeechStream(_Socket):
    """Text in, speech out, on `/v1/audio/speech/stream`. An utterance ends with `session.done`."""

    @classmethod
    @asynccontextmanager
    async def connect(
        cls, url: str = _DEFAULT_URL, *, api_key: str | None = None, **config: Any
    ) -> AsyncIterator[Self]:
        """Open a stream; `config` holds the fields of `session.config`."""
        async with await _dial(url, "/v1/audio/speech/stream", {}, api_key) as connection:
            self = cls(connection)
            with suppress(ServerError):  # as in `Realtime.connect`
                await self.send("session.config", **config)
            yield self

    async def add_text(self, text: str) -> None:
        await self.send("input.text", text=text)

    async def finish(self) -> None:
        """End the utterance: whatever text is left is spoken."""
        await self.send("input.done")

    async def cancel(self) -> None:
        await self.send("input.cancel")


def _closed(closed: ConnectionClosed) -> ServerError:
    return ServerError("connection_closed", f"The connection closed: {closed}")


async def _dial(
    url: str, path: str, query: Mapping[str, str], api_key: str | None
) -> ClientConnection:
    base = urlsplit(url)
    scheme = {"http": "ws", "https": "wss"}.get(base.scheme, base.scheme)
    prefix = base.path.rstrip("/").removesuffix("/v1")
    try:
        return await connect(
            urlunsplit((scheme, base.netloc, prefix + path, urlencode(query), "")),
            additional_headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            compression=None,  # audio barely deflates, and trying costs more than all else here
            max_size=_MAX_FRAME_BYTES,
        )
    except InvalidStatus as refusal:
        status = refusal.response.status_code
        body = bytes(refusal.response.body).decode(errors="replace")
        try:
            error = json.loads(body)["error"]
            code, message = error["code"] or f"http_{status}", error["message"]
        except (ValueError, LookupError, TypeError):
            code, message = f"http_{status}", f"{url} answered with status {status}."
        raise ServerError(code, message) from refusal
    except (OSError, InvalidHandshake, InvalidURI) as failure:
        raise ServerError("connection_failed", f"Cannot connect to {url}: {failure}") from failure
