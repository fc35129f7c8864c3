// A WebSocket to the server, which notices when the server stops answering.

import { notify, withdraw } from "./page.js";
import { NOT_ANSWERING, PATIENCE_MS, key } from "./server.js";

const PROBE_AFTER_MS = 3000;

/** Keeps events until it is open. Binary frames arrive as {type: "audio", pcm}. */
export class Socket {
  isStalled = false;
  #socket;
  #waiting = [];
  #handlers;
  #timer; // null once closed

  /** `wantsHeartbeat` says whether to probe through the socket, which keeps a session from idling. */
  constructor(path, { onEvent, onLost, onStalled = () => {}, wantsHeartbeat = () => false }) {
    const url = new URL(path, location.href);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = new WebSocket(url, key() ? ["realtime", `openai-insecure-api-key.${key()}`] : []);
    socket.binaryType = "arraybuffer";
    socket.onopen = () => this.#waiting.splice(0).forEach((frame) => socket.send(frame));
    socket.onmessage = ({ data }) => {
      this.#answered();
      onEvent(typeof data === "string" ? JSON.parse(data) : { type: "audio", pcm: data });
    };
    socket.onclose = () => onLost("The connection to the server was lost.");
    this.#socket = socket;
    this.#handlers = { onStalled, wantsHeartbeat };
    this.#answered();
  }

  get unsentBytes() {
    return this.#socket.bufferedAmount;
  }

  send(type, fields = {}) {
    const frame = JSON.stringify({ type, ...fields });
    if (this.#socket.readyState === WebSocket.CONNECTING) this.#waiting.push(frame);
    else if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(frame);
  }

  /** Without `session.close`, the server would keep the session for a client that resumes. */
  close() {
    this.#socket.onmessage = this.#socket.onclose = null;
    this.send("session.close");
    this.#socket.close(1000);
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#setStalled(false);
  }

  #answered() {
    if (this.#timer === null) return;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#probe(), PROBE_AFTER_MS);
    this.#setStalled(false);
  }

  #probe() {
    this.#timer = setTimeout(() => {
      this.#setStalled(true);
      this.#probe();
    }, PATIENCE_MS);
    if (this.#handlers.wantsHeartbeat()) return this.send("session.heartbeat");
    fetch("health", { signal: AbortSignal.timeout(PATIENCE_MS) }).then(
      () => this.#answered(),
      () => {}, // the timer reports it
    );
  }

  #setStalled(isStalled) {
    if (isStalled === this.isStalled) return;
    this.isStalled = isStalled;
    if (isStalled) notify("stall", NOT_ANSWERING);
    else withdraw("stall");
    this.#handlers.onStalled();
  }
}
