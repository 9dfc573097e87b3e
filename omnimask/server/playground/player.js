// Plays a stream of 24 kHz, 16-bit mono PCM as it arrives.

const SAMPLE_RATE = 24_000;
const START_DELAY_SECONDS = 0.06; // so that a chunk is never scheduled in the past

export class Player {
  // The context uses the stream's rate, because chunks that are resampled separately click at their boundaries.
  #context = new AudioContext({ sampleRate: SAMPLE_RATE });
  #partialSample = [];
  #endsAt = 0;
  /** The duration of all received audio. */
  receivedSeconds = 0;
  /** Resolves when all audio received so far has been played. */
  playbackEnded = Promise.resolve();

  constructor(signal) {
    signal.addEventListener("abort", () => this.#context.close());
  }

  get playedSeconds() {
    return this.receivedSeconds - Math.max(0, this.#endsAt - this.#context.currentTime);
  }

  /** Queue `chunk`, which may end in the middle of a sample, and return its samples. */
  play(chunk) {
    const bytes = new Uint8Array(this.#partialSample.length + chunk.length);
    bytes.set(this.#partialSample);
    bytes.set(chunk, this.#partialSample.length);
    const count = bytes.length >> 1;
    this.#partialSample = bytes.slice(2 * count);
    const samples = Float32Array.from(new Int16Array(bytes.buffer, 0, count), (value) => value / 2 ** 15);
    if (count) this.#schedule(samples);
    return samples;
  }

  #schedule(samples) {
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: SAMPLE_RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    const now = this.#context.currentTime;
    const startsAt = this.#endsAt > now ? this.#endsAt : now + START_DELAY_SECONDS;
    source.start(startsAt);
    this.#endsAt = startsAt + buffer.duration;
    this.receivedSeconds += buffer.duration;
    this.playbackEnded = new Promise((resolve) => (source.onended = resolve));
  }
}
