// A call over WebRTC. Audio travels on tracks, and the server paces it, so the server knows what was heard.

import { CHUNK_MS, INPUT_RATE_HZ, cameraFrame, capture } from "./devices.js";
import { notify } from "./page.js";
import { Peer } from "./peer.js";

const EVENT_FIELDS_BYTES = 256; // around a camera frame

export class WebRtcTransport {
  connection = null;
  // The server fills gaps in the track with silence, so the page cannot place a unit in time.
  unitEndedAt = null;
  #timeline;
  #handlers;
  #speaker = new Audio();
  #microphone = null;
  #capturing; // a promise of the function that ends it
  #playingIds = new Set(); // of responses

  constructor(timeline, handlers) {
    this.#timeline = timeline;
    this.#handlers = handlers;
  }

  get isPlaying() {
    return this.#playingIds.size > 0;
  }

  get muted() {
    return this.#microphone?.enabled === false;
  }

  set muted(muted) {
    this.#microphone.enabled = !muted;
  }

  async open(session, capabilities, connectionHandlers) {
    if (!window.RTCPeerConnection) throw new Error("This browser has WebRTC turned off. Choose WebSocket.");
    const peer = (this.connection = new Peer(connectionHandlers));
    this.#listen(new MediaStream([peer.remoteTrack]));
    await peer.sendTrack(this.#microphone);
    await peer.connect("duplex=1", session);
  }

  async useMicrophone(track) {
    this.#microphone = track;
    await this.connection?.sendTrack(track);
  }

  hear() {} // the track carries it

  /** The server takes no video track. A frame joins the unit that is open when it arrives. */
  sendFrame() {
    const frame = cameraFrame(this.connection.maxEventBytes - EVENT_FIELDS_BYTES);
    if (frame) this.connection.send("input_audio_buffer.append", { audio: "", video_frames: [frame] });
  }

  turnEndedAt() {
    return performance.now();
  }

  isUnplayed(reply) {
    return !reply.isPlayed;
  }

  observe({ type, response_id }, reply) {
    switch (type) {
      case "output_audio_buffer.started":
        this.#playingIds.add(response_id);
        if (reply) this.#handlers.onFirstAudio(reply);
        break;
      case "output_audio_buffer.stopped":
        this.#playingIds.delete(response_id);
        if (reply) reply.isPlayed = true;
        break;
      case "output_audio_buffer.cleared":
        if (reply) this.#handlers.onCleared(reply); // unless the page has cut it already
        this.#playingIds.delete(response_id);
    }
  }

  /** Only of a reply that has not started does the page know what was heard. */
  stop(replies, { byServer }) {
    if (!byServer && (replies.length || this.isPlaying)) this.connection.send("output_audio_buffer.clear");
    for (const reply of replies) if (!this.#playingIds.has(reply.id)) reply.keepUpTo(0);
    this.#playingIds.clear();
  }

  async close() {
    this.#speaker.srcObject = null;
    this.#capturing?.then((end) => end());
    await this.connection?.close();
  }

  #listen(stream) {
    this.#speaker.srcObject = stream;
    this.#speaker.play().catch(({ name }) => {
      if (name === "NotAllowedError") notify("session", "The browser blocked this page's sound. Allow it in the site settings.");
    });
    this.#capturing = capture(stream, (chunk) => {
      this.#timeline.add("model", chunk, INPUT_RATE_HZ, performance.now() - CHUNK_MS, 32768);
    });
  }
}
