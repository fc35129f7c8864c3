"""Whatever an upstream LLM sends, a Realtime client gets one `response.done` and can go on."""

import gzip
import json
from itertools import repeat

import pytest

from omni_duplex.models import load_model
from omni_duplex.models.options import ModelOptions
from tests.support.realtime import of_type, sdk_client, transcript_of
from tests.support.server import serve
from tests.support.upstream import HANG, Raw, call, delta, encoded, fake_upstream, words

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

END = [delta("stop"), "[DONE]"]
GZIP = {"Content-Encoding": "gzip"}
MIB = 1 << 20


@pytest.fixture(scope="module")
def upstream():
    with fake_upstream() as server:
        server.cards[0]["max_model_len"] = 1_000_000
        yield server


@pytest.fixture(scope="module")
def served(upstream):
    options = ModelOptions(llm_url=upstream.url, stt="openai/whisper-tiny", load_format="dummy")
    model = load_model(options)
    with serve(model) as served:
        yield served
    model.close()


@pytest.fixture
def respond(upstream, served):
    """The response to a script, once the same session has also had a good one."""

    async def respond(script):
        upstream.scripts = [script]
        async with sdk_client(served) as client:
            await client.update(type="realtime", output_modalities=["text"])
            await client.say("Hello")
            response = (await client.next("response.done"))["response"]
            await client.say("Again")
            assert transcript_of(await client.until("response.done")) == "Fine."
        assert len(of_type(client.log, "response.done")) == 2
        return response

    return respond


def output_of(response):
    return [
        (item["name"], item["arguments"]) if "name" in item else item["content"][0]["text"]
        for item in response["output"]
    ]


def unescaped(text):
    return json.dumps(delta(content=text), ensure_ascii=False)


def texts(*contents):
    return [delta(content=content) for content in contents]


GOOD = {
    "line separators": ([unescaped("a\u2028b\x85c\u2029d"), *END], ["a\u2028b\x85c\u2029d"]),
    "split pair": ([*texts("Hi \ud83d", "", "\ude42!"), *END], ["Hi 🙂!"]),
    "lone halves": ([*texts("\ude42a\ud83d", "b\ud83d"), *END], ["\ufffda\ufffdb\ufffd"]),
    "surrogates in arguments": (
        [call(0, name="f", arguments='"\ud83d'), call(0, arguments='\ude42\ud83d"'), *END],
        [("f", '"🙂\ufffd"')],
    ),
    "arguments as an object": (
        [call(0, name="f", arguments={"a": "é\ud83d"}), call(1, name="g", arguments={}), *END],
        [("f", '{"a": "é\ufffd"}'), ("g", "{}")],
    ),
    "usage as a string": ([*texts("Hi"), {"usage": "many"}, *END], ["Hi"]),
    "counts as words": ([*texts("Hi"), {"usage": {"prompt_tokens": "many"}}, *END], ["Hi"]),
    "open after done": ([*words("Hi"), HANG], ["Hi"]),
    "open after the finish reason": ([*texts("Hi"), delta("stop"), HANG], ["Hi"]),
    "more after done": ([*words("Hi"), *texts(" again"), "not JSON"], ["Hi"]),
    "done without a finish reason": ([*texts("Hi"), "[DONE]"], ["Hi"]),
    "all of the event syntax": (
        [
            b'\xef\xbb\xbfdata:{"choices":\rdata: [{"delta": {"content": "Hi"}}]}\rid: 1\r\r',
            b"event: ping\ndata: now\n\n\n",
            *END,
        ],
        ["Hi"],
    ),
    "a wrong charset": (
        Raw([unescaped("é"), *END], headers={"Content-Type": "text/event-stream; charset=utf-16"}),
        ["é"],
    ),
    "gzip": (
        Raw([gzip.compress(b"".join(map(encoded, words("a" * 9000))))], headers=GZIP),
        ["a" * 9000],
    ),
    "interleaved": (
        [
            *(call(0, name="f"), call(1, name="g", arguments="["), call(0, arguments="[1")),
            *(delta(content="Hi"), call(1, arguments="2]"), call(0, arguments="]"), *END),
        ],
        [("f", "[1]"), ("g", "[2]"), "Hi"],
    ),
    "one index for all calls": (
        [call(0, "a", name="f", arguments="{}"), call(0, "b" * 9000, name="g"), *END],
        [("f", "{}"), ("g", "{}")],
    ),
}


