"""A scripted OpenAI-compatible chat server on loopback. `python FILE PORT` serves it as a child."""

import json
import os
import select
import sys
import threading
from collections.abc import Iterable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = object()  # in a script: send nothing more, and wait for the client to hang up

# Lets SmolLM2, which was not trained to call tools, at least see them and their calls.
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}Tool: {{ tool.function | tojson }}{{ '\\n' }}{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    "{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass
class Raw:
    """A script that sets its own status and headers. Bytes among events are sent as they are."""

    events: Iterable
    status: int = 200
    headers: dict = field(default_factory=dict)


def call(index, call_id=None, **function):
    return delta(tool_calls=[{"index": index, "id": call_id, "function": function}])


def encoded(event):
    if isinstance(event, bytes):
        return event
    data = event if isinstance(event, str) else json.dumps(event)
    return f": ping\r\n\r\ndata: {data}\r\n\r\n".encode()


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def words(text, finish_reason="stop"):
    first, *rest = text.split(" ")
    pieces = [delta(content=each) for each in (first, *(f" {word}" for word in rest))]
    usage = {"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": len(pieces)}}
    return [*pieces, delta(finish_reason), usage, "[DONE]"]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.listing:
            return self._send(self.server.listing)
        return self._send_json(200, {"data": self.server.cards, "pid": os.getpid()})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.authorization = self.headers["Authorization"]
        if "tools" in body and not self.server.takes_tools:
            return self._send_json(400, {"error": {"message": "no tool parser"}})
        for name in self.server.refused_fields & body.keys():
            return self._send_json(400, {"error": {"message": f"{name} is not supported"}})
        if not body.get("stream"):
            return self._send_json(200, {"choices": []})
        self.server.requests.append(body)
        self.server.session_ids.append(self.headers["X-Session-Id"])
        script = self.server.scripts.pop(0) if self.server.scripts else words("Fine.")
        if isinstance(script, int):
            return self._send_json(script, {"error": {"message": "upstream's own words"}})
        return self._send(script if isinstance(script, Raw) else Raw(script))

    def _send(self, script):
        self.send_response(script.status)
        for name, value in {"Content-Type": "text/event-stream", **script.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            for event in script.events:
                if event is HANG:
                    if select.select([self.connection], [], [], 60)[0]:
                        self.server.hung_up.set()
                    break
                self.wfile.write(encoded(event))

    def _send_json(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class FakeUpstream(ThreadingHTTPServer):
    """Each streamed request takes the next of `scripts`: events, a `Raw`, or an error status."""

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.cards = [{"id": "fake", "owned_by": "vllm", "max_model_len": 1024}]
        self.takes_tools = True
        self.refused_fields = set()
        self.listing = None  # a `Raw` to send in place of the cards
        self.scripts = []
        self.requests = []
        self.session_ids = []
        self.authorization = None
        self.hung_up = threading.Event()


@contextmanager
def fake_upstream():
    with FakeUpstream() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def unused_port():
    with FakeUpstream() as server:
        return server.server_port


if __name__ == "__main__":
    FakeUpstream(int(sys.argv[1])).serve_forever()
