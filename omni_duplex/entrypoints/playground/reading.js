// One socket to /v1/audio/speech/stream: utterances go in, and their units come back.

import { notify, withdraw } from "./page.js";
import { explain, voiceFields } from "./server.js";
import { Socket } from "./socket.js";

const SERVER_FAULTS = ["resource_exhausted", "server_error"]; // the same text may work later

export class Reading {
  #socket; // a promise, so that text typed meanwhile keeps its order
  #handlers; // null once closed
  #isOpen = false; // an utterance has text and has not been finished
  #hasAudio = false;
  #owed = 0; // utterances that await their `session.done`

  /** `onEvent` gets the units' events. Then either `onDone` or `onFailed`, unless it is closed first. */
  constructor(loadModel, granularity, handlers) {
    this.#handlers = handlers;
    this.#socket = this.#connect(loadModel, granularity).catch((error) => this.#fail(error.message));
  }

  async #connect(loadModel, split_granularity) {
    if (!(await loadModel())) return this.#fail();
    const voice = await voiceFields();
    if (!this.#handlers) return;
    const socket = new Socket("v1/audio/speech/stream", {
      onEvent: (event) => this.#receive(event),
      onLost: (reason) => this.#fail(reason),
    });
    socket.send("session.config", { response_format: "pcm", stream_audio: true, split_granularity, ...voice });
    return socket;
  }

  add(text) {
    if (!this.#isOpen && !text.trim()) return;
    if (!this.#isOpen) this.#owed++;
    this.#isOpen = true;
    // A pasted page must not exceed the server's limit on one frame.
    for (const piece of text.match(/.{1,8000}/gsu) ?? []) this.#send("input.text", { text: piece });
  }

  finish() {
    if (this.#isOpen) this.#send("input.done");
    this.#isOpen = false;
  }

  close() {
    this.#handlers = null;
    this.#socket.then((socket) => socket?.close());
  }

  #send(type, fields) {
    this.#socket.then((socket) => socket?.send(type, fields));
  }

  #fail(reason) {
    if (reason && this.#handlers) notify("session", reason);
    this.#handlers?.onFailed();
  }

  #receive(event) {
    if (event.type === "session.done") {
      if (--this.#owed === 0) this.#handlers.onDone();
    } else if (event.type !== "error") {
      // Whatever stopped the last reading is mended.
      if (event.type === "audio" && !this.#hasAudio) withdraw("session");
      this.#hasAudio ||= event.type === "audio";
      this.#handlers.onEvent(event);
    } else if ("sentence_index" in event && !SERVER_FAULTS.includes(event.code)) {
      notify("session", explain(event)); // only that unit cannot be spoken
    } else {
      this.#fail(event.code === "idle_timeout" ? null : explain(event));
    }
  }
}
