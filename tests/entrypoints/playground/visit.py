"""One user's page in headless Chromium, and the ways in which a server turns that user away."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from websockets.sync.client import connect

from omni_duplex.entrypoints.limits import Limits
from tests.support.scripted import ScriptedModel
from tests.support.server import serve

FIXTURES = Path(__file__).parents[2] / "fixtures"
SPEECH = FIXTURES / "seed-tts" / "en" / "prompt-wavs" / "forecast.wav"
PATIENCE_MS = 120_000
PHONE = {"width": 390, "height": 720}
OBSTACLES = {"full": "server is full", "down": "cannot be reached", "key": "needs an API key"}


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

    def open_tab(self, name):
        self.page.get_by_role("tab", name=name).click()

    def enter_key(self, key):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def wait_until(self, condition):
        """Returns the condition's value. The page's events are delivered meanwhile."""
        for _ in range(PATIENCE_MS // 100):
            if value := condition():
                return value
            self.page.wait_for_timeout(100)
        pytest.fail("the condition did not come true")

    def wait_for(self, events, kind, having="type"):
        return self.wait_until(
            lambda: next((each for each in events if each["type"] == kind and having in each), None)
        )

    @property
    def notice(self):
        return self.page.get_by_role("alert")

    @property
    def errors(self):
        return [event for event in self.received if event["type"] == "error"]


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
