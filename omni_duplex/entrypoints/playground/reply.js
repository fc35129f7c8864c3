// One reply of the model: its entry in the transcript, and how much of it was played.

import { $, Entry } from "./page.js";

export class Reply {
  itemId = null; // known from its first text or audio
  audioMs = 0; // this and the next, where the page plays it
  endsAtMs = 0; // by the player's clock
  isPlayed = false; // to its end, where the server plays it
  isDone = false;
  isCut = false;
  #isStruck = false;
  #entry = null;
  #spans = []; // {startMs, text}: text comes just before the audio that speaks it

  constructor(id) {
    this.id = id;
  }

  get entry() {
    return (this.#entry ??= new Entry($("transcript"), "model", "Model"));
  }

  addText(text) {
    if (this.#spans.at(-1)?.startMs !== this.audioMs) this.#spans.push({ startMs: this.audioMs, text: "" });
    this.#spans.at(-1).text += text;
    this.entry.append(text);
  }

  finish(status) {
    this.isDone = true;
    if (this.isCut || status === "cancelled") return;
    if (status === "failed") this.entry.node.classList.add("failed");
    if (status !== "completed") this.entry.note(status === "failed" ? "failed" : "cut short");
    if (!this.#spans.some(({ text }) => text.trim())) this.entry.append("(no words)");
  }

  cut() {
    this.isCut = true;
    this.#entry?.note("interrupted");
  }

  /** Strikes out what comes after `playedMs`, taking speech to be evenly paced. */
  keepUpTo(playedMs) {
    const heard = this.#spans.map(({ startMs, text }, index) => {
      const endMs = this.#spans[index + 1]?.startMs ?? this.audioMs;
      if (playedMs <= startMs) return "";
      if (playedMs >= endMs) return text;
      const length = (text.length * (playedMs - startMs)) / (endMs - startMs);
      const words = [...new Intl.Segmenter(undefined, { granularity: "word" }).segment(text)];
      return text.slice(0, words.findLast(({ index }) => index <= length).index);
    });
    this.keepOnly(heard.join(""));
  }

  keepOnly(heard) {
    this.#isStruck = true;
    this.#entry?.keepOnly(heard);
  }

  /** The server will not say what was heard. */
  leaveUnconfirmed() {
    if (!this.#isStruck) this.#entry?.note("unknown how much was played");
  }
}
