// A call over a WebSocket. Audio travels in events, and the page plays it, so the page knows what was heard.

import { INPUT_RATE_HZ, cameraFrame } from "./devices.js";
import { OUTPUT_RATE_HZ, Player } from "./player.js";
import { fromBase64, toBase64 } from "./server.js";
import { Socket } from "./socket.js";

// MiniCPM-o's first piece is 0.84 s long and its next comes a second later.
const UNIT_BUFFER_MS = 300;
const USUAL_BUFFER_MS = 80;

export class WebSocketTransport {
  connection = null;
  muted = false;
  #timeline;
  #handlers;
  #player;
  #bufferMs;
  #hasMicrophone = false;
  #sentMs = 0;
  #sentAt = 0;
  #unitsEnded = 0;
  #unitMs = 1000;

  constructor(timeline, handlers) {
    this.#timeline = timeline;
    this.#handlers = handlers;
    this.#player = new Player(handlers.onChange);
  }

  get isPlaying() {
    return this.#player.isPlaying;
  }

  /** When the input ended on which the model is now deciding. */
  get unitEndedAt() {
    return this.#timeOf((this.#unitsEnded + 1) * this.#unitMs);
  }

  async open(session, capabilities, connectionHandlers) {
    const hasUnits = capabilities.decides_to_listen && !capabilities.speaks_continuously;
    this.#bufferMs = hasUnits ? UNIT_BUFFER_MS : USUAL_BUFFER_MS;
    this.connection = new Socket("v1/realtime?duplex=1&autostart=0", connectionHandlers);
    const formats = { input_audio_format: "pcm16", sample_rate_hz: INPUT_RATE_HZ, output_audio_format: "pcm16" };
    this.connection.send("session.update", { session: { ...session, ...formats } });
  }

  async useMicrophone() {
    this.#hasMicrophone = true;
  }

  /** Frames travel with audio, so without a microphone they get a second of silence. */
  sendFrame() {
    if (!this.#hasMicrophone) this.hear(new Int16Array(INPUT_RATE_HZ));
  }

  hear(chunk) {
    if (this.muted) chunk.fill(0);
    this.#sentMs += (chunk.length * 1000) / INPUT_RATE_HZ;
    this.#sentAt = performance.now();
    const frame = this.#sentMs % 1000 === 0 && cameraFrame();
    const picture = frame ? { video_frames: [frame] } : {};
    this.connection.send("input_audio_buffer.append", { audio: toBase64(chunk.buffer), ...picture });
  }

  turnEndedAt({ audio_end_ms }) {
    return this.#timeOf(audio_end_ms);
  }

  isUnplayed(reply) {
    return reply.endsAtMs > this.#player.nowMs;
  }

  observe(event, reply) {
    if (event.type === "session.created") this.#unitMs = event.session.capabilities.chunk_period_ms ?? this.#unitMs;
    if (event.type === "duplex.unit") this.#unitsEnded = event.unit_index + 1;
    if (event.type === "response.output_audio.delta" && reply) this.#play(reply, event);
  }

  /** Tells the server how much of each reply was heard. */
  stop(replies) {
    for (const reply of replies) {
      const audio_end_ms = Math.max(0, Math.floor(reply.audioMs - Math.max(0, reply.endsAtMs - this.#player.nowMs)));
      reply.keepUpTo(audio_end_ms);
      const item_id = reply.itemId;
      if (item_id) this.connection.send("conversation.item.truncate", { item_id, content_index: 0, audio_end_ms });
    }
    this.#player.stop();
    this.#timeline.cutModel();
  }

  async close() {
    this.connection?.close();
    this.#player.close();
  }

  /** When the microphone passed this point of the session's input. */
  #timeOf(inputMs) {
    return this.#sentAt - Math.max(0, this.#sentMs - inputMs);
  }

  #play(reply, event) {
    reply.itemId = event.item_id;
    if (!reply.audioMs) this.#handlers.onFirstAudio(reply);
    const { samples, startsAt } = this.#player.play(fromBase64(event.delta), this.#bufferMs);
    reply.audioMs += (samples.length * 1000) / OUTPUT_RATE_HZ;
    reply.endsAtMs = this.#player.nowMs + this.#player.queuedMs;
    this.#timeline.add("model", samples, OUTPUT_RATE_HZ, startsAt);
  }
}
