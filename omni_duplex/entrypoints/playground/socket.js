// A WebSocket to the server.

import { CONNECTION_LOST, key } from "./server.js";
import { Watchdog } from "./watchdog.js";

/** Keeps events until it is open. Binary frames arrive as {type: "audio", pcm}. */
export class Socket {
  #socket;
  #waiting = [];
  #watchdog;

  constructor(path, { onEvent, onLost, ...watching }) {
    const url = new URL(path, location.href);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = new WebSocket(url, key() ? ["realtime", `openai-insecure-api-key.${key()}`] : []);
    socket.binaryType = "arraybuffer";
    socket.onopen = () => this.#waiting.splice(0).forEach((frame) => socket.send(frame));
    socket.onmessage = ({ data }) => {
      this.#watchdog.answered();
      onEvent(typeof data === "string" ? JSON.parse(data) : { type: "audio", pcm: data });
    };
    socket.onclose = () => onLost(CONNECTION_LOST);
    this.#socket = socket;
    this.#watchdog = new Watchdog(this, watching);
  }

  get isStalled() {
    return this.#watchdog.isStalled;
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
    this.#watchdog.stop();
  }
}
