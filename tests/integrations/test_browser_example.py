"""examples/browser: `@openai/agents-realtime` in Chromium, over WebRTC with a client secret."""

import base64
import re
import shutil
import subprocess
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from omni_duplex.models import load_model
from omni_duplex.models.options import ModelOptions
from tests.support.browser import Tab, expect, launch
from tests.support.cascade import shared_cascade, speech
from tests.support.minicpmo import tiny_model
from tests.support.realtime import GA_EVENT, of_type
from tests.support.scripted import INPUT_RATE_HZ, ScriptedModel, tone
from tests.support.server import serve
from tests.support.upstream import call, delta, fake_upstream, words

pytestmark = [pytest.mark.full_model, pytest.mark.cpu]

EXAMPLE = Path(__file__).parents[2] / "examples" / "browser"
KEY = "key-of-this-test"
QUESTIONS = {
    "dragon": "Please tell me a long story about a dragon.",
    "France": "What is the capital of France?",
    "Tokyo": "What time is it in Tokyo?",
}
ANSWER = "The clock in the kitchen says that dinner is ready."
RECORD = """() => {
  window.recorder = new MediaRecorder(new MediaStream([peer.getReceivers()[0].track]));
  recorder.start();
}"""
RECORDING = """async () => {
  const { data } = await new Promise((resolve) => {
    recorder.ondataavailable = resolve;
    recorder.stop();
  });
  return btoa(Array.from(new Uint8Array(await data.arrayBuffer()), (byte) =>
    String.fromCharCode(byte)).join(""));
}"""


