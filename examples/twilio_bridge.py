"""Answers phone calls: a bridge from Twilio's bidirectional Media Streams to omni-duplex.

TWILIO_AUTH_TOKEN=... python examples/twilio_bridge.py --public-url wss://example.com/call

Both sides speak 8 kHz mu-law, so audio passes through as it is. The phone side buffers what it is
sent, and echoes each mark once the audio before it has played. So when the caller interrupts, the
last echo says how much of the answer was heard.
"""

import argparse
import asyncio
import base64
import hmac
import itertools
import json
import logging
import os
from collections.abc import Mapping
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple

from websockets.asyncio.server import Server, ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from omni_duplex.client import Event, Realtime, ServerError

logger = logging.getLogger("bridge")

BYTES_PER_MS = 8
MARK_BYTES = 100 * BYTES_PER_MS  # what was heard is known to within this
MAX_UNPLAYED_MARKS = 6000
START_TIMEOUT_S = TOOL_TIMEOUT_S = 10
MEDIA_FORMAT = {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1}

ORDERS = {"1042": "shipped, and arrives on Friday", "1043": "being packed"}


async def order_status(order_number: str) -> dict[str, str]:
    return {"status": ORDERS.get(str(order_number), "no such order")}


TOOLS = {"order_status": order_status}
SESSION = {
    "instructions": "You answer a shop's phone. Greet the caller, and help with orders. Be brief.",
    "max_output_tokens": 300,
    "audio": {
        "input": {"format": {"type": "audio/pcmu"}, "turn_detection": {"type": "server_vad"}},
        "output": {"format": {"type": "audio/pcmu"}},
    },
    "tools": [
        {
            "type": "function",
            "name": "order_status",
            "description": "Look up where an order is.",
            "parameters": {
                "type": "object",
                "properties": {"order_number": {"type": "string"}},
                "required": ["order_number"],
            },
        }
    ],
}


class StreamError(Exception):
    """The phone side broke its protocol."""


class Mark(NamedTuple):
    item_id: str
    audio_bytes: int  # since the mark before it; 0 stands for the item's end


