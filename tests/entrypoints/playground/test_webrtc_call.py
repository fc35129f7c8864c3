"""What is particular to a call over WebRTC. test_talk_tab.py runs on both connections."""

import io
import re

import numpy as np
import pytest
from PIL import Image

from omni_duplex.bench.clips import wav_file
from omni_duplex.entrypoints.limits import Limits
from omni_duplex.entrypoints.realtime import calls
from tests.entrypoints.playground.visit import LONG_REPLY, PHONE
from tests.support.browser import expect
from tests.support.scripted import INPUT_RATE_HZ, REPLY, TRANSCRIPT, ScriptedModel, tone
from tests.support.server import serve

pytestmark = [pytest.mark.full_model, pytest.mark.cpu]

QUESTION = tone(0.4, INPUT_RATE_HZ), INPUT_RATE_HZ
NOISY_CAMERA = """() => {
  navigator.mediaDevices.getUserMedia = async () => {
    const canvas = Object.assign(document.createElement("canvas"), { width: 1280, height: 960 });
    const noise = new ImageData(1280, 960);
    noise.data.forEach((_, index) => (noise.data[index] = Math.random() * 256));
    setInterval(() => canvas.getContext("2d").putImageData(noise, 0, 0), 200);
    return canvas.captureStream();
  };
}"""
# Whether each of the timeline's two lanes has a bar that is drawn as sound.
LOUD_LANES = """(canvas) => [0, 1].map((row) => {
  const { width, height } = canvas;
  const { data } = canvas.getContext("2d").getImageData(0, (row * height) / 2, width, height / 2);
  return data.some((value, index) => index % 4 === 3 && value > 200);
})"""


@pytest.fixture
def transport():
    return "WebRTC"


def start_talking(user):
    user.press("Start talking")
    expect(user.state).to_have_text("Listening")


@pytest.mark.parametrize("viewport", [{"width": 1100, "height": 680}, PHONE], ids=["desk", "phone"])
def test_a_spoken_turn_has_its_audio_on_tracks_and_its_settings(visit, viewport):
    model = ScriptedModel()
    with serve(model) as served:
        user = visit(served, None, viewport=viewport)
        user.page.get_by_label("Instructions").fill("Count.")
        user.page.locator("#voice").select_option("bright")
        start_talking(user)
        user.say(*QUESTION)
        user.wait_for(user.received, "output_audio_buffer.stopped")
        expect(user.words).to_have_text([TRANSCRIPT, REPLY])
        expect(user.page.locator("#transcript .model")).to_contain_text(re.compile(r"in \d+ ms"))
        expect(user.state).to_have_text("Listening")
        user.wait_until(lambda: user.played_energy > 0.01)
        user.wait_until(lambda: all(user.page.locator("#timeline").evaluate(LOUD_LANES)))
        settings = model.opened[0].settings
        assert (settings.instructions.text, settings.voice.name) == ("Count.", "bright")
        assert served.metric("omni_duplex_webrtc_calls_active") == 1
        assert user.page.evaluate("document.documentElement.scrollWidth") == viewport["width"]
        assert not any(
            each["type"].endswith(("append", "audio.delta")) for each in user.sent + user.received
        )
        assert not user.errors


