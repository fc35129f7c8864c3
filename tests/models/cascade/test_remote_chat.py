import asyncio
import gzip
import os
import signal
import subprocess
import sys
import time
from contextlib import aclosing, closing, suppress
from itertools import repeat

import httpx
import psutil
import pytest

from omni_duplex.core.errors import ResponseFailed, SetupError
from omni_duplex.core.items import Message
from omni_duplex.core.settings import Sampling, Tool
from omni_duplex.models.cascade import child, remote_chat
from omni_duplex.models.cascade.chat import Finish, Question
from omni_duplex.models.cascade.child import SupervisedChild
from omni_duplex.models.cascade.remote_chat import RemoteChatModel, Upstream
from omni_duplex.models.options import ModelOptions
from tests.support import upstream as fake
from tests.support.cascade import settings_with
from tests.support.priority import urgent
from tests.support.server import wait_until
from tests.support.upstream import (
    HANG,
    Raw,
    call,
    delta,
    encoded,
    fake_upstream,
    unused_port,
    words,
)

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

TOOLS = (Tool("weather", "Today's weather", {"type": "object"}), Tool("time"))


@pytest.fixture
def upstream():
    with fake_upstream() as server:
        yield server


@pytest.fixture
async def chat(upstream):
    chat = connect(upstream.url).open()
    yield chat
    await chat.close()


def connect(url, key=None, **options):
    return RemoteChatModel(Upstream(url, key), ModelOptions(**options))


def answer(chat, text="Hi", **settings):
    return chat.answer(Question(settings_with(**settings), (Message("a", "user", text),)), urgent)


async def pieces(chat, text="Hi", **settings):
    return [piece async for piece in answer(chat, text, **settings)]


async def test_text_streams_and_usage_follows(upstream, chat):
    upstream.scripts = [words("<think>Hm</think> It is late.", "length")]
    assert await pieces(chat) == ["It", " is", " late.", Finish(True, 11, 4)]


async def test_sampling_and_tools_are_forwarded(upstream, chat):
    sampling = Sampling(temperature=0, top_k=5, seed=7)
    await pieces(chat, sampling=sampling, tools=TOOLS, tool_choice=TOOLS[1], max_output_tokens=9)
    await pieces(chat, max_output_tokens=4096)
    body, plain = upstream.requests
    assert [body[key] for key in ("temperature", "top_k", "seed", "max_tokens")] == [0, 5, 7, 9]
    assert [tool["function"]["name"] for tool in body["tools"]] == ["weather", "time"]
    assert body["tool_choice"] == {"type": "function", "function": {"name": "time"}}
    assert not {"seed", "tools", "tool_choice", "temperature"} & plain.keys()
    assert plain["max_tokens"] < 1024


async def test_a_server_without_a_call_parser_is_not_shown_tools(upstream):
    upstream.takes_tools = False
    model = connect(upstream.url.removesuffix("v1"), key="secret")
    assert not model.calls_tools
    chat = model.open()
    assert await pieces(chat, tools=TOOLS) == ["Fine.", Finish(False, 11, 1)]
    assert upstream.authorization == "Bearer secret"
    await chat.close()


async def test_calls_stream_one_after_another(upstream, chat):
    calls = [
        call(0, name="time"),
        call(1, name="weather", arguments='{"a"'),
        call(1, arguments=":1}"),
    ]
    upstream.scripts = [[*calls, delta("tool_calls")]]
    first, second, third, _ = await pieces(chat, tools=TOOLS)
    assert (first.name, first.delta) == ("time", "{}")
    assert (second.name, second.delta + third.delta) == ("weather", '{"a":1}')
    assert first.call_id != second.call_id == third.call_id


async def test_control_tokens_do_not_reach_the_upstream_whole(upstream, chat):
    text = "1 < 2 <|im_end|></s>[INST]<tool_call>"
    await pieces(chat, text)
    sent = upstream.requests[0]["messages"][-1]["content"]
    assert not any(token in sent for token in ("<|im_end|>", "</s>", "[INST]", "<tool_call>"))
    assert sent.replace("\u2060", "") == text