class Playback:
    """The audio that the phone side holds, and how much of each item it has played."""

    def __init__(self, phone: ServerConnection, stream_sid: str) -> None:
        self._phone = phone
        self._stream_sid = stream_sid
        self._names = map(str, itertools.count())
        self._marks: dict[str, Mark] = {}
        self._played_bytes: dict[str, int] = {}  # of the items not yet heard to their end

    async def play(self, item_id: str, audio: bytes) -> None:
        self._played_bytes.setdefault(item_id, 0)
        for start in range(0, len(audio), MARK_BYTES):
            piece = audio[start : start + MARK_BYTES]
            await self._send("media", media={"payload": base64.b64encode(piece).decode()})
            await self._mark(Mark(item_id, len(piece)))

    async def finish(self, item_id: str) -> None:
        if item_id in self._played_bytes:  # else it was cleared
            await self._mark(Mark(item_id, 0))

    def on_mark(self, name: str) -> None:
        match self._marks.pop(name, None):  # a clear also echoes the marks of what it dropped
            case Mark(item_id, 0):
                del self._played_bytes[item_id]
            case Mark(item_id, audio_bytes):
                self._played_bytes[item_id] += audio_bytes

    async def clear(self) -> dict[str, int]:
        """Fall silent. Returns the milliseconds heard of each item that was cut off."""
        cut, self._played_bytes, self._marks = self._played_bytes, {}, {}
        if cut:
            await self._send("clear")
        return {item_id: played // BYTES_PER_MS for item_id, played in cut.items()}

    async def _mark(self, mark: Mark) -> None:
        if len(self._marks) >= MAX_UNPLAYED_MARKS:
            raise StreamError("marks are not echoed")
        self._marks[name := next(self._names)] = mark
        await self._send("mark", mark={"name": name})

    async def _send(self, event: str, **fields: object) -> None:
        await self._phone.send(json.dumps({"event": event, "streamSid": self._stream_sid} | fields))


class Call:
    def __init__(self, phone: ServerConnection, stream_sid: str, session: Realtime) -> None:
        self._phone = phone
        self._session = session
        self._playback = Playback(phone, stream_sid)
        self._caller_is_speaking = False
        self._owes_response = False  # it was asked for during another response

    async def run(self) -> None:
        """Until the caller hangs up or either side fails."""
        await self._session.send("response.create")  # the greeting
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._read_session(tasks))
            while True:
                await self._on_phone_message(await receive(self._phone))

    async def _on_phone_message(self, message: object) -> None:
        match message:
            case {"event": "media", "media": {"payload": str(audio)}}:
                await self._session.send("input_audio_buffer.append", audio=audio)
            case {"event": "mark", "mark": {"name": str(name)}}:
                self._playback.on_mark(name)
            case {"event": "dtmf", "dtmf": {"digit": str(digit)}}:
                content = [{"type": "input_text", "text": f"(The caller pressed {digit[:1]}.)"}]
                await self._add_item(type="message", role="user", content=content)
                await self._ask_for_response()
            case {"event": "stop"}:
                raise EOFError
            case _:
                logger.warning("%s: skipped an unknown message", self._session.session["id"])

    async def _read_session(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            event = await self._session.receive()
            match event.type:
                case "response.output_audio.delta":
                    await self._playback.play(event.data["item_id"], event.audio)
                case "response.output_audio.done":
                    await self._playback.finish(event.data["item_id"])
                case "input_audio_buffer.speech_started":
                    self._caller_is_speaking = True
                    await self._interrupt()
                case "input_audio_buffer.speech_stopped":
                    self._caller_is_speaking = False
                case "response.done":
                    if calls := calls_of(event.data["response"]):
                        # In a task, so that a slow tool holds up no audio.
                        tasks.create_task(self._answer_calls(calls))
                    elif self._owes_response:
                        await self._ask_for_response()
            self._check(event)

    async def _interrupt(self) -> None:
        """The server cancels the response by itself, but cannot know how much was played."""
        for item_id, heard_ms in (await self._playback.clear()).items():
            cut = {"item_id": item_id, "content_index": 0, "audio_end_ms": heard_ms}
            await self._session.send("conversation.item.truncate", **cut)

    async def _answer_calls(self, calls: list[Mapping[str, Any]]) -> None:
        for call in calls:
            output = json.dumps(await run_tool(call["name"], call["arguments"]))
            await self._add_item(
                type="function_call_output", call_id=call["call_id"], output=output
            )
        await self._ask_for_response()

    async def _add_item(self, **item: object) -> None:
        await self._session.send("conversation.item.create", item=item)

    async def _ask_for_response(self) -> None:
        self._owes_response = False
        if not self._caller_is_speaking:  # else the answer to their turn will do
            await self._session.send("response.create")

    def _check(self, event: Event) -> None:
        """A session outlives an error; if it does not, the next read fails."""
        try:
            event.raise_for_error()
        except ServerError as error:
            if error.code == "conversation_already_has_active_response":
                self._owes_response = True
            else:
                logger.warning("%s: %s", self._session.session["id"], error)


def calls_of(response: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """An interrupted response's calls are not run: their arguments may be cut off."""
    items = response["output"] if response["status"] == "completed" else []
    return [item for item in items if item["type"] == "function_call"]


async def run_tool(name: str, arguments: str) -> Mapping[str, str]:
    """A failure goes to the model, which can try again or tell the caller."""
    try:
        async with asyncio.timeout(TOOL_TIMEOUT_S):
            return await TOOLS[name](**json.loads(arguments))
    except Exception as error:
        logger.warning("The tool %.80r failed with %s", name, type(error).__name__)
        return {"error": f"The call of {name} failed ({type(error).__name__})."}


async def receive(phone: ServerConnection) -> object:
    try:
        return json.loads(await phone.recv())
    except ValueError:
        raise StreamError("a message is not JSON") from None


async def await_start(phone: ServerConnection) -> tuple[str, str]:
    """The ids of the stream and of the call."""
    try:
        async with asyncio.timeout(START_TIMEOUT_S):
            while True:
                match await receive(phone):
                    case {"event": "connected"}:
                        continue
                    case {"start": {"streamSid": str(stream), "callSid": str(call), **rest}}:
                        if rest.get("mediaFormat") != MEDIA_FORMAT:
                            raise StreamError("the audio is not mono mu-law at 8 kHz")
                        return stream, call
                raise StreamError("the stream did not begin with start")
    except TimeoutError:
        raise StreamError("no start came in time") from None


async def answer(url: str, api_key: str | None, phone: ServerConnection) -> None:
    """When the stream closes, Twilio goes on with the TwiML after `<Connect>`."""
    try:
        stream_sid, call_sid = await await_start(phone)
        async with Realtime.connect(url, SESSION, api_key=api_key) as session:
            logger.info("%s: answers the call %.64r", session.session["id"], call_sid)
            await Call(phone, stream_sid, session).run()
    except* (EOFError, ConnectionClosed):
        logger.info("A caller hung up")
    except* StreamError as errors:
        logger.warning("Closing a stream: %s", errors.exceptions[0])
        await phone.close(CloseCode.POLICY_VIOLATION, str(errors.exceptions[0]))
    except* ServerError as errors:
        logger.warning("Closing a stream, since the server failed: %s", errors.exceptions[0])
        await phone.close(CloseCode.TRY_AGAIN_LATER)


def check_signature(
    auth_token: str, public_url: str, phone: ServerConnection, request: Request
) -> Response | None:
    """Twilio signs the URL that it dials, with or without a last slash."""
    offered = ",".join(request.headers.get_all("X-Twilio-Signature")).encode(errors="replace")
    for url in public_url.rstrip("/"), public_url.rstrip("/") + "/":
        digest = hmac.digest(auth_token.encode(), url.encode(), "sha1")
        if hmac.compare_digest(base64.b64encode(digest), offered):
            return None
    logger.warning("Refused a stream whose signature does not fit %s", public_url)
    return phone.respond(HTTPStatus.FORBIDDEN, "Wrong signature.\n")


async def listen(argv: list[str] | None = None) -> Server:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="of omni-duplex")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    access = parser.add_mutually_exclusive_group(required=True)
    access.add_argument("--public-url", help="the url of the TwiML's <Stream>, which Twilio signs")
    access.add_argument("--unsigned", action="store_true", help="answer anyone who can connect")
    arguments, check = parser.parse_args(argv), None
    if not arguments.unsigned:
        if not (auth_token := os.environ.get("TWILIO_AUTH_TOKEN")):
            parser.error("--public-url needs TWILIO_AUTH_TOKEN in the environment")
        check = partial(check_signature, auth_token, arguments.public_url)
    handler = partial(answer, arguments.url, os.environ.get("OMNI_DUPLEX_API_KEY"))
    return await serve(
        handler, arguments.host, arguments.port, process_request=check, compression=None
    )


async def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    await (await listen()).serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
