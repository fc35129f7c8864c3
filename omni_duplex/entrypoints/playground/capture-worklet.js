// Runs on the audio thread: turns low-passed input at the device's rate into chunks of 16-bit PCM.

registerProcessor(
  "capture",
  class extends AudioWorkletProcessor {
    #previous = 0;
    #position = 0; // of the next output sample, in input samples after #previous
    #filled = 0;

    constructor({ processorOptions: { rateHz, chunkSamples } }) {
      super();
      this.step = sampleRate / rateHz;
      this.chunk = new Int16Array(chunkSamples);
    }

    process([[input = []]]) {
      for (const sample of input) {
        for (; this.#position < 1; this.#position += this.step) {
          const value = this.#previous + (sample - this.#previous) * this.#position;
          this.chunk[this.#filled++] = Math.max(-1, Math.min(1, value)) * 32767;
          if (this.#filled === this.chunk.length) {
            this.port.postMessage(this.chunk);
            this.#filled = 0;
          }
        }
        this.#position -= 1;
        this.#previous = sample;
      }
      return true;
    }
  },
);
