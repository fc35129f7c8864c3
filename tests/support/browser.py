"""Headless Chromium on loopback, and a view of a page's WebRTC calls from outside its code."""

import base64
import json
import shutil
from contextlib import closing

import pytest

from omni_duplex.bench.clips import wav_file

PATIENCE_MS = 120_000

_FLAGS = (
    "--use-fake-device-for-media-stream",
    "--deny-permission-prompts",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-features=WebRtcHideLocalIpsWithMdns",
    "--allow-loopback-in-peer-connection",  # for a machine that has no other interface
)
_TAP_CALLS = """
const createDataChannel = RTCPeerConnection.prototype.createDataChannel;
RTCPeerConnection.prototype.createDataChannel = function (...options) {
  window.peer = this;
  const channel = createDataChannel.apply(this, options);
  const send = channel.send.bind(channel);
  channel.send = (text) => (send(text), void noteSent(text));
  channel.addEventListener("message", ({ data }) => noteReceived(data));
  return channel;
};
"""
_SCRIPT_MICROPHONE = """
const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (constraints) => {
  if (!constraints.audio) return getUserMedia(constraints);
  const context = new AudioContext();
  const microphone = context.createMediaStreamDestination();
  const quiet = new ConstantSourceNode(context, { offset: 0 });  // or it would send no packets
  quiet.connect(microphone);
  quiet.start();
  window.say = async (wav) => {
    const file = Uint8Array.from(atob(wav), (character) => character.charCodeAt(0));
    const buffer = await context.decodeAudioData(file.buffer);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(microphone);
    await new Promise((resolve) => { source.onended = resolve; source.start(); });
  };
  return microphone.stream;
};
"""
_PLAYED_ENERGY = """async () => [...(await peer.getStats()).values()]
  .find(({ type }) => type === "inbound-rtp")?.totalAudioEnergy ?? 0"""


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE_MS)
    return expect(locator)


def launch(playwright, *flags):
    chromium = shutil.which("chromium") or pytest.fail("These tests need chromium on PATH.")
    return closing(playwright.chromium.launch(executable_path=chromium, args=[*_FLAGS, *flags]))


class Tab:
    """A page, with the events that it has sent and received on sockets and data channels."""

    def __init__(self, page):
        self.page, self.sent, self.received = page, [], []
        page.on("websocket", self._watch)
        page.expose_function("noteSent", self._note_sent)
        page.expose_function("noteReceived", self._note_received)
        page.add_init_script(_TAP_CALLS)

    @property
    def notice(self):
        return self.page.get_by_role("alert")

    @property
    def errors(self):
        return [event for event in self.received if event["type"] == "error"]

    @property
    def played_energy(self):
        """Of the last call's track. Chromium counts only what an audio element takes from it."""
        return self.page.evaluate(_PLAYED_ENERGY)

    def script_microphone(self):
        """From the next load, the microphone is silent but for what `say` is given."""
        self.page.add_init_script(_SCRIPT_MICROPHONE)

    def say(self, samples, rate_hz):
        """Returns when it has been said."""
        wav = wav_file(samples, rate_hz)
        self.page.evaluate("(wav) => say(wav)", base64.b64encode(wav).decode())

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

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

    def _watch(self, socket):
        socket.on("framesent", self._note_sent)
        socket.on("framereceived", self._note_received)

    def _note_sent(self, frame):
        self.sent.append(json.loads(frame))

    def _note_received(self, frame):
        if isinstance(frame, str):
            self.received.append(json.loads(frame))
