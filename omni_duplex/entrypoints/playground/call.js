// One conversation in the duplex dialect, which every model speaks, over either transport.

import { CHUNK_MS, INPUT_RATE_HZ, openMicrophone } from "./devices.js";
import { $, Entry, element, notify, withdraw } from "./page.js";
import { Reply } from "./reply.js";
import { explain, voiceFields } from "./server.js";
import { WebRtcTransport } from "./webrtc-transport.js";
import { WebSocketTransport } from "./websocket-transport.js";

const TRANSPORTS = { websocket: WebSocketTransport, webrtc: WebRtcTransport };
const MAX_UNSENT_BYTES = 1024 * 1024;
// A reply ended, or began, by itself just before our cancel or request arrived.
const HARMLESS_ERRORS = ["response_cancel_not_active", "conversation_already_has_active_response"];

export class Call {
  phase = "connecting"; // then "open", then "ended"
  #timeline;
  #onChange;
  #onUnsent;
  #transport;
  #cameraTimer;
  #microphone;
  #capabilities;
  #modelDecides;
  #turnEndedAt = null; // the user's, until it is answered
  #spoken = new Map(); // item id -> Entry of the user's speech that awaits its transcript
  #replies = []; // those that may still be heard, oldest first
  #cutReplies = new Map(); // item id -> Reply that awaits the server's word on what was heard
  #typed = new Map(); // item id -> {text, entry, note} of a message that the server has not confirmed
  #typedCount = 0;

