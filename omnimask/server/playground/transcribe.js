// The Transcribe panel: speech to text.

import { readEvents, buildFormData } from "./api.js";
import { runJob } from "./job.js";
import { addExampleButtons } from "./prompt.js";
import { onAudioInput } from "./audio_input.js";

export function setUpTranscribe(panel, examples, sendToPanel) {
  const transcript = panel.querySelector(".transcript");
  const audio = panel.querySelector("audio");

  function showClip(clip) {
    URL.revokeObjectURL(audio.src);
    audio.src = URL.createObjectURL(clip);
    audio.parentElement.hidden = false;
    panel.querySelector(".draw-clip").onclick = () => sendToPanel("draw", clip);
  }

  async function transcribe(job, file) {
    job.setStatus("Transcribing…");
    showClip(file);
    transcript.textContent = "";
    const response = await job.send("v1/audio/transcriptions", buildFormData({ file, stream: true }));
    let lastEvent;
    for await (lastEvent of readEvents(response)) {
      if (!lastEvent.delta) continue;
      job.recordLatency("First words");
      transcript.append(lastEvent.delta);
    }
    job.recordLatency("Finished");
    if (lastEvent.cut_short) return "Part of the transcript was cut short.";
    return lastEvent.text ? "" : "No speech was heard.";
  }

  onAudioInput(panel, (clip) => runJob(panel, "Transcribing…", (job) => transcribe(job, clip)));
  addExampleButtons(panel, examples.transcribe, (input) =>
    runJob(panel, "Saying the example…", async (job) => {
      const speech = await job.send("v1/audio/speech", { input, response_format: "wav" });
      return transcribe(job, await speech.blob());
    }),
  );
}
