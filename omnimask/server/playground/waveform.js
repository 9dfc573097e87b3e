// Shows the received audio, and how much of it has been played.

const BAR_COUNT = 80;
const SAMPLES_PER_PEAK = 120;

export class Waveform {
  #canvas;
  #peaks = [];
  #sampleCount = 0;

  constructor(canvas) {
    this.#canvas = canvas;
  }

  addSamples(samples) {
    for (const sample of samples) {
      const index = Math.floor(this.#sampleCount++ / SAMPLES_PER_PEAK);
      this.#peaks[index] = Math.max(this.#peaks[index] ?? 0, Math.abs(sample));
    }
  }

  draw(playedFraction) {
    const { width, height } = this.#canvas;
    const context = this.#canvas.getContext("2d");
    const levels = Array(BAR_COUNT).fill(0);
    this.#peaks.forEach((peak, index) => {
      const bar = Math.floor((index * BAR_COUNT) / this.#peaks.length);
      levels[bar] = Math.max(levels[bar], peak);
    });
    const maxLevel = Math.max(0.1, ...levels);
    const barSpacing = width / BAR_COUNT;
    context.clearRect(0, 0, width, height);
    context.fillStyle = getComputedStyle(this.#canvas).color;
    levels.forEach((level, bar) => {
      const length = Math.max(barSpacing / 2, (0.8 * height * level) / maxLevel);
      context.globalAlpha = bar / BAR_COUNT < playedFraction ? 1 : 0.3;
      context.beginPath();
      context.roundRect((bar + 0.25) * barSpacing, (height - length) / 2, barSpacing / 2, length, barSpacing);
      context.fill();
    });
  }

  /** Redraw on every animation frame, until `signal` aborts. */
  animate(player, signal) {
    const drawFrame = () => {
      this.draw(player.playedSeconds / player.receivedSeconds);
      requestId = requestAnimationFrame(drawFrame);
    };
    let requestId = requestAnimationFrame(drawFrame);
    signal.addEventListener("abort", () => {
      cancelAnimationFrame(requestId);
      this.draw(player.playedSeconds / player.receivedSeconds);
    });
  }
}
