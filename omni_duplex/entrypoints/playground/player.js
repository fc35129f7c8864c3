// Gapless playback: each piece is scheduled on the very sample where the last one ends.

export const OUTPUT_RATE_HZ = 24000;

export class Player {
  #context = new AudioContext({ sampleRate: OUTPUT_RATE_HZ });
  #nextSample = 0;
  #sources = new Map(); // source -> what to call when it has played, in order of playing

  /** Must be made during a click or a key press, or the browser keeps it silent. */
  constructor(onIdle = () => {}) {
    this.onIdle = onIdle;
  }

  get isPlaying() {
    return this.#sources.size > 0;
  }

  /** The clock of playback, which stands still while the browser keeps the page silent. */
  get nowMs() {
    return this.#context.currentTime * 1000;
  }

  /** How much has been scheduled and not yet played. */
  get queuedMs() {
    return Math.max(0, this.#nextSample / OUTPUT_RATE_HZ - this.#context.currentTime) * 1000;
  }

  /**
   * Queues 16-bit PCM. After silence it waits `bufferMs`, so that the next piece can be late.
   * Returns the samples, and when they will start by performance.now().
   */
  play(pcm, bufferMs) {
    const samples = Float32Array.from(new Int16Array(pcm), (value) => value / 32768);
    if (!samples.length) return { samples, startsAt: performance.now() };
    if (!this.queuedMs) {
      this.#nextSample = Math.ceil((this.#context.currentTime + bufferMs / 1000) * OUTPUT_RATE_HZ);
    }
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: OUTPUT_RATE_HZ });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    source.onended = () => {
      const callbacks = this.#sources.get(source);
      if (!this.#sources.delete(source)) return;
      callbacks.forEach((callback) => callback());
      if (!this.isPlaying) this.onIdle();
    };
    source.start(this.#nextSample / OUTPUT_RATE_HZ);
    this.#sources.set(source, []);
    const startsAt = performance.now() + this.queuedMs;
    this.#nextSample += samples.length;
    return { samples, startsAt };
  }

  /** Calls back when all that is queued has played, unless it is stopped first. */
  afterQueued(callback) {
    if (this.isPlaying) [...this.#sources.values()].at(-1).push(callback);
    else callback();
  }

  stop() {
    for (const source of this.#sources.keys()) source.stop();
    this.#sources.clear();
    this.#nextSample = 0;
  }

  close() {
    this.stop();
    this.#context.close();
  }
}
