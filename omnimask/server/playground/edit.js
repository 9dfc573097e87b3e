// The Edit panel: inpainting.

import { buildFormData } from "./api.js";
import { toPng } from "./encoding.js";
import { ImageViewer } from "./image_viewer.js";
import { Gallery } from "./gallery.js";
import { runJob } from "./job.js";
import { Mask } from "./mask.js";
import { onPrompt } from "./prompt.js";

/** Return a function that sets the image to edit. */
export function setUpEdit(panel, examples, sendToPanel) {
  const viewer = new ImageViewer(panel, examples.previewCount, sendToPanel);
  const mask = new Mask(panel);
  const gallery = new Gallery(panel, examples.images, (image) => mask.setImage(image));

  function inpaint(prompt) {
    runJob(panel, "Repainting…", async (job) => {
      const [image, maskFile] = await Promise.all([gallery.selectedImage, mask.toMaskCanvas()].map(toPng));
      const description = prompt instanceof Blob ? { file: prompt } : { prompt };
      const form = buildFormData({ image, mask: maskFile, ...description, ...viewer.options });
      await viewer.generate(job, "v1/images/edits", form);
    });
  }

  onPrompt(panel, Object.keys(examples.maskRectanglesByPrompt), inpaint, (example) => {
    gallery.selectFirst();
    mask.fillRectangle(examples.maskRectanglesByPrompt[example]);
  });
  return (image) => gallery.setUserImage(image);
}
