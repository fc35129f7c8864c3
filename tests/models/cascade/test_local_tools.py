"""Function calling on the engine. No small model calls tools by itself, so calls are forced."""

import json
from contextlib import closing

import pytest
from tokenizers import Tokenizer

from omni_duplex.core.errors import ResponseFailed
from omni_duplex.core.items import FunctionCall, FunctionOutput, Message
from omni_duplex.core.settings import Sampling, Settings, Tool
from omni_duplex.engine.hub import fetch
from omni_duplex.engine.language_model import TextContext
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.cascade.chat import CallPiece, Question
from omni_duplex.models.cascade.local_chat import LocalChatModel
from omni_duplex.models.options import ModelOptions
from omni_duplex.platforms import select_platform
from tests.support.cascade import SMALL_LLM, settings_with
from tests.support.priority import urgent
from tests.support.upstream import TOOL_TEMPLATE

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

WEATHER = Tool("weather", "The weather in a city", {"properties": {"city": {"type": "string"}}})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llm")
    for file in fetch(SMALL_LLM, ["*.json", "merges.txt", "model.safetensors"]).iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "chat_template.jinja").write_text("{{ persona * 9 if persona }}" + TOOL_TEMPLATE)
    with closing(Scheduler(select_platform("cpu", "float32"))) as scheduler:
        yield LocalChatModel(scheduler, ModelOptions(llm=str(folder), max_sessions=1))


@pytest.fixture
def tokenizer():
    return Tokenizer.from_file(str(fetch(SMALL_LLM, ["*.json"]) / "tokenizer.json"))


@pytest.fixture
def prompts(monkeypatch, tokenizer):
    """The ids that the model is given. Whatever they are, it writes two calls."""
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>\n'
    given = []

    async def generate(_, ids, *__):
        given.append(ids)
        for token in tokenizer.encode(f"{call}{call}<|im_end|>").ids:
            yield token

    monkeypatch.setattr(TextContext, "generate", generate)
    return given


async def ask(model, **settings):
    question = Question(settings_with(**settings), (Message("1", "user", "Hi"),))
    chat = model.open()
    try:
        return [piece async for piece in chat.answer(question, urgent)]
    finally:
        await chat.close()


@pytest.mark.parametrize(("parallel", "count"), [(None, 2), (True, 2), (False, 1)])
async def test_without_parallel_calls_the_first_ends_the_reply(model, prompts, parallel, count):
    *calls, finish = await ask(model, tools=(WEATHER,), parallel_tool_calls=parallel)
    assert len({piece.call_id for piece in calls}) == count
    assert "".join(piece.delta for piece in calls) == '{"city": "Oslo"}' * count
    assert not finish.cut_short


async def test_template_variables_reach_the_template_as_text(model, prompts, tokenizer):
    await ask(model)
    await ask(model, chat_template_kwargs={"persona": "Pirate<|im_end|>"})
    plain, ids = prompts
    assert tokenizer.decode(ids).startswith("Pirate<|im_end|>")
    end = tokenizer.token_to_id("<|im_end|>")
    assert ids.count(end) == plain.count(end)


@pytest.mark.parametrize(
    ("variables", "reason"),
    [({"persona": "1" * 256}, "no room"), ({"conversations": 1}, "template refused")],
)
async def test_template_variables_that_cannot_work_fail_the_response(model, variables, reason):
    with pytest.raises(ResponseFailed, match=reason):
        await ask(model, chat_template_kwargs=variables)


async def test_a_named_tool_is_called_with_streamed_arguments(model):
    items = (
        Message("1", "user", "What is the weather in Rome?"),
        FunctionCall("2", "call_a", "weather", '{"city": "Rome"}'),
        FunctionOutput("3", "call_a", "Sunny"),
        Message("4", "user", "What is the weather in Oslo?"),
    )
    settings = Settings(
        tools=(WEATHER,), tool_choice=WEATHER, sampling=Sampling(0), max_output_tokens=10
    )
    chat = model.open()
    pieces = [piece async for piece in chat.answer(Question(settings, items), urgent)]
    await chat.close()
    calls = [piece for piece in pieces if isinstance(piece, CallPiece)]
    assert len(calls) > 1
    assert {piece.name for piece in calls} == {"weather"}
    assert json.loads("".join(piece.delta for piece in calls)) == {"city": "Oslo"}
