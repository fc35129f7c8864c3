"""A blocking client of the speech-stream socket, and frames that the server must refuse."""

import json
from contextlib import contextmanager

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect


class Client:
    def __init__(self, socket):
        self.socket = socket

    def send(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def say(self, *texts):
        for text in texts:
            self.send("input.text", text=text)
        self.send("input.done")

    def until(self, kind):
        """Every message up to one of `kind`; a binary frame is of type "binary"."""
        messages = []
        while not messages or messages[-1]["type"] != kind:
            frame = self.socket.recv(60)
            is_binary = isinstance(frame, bytes)
            messages.append({"type": "binary", "data": frame} if is_binary else json.loads(frame))
        return messages

    def close_code(self):
        with pytest.raises(ConnectionClosed) as closed:
            self.socket.recv(20)
        return closed.value.rcvd.code


@contextmanager
def dial(served):
    url = f"{served.ws_url}/v1/audio/speech/stream"
    with connect(url, max_size=None, close_timeout=0.2) as socket:
        yield Client(socket)


@contextmanager
def stream(served, **config):
    with dial(served) as client:
        client.send("session.config", **config)
        yield client


def of(messages, kind, field):
    return [message[field] for message in messages if message["type"] == kind]


def kinds(messages):
    return [message["type"] for message in messages]


def padded(size_bytes):
    """An input.text of exactly this size, mostly in three-byte characters."""
    room = size_bytes - len('{"type":"input.text","text":""}')
    return '{"type":"input.text","text":"' + "…" * (room // 3) + " " * (room % 3) + '"}'


BAD_FRAMES = {
    "{": "invalid_json",
    "[" * 100_000: "invalid_json",
    "[]": "invalid_value",
    b"audio": "invalid_frame",
    '{"type": "sing"}': "invalid_value",
    '{"type": ["input.done"]}': "invalid_value",
    '{"type": "input.text", "text": 5}': "invalid_value",
    '{"type": "session.config", "voice": "nobody"}': "invalid_value",
    '{"type": "session.config", "split_granularity": "word"}': "invalid_value",
    '{"type": "session.config", "stream_audio": true}': "invalid_value",
    padded(128 * 1024 + 1): "message_too_large",
    json.dumps({"type": "session.config", "x": "x" * 4 * 1024 * 1024}): "message_too_large",
}
