"""Function calling on the engine. No small model calls tools by itself, so calls are forced."""

import json
from contextlib import closing

import pytest

from omni_duplex.core.items import FunctionCall, FunctionOutput, Message
from omni_duplex.core.settings import Sampling, Settings, Tool
from omni_duplex.engine.hub import fetch
from omni_duplex.engine.scheduler import Scheduler
from omni_duplex.models.cascade.chat import CallPiece, Question
from omni_duplex.models.cascade.local_chat import LocalChatModel
from omni_duplex.models.options import ModelOptions
from omni_duplex.platforms import select_platform
from tests.support.cascade import SMALL_LLM
from tests.support.upstream import TOOL_TEMPLATE

pytestmark = [pytest.mark.core_model, pytest.mark.cpu]

WEATHER = Tool("weather", "The weather in a city", {"properties": {"city": {"type": "string"}}})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llm")
    for file in fetch(SMALL_LLM, ["*.json", "merges.txt", "model.safetensors"]).iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    with closing(Scheduler(select_platform("cpu", "float32"))) as scheduler:
        yield LocalChatModel(scheduler, ModelOptions(llm=str(folder), max_sessions=1))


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
    pieces = [piece async for piece in chat.answer(Question(settings, items), lambda: 0)]
    await chat.close()
    calls = [piece for piece in pieces if isinstance(piece, CallPiece)]
    assert len(calls) > 1
    assert {piece.name for piece in calls} == {"weather"}
    assert json.loads("".join(piece.delta for piece in calls)) == {"city": "Oslo"}
