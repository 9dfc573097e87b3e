// Mask painting with a pointer or the keyboard. Positions are fractions of the width and the height.

import { copyToCanvas, createElement } from "./dom.js";

const KEYBOARD_STEP = 1 / 16;
const ARROW_KEY_OFFSETS = {
  ArrowLeft: [-KEYBOARD_STEP, 0],
  ArrowRight: [KEYBOARD_STEP, 0],
  ArrowUp: [0, -KEYBOARD_STEP],
  ArrowDown: [0, KEYBOARD_STEP],
};
const MASK_COLOR = "#ff4fd8";

export class Mask {
  #original;
  #canvas;
  #context;
  #brush;
  #sizeInput;
  #position = [0.5, 0.5];

  constructor(panel) {
    this.#original = panel.querySelector(".original");
    this.#canvas = panel.querySelector(".paint");
    this.#context = this.#canvas.getContext("2d", { willReadFrequently: true });
    this.#brush = panel.querySelector(".brush");
    this.#sizeInput = panel.querySelector("[name=brush]");
    panel.querySelector(".clear").addEventListener("click", () => this.clear());
    this.#canvas.addEventListener("focus", () => this.#moveTo(this.#position, false));
    this.#canvas.addEventListener("pointerdown", (event) => {
      this.#canvas.setPointerCapture(event.pointerId);
      this.#trackPointer(event, false); // a touch has no earlier pointermove, so its stroke must start here
      this.#trackPointer(event, event.buttons === 1);
    });
    this.#canvas.addEventListener("pointermove", (event) => {
      this.#trackPointer(event, event.buttons === 1 && this.#canvas.hasPointerCapture(event.pointerId));
    });
    this.#canvas.addEventListener("keydown", (event) => {
      if (!(event.key in ARROW_KEY_OFFSETS)) return;
      event.preventDefault();
      const offset = ARROW_KEY_OFFSETS[event.key];
      const position = this.#position.map((fraction, axis) => Math.min(1, Math.max(0, fraction + offset[axis])));
      this.#moveTo(position, event.shiftKey);
    });
  }

  setImage(image) {
    copyToCanvas(image, this.#original);
    copyToCanvas(image, this.#canvas);
    this.#canvas.parentElement.style.setProperty("--aspect-ratio", image.width / image.height);
    this.clear();
  }

  clear() {
    this.#context.clearRect(0, 0, this.#canvas.width, this.#canvas.height);
  }

  fillRectangle([left, top, right, bottom]) {
    const { width, height } = this.#canvas;
    this.#context.fillStyle = MASK_COLOR;
    this.#context.fillRect(left * width, top * height, (right - left) * width, (bottom - top) * height);
  }

  /** Return the mask in the API's format: fully transparent where painted, and opaque elsewhere. */
  toMaskCanvas() {
    const { width, height } = this.#canvas;
    const pixels = this.#context.getImageData(0, 0, width, height).data;
    if (!pixels.some(Boolean)) throw new Error("First paint over the part of the picture that should change.");
    const mask = new ImageData(width, height);
    for (let alpha = 3; alpha < pixels.length; alpha += 4) mask.data[alpha] = pixels[alpha] ? 0 : 255;
    const canvas = createElement("canvas", { width, height });
    canvas.getContext("2d").putImageData(mask, 0, 0);
    return canvas;
  }

  #trackPointer(pointer, isPainting) {
    const box = this.#canvas.getBoundingClientRect();
    this.#moveTo([(pointer.clientX - box.left) / box.width, (pointer.clientY - box.top) / box.height], isPainting);
  }

  #moveTo([x, y], isPainting) {
    const { width, height } = this.#canvas;
    if (isPainting) {
      const lineWidth = (width * this.#sizeInput.value) / 100;
      Object.assign(this.#context, { strokeStyle: MASK_COLOR, lineCap: "round", lineWidth });
      this.#context.beginPath();
      this.#context.moveTo(this.#position[0] * width, this.#position[1] * height);
      this.#context.lineTo(x * width + 0.01, y * height); // some browsers do not draw zero-length lines
      this.#context.stroke();
    }
    this.#position = [x, y];
    Object.assign(this.#brush.style, { left: `${100 * x}%`, top: `${100 * y}%`, width: `${this.#sizeInput.value}%` });
  }
}
