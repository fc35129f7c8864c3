// The Speak text tab: sends words to /v1/audio/speech/stream as they are typed.

import { $, Entry, notify } from "./page.js";
import { OUTPUT_RATE_HZ, Player } from "./player.js";
import { Socket, explain, voiceFields } from "./server.js";

const BUFFER_MS = 120;
const FINISH_AFTER_MS = 20000; // sooner than the server would drop an idle stream
const EXAMPLE =
  "This text arrives a word at a time, as it would from a language model. " +
  "Dr. Lee paid $3.50 for tea, and neither full stop ends the sentence. " +
  "Did you notice that the voice began before the text had ended?";

/** Utterances on one socket, which closes when the last is spoken. */
class Reading {
  isOpen = false; // an utterance has text and has not been finished
  #socket; // a promise, so that text typed meanwhile keeps its order
  #player;
  #onEnd;
  #owed = 0;
  #unit = null;
  #explained = false;

  constructor(player, ready, onEnd) {
    this.#player = player;
    this.#onEnd = onEnd;
    this.#socket = this.#connect(ready).catch((error) => this.#fail(error.message));
  }

  async #connect(ready) {
    await ready;
    const voice = await voiceFields();
    const socket = new Socket(
      "v1/audio/speech/stream",
      (event) => this.#receive(event),
      () => this.#fail(this.#explained ? null : "The connection to the server was lost."),
    );
    const split_granularity = $("granularity").value;
    socket.send("session.config", { response_format: "pcm", stream_audio: true, split_granularity, ...voice });
    return socket;
  }

  add(text) {
    if (!this.isOpen) this.#owed++;
    this.isOpen = true;
    // A pasted page must not exceed the server's limit on one frame.
    for (const piece of text.match(/.{1,8000}/gsu)) this.#send("input.text", { text: piece });
  }

  finish() {
    if (this.isOpen) this.#send("input.done");
    this.isOpen = false;
  }

  close() {
    this.#socket.then((socket) => socket?.close());
    this.#onEnd(this);
  }

  #send(type, fields) {
    this.#socket.then((socket) => socket?.send(type, fields));
  }

  #fail(reason) {
    if (reason) notify(reason);
    this.#onEnd(this);
  }

  #receive(event) {
    const unit = this.#unit;
    this.#explained = event.type === "error";
    switch (event.type) {
      case "audio.start":
        this.#unit = { entry: new Entry($("units"), "unit", `Unit ${event.sentence_index + 1}`) };
        this.#unit.entry.append(event.sentence_text);
        break;
      case "audio": {
        const { startsAt } = this.#player.play(event.pcm, BUFFER_MS);
        if (!unit.started) markLater(unit.entry, true, startsAt - performance.now());
        unit.started = true;
        break;
      }
      case "audio.done":
        unit.entry.node.classList.toggle("failed", event.error);
        unit.entry.note(event.error ? "failed" : `${(event.total_bytes / 2 / OUTPUT_RATE_HZ).toFixed(1)} s of audio`);
        markLater(unit.entry, false, this.#player.queuedMs);
        break;
      case "session.done":
        if (--this.#owed === 0) this.close();
        break;
      case "error":
        notify(explain(event));
    }
  }
}

const markTimers = new Set();

function markLater(entry, isPlaying, delayMs) {
  const timer = setTimeout(() => {
    markTimers.delete(timer);
    entry.node.classList.toggle("playing", isPlaying);
  }, delayMs);
  markTimers.add(timer);
}

/** `loadModel` fails if the server or the key does. Returns a function that stops the speech. */
export function setUpSpeak(loadModel) {
  const box = $("text");
  let player, reading, idleTimer, exampleTimer;
  let sent = ""; // the start of the box, which cannot be taken back
  let before = ""; // the box as it was before this edit

  function send(text) {
    if (!text.trim() && !reading?.isOpen) return;
    player ??= new Player();
    if (!reading) notify(null);
    reading ??= new Reading(player, loadModel(), (ended) => {
      if (reading === ended) reading = null;
    });
    if (text) reading.add(text);
  }

  /** Sends whole words only, so that a slip in the current one can still be mended. */
  function typed() {
    const text = box.value;
    if (!text.startsWith(sent)) {
      // What follows the edit is as sent or unsent as it was; what replaced sent text is new.
      const unsent = before.slice(sent.length);
      let kept = 0;
      while (text[kept] === sent[kept]) kept++;
      const editedInside = box.selectionEnd < text.length && text.endsWith(unsent);
      sent = text.slice(0, editedInside ? text.length - unsent.length : kept);
    }
    before = text;
    const [whole] = text.slice(sent.length).match(/^.*[\s。！？，；]|^/su);
    send(whole);
    sent += whole;
    clearTimeout(idleTimer);
    idleTimer = setTimeout(() => reading?.finish(), FINISH_AFTER_MS);
  }

  function finish() {
    clearInterval(exampleTimer);
    send(box.value.slice(sent.length));
    reading?.finish();
    box.value = sent = before = "";
  }

  function stop() {
    clearInterval(exampleTimer);
    reading?.close();
    player?.stop();
    markTimers.forEach((timer) => clearTimeout(timer));
    markTimers.clear();
    $("units").querySelectorAll(".playing").forEach((node) => node.classList.remove("playing"));
  }

  box.addEventListener("input", (event) => event.isComposing || typed());
  box.addEventListener("compositionend", typed);
  box.onkeydown = (event) => {
    if (event.key === "Escape") stop();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    finish();
  };
  $("finish").onclick = finish;
  $("stop").onclick = stop;
  $("example").onclick = () => {
    finish();
    player ??= new Player();
    const words = EXAMPLE.split(" ");
    exampleTimer = setInterval(() => {
      if (!words.length) return finish();
      box.value += `${words.shift()} `;
      typed();
    }, 180);
  };
  return stop;
}
