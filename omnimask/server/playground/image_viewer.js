// Shows an image's previews during generation, and keeps each as a thumbnail.

import { readEvents } from "./api.js";
import { copyToCanvas, createElement, setPressed } from "./dom.js";
import { fromBase64 } from "./encoding.js";

const MIN_PREVIEW_MS = 130; // a small model sends previews too quickly to see
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export class ImageViewer {
  #form;
  #canvas;
  #frames;
  #actions;
  #previewCount;
  #finalImage;

  /** `sendToPanel(task, image)` passes the final image to another panel. */
  constructor(panel, previewCount, sendToPanel) {
    this.#form = panel.querySelector("form");
    this.#canvas = panel.querySelector(".stage canvas");
    this.#frames = panel.querySelector(".frames");
    this.#actions = panel.querySelector(".next");
    this.#previewCount = previewCount;
    for (const button of this.#actions.querySelectorAll("button")) {
      button.addEventListener("click", () => sendToPanel(button.dataset.sendTo, this.#finalImage));
    }
  }

  /** The fields that every image request has. */
  get options() {
    const { quality, seed } = this.#form.elements;
    const options = { stream: true, partial_images: this.#previewCount, quality: quality.value };
    return seed.value ? { ...options, seed: seed.value } : options;
  }

  /** Send the request. Latencies are measured when events arrive, not when they are displayed. */
  async generate(job, path, body) {
    job.signal.throwIfAborted();
    this.#canvas.hidden = this.#actions.hidden = true;
    this.#frames.replaceChildren();
    const response = await job.send(path, body);
    let displayQueue = Promise.resolve();
    for await (const event of readEvents(response)) {
      const isFinal = event.type.endsWith(".completed");
      job.recordLatency(isFinal ? "Finished" : "First preview");
      const png = new Blob([fromBase64(event.b64_json)]);
      displayQueue = displayQueue.then(() => this.#showFrame(png, isFinal, job.signal));
    }
    job.showMetric("Seed", response.headers.get("X-Seed")); // JSON numbers would round a large seed
    await displayQueue;
  }

  async #showFrame(png, isFinal, signal) {
    const image = await createImageBitmap(png);
    if (signal.aborted) return;
    const name = isFinal ? "Finished picture" : `Preview ${this.#frames.children.length + 1}`;
    const frame = createElement("button", { type: "button", title: name }, copyToCanvas(image));
    frame.onclick = () => {
      copyToCanvas(image, this.#canvas);
      setPressed(frame);
    };
    this.#frames.append(frame);
    frame.onclick();
    if (isFinal) this.#enableActions(image, png);
    else if (!matchMedia("(prefers-reduced-motion)").matches) await sleep(MIN_PREVIEW_MS);
  }

  #enableActions(image, png) {
    const save = this.#actions.querySelector(".save");
    URL.revokeObjectURL(save.href);
    save.href = URL.createObjectURL(png);
    this.#finalImage = image;
    this.#actions.hidden = false;
  }
}
