// A WebRTC connection to the server: an audio track each way, and events on a data channel.

import { CONNECTION_LOST, PATIENCE_MS, request } from "./server.js";
import { Watchdog } from "./watchdog.js";

const CALLS = "v1/realtime/calls";
const NO_MEDIA = "WebRTC could not connect: it needs UDP to the server, which a proxy or a forwarded port does not carry. Choose WebSocket.";

export class Peer {
  #connection = new RTCPeerConnection();
  #audio = this.#connection.addTransceiver("audio");
  #channel = this.#connection.createDataChannel("oai-events");
  #handlers;
  #watchdog;
  #callId = null; // a promise of it, once the offer is on its way
  #connectTimer;

  constructor({ onEvent, onLost, ...watching }) {
    this.#handlers = { onEvent, onLost };
    this.#watchdog = new Watchdog(this, watching);
    this.#channel.onopen = () => clearTimeout(this.#connectTimer);
    this.#channel.onclose = () => onLost(CONNECTION_LOST);
    this.#channel.onmessage = ({ data }) => {
      this.#watchdog.answered();
      onEvent(JSON.parse(data));
    };
    this.#connection.onconnectionstatechange = () => {
      if (this.#connection.connectionState !== "failed") return;
      onLost(this.#channel.readyState === "connecting" ? NO_MEDIA : CONNECTION_LOST);
    };
  }

  get isStalled() {
    return this.#watchdog.isStalled;
  }

  get unsentBytes() {
    return this.#channel.bufferedAmount;
  }

  get maxEventBytes() {
    return this.#connection.sctp.maxMessageSize;
  }

  get remoteTrack() {
    return this.#audio.receiver.track;
  }

  get #isClosed() {
    return this.#connection.signalingState === "closed";
  }

  /** The offer has no candidates: the server learns this side's address from its checks. */
  async connect(query, session) {
    const offer = await this.#connection.createOffer();
    await this.#connection.setLocalDescription(offer);
    if (this.#isClosed) return;
    const body = new FormData();
    body.set("sdp", offer.sdp);
    body.set("session", new Blob([JSON.stringify(session)])); // a file, as a field is too small for a voice
    const answer = request(`${CALLS}?${query}`, { method: "POST", body });
    this.#callId = answer.then(({ headers }) => headers.get("Location").split("/").at(-1), () => null);
    const sdp = await (await answer).text();
    if (this.#isClosed) return;
    this.#connectTimer = setTimeout(() => this.#handlers.onLost(NO_MEDIA), PATIENCE_MS);
    await this.#connection.setRemoteDescription({ type: "answer", sdp });
  }

  sendTrack(track) {
    return this.#audio.sender.replaceTrack(track);
  }

  /** An event that the channel cannot carry is answered here, as the server answers one that it refuses. */
  send(type, fields = {}) {
    if (this.#channel.readyState !== "open") return;
    const text = JSON.stringify({ type, ...fields });
    if (new Blob([text]).size <= this.maxEventBytes) return this.#channel.send(text);
    const message = `That is too long for WebRTC, which carries ${this.maxEventBytes} bytes at a time. Send it in parts, or choose WebSocket.`;
    queueMicrotask(() => this.#handlers.onEvent({ type: "error", error: { message, event_id: fields.event_id } }));
  }

  /** Events still arrive until the server has answered those that were sent. Resolves after the last. */
  async close() {
    clearTimeout(this.#connectTimer);
    this.#watchdog.stop();
    this.#connection.onconnectionstatechange = this.#channel.onclose = null;
    const isConnecting = this.#channel.readyState === "connecting";
    if (this.#channel.readyState === "open") {
      this.send("session.close");
      await new Promise((resolve) => {
        this.#channel.onclose = resolve;
        setTimeout(resolve, PATIENCE_MS);
      });
    }
    this.#connection.close();
    const callId = isConnecting && (await this.#callId);
    // Without a channel, only this frees the slot at once. If it fails, the server's timeout does.
    if (callId) await request(`${CALLS}/${callId}/hangup`, { method: "POST", keepalive: true }).catch(() => {});
  }
}
