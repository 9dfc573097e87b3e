// The Ask panel: a text or audio question about an image or a clip, with a text and optional audio answer.

import { readEvents } from "./api.js";
import { copyToCanvas } from "./dom.js";
import { fromBase64, toBase64 } from "./encoding.js";
import { Gallery } from "./gallery.js";
import { runJob } from "./job.js";
import { Player } from "./player.js";
import { onPrompt } from "./prompt.js";

const AUDIO_OUTPUT_FIELDS = { modalities: ["text", "audio"], audio: { format: "pcm16" } };

async function buildContentPart(input) {
  if (input instanceof Blob) return { type: "input_audio", input_audio: { data: await toBase64(input) } };
  if (input.toDataURL) return { type: "image_url", image_url: { url: input.toDataURL() } };
  return { type: "text", text: input };
}

async function buildMessage(...parts) {
  return { role: "user", content: await Promise.all(parts.filter(Boolean).map(buildContentPart)) };
}

/** Return a function that sets the image to ask about. */
export function setUpAsk(panel, examples) {
  const question = panel.querySelector(".question");
  const answer = panel.querySelector(".answer");
  let activeJob;
  let clip;
  if (examples.asksAboutAudio) {
    panel.querySelector("h2").textContent = "Ask about a sound";
    panel.querySelector(".lead").textContent = "Type a question, then record or upload speech, sounds or music.";
    panel.querySelector(".gallery").hidden = true;
  }
  const gallery = new Gallery(panel, examples.images, (image) => {
    activeJob?.end("cancelled"); // otherwise its answer would appear under the new image
    copyToCanvas(image, panel.querySelector(".subject"));
    question.textContent = answer.textContent = "";
  });

  async function ask(job, prompt) {
    activeJob = job;
    if (examples.asksAboutAudio && prompt instanceof Blob) {
      clip = prompt; // kept for later questions
      prompt = panel.querySelector("[name=prompt]").value;
    }
    question.textContent = prompt instanceof Blob ? "(a spoken question)" : prompt;
    answer.textContent = "";
    const player = panel.querySelector("[name=aloud]").checked ? new Player(job.signal) : null;
    const message = await buildMessage(clip ?? gallery.selectedImage, prompt);
    const body = { messages: [message], stream: true, ...(player && AUDIO_OUTPUT_FIELDS) };
    let finalStatus = "";
    for await (const event of readEvents(await job.send("v1/chat/completions", body))) {
      const [{ delta, finish_reason }] = event.choices;
      if (delta.content) {
        job.recordLatency("First word");
        answer.append(delta.content);
      }
      if (delta.audio?.data) {
        job.recordLatency("First audio");
        player.play(fromBase64(delta.audio.data));
      }
      if (finish_reason === "length") finalStatus = "The answer was cut short.";
    }
    job.recordLatency("Finished");
    await player?.playbackEnded;
    return finalStatus;
  }

  onPrompt(panel, examples.ask, (prompt) => runJob(panel, "Answering…", (job) => ask(job, prompt)));
  return (image) => gallery.setUserImage(image);
}