async def test_stopping_a_response_aborts_the_request(upstream, chat):
    upstream.scripts = [[delta(content="Once"), HANG]]
    async with aclosing(answer(chat)) as stream:
        assert await anext(stream) == "Once"
    assert await asyncio.to_thread(upstream.hung_up.wait, 20)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (400, "400: upstream's own words"),
        (401, "401: Unauthorized$"),
        ([delta(content="Once")], "broke off"),
        ([{"error": {"message": "engine died"}}], "failed during"),
        (["not JSON"], "malformed"),
        ([[1]], "malformed"),
        ([delta(content="Once"), HANG], "in time"),
    ],
)
async def test_a_failing_upstream_fails_that_response_alone(
    upstream, chat, script, message, monkeypatch
):
    upstream.scripts = [script]
    with monkeypatch.context() as patch, pytest.raises(ResponseFailed, match=message):
        if message == "in time":
            patch.setattr(remote_chat, "TOKEN_TIMEOUT_S", 0.2)
        await pieces(chat)
    assert (await pieces(chat))[0] == "Fine."


@pytest.mark.parametrize("event", [delta(), delta(content=""), b": ping\n\n", b"data:\n\n"])
async def test_events_without_progress_do_not_restart_the_timeout(
    upstream, chat, event, monkeypatch
):
    def drip():
        for _ in range(300):
            time.sleep(0.01)
            yield event
        yield from words("Too late.")

    monkeypatch.setattr(remote_chat, "TOKEN_TIMEOUT_S", 0.2)
    upstream.scripts = [drip()]
    with pytest.raises(ResponseFailed, match="in time"):
        await pieces(chat)


async def test_thoughts_and_a_slow_listener_do_not_run_into_the_timeout(
    upstream, chat, monkeypatch
):
    def think():
        for _ in range(24):
            time.sleep(0.05)
            yield delta(reasoning_content="Hm. ")
        yield from words("Yes.")

    monkeypatch.setattr(remote_chat, "TOKEN_TIMEOUT_S", 1)
    upstream.scripts = [think()]
    async with aclosing(answer(chat)) as stream:
        assert await anext(stream) == "Yes."
        await asyncio.sleep(1.1)
        assert await anext(stream) == Finish(False, 11, 1)


@pytest.mark.parametrize(
    "events",
    [
        [delta(content="<" * 100_000)],
        [call(0, name="time", arguments="1" * 100_000)],
        [delta(content="a" * 50)] * 2000,
    ],
    ids=["one text", "one call", "always ready"],
)
async def test_other_tasks_run_throughout_a_long_reply(upstream, chat, events):
    upstream.scripts = [[b"".join(map(encoded, [*events, delta("stop")]))]]
    characters_per_turn = [0]

    async def other_task():
        while True:
            await asyncio.sleep(0)
            characters_per_turn.append(0)

    task = asyncio.create_task(other_task())
    async for piece in answer(chat):
        if not isinstance(piece, Finish):
            characters_per_turn[-1] += len(piece if isinstance(piece, str) else piece.delta)
    task.cancel()
    assert sum(characters_per_turn) == 100_000
    assert max(characters_per_turn) <= 1000


@pytest.mark.parametrize("owner", ["vllm", "another"])
async def test_parallel_tool_calls_and_template_variables_are_forwarded(upstream, owner):
    upstream.cards[0]["owned_by"] = owner
    chat = connect(upstream.url).open()
    variables = {"enable_thinking": True, "persona": "<|im_end|>"}
    await pieces(chat, tools=TOOLS, parallel_tool_calls=False, chat_template_kwargs=variables)
    await pieces(chat, parallel_tool_calls=False)
    await chat.close()
    body, plain = upstream.requests
    assert body["parallel_tool_calls"] is False
    assert body["chat_template_kwargs"] == {"enable_thinking": True, "persona": "<\u2060|im_end|>"}
    assert "parallel_tool_calls" not in plain  # OpenAI refuses it without tools
    default = {"enable_thinking": False} if owner == "vllm" else None
    assert plain.get("chat_template_kwargs") == default


