import shutil
from contextlib import ExitStack, closing

import pytest

from omni_duplex.bench.clips import wav_file
from omni_duplex.core.pcm import silence
from tests.entrypoints.playground.visit import Visit, expect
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
FLAGS = (
    "--use-fake-device-for-media-stream",
    "--deny-permission-prompts",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@pytest.fixture
def swap_in(tmp_path):
    """Opens the page. Afterwards: a screenshot, no script error and no request to another host.

    The microphone is a WAV file, or silent. With `has_clock`, `page.clock` can skip time.
    """
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.fail("These tests need chromium on PATH.")
    faults, pages = [], []
    quiet = tmp_path / "quiet.wav"
    quiet.write_bytes(wav_file(silence(INPUT_RATE_HZ), INPUT_RATE_HZ))

    def open_page(
        served, microphone=quiet, permissions=("microphone", "camera"), has_clock=False, **context
    ):
        flags = [*FLAGS, f"--use-file-for-fake-audio-capture={microphone}"]
        browser = stack.enter_context(
            closing(playwright.chromium.launch(executable_path=chromium, args=flags))
        )
        context = {"viewport": {"width": 1100, "height": 680}, **context}
        page = browser.new_page(permissions=permissions, **context)
        if has_clock:
            page.clock.install()
        page.add_init_script(RECORD_PLAYBACK)
        page.on("pageerror", faults.append)
        page.on("request", lambda each: each.url.startswith(served.url) or faults.append(each.url))
        pages.append(page)
        swap_in = Visit(page)
        page.on("websocket", swap_in.watch)
        page.goto(served.url)
        expect(page.locator("#model")).not_to_have_text("Connecting…")
        return swap_in

    with sync_playwright() as playwright, ExitStack() as stack:
        yield open_page
        for index, page in enumerate(pages):
            page.screenshot(path=tmp_path / f"end-{index}.png", full_page=True)
    assert not faults
