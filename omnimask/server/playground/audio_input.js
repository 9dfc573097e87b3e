// Audio input from the microphone or from a file.

import { onFileSelected } from "./dom.js";
import { runJob } from "./job.js";

const MICROPHONE_ERRORS = {
  NotAllowedError: "The microphone was refused. Allow it in the browser's settings for this site, or upload a file.",
  NotFoundError: "No microphone was found. Upload a file instead.",
};

async function openMicrophone() {
  if (!isSecureContext) {
    throw new Error("Browsers offer the microphone only over HTTPS or on localhost. Upload a file instead.");
  }
  try {
    return await navigator.mediaDevices.getUserMedia({ audio: true });
  } catch (error) {
    const defaultMessage = `The microphone cannot be used (${error.name}). Upload a file instead.`;
    throw new Error(MICROPHONE_ERRORS[error.name] ?? defaultMessage);
  }
}

/** Record until `button` is pressed again or `job` ends. */
async function record(button, job) {
  const microphone = await openMicrophone();
  let timer;
  try {
    job.signal.throwIfAborted();
    const recorder = new MediaRecorder(microphone);
    const recorded = new Promise((resolve) => (recorder.ondataavailable = (event) => resolve(event.data)));
    job.signal.addEventListener("abort", () => recorder.stop());
    button.addEventListener("click", () => recorder.stop(), { signal: job.signal });
    recorder.start();
    let seconds = 0;
    timer = setInterval(() => (button.textContent = `Finish (${++seconds} s)`), 1000);
    button.textContent = "Finish (0 s)";
    button.classList.add("live");
    job.setStatus("Listening…");
    return await recorded;
  } finally {
    for (const track of microphone.getTracks()) track.stop();
    clearInterval(timer);
    button.textContent = "Record";
    button.classList.remove("live");
  }
}

/** Call `callback` with each clip that is recorded or uploaded in `panel`. */
export function onAudioInput(panel, callback) {
  const button = panel.querySelector(".record");
  onFileSelected(panel.querySelector("[data-template=voice] input"), callback);
  button.addEventListener("click", () => {
    if (button.classList.contains("live")) return;
    runJob(panel, "Waiting for the microphone…", async (job) => {
      // Stop recording when the user navigates to another panel.
      addEventListener("hashchange", () => job.end("cancelled", "Cancelled."), { signal: job.signal });
      const clip = await record(button, job);
      job.signal.throwIfAborted();
      callback(clip);
    });
  });
}