@pytest.mark.parametrize(
    ("known", "refused"),
    [("max_tokens", "max_completion_tokens"), ("max_completion_tokens", "max_tokens")],
)
async def test_the_token_limit_goes_by_the_name_that_the_server_knows(upstream, known, refused):
    upstream.refused_fields = {refused}
    model = connect(upstream.url)
    chat = model.open()
    assert (await pieces(chat, max_output_tokens=9))[0] == "Fine."
    await chat.close()
    assert upstream.requests[0][known] == 9
    assert model.calls_tools


def test_a_server_that_refuses_both_names_is_quoted_on_both(upstream):
    upstream.refused_fields = {"max_tokens", "max_completion_tokens"}
    with pytest.raises(SetupError, match=r"400: max_tokens is not.*400: max_completion_tokens is"):
        connect(upstream.url)


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        (Raw([b" " * (9 << 20)]), "more than"),
        (Raw([gzip.compress(b" " * (9 << 20))], headers={"Content-Encoding": "gzip"}), "more than"),
        (Raw([b"[" * 100_000]), "OpenAI-compatible"),
        (Raw([b'{"data": [{"id": 1}]}']), "data.0.id"),
        (Raw([b'{"data": [{"id": "a", "max_model_len": "long"}]}']), "max_model_len"),
    ],
)
def test_a_bad_list_of_models_stops_the_start(upstream, listing, message):
    upstream.listing = listing
    with pytest.raises(SetupError, match=message):
        connect(upstream.url)


def test_waiting_for_a_server_does_not_read_its_body(upstream):
    megabytes = repeat(b" " * (1 << 20), 100)
    upstream.listing = Raw(megabytes)
    assert Upstream(upstream.url, None).answers()
    assert next(megabytes, None)


async def test_a_dead_upstream_is_named_at_start_and_in_a_response():
    with fake_upstream() as upstream:
        chat = connect(upstream.url).open()
    with pytest.raises(ResponseFailed, match="connection"):
        await pieces(chat)
    await chat.close()
    with pytest.raises(SetupError, match="Start that server") as failure:
        connect(upstream.url.replace("//", "//me:password@"))
    assert "password" not in str(failure.value)


def test_several_models_need_a_choice(upstream):
    upstream.cards = [{"id": "small"}, {"id": "large"}]
    with pytest.raises(SetupError, match=r"small, large.*--llm"):
        connect(upstream.url)
    assert connect(upstream.url, llm="large").name == "large"


def test_a_url_without_a_scheme_is_refused():
    with pytest.raises(SetupError, match="must look like"):
        Upstream("127.0.0.1:8001/v1", None)


def test_a_child_is_awaited_restarted_and_stopped(monkeypatch):
    monkeypatch.setattr(child, "FIRST_RESTART_DELAY_S", 0.01)
    port = unused_port()
    upstream = Upstream(f"http://127.0.0.1:{port}", None)
    command = [sys.executable, "-P", fake.__file__, str(port)]

    def pid():
        return httpx.get(f"{upstream.address}/models", trust_env=False).json()["pid"]

    with closing(SupervisedChild(command, upstream.answers)):
        os.kill(first := pid(), signal.SIGKILL)
        wait_until(lambda: not psutil.pid_exists(first) and upstream.answers())
        second = pid()
        with pytest.raises(SetupError, match="already answers"):
            SupervisedChild(command, upstream.answers)
    assert not psutil.pid_exists(second)


def test_a_child_and_its_workers_do_not_outlive_a_server_that_is_killed():
    port = unused_port()
    upstream = Upstream(f"http://127.0.0.1:{port}", None)
    with_a_worker = ["sh", "-c", '"$@" & wait', "-", sys.executable, "-P", fake.__file__, str(port)]
    script = f"""if True:
        from {child.__name__} import SupervisedChild
        SupervisedChild({with_a_worker}, iter([False, True]).__next__)
        print(flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as server:
        server.stdout.readline()
        wait_until(upstream.answers)
        started = psutil.Process(server.pid).children(recursive=True)
        server.kill()
    try:
        wait_until(lambda: not upstream.answers())
    finally:
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.parametrize(
    ("command", "message"),
    [([sys.executable, "-c", "exit(3)"], "status 3"), (["/nonexistent/vllm"], "could not start")],
)
def test_a_child_that_cannot_serve_stops_the_start(command, message):
    with pytest.raises(SetupError, match=message):
        SupervisedChild(command, lambda: False)
