from contextlib import ExitStack

import pytest

from omni_duplex.bench.clips import wav_file
from omni_duplex.core.pcm import silence
from tests.entrypoints.playground.visit import Visit
from tests.support.browser import expect, launch
from tests.support.scripted import INPUT_RATE_HZ

RECORD_PLAYBACK = """
window.played = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
  const now = this.context.currentTime * 24000;
  played.push({start: when * 24000, length: this.buffer.length, now});
  start.call(this, when);
};
"""


@pytest.fixture
def transport():
    """The connection that `visit` chooses, for a test to parametrize."""


@pytest.fixture
def visit(tmp_path, transport):
    """Opens the page. Afterwards: a screenshot, no script error and no request to another host.

    The microphone is a WAV file, silent by default; with None it says what `Visit.say` is given.
    With `has_clock`, `page.clock` can skip time.
    """
    from playwright.sync_api import sync_playwright

    faults, pages = [], []
    quiet = tmp_path / "quiet.wav"
    quiet.write_bytes(wav_file(silence(INPUT_RATE_HZ), INPUT_RATE_HZ))

    def open_page(
        served, microphone=quiet, permissions=("microphone", "camera"), has_clock=False, **context
    ):
        flag = f"--use-file-for-fake-audio-capture={microphone}"
        browser = stack.enter_context(launch(playwright, flag))
        context = {"viewport": {"width": 1100, "height": 680}, **context}
        page = browser.new_page(permissions=permissions, **context)
        if has_clock:
            page.clock.install()
        page.add_init_script(RECORD_PLAYBACK)
        page.on("pageerror", faults.append)
        page.on("request", lambda each: each.url.startswith(served.url) or faults.append(each.url))
        pages.append(page)
        user = Visit(page)
        if microphone is None:
            user.script_microphone()
        page.goto(served.url)
        expect(page.locator("#model")).not_to_have_text("Connecting…")
        if transport:
            page.get_by_label("Connection").select_option(label=transport)
        return user

    with sync_playwright() as playwright, ExitStack() as stack:
        yield open_page
        for index, page in enumerate(pages):
            page.screenshot(path=tmp_path / f"end-{index}.png", full_page=True)
    assert not faults
