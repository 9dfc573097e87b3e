// The Draw panel: text to image and speech to image.

import { buildFormData } from "./api.js";
import { ImageViewer } from "./image_viewer.js";
import { runJob } from "./job.js";
import { onPrompt } from "./prompt.js";

/** Return a function that generates an image from a text or an audio clip. */
export function setUpDraw(panel, examples, sendToPanel) {
  const viewer = new ImageViewer(panel, examples.previewCount, sendToPanel);

  function draw(prompt) {
    runJob(panel, "Drawing…", (job) =>
      prompt instanceof Blob
        ? viewer.generate(job, "v1/images/from-speech", buildFormData({ file: prompt, ...viewer.options }))
        : viewer.generate(job, "v1/images/generations", { prompt, ...viewer.options }),
    );
  }

  onPrompt(panel, examples.draw, draw);
  return draw;
}
