"""The playground in headless Chromium, with a WAV file as its microphone."""

import re
from contextlib import closing
from itertools import pairwise

import httpx
import numpy as np
import pytest

from omni_duplex.audio.pcm import decode_pcm
from omni_duplex.bench.clips import wav_file
from omni_duplex.core.pcm import OUTPUT_RATE_HZ, silence
from omni_duplex.models import load_model
from omni_duplex.models.options import ModelOptions
from tests.bench.unit_model import UnitModel
from tests.entrypoints.playground.visit import FIXTURES, SPEECH, TRANSPORTS
from tests.support.browser import expect
from tests.support.server import serve

pytestmark = [pytest.mark.full_model, pytest.mark.cpu]


@pytest.fixture(scope="module")
def cascade():
    with closing(load_model(ModelOptions(platform="cpu"))) as model, serve(model) as served:
        yield served


@pytest.fixture(scope="module")
def minicpmo():
    options = ModelOptions(str(FIXTURES / "minicpmo-tiny"), platform="cpu")
    with closing(load_model(options)) as model, serve(model) as served:
        yield served


@pytest.mark.parametrize("transport", TRANSPORTS)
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


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_minicpmo_takes_a_voice_and_a_camera_and_speaks(minicpmo, visit, transport, monkeypatch):
    conversations, opened = minicpmo.service.model.conversations, []
    open_session = conversations.open
    monkeypatch.setattr(conversations, "open", lambda s: opened.append(s) or open_session(s))
    user = visit(minicpmo, SPEECH, color_scheme="dark")
    page = user.page
    page.get_by_label("Reference voice").set_input_files(SPEECH)
    page.get_by_label("camera frame").check()
    expect(page.locator("#preview")).to_be_visible()
    user.press("Start talking")
    user.wait_for(user.sent, "input_audio_buffer.append", having="video_frames")
    user.wait_for(user.received, "duplex.unit")
    assert opened[0].voice.reference

    # Random weights may listen for ever, so it is asked.
    page.get_by_label("Message").fill("Say something.")
    page.keyboard.press("Enter")
    expect(page.locator("#transcript")).to_contain_text("first audio in")
    if transport == "WebRTC":
        user.wait_until(lambda: user.played_energy)
    else:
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
