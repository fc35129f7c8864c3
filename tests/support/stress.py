"""The real models that the stress tests run on, and what their sessions ask of them."""

from pathlib import Path

from tests.support.cascade import SMALL_LLM
from tests.support.realtime import audio_of

MODELS = {
    "cascade": {"llm": SMALL_LLM, "stt": "openai/whisper-tiny"},
    "minicpmo": {"model": str(Path(__file__).parents[1] / "fixtures/minicpmo-tiny")},
}


async def assert_answers(client):
    await client.say("Hello", max_output_tokens=8)
    events = await client.until("response.done")
    assert events[-1]["response"]["status"] in ("completed", "incomplete")
    assert audio_of(events)


async def ask_to_read(client):
    """Start a long response, which does not hang on what the model chooses to say."""
    content = [{"type": "input_text", "text": "The river runs down to the sea. " * 40}]
    response = {
        "conversation": "none",
        "instructions": "You are a text-to-speech engine.",
        "input": [{"type": "message", "role": "user", "content": content}],
    }
    await client.send("response.create", response=response)