@pytest.mark.parametrize("case", GOOD)
async def test_an_unusual_reply_arrives_whole(respond, case):
    script, output = GOOD[case]
    response = await respond(script)
    assert (response["status"], output_of(response)) == ("completed", output)


def padded(size_bytes):
    return encoded({**delta(content="a"), "padding": " " * size_bytes})


# Each is made when it is needed, and ends well if nothing stops it.
BAD = {
    "empty deltas": (lambda: [encoded(delta()) * 21_000, *END], "empty events"),
    "no newline": (lambda: [b"data: ", *repeat(b"a" * MIB, 8), b"\n\n", *END], "event of over"),
    "no blank line": (lambda: [b"data: \n" * (MIB // 4), b"\n", *END], "event of over"),
    "long stream": (lambda: [*repeat(padded(MIB // 2), 130), *END], "more than"),
    "gzip bomb": (lambda: Raw([gzip.compress(b"a" * 8 * MIB)], headers=GZIP), "event of over"),
    "not gzip": (lambda: Raw(END, headers=GZIP), "gzip"),
    "many calls": (lambda: [*(call(i, name="f") for i in range(1000)), *END], "64 calls"),
    "long name": (lambda: [call(0, name="f" * 257), *END], "malformed"),
    "surrogate in a name": (lambda: [call(0, name="f\ud83d"), *END], "malformed"),
    "number as a name": (lambda: [call(0, name=1), *END], "malformed"),
    "no name": (lambda: [call(0, name=None, arguments="{}"), *END], "without a name"),
    "list as arguments": (lambda: [call(0, name="f", arguments=[1]), *END], "malformed"),
    "deep nesting": (lambda: ["[" * 100_000, *END], "malformed"),
    "error event": (lambda: [b"event: error\ndata: {}\n\n", *END], "failed during"),
    "aborted": (lambda: [*texts("Hi"), delta("abort"), "[DONE]"], "failed during"),
    "long error": (
        lambda: Raw([b'{"message": "%s"}' % (b"a" * MIB)], status=400),
        "400: Bad Request",
    ),
    "surrogate in an error": (lambda: Raw([rb'{"message": "a\ud83d"}'], 400), "400: a\ufffd"),
}


@pytest.mark.parametrize("case", BAD)
async def test_a_bad_reply_fails_its_response_alone(respond, case):
    script, reason = BAD[case]
    response = await respond(script())
    assert response["status"] == "failed"
    assert reason in json.dumps(response["status_details"], ensure_ascii=False)
    assert len(response["output"]) <= 1


@pytest.mark.parametrize(
    ("event", "output"),
    [
        (delta(content="<" * 1_000_000), ["<" * 200_000]),
        (call(0, name="f", arguments="1" * 1_000_000), [("f", "1" * 199_999)]),
        (delta(reasoning_content="a" * 1_000_000), []),
    ],
    ids=["text", "arguments", "thoughts"],
)
async def test_a_reply_that_is_too_long_is_cut(respond, event, output):
    response = await respond([event, *END])
    assert (response["status"], output_of(response)) == ("incomplete", output)


async def test_session_options_reach_the_upstream(upstream, served):
    async with sdk_client(served) as client:
        await client.update(
            type="realtime",
            output_modalities=["text"],
            tools=[{"type": "function", "name": "time"}],
            parallel_tool_calls=False,
            extra_body={"chat_template_kwargs": {"enable_thinking": True}},
        )
        await client.say("Hello")
        await client.until("response.done")
    assert upstream.requests[-1]["chat_template_kwargs"] == {"enable_thinking": True}
    assert upstream.requests[-1]["parallel_tool_calls"] is False
