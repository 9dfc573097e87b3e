// Image selection: a sample, an upload, or a generated image.

import { copyToCanvas, createElement, onFileSelected, setPressed } from "./dom.js";
import { runJob } from "./job.js";

const MAX_IMAGE_SIZE = 1024; // larger than the model's input; bounds edit previews, which have the upload's size

/** Decode `file` with its orientation applied, at most `MAX_IMAGE_SIZE` pixels per side, composited over white. */
async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`This browser cannot read ${file.name} as a picture.`);
  });
  const scale = Math.min(1, MAX_IMAGE_SIZE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const context = createElement("canvas", { width, height }).getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return { image: context.canvas, wasResized: scale < 1 };
}

export class Gallery {
  #thumbnails;
  #onSelect;
  #userThumbnail;
  /** A canvas, or null if the server accepts no images. */
  selectedImage = null;

  constructor(panel, samples, onSelect) {
    this.#thumbnails = panel.querySelector(".thumbnails");
    this.#onSelect = onSelect;
    for (const [name, image] of Object.entries(samples)) this.#addThumbnail(name, image);
    onFileSelected(panel.querySelector(".gallery input"), (file) =>
      runJob(panel, "Reading the picture…", async () => {
        const { image, wasResized } = await readImage(file);
        this.setUserImage(image);
        return wasResized ? `Scaled down to ${image.width} × ${image.height}.` : "";
      }),
    );
    this.selectFirst();
  }

  selectFirst() {
    this.#thumbnails.firstElementChild.click(); // ignored if the gallery is disabled
  }

  /** Select the user's `image`, replacing their previous one. */
  setUserImage(image) {
    this.#userThumbnail?.remove();
    this.#userThumbnail = this.#addThumbnail("Your picture", image);
    this.#userThumbnail.click();
  }

  #addThumbnail(name, image) {
    const canvas = copyToCanvas(image);
    const button = createElement("button", { type: "button", title: name }, canvas);
    button.onclick = () => {
      setPressed(button);
      this.selectedImage = canvas;
      this.#onSelect(canvas);
    };
    this.#thumbnails.append(button);
    return button;
  }
}
