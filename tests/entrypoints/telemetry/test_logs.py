"""Request ids, and the two formats of the log."""

import io
import json
import logging
import re

import pytest
from websockets.exceptions import InvalidStatus

from omni_duplex.entrypoints.telemetry.logs import log_handler
from tests.support.realtime import raw_client
from tests.support.scripted import ScriptedModel
from tests.support.server import serve, wait_until

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

KEY = {"Authorization": "Bearer key"}


@pytest.fixture(scope="module")
def served():
    with serve(ScriptedModel(), api_key="key", allowed_origins=["https://app.example"]) as served:
        yield served


@pytest.fixture
def log(caplog):
    """Call it with a format, and it returns a function that reads the lines so far."""
    caplog.set_level(logging.INFO, "omni_duplex")
    handlers, stream = [], io.StringIO()

    def start(log_format):
        handlers.append(log_handler(log_format))
        handlers[-1].setStream(stream)
        logging.root.addHandler(handlers[-1])
        return lambda: stream.getvalue().splitlines()

    yield start
    for handler in handlers:
        logging.root.removeHandler(handler)


@pytest.mark.parametrize("path", ["/health", "/v1/models", "/nowhere"])
def test_a_usable_id_comes_back_with_any_answer(served, path):
    headers = {"X-Request-Id": "a1-b2_c3.d4:e5", "Origin": "https://app.example"}
    reply = served.http.get(path, headers=headers)
    assert reply.headers["X-Request-Id"] == "a1-b2_c3.d4:e5"
    assert "X-Request-Id" in reply.headers["Access-Control-Expose-Headers"]


def test_any_other_is_replaced_by_a_new_one(served):
    offers = [b"", b"x" * 129, b"a ending=failed", b'"', b"%s", b"a\tb", "é".encode()]
    replies = [served.http.get("/health", headers={"X-Request-Id": each}) for each in offers]
    ids = {reply.headers["X-Request-Id"] for reply in [*replies, served.http.get("/health")]}
    assert len(ids) == 8 and all(re.fullmatch("req_[0-9a-f]{24}", each) for each in ids)


async def test_a_refused_socket_has_an_id(served):
    with pytest.raises(InvalidStatus, match="401") as refusal:
        async with raw_client(served, additional_headers={"X-Request-Id": "mine"}):
            pass
    assert refusal.value.response.headers["X-Request-Id"] == "mine"


async def test_json_lines_carry_the_ids_of_their_own_session(served, log):
    lines = log("json")
    async with (
        raw_client(served, additional_headers=KEY | {"X-Request-Id": "first"}) as first,
        raw_client(served, additional_headers=KEY) as second,
    ):
        for client in first, second:
            await client.say("Hello")
            await client.next("response.done")
    wait_until(lambda: len(lines()) == 6)
    assert first.socket.response.headers["X-Request-Id"] == "first"
    for client in first, second:
        session_id = client.log[0]["session"]["id"]
        own = [line for line in map(json.loads, lines()) if line["session_id"] == session_id]
        request_id = client.socket.response.headers["X-Request-Id"]
        assert [line["request_id"] for line in own] == [request_id] * 3
        turn = own[1]
        assert (turn["event"], turn["level"], turn["output_tokens"]) == ("turn", "INFO", 5)
        assert turn["first_audio_ms"] <= turn["total_ms"] and turn["timestamp"].endswith("+00:00")


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_crash_is_logged_under_the_id_that_its_answer_has(served, log, monkeypatch, log_format):
    lines = log(log_format)
    monkeypatch.setattr(served.service.model, "usage", lambda: 1 / 0)
    reply = served.http.get("/metrics")
    assert reply.status_code == 500
    wait_until(lines)
    if log_format == "text":
        assert f" request_id={reply.headers['X-Request-Id']}\n" in "\n".join(lines())
    else:
        (line,) = map(json.loads, lines())
        assert line["request_id"] == reply.headers["X-Request-Id"]
        assert "ZeroDivisionError" in line["exc_info"]
