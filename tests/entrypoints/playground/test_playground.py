"""The playground in headless Chromium, with a WAV file as its microphone."""

import json
import re
import shutil
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import httpx
import numpy as np
import pytest

from omni_duplex.audio.pcm import decode_pcm
from omni_duplex.bench.clips import wav_file
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, silence
from omni_duplex.models import load_model
from omni_duplex.models.options import ModelOptions
from tests.bench.unit_model import UnitModel
from tests.support.server import serve

pytestmark = [pytest.mark.full_model, pytest.mark.cpu]

FIXTURES = Path(__file__).parents[2] / "fixtures"
SPEECH = FIXTURES / "seed-tts" / "en" / "prompt-wavs" / "forecast.wav"
PATIENCE_MS = 120_000
RECORD_PLAYBACK = """
window.played = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
  const now = this.context.currentTime * 24000;
  played.push({start: when * 24000, length: this.buffer.length, now});
  start.call(this, when);
};
"""


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE_MS)
    return expect(locator)


@dataclass
class Visit:
    page: object
    sent: list = field(default_factory=list)
    received: list = field(default_factory=list)

    def watch(self, socket):
        socket.on("framesent", lambda frame: self.sent.append(json.loads(frame)))
        socket.on(
            "framereceived",
            lambda frame: isinstance(frame, str) and self.received.append(json.loads(frame)),
        )

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def wait_for(self, events, kind, having="type"):
        for _ in range(PATIENCE_MS // 100):
            if found := [each for each in events if each["type"] == kind and having in each]:
                return found[0]
            self.page.wait_for_timeout(100)
        pytest.fail(f"no {kind} with {having}")

    @property
    def errors(self):
        return [event for event in self.received if event["type"] == "error"]


@pytest.fixture
def visit(tmp_path):
    """Opens the page. Afterwards: a screenshot, no script error and no request to another host."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.fail("These tests need chromium on PATH.")
    faults, pages = [], []

    def open_page(served, microphone=SPEECH, permissions=("microphone", "camera"), **context):
        flags = ["--use-fake-device-for-media-stream", "--deny-permission-prompts"]
        flags.append(f"--use-file-for-fake-audio-capture={microphone}")
        browser = stack.enter_context(
            closing(playwright.chromium.launch(executable_path=chromium, args=flags))
        )
        context = {"viewport": {"width": 1100, "height": 680}, **context}
        page = browser.new_page(permissions=permissions, **context)
        page.add_init_script(RECORD_PLAYBACK)
        page.on("pageerror", faults.append)
        page.on("request", lambda each: each.url.startswith(served.url) or faults.append(each.url))
        pages.append(page)
        visit = Visit(page)
        page.on("websocket", visit.watch)
        page.goto(served.url)
        expect(page.locator("#model")).not_to_have_text("Connecting…")
        return visit

    with sync_playwright() as playwright, ExitStack() as stack:
        yield open_page
        for index, page in enumerate(pages):
            page.screenshot(path=tmp_path / f"end-{index}.png", full_page=True)
    assert not faults


@pytest.fixture(scope="module")
def cascade():
    with closing(load_model(ModelOptions(platform="cpu"))) as model, serve(model) as served:
        yield served


@pytest.fixture(scope="module")
def minicpmo():
    options = ModelOptions(str(FIXTURES / "minicpmo-tiny"), platform="cpu")
    with closing(load_model(options)) as model, serve(model) as served:
        yield served


def test_a_spoken_turn_and_barge_in_on_the_cascade(cascade, visit, tmp_path):
    body = {"input": "What should I pack for a weekend by the sea?", "response_format": "pcm"}
    spoken = httpx.post(f"{cascade.url}/v1/audio/speech", json=body, timeout=120, trust_env=False)
    looped = np.concatenate([silence(2 * OUTPUT_RATE_HZ), decode_pcm(spoken.content, "pcm16")])
    (tmp_path / "question.wav").write_bytes(wav_file(looped, OUTPUT_RATE_HZ))
    user = visit(cascade, tmp_path / "question.wav")
    page = user.page
    expect(page.locator("#camera")).to_be_hidden()
    expect(page.locator("#reference")).to_be_hidden()
    page.get_by_label("Instructions").fill("You are a travel guide. Answer in three sentences.")

    user.press("Start talking")
    user.wait_for(user.received, "input_audio_buffer.speech_stopped")
    user.press("Mute")
    expect(page.locator("#transcript .you").first).to_contain_text("weekend by the")
    expect(page.locator("#transcript .model").last).to_contain_text(re.compile(r"in \d+ ms"))
    expect(page.locator("#state")).to_have_text("Speaking")
    page.wait_for_timeout(500)
    user.press("Mute")  # the question comes round again, over the answer

    # How much text was waiting unplayed depends on the machine; what was heard must be exact.
    heard = user.wait_for(user.received, "conversation.item.retrieved")["item"]["content"][0]
    cut = page.locator("#transcript .words:has(del)").first
    assert cut.evaluate("words => words.firstChild.data") == heard["transcript"].lstrip()
    expect(cut.locator("..")).to_contain_text("interrupted")
    truncated = user.wait_for(user.received, "conversation.item.truncated")
    assert truncated["audio_end_ms"] > 0
    assert (
        "travel guide" in user.wait_for(user.received, "session.created")["session"]["instructions"]
    )
    user.press("Hang up")
    expect(page.locator("#state")).to_have_text("Not connected")
    assert not user.errors


def test_typed_text_is_spoken_before_it_ends_and_without_gaps(cascade, visit):
    user = visit(cascade)
    page = user.page
    page.get_by_role("tab", name="Speak text").click()
    page.locator("#text").press_sequentially("Dr. Lee paid $3.50 for a cup of tea. And thn")
    expect(page.locator("#units li")).to_contain_text(["s of audio"])
    page.keyboard.press("Backspace")
    page.keyboard.type("en she left\n")
    user.wait_for(user.received, "session.done")
    units = ["Dr. Lee paid $3.50 for a cup of tea.", "And then she left"]
    expect(page.locator("#units .words")).to_have_text(units)

    # A piece that came while its predecessor was still playing starts on that one's last sample.
    pieces = pairwise(page.evaluate("played"))
    joins = [
        (a["start"] + a["length"], b) for a, b in pieces if b["now"] < a["start"] + a["length"]
    ]
    assert joins
    assert all(later["start"] == pytest.approx(end, abs=1e-3) for end, later in joins)
    assert not user.errors


def test_minicpmo_takes_a_voice_and_a_camera_and_speaks(minicpmo, visit):
    user = visit(minicpmo, color_scheme="dark")
    page = user.page
    page.get_by_label("Reference voice").set_input_files(SPEECH)
    page.get_by_label("camera frame").check()
    expect(page.locator("#preview")).to_be_visible()
    user.press("Start talking")
    user.wait_for(user.sent, "input_audio_buffer.append", having="video_frames")
    user.wait_for(user.received, "duplex.unit")
    assert user.sent[0]["session"]["ref_audio"].startswith("data:audio/")

    # Random weights may listen for ever, so it is asked.
    page.get_by_label("Message").fill("Say something.")
    page.keyboard.press("Enter")
    expect(page.locator("#transcript")).to_contain_text("first audio in")
    assert page.evaluate("played.length")
    assert not user.errors


def test_by_keyboard_on_a_phone_with_markup_as_text(visit):
    markup = "<img src=x onerror=alert(1)> <b>bold</b> " + "long" * 30
    with serve(UnitModel()) as served:
        page = visit(served, viewport={"width": 360, "height": 720}).page
        page.keyboard.press("Tab")
        page.keyboard.press("ArrowRight")
        expect(page.locator("#text")).to_be_visible()
        page.keyboard.press("ArrowLeft")
        page.keyboard.press("Tab")
        expect(page.locator("#call")).to_be_focused()
        page.keyboard.press("Tab")
        page.keyboard.type(markup + "\n")
        expect(page.locator("#transcript .words")).to_have_text([markup, markup])
        assert page.locator("#transcript .words *").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_denied_microphone_is_explained(visit):
    with serve(UnitModel()) as served:
        user = visit(served, permissions=())
        user.press("Start talking")
        expect(user.page.get_by_role("alert")).to_contain_text("microphone is blocked")
        expect(user.page.locator("#call")).to_have_text("Start talking")


def test_a_key_is_asked_for_and_a_full_server_is_explained(visit):
    model = UnitModel(max_sessions=1)
    with serve(model, api_key="key") as served:
        first, second = visit(served), visit(served)
        expect(first.page.get_by_role("alert")).to_contain_text("needs an API key")
        first.page.get_by_label("API key").fill("wrong")
        first.page.keyboard.press("Enter")
        expect(first.page.get_by_role("alert")).to_contain_text("did not accept")
        for user in first, second:
            user.page.get_by_label("API key").fill("key")
            user.page.keyboard.press("Enter")
            expect(user.page.locator("#model")).to_have_text(model.name)
        first.press("Start talking")
        expect(first.page.locator("#state")).to_have_text("Listening")
        second.press("Start talking")
        expect(second.page.get_by_role("alert")).to_contain_text("server is full")


def test_editing_sent_text_repeats_nothing_and_stop_leaves_it_usable(visit):
    with serve(UnitModel()) as served:
        user = visit(served)
        page = user.page
        page.get_by_role("tab", name="Speak text").click()
        page.locator("#text").press_sequentially("One two. Thr")
        page.keyboard.press("Home")
        page.keyboard.type("Oh ")
        page.keyboard.press("End")
        page.keyboard.type("ee.\n")
        expect(page.locator("#units .words")).to_have_text(["One two.", "Three."])

        user.press("Type an example")
        expect(page.locator("#units .words").nth(2)).to_contain_text("a word at a time")
        user.press("Stop")
        page.locator("#text").fill("Again.")
        page.keyboard.press("Enter")
        expect(page.locator("#units .words").last).to_have_text("Again.")
        expect(page.get_by_role("alert")).to_be_hidden()
