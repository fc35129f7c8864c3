// One conversation over /v1/realtime, in the duplex dialect, which every model speaks.

import { INPUT_RATE_HZ, cameraFrame, openMicrophone } from "./devices.js";
import { $, Entry, element, notify, withdraw } from "./page.js";
import { OUTPUT_RATE_HZ, Player } from "./player.js";
import { Reply } from "./reply.js";
import { explain, fromBase64, toBase64, voiceFields } from "./server.js";
import { Socket } from "./socket.js";

// A native model's first piece is 0.84 s long and its next comes a second later.
const NATIVE_BUFFER_MS = 300;
const CASCADE_BUFFER_MS = 80;
const MAX_UNSENT_BYTES = 1024 * 1024;
// A reply ended, or began, by itself just before our cancel or request arrived.
const HARMLESS_ERRORS = ["response_cancel_not_active", "conversation_already_has_active_response"];

export class Call {
  phase = "connecting"; // then "open", then "ended"
  muted = false;
  #player = new Player(() => this.#onChange());
  #timeline;
  #onChange;
  #onUnsent;
  #socket;
  #cameraTimer;
  #closeMicrophone;
  #capabilities;
  #modelDecides;
  #sentMs = 0;
  #sentAt = 0;
  #unitsEnded = 0;
  #turnEndedAt = null; // the user's, until it is answered
  #spoken = new Map(); // item id -> Entry of the user's speech that awaits its transcript
  #replies = []; // those that may still be heard, oldest first
  #cutEntries = new Map(); // item id -> Entry that awaits the server's word on what was heard
  #typed = new Map(); // item id -> {text, entry, note} of a message that the server has not confirmed
  #typedCount = 0;

  /** `onUnsent` gets the text of typed messages that did not reach the conversation. */
  constructor(timeline, onChange, onUnsent) {
    this.#timeline = timeline;
    this.#onChange = onChange;
    this.#onUnsent = onUnsent;
  }

