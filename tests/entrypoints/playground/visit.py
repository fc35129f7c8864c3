"""One user's page in headless Chromium, and the ways in which a server turns that user away."""

import threading
from contextlib import contextmanager
from pathlib import Path

from websockets.sync.client import connect

from omni_duplex.entrypoints.limits import Limits
from tests.support.browser import Tab
from tests.support.scripted import ScriptedModel
from tests.support.server import serve

FIXTURES = Path(__file__).parents[2] / "fixtures"
SPEECH = FIXTURES / "seed-tts" / "en" / "prompt-wavs" / "forecast.wav"
TRANSPORTS = ["WebSocket", "WebRTC"]
PHONE = {"width": 390, "height": 720}
LONG_REPLY = " ".join(f"w{index}" for index in range(600))  # plays for a minute
OBSTACLES = {"full": "server is full", "down": "cannot be reached", "key": "needs an API key"}


class Visit(Tab):
    def open_tab(self, name):
        self.page.get_by_role("tab", name=name).click()

    def enter_key(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    @property
    def message(self):
        return self.page.get_by_label("Message")

    @property
    def words(self):
        return self.page.locator("#transcript .words")

    @property
    def state(self):
        return self.page.locator("#state")

    def send(self, text):
        self.message.fill(text)
        self.press("Send")


def serve_one_user():
    """A server with one slot of each kind, and the API key `key`."""
    limits = Limits(max_speech_streams=1, configure_timeout_s=600)
    return serve(ScriptedModel(max_sessions=1), limits, api_key="key")


@contextmanager
def turned_away(user, served, obstacle):
    """During the block, a server from `serve_one_user` is full, is down, or is given no key."""
    if obstacle == "key":
        user.enter_key("")
        yield
        user.enter_key("key")
    elif obstacle == "down":
        user.page.context.set_offline(True)
        yield
        user.page.context.set_offline(False)
    else:
        gauges = ("omni_duplex_sessions_active", "omni_duplex_speech_streams_active")

        def wait_for_slots(count):
            user.wait_until(lambda: all(served.metric(name) == count for name in gauges))

        options = {"additional_headers": {"Authorization": "Bearer key"}, "proxy": None}
        wait_for_slots(0)
        with (
            connect(f"{served.ws_url}/v1/realtime", **options),
            connect(f"{served.ws_url}/v1/audio/speech/stream", **options),
        ):
            wait_for_slots(1)
            yield
        wait_for_slots(0)


@contextmanager
def frozen(served):
    """Blocks the server's event loop. Its sockets stay open."""
    is_frozen, may_go_on = threading.Event(), threading.Event()
    served.loop.call_soon_threadsafe(lambda: (is_frozen.set(), may_go_on.wait()))
    is_frozen.wait()
    try:
        yield
    finally:
        may_go_on.set()
