// The Speak panel: text to speech, played as it arrives.

import { readChunks } from "./api.js";
import { formatDuration, runJob } from "./job.js";
import { Player } from "./player.js";
import { onPrompt } from "./prompt.js";
import { Waveform } from "./waveform.js";

export function setUpSpeak(panel, examples) {
  const canvas = panel.querySelector(".waveform");
  new Waveform(canvas).draw(0);

  async function speak(job, input) {
    const player = new Player(job.signal);
    const waveform = new Waveform(canvas);
    waveform.animate(player, job.signal);
    const response = await job.send("v1/audio/speech", { input, response_format: "pcm" });
    for await (const chunk of readChunks(response.body)) {
      job.recordLatency("First audio");
      waveform.addSamples(player.play(chunk));
    }
    job.recordLatency("Finished");
    job.showMetric("Length", formatDuration(1000 * player.receivedSeconds));
    await player.playbackEnded;
  }

  onPrompt(panel, examples.speak, (input) => runJob(panel, "Speaking…", (job) => speak(job, input)));
}