  get isStalled() {
    return Boolean(this.#socket?.isStalled);
  }

  get hasMicrophone() {
    return Boolean(this.#closeMicrophone);
  }

  get isSpeaking() {
    return this.#player.isPlaying;
  }

  get isResponding() {
    return this.#unfinishedReplies.length > 0;
  }

  get #unfinishedReplies() {
    const isUnplayed = (reply) => this.isSpeaking && reply.endsAtMs > this.#player.nowMs;
    return this.#replies.filter((reply) => !reply.isCut && (!reply.isDone || isUnplayed(reply)));
  }

  async open(capabilities, withMicrophone) {
    this.#capabilities = capabilities;
    this.#modelDecides = capabilities.decides_to_listen && $("turns").value === "model";
    const session = {
      modalities: ["text", "audio"],
      input_audio_format: "pcm16",
      sample_rate_hz: INPUT_RATE_HZ,
      output_audio_format: "pcm16",
      turn_detection: this.#modelDecides ? null : { type: "server_vad" },
      extra_body: { auto_response: this.#modelDecides },
      ...(await voiceFields()),
    };
    if ($("instructions").value.trim()) session.instructions = $("instructions").value;
    if (capabilities.transcribes) session.input_audio_transcription = { model: "whisper-1" };
    if (withMicrophone && this.phase !== "ended") await this.addMicrophone();
    if (this.phase === "ended") return;
    this.#socket = new Socket("v1/realtime?duplex=1&autostart=0", {
      onEvent: (event) => this.#receive(event),
      onLost: (reason) => this.end(reason),
      onStalled: this.#onChange,
      wantsHeartbeat: () => this.phase === "open" && (this.hasMicrophone || this.isResponding || this.#typed.size > 0),
    });
    this.#socket.send("session.update", { session });
    // Frames travel with audio, so without a microphone they get a second of silence.
    this.#cameraTimer = setInterval(() => {
      if (!this.hasMicrophone && $("camera").checked) this.#hear(new Int16Array(INPUT_RATE_HZ));
    }, 1000);
  }

  async addMicrophone() {
    const close = await openMicrophone(
      (chunk) => this.#hear(chunk),
      () => this.end("The microphone was disconnected."),
    );
    if (this.phase === "ended" || this.hasMicrophone) return close();
    this.#closeMicrophone = close;
    this.#onChange();
  }

  end(reason) {
    if (this.phase === "ended") return;
    this.phase = "ended";
    this.#socket?.close();
    this.#closeMicrophone?.();
    clearInterval(this.#cameraTimer);
    this.interrupt();
    this.#player.close();
    this.#timeline.stop();
    this.#spoken.forEach((entry) => entry.append("(cut off)"));
    this.#takeBack([...this.#typed.keys()]);
    if (reason) notify("session", reason);
    this.#onChange();
  }

  say(text) {
    const id = `typed_${this.#typedCount++}`;
    const entry = new Entry($("transcript"), "you", "You");
    entry.append(text);
    this.#typed.set(id, { text, entry, note: entry.note("sending…") });
    if (this.phase === "open") this.#sendTyped(id);
  }

  /** Stops the replies, and tells the server how much of each was heard. */
  interrupt({ cancel = true } = {}) {
    for (const reply of this.#unfinishedReplies) {
      const audio_end_ms = reply.cut(this.#player.nowMs);
      const item_id = reply.itemId;
      if (cancel && !reply.isDone) this.#socket.send("response.cancel", { response_id: reply.id });
      if (!item_id) continue;
      this.#cutEntries.set(item_id, reply.entry);
      this.#socket.send("conversation.item.truncate", { item_id, content_index: 0, audio_end_ms });
      this.#socket.send("conversation.item.retrieve", { item_id });
    }
    this.#player.stop();
    this.#timeline.cutModel();
    this.#onChange();
  }

  #sendTyped(id) {
    const content = [{ type: "input_text", text: this.#typed.get(id).text }];
    const item = { id, type: "message", role: "user", content };
    this.#socket.send("conversation.item.create", { event_id: id, item });
    this.#turnEndedAt = performance.now();
  }

  #confirmTyped(id) {
    this.#typed.get(id).note.remove();
    this.#typed.delete(id);
    if (this.#typed.size) return; // one reply answers them all
    this.interrupt();
    this.#socket.send("response.create");
  }

  #takeBack(ids) {
    const messages = ids.map((id) => this.#typed.get(id));
    ids.forEach((id) => this.#typed.delete(id));
    messages.forEach(({ entry }) => entry.node.remove());
    if (messages.length) this.#onUnsent(messages.map(({ text }) => text).join(" "));
  }

  #hear(chunk) {
    if (this.phase !== "open") return;
    if (this.#socket.unsentBytes > MAX_UNSENT_BYTES) {
      return this.end("The call ended: the server, or the connection to it, fell too far behind the microphone.");
    }
    if (this.muted) chunk.fill(0); // a native model keeps time by the audio that it gets
    const chunkMs = (chunk.length * 1000) / INPUT_RATE_HZ;
    this.#sentMs += chunkMs;
    this.#sentAt = performance.now();
    const frame = this.#sentMs % 1000 === 0 && cameraFrame();
    const picture = frame ? { video_frames: [frame] } : {};
    this.#socket.send("input_audio_buffer.append", { audio: toBase64(chunk.buffer), ...picture });
    this.#timeline.add("you", chunk, INPUT_RATE_HZ, this.#sentAt - chunkMs, 32768);
  }

  /** When the microphone passed this point of the session's input. */
  #timeOf(inputMs) {
    return this.#sentAt - Math.max(0, this.#sentMs - inputMs);
  }

  #receive(event) {
    const reply = this.#replies.find(({ id, isCut }) => id === (event.response_id ?? event.response?.id) && !isCut);
    switch (event.type) {
      case "session.created":
        this.#begin();
        break;
      case "conversation.item.added":
        if (this.#typed.has(event.item.id)) this.#confirmTyped(event.item.id);
        break;
      case "input_audio_buffer.speech_started":
        this.interrupt({ cancel: false }); // the server has cancelled it
        this.#spoken.set(event.item_id, new Entry($("transcript"), "you", "You"));
        break;
      case "input_audio_buffer.speech_stopped":
        this.#turnEndedAt = this.#timeOf(event.audio_end_ms);
        if (!this.#capabilities.transcribes) this.#transcribed(event.item_id, "(spoken)");
        break;
      case "conversation.item.input_audio_transcription.completed":
        this.#transcribed(event.item_id, event.transcript.trim() || "(no words)");
        break;
      case "conversation.item.input_audio_transcription.failed":
        this.#transcribed(event.item_id, "(not understood)");
        break;
      case "response.created":
        this.#replies = [...this.#unfinishedReplies, new Reply(event.response.id)];
        break;
      case "response.output_audio_transcript.delta":
        if (!reply) break;
        reply.itemId = event.item_id;
        reply.addText(event.delta);
        break;
      case "response.output_audio.delta":
        if (reply) this.#play(reply, event);
        break;
      case "response.done":
        reply?.finish(event.response.status);
        if (event.response.status === "failed") notify("session", explain(event.response.status_details.error));
        break;
      case "conversation.item.retrieved":
        this.#cutEntries.get(event.item.id)?.keepOnly(event.item.content[0]?.transcript ?? "");
        this.#cutEntries.delete(event.item.id);
        break;
      case "duplex.unit":
        this.#unitsEnded = event.unit_index + 1;
        break;
      case "session.expired":
        return this.end("The session ended because it was idle or reached its time limit.");
      case "session.closed":
        return this.end(); // an error has said why
      case "error":
        if (this.phase === "connecting") return this.end(explain(event.error));
        if (this.#typed.has(event.error.event_id)) this.#takeBack([event.error.event_id]);
        if (!HARMLESS_ERRORS.includes(event.error.code)) notify("session", explain(event.error));
    }
    this.#onChange();
  }

  #begin() {
    this.phase = "open";
    this.#timeline.start();
    const earlier = $("transcript").children[$("transcript").childElementCount - this.#typed.size - 1];
    if (earlier && !earlier.matches(".divider")) {
      earlier.after(element("li", "divider", "A new call: the model does not remember the ones above"));
    }
    for (const id of this.#typed.keys()) this.#sendTyped(id);
  }

  #transcribed(itemId, text) {
    this.#spoken.get(itemId)?.append(text);
    this.#spoken.delete(itemId);
  }

  #play(reply, event) {
    reply.itemId = event.item_id;
    if (!reply.audioMs) {
      withdraw("session"); // whatever went wrong before, it works now
      const since = this.#turnEndedAt ?? this.#timeOf((this.#unitsEnded + 1) * 1000);
      this.#turnEndedAt = null;
      reply.entry.note(`first audio in ${Math.round(performance.now() - since)} ms`);
    }
    const bufferMs = this.#capabilities.decides_to_listen ? NATIVE_BUFFER_MS : CASCADE_BUFFER_MS;
    const { samples, startsAt } = this.#player.play(fromBase64(event.delta), bufferMs);
    reply.audioMs += (samples.length * 1000) / OUTPUT_RATE_HZ;
    reply.endsAtMs = this.#player.nowMs + this.#player.queuedMs;
    this.#timeline.add("model", samples, OUTPUT_RATE_HZ, startsAt);
  }
}
