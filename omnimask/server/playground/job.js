// Runs one job at a time, and shows its status, latencies and errors.

import { request } from "./api.js";
import { createElement } from "./dom.js";

let currentJob = null;

export const formatDuration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);

class Job {
  #controller = new AbortController();
  #metricNames = new Set();
  #panel;
  #sentAt;
  /** Aborts when the job ends for any reason, so that listeners can release their resources. */
  signal = this.#controller.signal;

  constructor(panel) {
    this.#panel = panel;
    panel.dataset.state = "busy";
    for (const node of panel.querySelectorAll(".error, .metrics")) node.replaceChildren();
    panel.querySelector(".stop").onclick = () => this.end("cancelled", "Cancelled.");
  }

  setStatus(status) {
    this.#panel.querySelector(".status").textContent = status;
  }

  /** Send a request, and start the latency timer. */
  send(path, body) {
    this.signal.throwIfAborted();
    this.#panel.querySelector(".result").scrollIntoView({ block: "nearest" });
    this.#sentAt = performance.now();
    return request(path, body, this.signal);
  }

  /** Display the metric `name`. Only its first `value` is shown; later calls are ignored. */
  showMetric(name, value) {
    if (this.#metricNames.has(name) || this.signal.aborted) return;
    this.#metricNames.add(name);
    const metric = createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value));
    this.#panel.querySelector(".metrics").append(metric);
  }

  recordLatency(name) {
    this.showMetric(name, formatDuration(performance.now() - this.#sentAt));
  }

  end(state, status = "", error = "") {
    if (this.signal.aborted) return;
    this.#controller.abort();
    this.#panel.dataset.state = state;
    this.setStatus(status);
    const alert = this.#panel.querySelector(".error");
    alert.textContent = error;
    if (error) alert.scrollIntoView({ block: "nearest" });
  }
}

/** Cancel the previous job, and run `work` with its status shown in `panel`. `work` may return a final status. */
export async function runJob(panel, status, work) {
  currentJob?.end("cancelled", "Cancelled.");
  const job = new Job(panel);
  currentJob = job;
  job.setStatus(status);
  try {
    job.end("done", await work(job));
  } catch (error) {
    job.end("failed", "", error.message);
  }
}
