// The last half minute of both sides' loudness, in two lanes.

const SPAN_MS = 30000;
const BAR_MS = 160;

export class Timeline {
  #canvas;
  #lanes = { you: new Map(), model: new Map() }; // bar number -> peak, 0 to 1
  #timer;

  constructor(canvas) {
    this.#canvas = canvas;
    new ResizeObserver(() => this.#draw()).observe(canvas);
  }

  start() {
    Object.values(this.#lanes).forEach((lane) => lane.clear());
    this.#timer = setInterval(() => this.#draw(), BAR_MS);
  }

  stop() {
    clearInterval(this.#timer);
    this.#timer = null;
  }

  /** Records samples that are heard from `startsAt`, by performance.now(). */
  add(laneName, samples, rateHz, startsAt, fullScale = 1) {
    const lane = this.#lanes[laneName];
    samples.forEach((sample, index) => {
      if (index % 8) return;
      const bar = Math.floor((startsAt + (index * 1000) / rateHz) / BAR_MS);
      lane.set(bar, Math.max(lane.get(bar) ?? 0, Math.abs(sample) / fullScale));
    });
  }

  /** Forgets speech that was scheduled but will not be played. */
  cutModel() {
    for (const bar of this.#lanes.model.keys()) {
      if (bar * BAR_MS > performance.now()) this.#lanes.model.delete(bar);
    }
  }

  #draw() {
    if (this.#timer || !this.lastBar) this.lastBar = Math.floor(performance.now() / BAR_MS);
    const canvas = this.#canvas;
    const width = (canvas.width = canvas.clientWidth * devicePixelRatio);
    const height = (canvas.height = canvas.clientHeight * devicePixelRatio);
    const pen = canvas.getContext("2d");
    const count = Math.floor(SPAN_MS / BAR_MS);
    const firstBar = this.lastBar - count + 1;
    Object.entries(this.#lanes).forEach(([name, lane], row) => {
      pen.fillStyle = getComputedStyle(canvas.parentNode.querySelector(`.${name}`)).color;
      for (const bar of lane.keys()) if (bar < firstBar) lane.delete(bar);
      for (let index = 0; index < count; index++) {
        const peak = lane.get(firstBar + index) ?? 0;
        const size = Math.max(1.5 * devicePixelRatio, Math.sqrt(peak) * height * 0.44);
        const middle = height * (0.25 + row / 2);
        pen.globalAlpha = peak > 0.02 ? 1 : 0.3;
        pen.fillRect((index * width) / count, middle - size / 2, (0.6 * width) / count, size);
      }
    });
  }
}
