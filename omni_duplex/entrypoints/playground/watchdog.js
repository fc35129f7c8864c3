// Notices when the server stops answering on a connection that is still open.

import { notify, withdraw } from "./page.js";
import { NOT_ANSWERING, PATIENCE_MS } from "./server.js";

const PROBE_AFTER_MS = 3000;

export class Watchdog {
  isStalled = false;
  #connection;
  #handlers;
  #timer; // null once stopped

  /** `wantsHeartbeat` says whether to probe through the connection, which keeps a session from idling. */
  constructor(connection, { onStalled = () => {}, wantsHeartbeat = () => false }) {
    this.#connection = connection;
    this.#handlers = { onStalled, wantsHeartbeat };
    this.answered();
  }

  answered() {
    if (this.#timer === null) return;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#probe(), PROBE_AFTER_MS);
    this.#setStalled(false);
  }

  stop() {
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#setStalled(false);
  }

  #probe() {
    this.#timer = setTimeout(() => {
      this.#setStalled(true);
      this.#probe();
    }, PATIENCE_MS);
    if (this.#handlers.wantsHeartbeat()) return this.#connection.send("session.heartbeat");
    fetch("health", { signal: AbortSignal.timeout(PATIENCE_MS) }).then(
      () => this.answered(),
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