  /** `onUnsent` gets the text of typed messages that did not reach the conversation. */
  constructor(timeline, onChange, onUnsent) {
    this.#timeline = timeline;
    this.#onChange = onChange;
    this.#onUnsent = onUnsent;
    this.#transport = new TRANSPORTS[$("transport").value](timeline, {
      onChange,
      onFirstAudio: (reply) => this.#noteFirstAudio(reply),
      onCleared: (reply) => this.#cut([reply], { byServer: true }),
    });
  }

  get muted() {
    return this.#transport.muted;
  }

  /** Silence is still sent: a native model keeps time by the audio that it gets. */
  set muted(muted) {
    this.#transport.muted = muted;
  }

  get isStalled() {
    return Boolean(this.#transport.connection?.isStalled);
  }

  get hasMicrophone() {
    return Boolean(this.#microphone);
  }

  get isSpeaking() {
    return this.#transport.isPlaying;
  }

  get isResponding() {
    return this.#unfinishedReplies.length > 0;
  }

  get #unfinishedReplies() {
    const isUnplayed = (reply) => this.isSpeaking && this.#transport.isUnplayed(reply);
    return this.#replies.filter((reply) => !reply.isCut && (!reply.isDone || isUnplayed(reply)));
  }

  async open(capabilities, withMicrophone) {
    this.#capabilities = capabilities;
    // A model without turns copes with being talked over. The detector then only marks the user's speech.
    const hasTurns = !capabilities.speaks_continuously;
    this.#modelDecides = hasTurns && capabilities.decides_to_listen && $("turns").value === "model";
    const session = {
      modalities: ["text", "audio"],
      turn_detection: this.#modelDecides ? null : { type: "server_vad", interrupt_response: hasTurns },
      extra_body: { auto_response: this.#modelDecides || !hasTurns },
      ...(await voiceFields()),
    };
    if ($("instructions").value.trim()) session.instructions = $("instructions").value;
    if (capabilities.transcribes) session.input_audio_transcription = { model: "whisper-1" };
    if (withMicrophone && this.phase !== "ended") await this.addMicrophone();
    if (this.phase === "ended") return;
    this.#cameraTimer = setInterval(() => $("camera").checked && this.#maySend() && this.#transport.sendFrame(), 1000);
    await this.#transport.open(session, capabilities, {
      onEvent: (event) => this.#receive(event),
      onLost: (reason) => this.end(reason),
      onStalled: this.#onChange,
      wantsHeartbeat: () => this.phase === "open" && (this.hasMicrophone || this.isResponding || this.#typed.size > 0),
    });
  }

  async addMicrophone() {
    const microphone = await openMicrophone(
      (chunk) => this.#hear(chunk),
      () => this.end("The microphone was disconnected."),
    );
    if (this.phase === "ended" || this.hasMicrophone) return microphone.close();
    this.#microphone = microphone;
    await this.#transport.useMicrophone(microphone.track);
    this.#onChange();
  }

  end(reason) {
    if (this.phase === "ended") return;
    this.phase = "ended";
    this.#microphone?.close();
    clearInterval(this.#cameraTimer);
    this.interrupt();
    this.#transport.close().then(() => this.#cutReplies.forEach((reply) => reply.leaveUnconfirmed()));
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

  interrupt({ byServer = false } = {}) {
    const replies = this.#unfinishedReplies;
    for (const { id, isDone } of replies) if (!byServer && !isDone) this.#send("response.cancel", { response_id: id });
    this.#cut(replies, { byServer });
    this.#onChange();
  }

  /** Stops the replies, and asks the server which of their words stay in the conversation. */
  #cut(replies, { byServer }) {
    replies.forEach((reply) => reply.cut());
    this.#transport.stop(replies, { byServer });
    for (const reply of replies.filter(({ itemId }) => itemId)) {
      this.#cutReplies.set(reply.itemId, reply);
      this.#send("conversation.item.retrieve", { item_id: reply.itemId });
    }
  }

  #send(type, fields) {
    this.#transport.connection.send(type, fields);
  }

  #sendTyped(id) {
    const content = [{ type: "input_text", text: this.#typed.get(id).text }];
    const item = { id, type: "message", role: "user", content };
    this.#send("conversation.item.create", { event_id: id, item });
    this.#turnEndedAt = performance.now();
  }

  #confirmTyped(id) {
    this.#typed.get(id).note.remove();
    this.#typed.delete(id);
    if (this.#typed.size) return; // one reply answers them all
    this.interrupt();
    this.#send("response.create");
  }

  #takeBack(ids) {
    const messages = ids.map((id) => this.#typed.get(id));
    ids.forEach((id) => this.#typed.delete(id));
    messages.forEach(({ entry }) => entry.node.remove());
    if (messages.length) this.#onUnsent(messages.map(({ text }) => text).join(" "));
  }

  /** Ends the call if the input is piling up. */
  #maySend() {
    if (this.phase === "open" && this.#transport.connection.unsentBytes > MAX_UNSENT_BYTES) {
      this.end("The call ended: the server, or the connection to it, fell too far behind the microphone or camera.");
    }
    return this.phase === "open";
  }

  #hear(chunk) {
    if (!this.#maySend()) return;
    this.#transport.hear(chunk);
    this.#timeline.add("you", chunk, INPUT_RATE_HZ, performance.now() - CHUNK_MS, 32768);
  }

  #receive(event) {
    if (this.phase === "ended" && event.type !== "conversation.item.retrieved") return;
    const reply = this.#replies.find(({ id, isCut }) => id === (event.response_id ?? event.response?.id) && !isCut);
    this.#transport.observe(event, reply);
    switch (event.type) {
      case "session.created":
        this.#begin();
        break;
      case "conversation.item.added":
        if (this.#typed.has(event.item.id)) this.#confirmTyped(event.item.id);
        break;
      case "input_audio_buffer.speech_started":
        if (!this.#capabilities.speaks_continuously) this.interrupt({ byServer: true });
        this.#spoken.set(event.item_id, new Entry($("transcript"), "you", "You"));
        break;
      case "input_audio_buffer.speech_stopped":
        if (!this.#capabilities.speaks_continuously) this.#turnEndedAt = this.#transport.turnEndedAt(event);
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
      case "response.done":
        reply?.finish(event.response.status);
        if (event.response.status === "failed") notify("session", explain(event.response.status_details.error));
        break;
      case "conversation.item.retrieved":
        this.#cutReplies.get(event.item.id)?.keepOnly(event.item.content[0]?.transcript ?? "");
        this.#cutReplies.delete(event.item.id);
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

  #noteFirstAudio(reply) {
    withdraw("session"); // whatever went wrong before, it works now
    const since = this.#turnEndedAt ?? this.#transport.unitEndedAt;
    this.#turnEndedAt = null;
    reply.entry.note(since === null ? "not timed over WebRTC" : `first audio in ${Math.round(performance.now() - since)} ms`);
  }
}