@pytest.mark.parametrize("cause", ["speech", "escape", "message", "hang up"])
def test_the_words_that_stay_are_those_that_the_server_played(visit, cause):
    model = ScriptedModel()
    model.reply = LONG_REPLY
    with serve(model) as served:
        user = visit(served, None)
        start_talking(user)
        user.send("Count.")
        expect(user.words.last).to_have_text(LONG_REPLY)
        user.wait_until(lambda: user.played_energy > 0.05)
        model.reply = REPLY
        {
            "speech": lambda: user.say(*QUESTION),
            "escape": lambda: user.page.keyboard.press("Escape"),
            "message": lambda: user.send("Stop."),
            "hang up": lambda: user.press("Hang up"),
        }[cause]()
        played_ms = user.wait_for(user.received, "conversation.item.truncated")["audio_end_ms"]
        cut = user.page.locator("#transcript .words:has(del)")
        heard = cut.evaluate("words => words.firstChild.data")
        assert heard and heard.split() == LONG_REPLY.split()[: played_ms // 100]
        expect(cut.locator("../div")).to_have_text(re.compile(r"Modelfirst .* msinterrupted$"))
        if cause in ("speech", "message"):
            user.wait_for(user.received, "output_audio_buffer.stopped")
            expect(user.words.last).to_have_text(REPLY)
        expect(user.state).to_have_text("Not connected" if cause == "hang up" else "Listening")
        assert not user.errors


def test_a_muted_microphone_sends_silence(visit):
    model = ScriptedModel()
    with serve(model) as served:
        user = visit(served, None)
        start_talking(user)
        user.press("Mute")
        expect(user.state).to_have_text("Muted")
        user.say(*QUESTION)
        [conversation] = model.opened
        said_by = len(conversation.samples) + INPUT_RATE_HZ
        user.wait_until(lambda: len(conversation.samples) > said_by)
        assert np.abs(conversation.samples).max() < 0.01
        user.press("Mute")
        user.say(*QUESTION)
        expect(user.words).to_have_text([TRANSCRIPT, REPLY])


def test_a_microphone_that_joins_a_typed_call_is_heard(visit):
    with serve(ScriptedModel()) as served:
        user = visit(served, None, permissions=())
        user.send("First.")
        user.wait_for(user.received, "output_audio_buffer.stopped")
        user.press("Add microphone")
        expect(user.state).to_have_text("Listening")
        user.say(*QUESTION)
        expect(user.words).to_have_text(["First.", REPLY, TRANSCRIPT, REPLY])


def test_a_reply_that_the_model_begins_says_that_it_is_not_timed(visit):
    with serve(ScriptedModel(decides_to_listen=True)) as served:
        user = visit(served, None)
        start_talking(user)
        user.say(*QUESTION)
        expect(user.words).to_have_text([REPLY])
        expect(user.page.locator("#transcript .caption span")).to_have_text("not timed over WebRTC")


def test_a_frame_and_a_voice_larger_than_an_event_arrive(visit):
    clip = wav_file(tone(12, 48_000), 48_000)
    model = ScriptedModel(sees_frames=True, clones_voices=True)
    with serve(model) as served:
        user = visit(served)
        file = {"name": "voice.wav", "mimeType": "audio/wav", "buffer": clip}
        user.page.get_by_label("Reference voice").set_input_files(file)
        user.page.evaluate(NOISY_CAMERA)
        user.page.get_by_label("camera frame").check()
        user.send("Look.")
        [conversation] = user.wait_until(lambda: model.opened)
        [frame] = user.wait_until(
            lambda: next((each.frames for each in conversation.heard if each.frames), None)
        )
        assert 320 < Image.open(io.BytesIO(frame)).width < 1280
        assert conversation.settings.voice.reference
        assert not user.errors


def test_a_message_too_long_for_the_channel_goes_back_into_its_box(visit):
    with serve(ScriptedModel()) as served:
        user = visit(served)
        user.send("語" * 90_000)
        expect(user.notice).to_contain_text("too long for WebRTC")
        expect(user.message).to_have_value("語" * 90_000)
        user.send("Short.")
        expect(user.words).to_have_text(["Short.", REPLY])


def test_a_server_without_the_extra_says_so(visit, monkeypatch):
    monkeypatch.setattr(calls, "find_spec", lambda name: None)
    with serve(ScriptedModel()) as served:
        user = visit(served)
        user.send("First.")
        expect(user.notice).to_contain_text("installed without WebRTC")
        expect(user.message).to_have_value("First.")
        user.page.get_by_label("Connection").select_option(label="WebSocket")
        user.press("Send")
        expect(user.words).to_have_text(["First.", REPLY])


@pytest.mark.parametrize("ending", ["timeout", "hang up"])
def test_a_call_whose_media_never_connects_frees_its_slot(visit, ending):
    def without_candidates(route):
        answer = route.fetch()
        route.fulfill(response=answer, body=re.sub(r"a=candidate:.*\n", "", answer.text()))

    model = ScriptedModel()
    with serve(model, Limits(configure_timeout_s=600)) as served:
        user = visit(served, has_clock=True)
        user.page.route("**/calls?*", without_candidates)
        user.send("First.")
        user.wait_until(lambda: user.page.evaluate("Boolean(window.peer?.remoteDescription)"))
        if ending == "timeout":
            user.page.clock.run_for(10_000)
            expect(user.notice).to_contain_text("needs UDP")
        else:
            user.press("Hang up")
        expect(user.message).to_have_value("First.")
        user.wait_until(lambda: not model.open_conversations)
