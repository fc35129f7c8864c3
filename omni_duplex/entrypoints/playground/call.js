// One conversation over /v1/realtime, in the duplex dialect, which every model speaks.

import { CHUNK_MS, INPUT_RATE_HZ, cameraFrame, openMicrophone } from "./devices.js";
import { $, Entry, notify } from "./page.js";
import { OUTPUT_RATE_HZ, Player } from "./player.js";
import { Socket, explain, fromBase64, toBase64, voiceFields } from "./server.js";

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
  #socket;
  #closeMicrophone;
  #capabilities;
  #modelDecides;
  #sentMs = 0;
  #sentAt = 0;
  #unitsEnded = 0;
  #turnEndedAt = null; // the user's, until it is answered
  #spoken = new Map(); // item id -> Entry of the user's speech that awaits its transcript
  #reply = null; // the newest: {id, entry, itemId, audioMs, done, cut}
  #cutEntries = new Map(); // item id -> Entry that awaits the text that was heard
  #queuedMessages = [];
  #explained = false; // the last event was an error, which may be why the socket closes

  constructor(timeline, onChange) {
    this.#timeline = timeline;
    this.#onChange = onChange;
  }

  get hasMicrophone() {
    return Boolean(this.#closeMicrophone);
  }

  get isSpeaking() {
    return this.#player.isPlaying;
  }

  get isResponding() {
    return this.isSpeaking || Boolean(this.#reply && !this.#reply.done && !this.#reply.cut);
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
    if (withMicrophone && this.phase !== "ended") {
      this.#closeMicrophone = await openMicrophone(
        (chunk) => this.#hear(chunk),
        () => this.end("The microphone was disconnected."),
      );
    }
    if (this.phase === "ended") return this.#closeMicrophone?.();
    this.#socket = new Socket(
      "v1/realtime?duplex=1&autostart=0",
      (event) => this.#receive(event),
      () => this.end(this.#explained ? null : "The connection to the server was lost."),
    );
    this.#socket.send("session.update", { session });
  }

  end(reason) {
    if (this.phase === "ended") return;
    this.phase = "ended";
    this.#closeMicrophone?.();
    this.#socket?.close();
    this.#player.close();
    this.#timeline.stop();
    this.#spoken.forEach((entry) => entry.append("(cut off)"));
    if (reason) notify(reason);
    this.#onChange();
  }

  say(text) {
    if (this.phase !== "open") return void this.#queuedMessages.push(text);
    this.interrupt();
    new Entry($("transcript"), "you", "You").append(text);
    const item = { type: "message", role: "user", content: [{ type: "input_text", text }] };
    this.#socket.send("conversation.item.create", { item });
    this.#socket.send("response.create");
    this.#turnEndedAt = performance.now();
  }

  /** Stops the reply, and tells the server how much of it was heard. */
  interrupt({ cancel = true } = {}) {
    if (!this.isResponding) return;
    const reply = this.#reply;
    const playedMs = Math.max(0, Math.floor(reply.audioMs - this.#player.queuedMs));
    this.#player.stop();
    this.#timeline.cutModel();
    reply.cut = true;
    reply.entry?.note("interrupted");
    if (cancel && !reply.done) this.#socket.send("response.cancel", { response_id: reply.id });
    if (reply.itemId) {
      const item_id = reply.itemId;
      this.#cutEntries.set(item_id, reply.entry);
      this.#socket.send("conversation.item.truncate", { item_id, content_index: 0, audio_end_ms: playedMs });
      this.#socket.send("conversation.item.retrieve", { item_id });
    }
    this.#onChange();
  }

  #hear(chunk) {
    if (this.phase !== "open") return;
    if (this.#socket.unsentBytes > MAX_UNSENT_BYTES) {
      return this.end("The connection is too slow to carry the microphone.");
    }
    if (this.muted) chunk.fill(0); // a native model keeps time by the audio that it gets
    this.#sentMs += CHUNK_MS;
    this.#sentAt = performance.now();
    const frame = this.#sentMs % 1000 === 0 && cameraFrame();
    const picture = frame ? { video_frames: [frame] } : {};
    this.#socket.send("input_audio_buffer.append", { audio: toBase64(chunk.buffer), ...picture });
    this.#timeline.add("you", chunk, INPUT_RATE_HZ, this.#sentAt - CHUNK_MS, 32768);
  }

  /** When the microphone passed this point of the session's input. */
  #timeOf(inputMs) {
    return this.#sentAt - Math.max(0, this.#sentMs - inputMs);
  }

  #receive(event) {
    const reply = this.#reply;
    const isCurrent = reply && event.response_id === reply.id && !reply.cut;
    this.#explained = event.type === "error";
    switch (event.type) {
      case "session.created":
        this.phase = "open";
        this.#timeline.start();
        this.#queuedMessages.splice(0).forEach((text) => this.say(text));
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
        this.#reply = { id: event.response.id, audioMs: 0 };
        break;
      case "response.output_audio_transcript.delta":
        if (isCurrent) this.#entry().append(event.delta);
        break;
      case "response.output_audio.delta":
        if (isCurrent) this.#play(event);
        break;
      case "response.done":
        if (event.response.id === reply?.id) reply.done = true;
        if (event.response.status === "failed") notify(explain(event.response.status_details.error));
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
      case "error":
        if (this.phase === "connecting") return this.end(explain(event.error));
        if (!HARMLESS_ERRORS.includes(event.error.code)) notify(explain(event.error));
    }
    this.#onChange();
  }

  #transcribed(itemId, text) {
    this.#spoken.get(itemId)?.append(text);
    this.#spoken.delete(itemId);
  }

  #entry() {
    return (this.#reply.entry ??= new Entry($("transcript"), "model", "Model"));
  }

  #play(event) {
    const reply = this.#reply;
    if (!reply.itemId) {
      reply.itemId = event.item_id;
      const since = this.#turnEndedAt ?? this.#timeOf((this.#unitsEnded + 1) * 1000);
      this.#turnEndedAt = null;
      this.#entry().note(`first audio in ${Math.round(performance.now() - since)} ms`);
    }
    const bufferMs = this.#capabilities.decides_to_listen ? NATIVE_BUFFER_MS : CASCADE_BUFFER_MS;
    const { samples, startsAt } = this.#player.play(fromBase64(event.delta), bufferMs);
    reply.audioMs += (samples.length * 1000) / OUTPUT_RATE_HZ;
    this.#timeline.add("model", samples, OUTPUT_RATE_HZ, startsAt);
  }
}