@contextmanager
def example_server(served, key):
    """Yields its URL."""
    node = shutil.which("node") or pytest.fail("These tests need node on PATH.")
    if not (EXAMPLE / "node_modules").exists():
        pytest.fail("These tests need `npm install` in examples/browser.")
    env = {"OMNI_DUPLEX_URL": served.url, "OMNI_DUPLEX_API_KEY": key, "PORT": "0"}
    command = [node, EXAMPLE / "server.js"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


@pytest.fixture(scope="module", params=[shared_cascade, tiny_model], ids=["cascade", "minicpmo"])
def model(request):
    return request.param()


@pytest.fixture(scope="module")
def upstream():
    with fake_upstream() as server:
        yield server


@pytest.fixture(scope="module")
def scripted_cascade(upstream):
    options = ModelOptions(platform="cpu", llm_url=upstream.url, stt="openai/whisper-tiny")
    with closing(load_model(options)) as model:
        yield model


@pytest.fixture(scope="module")
def questions():
    return {topic: speech(text) for topic, text in QUESTIONS.items()}


@pytest.fixture
def visit():
    """Serves a model and opens the page. Afterwards: valid events, no complaint, no API key."""
    from playwright.sync_api import sync_playwright

    faults, requests, users = [], [], []

    def open_page(model, key=KEY):
        served = stack.enter_context(serve(model, api_key=KEY, allowed_origins=["*"]))
        url = stack.enter_context(example_server(served, key))
        page = stack.enter_context(launch(playwright)).new_page()
        page.on("pageerror", faults.append)
        page.on(
            "console", lambda line: line.location["url"].endswith(".js") and faults.append(line)
        )
        page.on("request", lambda each: requests.append((each.url, each.headers)))
        users.append(user := Tab(page))
        user.script_microphone()
        page.goto(url)
        return user, served

    with sync_playwright() as playwright, ExitStack() as stack:
        yield open_page
    assert not faults
    assert all(url.startswith("http://127.0.0.1:") for url, _ in requests)
    assert KEY not in str(requests)
    for user in users:
        assert not user.errors
        for event in user.received:
            GA_EVENT.validate_python(event, strict=True)


def start_call(user):
    user.press("Call")
    expect(user.page.locator("#interrupt")).to_be_enabled()


def hang_up(user, served):
    expect(user.page.locator("#error")).to_be_empty()
    user.press("Hang up")
    user.wait_until(lambda: served.metric("omni_duplex_sessions_closed_total", reason="hung_up"))


def history(user):
    return user.page.locator("#history li")


def words_in(served, recording):
    reply = served.http.post(
        "/v1/audio/transcriptions",
        files={"file": base64.b64decode(recording)},
        headers={"Authorization": f"Bearer {KEY}"},
    )
    return reply.raise_for_status().json()["text"]


def test_the_agent_is_interrupted_and_then_finishes_a_spoken_turn(visit, model, questions):
    user, served = visit(model)
    start_call(user)
    assert user.received[0]["session"]["max_output_tokens"] == 100  # the secret's

    user.say(questions["dragon"], INPUT_RATE_HZ)
    first_id = user.wait_for(user.received, "output_audio_buffer.started")["response_id"]
    user.wait_until(lambda: user.played_energy > 0.001)
    user.say(questions["France"], INPUT_RATE_HZ)
    assert user.wait_for(user.received, "output_audio_buffer.cleared")["response_id"] == first_id
    energy = user.played_energy
    last_id = user.wait_for(user.received, "output_audio_buffer.stopped")["response_id"]
    assert user.played_energy > energy

    first, last = (event["response"] for event in of_type(user.received, "response.done"))
    assert (first["id"], last["id"]) == (first_id, last_id)
    reason = (last["status_details"] or {}).get("reason")
    assert (last["status"], reason) in [("completed", None), ("incomplete", "max_output_tokens")]
    (cut,) = of_type(user.received, "conversation.item.truncated")
    assert cut["item_id"] == first["output"][0]["id"] and cut["audio_end_ms"] > 0
    items = [event["item"] for event in of_type(user.received, "conversation.item.retrieved")]
    heard = next(item for item in items if item["id"] == cut["item_id"])["content"][0]["transcript"]
    written, answer = (each["output"][0]["content"][0]["transcript"] for each in (first, last))
    assert written.startswith(heard)
    lines = history(user).all_text_contents()
    assert lines[1::2] == [f"assistant: {heard}", f"assistant: {answer}"]
    if model.capabilities.transcribes:
        assert "dragon" in lines[0] and "France" in lines[2]
    hang_up(user, served)


def test_the_page_runs_a_tool_and_the_answer_is_heard(visit, scripted_cascade, upstream, questions):
    arguments = call(0, "call_1", name="get_time", arguments='{"timeZone": "Asia/Tokyo"}')
    upstream.scripts = [[arguments, delta("tool_calls"), "[DONE]"], words(ANSWER)]
    upstream.requests.clear()  # of the warm-up
    user, served = visit(scripted_cascade)
    start_call(user)
    user.page.evaluate(RECORD)
    user.say(questions["Tokyo"], INPUT_RATE_HZ)
    user.wait_for(user.received, "output_audio_buffer.stopped")
    user.page.wait_for_timeout(1000)  # for the browser's jitter buffer
    assert "kitchen" in words_in(served, user.page.evaluate(RECORDING)).lower()

    asked, answered = upstream.requests
    assert [tool["function"]["name"] for tool in asked["tools"]] == ["get_time"]
    *_, calling, result = answered["messages"]
    assert (result["role"], result["tool_call_id"]) == ("tool", calling["tool_calls"][0]["id"])
    assert re.fullmatch(r"\d+:\d\d:\d\d\s[AP]M GMT\+9", result["content"])
    expect(history(user)).to_contain_text(["Tokyo?", result["content"], ANSWER])
    hang_up(user, served)


def test_the_interrupt_button_cancels_a_reply_and_cuts_it(visit):
    model = ScriptedModel()
    model.reply = " ".join(["word"] * 100)
    model.may_finish.clear()
    user, served = visit(model)
    start_call(user)
    user.say(tone(0.4, INPUT_RATE_HZ), INPUT_RATE_HZ)
    user.wait_until(lambda: user.played_energy > 0.05)
    user.press("Interrupt")
    assert user.wait_for(user.received, "response.done")["response"]["status"] == "cancelled"
    played_ms = user.wait_for(user.received, "conversation.item.truncated")["audio_end_ms"]
    expect(history(user).last).to_have_text("assistant:" + " word" * (played_ms // 100))
    hang_up(user, served)


def test_a_wrong_api_key_is_explained_on_the_page(visit):
    user, _ = visit(ScriptedModel(), key="wrong")
    user.press("Call")
    expect(user.notice).to_contain_text("The API key is missing or wrong.")
    expect(user.page.locator("#call")).to_be_enabled()
