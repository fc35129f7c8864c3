// Speaks a text that is still being written and edited.
//
// The server cannot take words back, and forgets them when a socket closes. So the text is kept
// here, with the end of each unit in it. After an edit, a failure or a stop, the socket is closed
// and the next one gets the text from the end of the last unit that still holds.

import { $, Entry } from "./page.js";
import { OUTPUT_RATE_HZ, Player } from "./player.js";
import { Reading } from "./reading.js";

const BUFFER_MS = 120;

const hasEnded = ({ state }) => state === "spoken" || state === "failed";

export class Speaker {
  units = []; // {end, entry, state}: "sent", then "playing", then "spoken"; or "failed"
  sentLength = 0;
  #text = "";
  #completeLength = 0; // this much is to be spoken without waiting for more
  #sendsWords = false; // whole words after that are sent too
  #arriving = null; // the unit between its `audio.start` and its `audio.done`
  #restartIsDue = false; // once that unit has arrived
  #unitCount = 0;
  #reading = null;
  #player;
  #loadModel;
  #onChange;
  #onHalt;

  /** `onHalt` is called when the rest will not be spoken unless it is asked for again. */
  constructor(loadModel, { onChange, onHalt }) {
    this.#loadModel = loadModel;
    this.#onChange = onChange;
    this.#onHalt = onHalt;
  }

  /** Where the text begins that has not been played to a unit's end. */
  get playedLength() {
    return this.units.findLast(hasEnded)?.end ?? 0;
  }

  /** `text` differs from the last from `editedAt` on. A unit that this touches is spoken again. */
  update(text, { editedAt = text.length, completeLength = 0, sendsWords = false }) {
    this.#player ??= new Player();
    this.#text = text.toWellFormed();
    if (editedAt < this.#completeLength) this.#completeLength = 0;
    this.#completeLength = Math.max(this.#completeLength, completeLength);
    this.#sendsWords = sendsWords;
    if (editedAt < this.#unitsLength) {
      this.#silence();
      this.units = this.units.filter(({ end }) => end <= editedAt);
    }
    if (editedAt < this.sentLength) this.restart();
    else this.#send();
  }

  /** Sends again what is not yet a unit, with the settings as they are now. */
  restart() {
    this.#restartIsDue = true;
    if (!this.#arriving) this.#rewind();
    this.#send();
  }

  /** Forgets the text if all that was sent has been played, and says whether it did. */
  resetIfIdle() {
    if (this.#reading || !this.units.every(hasEnded)) return false;
    this.units = [];
    this.#text = "";
    this.sentLength = this.#completeLength = 0;
    return true;
  }

  stop() {
    this.#silence();
    this.#halt();
  }

  get #unitsLength() {
    return this.units.at(-1)?.end ?? 0;
  }

  #send() {
    if (!this.#restartIsDue) {
      if (this.sentLength <= this.#completeLength) {
        this.#sendUpTo(this.#completeLength);
        this.#reading?.finish();
      }
      // Whole words only, so that a slip in the current one is mended without a restart.
      const [words] = this.#text.slice(this.sentLength).match(/^.*[\s。！？，；]|^/su);
      if (this.#sendsWords) this.#sendUpTo(this.sentLength + words.length);
    }
    this.#onChange();
  }

  #sendUpTo(length) {
    const text = this.#text.slice(this.sentLength, length);
    if (text.trim()) {
      this.#reading ??= new Reading(this.#loadModel, $("granularity").value, {
        onEvent: (event) => this.#receive(event),
        onDone: () => this.#disconnect(),
        onFailed: () => this.#fail(),
      });
    }
    this.#reading?.add(text);
    this.sentLength = length;
  }

  #disconnect() {
    this.#reading?.close();
    this.#reading = null;
  }

  #rewind() {
    this.#disconnect();
    this.#restartIsDue = false;
    this.sentLength = this.#unitsLength;
  }

  /** Units that have arrived play on, unless half a unit is queued behind them. */
  #fail() {
    if (this.#arriving?.hasAudio) return this.stop();
    if (this.#arriving) {
      this.units.pop().entry.node.remove();
      this.#unitCount--;
      this.#arriving = null;
    }
    this.#halt();
  }

  #halt() {
    this.#rewind();
    this.#completeLength = 0;
    this.#sendsWords = false;
    this.#onHalt();
  }

  /** Stops playback, and takes back the units that it had not finished. */
  #silence() {
    this.#player?.stop();
    const { playedLength } = this;
    for (const { entry, state, end } of this.units) {
      if (end <= playedLength) continue;
      entry.node.classList.remove("playing");
      entry.note(state === "playing" ? "stopped" : "not played");
      if (state !== "playing") entry.keepOnly("");
    }
    this.units = this.units.filter(({ end }) => end <= playedLength);
    this.#arriving = null;
  }

  #receive(event) {
    const unit = this.#arriving;
    switch (event.type) {
      case "audio.start": {
        const text = event.sentence_text; // a trimmed piece of what was sent
        const entry = new Entry($("units"), "unit", `Unit ${++this.#unitCount}`);
        entry.append(text);
        this.#arriving = { end: this.#text.indexOf(text, this.#unitsLength) + text.length, entry, state: "sent" };
        this.units.push(this.#arriving);
        break;
      }
      case "audio":
        if (!unit.hasAudio) this.#markInTurn(unit, "playing");
        unit.hasAudio = true;
        this.#player.play(event.pcm, BUFFER_MS);
        break;
      case "audio.done":
        unit.entry.note(event.error ? "failed" : `${(event.total_bytes / 2 / OUTPUT_RATE_HZ).toFixed(1)} s of audio`);
        if (event.finish_reason === "length") unit.entry.note("cut short");
        this.#markInTurn(unit, event.error ? "failed" : "spoken");
        this.#arriving = null;
        if (this.#restartIsDue) this.restart();
    }
  }

  #markInTurn(unit, state) {
    this.#player.afterQueued(() => {
      unit.state = state;
      unit.entry.node.className = `unit ${state}`;
      this.#onChange();
    });
  }
}
