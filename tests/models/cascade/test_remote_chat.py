import asyncio
import os
import signal
import subprocess
import sys
from contextlib import aclosing, closing, suppress

import httpx
import psutil
import pytest

from omni_duplex.core.errors import SetupError
from omni_duplex.core.items import Message
from omni_duplex.core.settings import Sampling, Settings, Tool
from omni_duplex.models.cascade import child, remote_chat
from omni_duplex.models.cascade.chat import Finish, Question, ResponseFailed
from omni_duplex.models.cascade.child import SupervisedChild
from omni_duplex.models.cascade.remote_chat import RemoteChatModel, Upstream
from omni_duplex.models.options import ModelOptions
from tests.support import upstream as fake
from tests.support.server import wait_until
from tests.support.upstream import HANG, delta, fake_upstream, unused_port, words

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
    return chat.answer(Question(Settings(**settings), (Message("a", "user", text),)), lambda: 0)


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
    def call(index, **function):
        return delta(tool_calls=[{"index": index, "function": function}])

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
