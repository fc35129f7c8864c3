import json
import tracemalloc

import pytest

from omni_duplex.core.errors import ResponseFailed
from omni_duplex.core.settings import Settings, Tool
from omni_duplex.models.cascade.chat import CallPiece
from omni_duplex.models.cascade.markup import ReplyReader, forced_call_start

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

TRICKY = {"city": 'a "}" \\', "more": {"note": "</tool_call>"}}


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def read(reply, step, tools=("weather", "time")):
    reader = ReplyReader(tools)
    pieces = [p for at in range(0, len(reply), step) for p in reader.feed(reply[at : at + step])]
    pieces += reader.finish()
    calls = {}
    for piece in pieces:
        if isinstance(piece, CallPiece):
            key = piece.call_id, piece.name
            calls[key] = calls.get(key, "") + piece.delta
    text = "".join(piece for piece in pieces if isinstance(piece, str))
    return text, [(name, json.loads(arguments)) for (_, name), arguments in calls.items()]


@pytest.mark.parametrize("step", [1, 3, 1000])
@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        ("1 < 2 and <b>bold</b> <t", "1 < 2 and <b>bold</b> <t", []),
        ("<think>\nHm, <tool_call>.</think>\n\nYes.", "Yes.", []),
        ("One moment." + call("weather", TRICKY), "One moment.", [("weather", TRICKY)]),
        (call("time", {}) + "\n" + call("time", {}) + "\n", "", [("time", {})] * 2),
        (
            '<tool_call>{"arguments": {"a": 1}, "name": "time"}</tool_call>',
            "",
            [("time", {"a": 1})],
        ),
        ('<tool_call>{"name": "time"}', "", [("time", {})]),
    ],
)
def test_text_and_calls_do_not_depend_on_token_boundaries(reply, text, calls, step):
    assert read(reply, step) == (text, calls)


@pytest.mark.parametrize("step", [7, 10**6])
def test_a_long_call_in_an_unusual_layout_is_read(step):
    arguments = {"note": "word " * 2000}
    reply = f"<tool_call>{json.dumps({'arguments': arguments, 'name': 'time'})}</tool_call>"
    assert read(f"{reply}{reply}Done.", step) == ("Done.", [("time", arguments)] * 2)


@pytest.mark.parametrize("unit", ["<", "<t", "<think></think>a"])
def test_the_rest_of_a_long_text_is_not_copied_at_each_bracket(unit):
    text, reader = unit * (60_000 // len(unit)), ReplyReader(["time"])
    tracemalloc.start()
    try:
        length = sum(map(len, reader.feed(text)))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert length + sum(map(len, reader.finish())) == len(text.replace("<think></think>", ""))
    assert peak_bytes < len(text) / 2


def test_an_escaped_lone_surrogate_is_replaced():
    reply = '<tool_call>{"name": "time", "arguments": "\\"\\ud83d\\""}</tool_call>'
    assert read(reply, 5) == ("", [("time", "\ufffd")])


def test_arguments_stream_before_the_call_is_complete():
    (piece,) = ReplyReader(["weather"]).feed('<tool_call>{"name": "weather", "arguments": {"ci')
    assert (piece.name, piece.delta) == ("weather", '{"ci')


def test_without_tools_a_call_is_only_text():
    assert read(call("time", {}), 2, tools=()) == (call("time", {}), [])


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (call("launch", {}), "not a tool"),
        ("<tool_call>[1]</tool_call>", "malformed"),
        pytest.param("<tool_call>" + "[" * 20_000, "malformed", id="nested"),
        ('<tool_call>{"name": "time", "arguments": {"a": ', "unfinished"),
    ],
)
def test_a_bad_call_fails_the_response(reply, reason):
    with pytest.raises(ResponseFailed, match=reason):
        read(reply, 2)


def test_a_forced_start_reads_as_the_chosen_call():
    tools = (Tool("weather"), Tool("time"))
    named = forced_call_start(Settings(tools=tools, tool_choice=tools[1]))
    required = forced_call_start(Settings(tools=tools, tool_choice="required"))
    assert read(named + " {}}", 4) == ("", [("time", {})])
    assert read(required + 'weather", "arguments": {}}', 4) == ("", [("weather", {})])
    assert forced_call_start(Settings(tools=tools)) == ""
