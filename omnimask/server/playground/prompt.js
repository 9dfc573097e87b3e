// A panel's prompt: typed, spoken, or selected from its examples.

import { createElement } from "./dom.js";
import { onAudioInput } from "./audio_input.js";

export function addExampleButtons(panel, texts, onSelect) {
  const buttons = texts.map((text) => createElement("button", { type: "button", onclick: () => onSelect(text) }, text));
  panel.querySelector(".examples").append(...buttons);
}

/** Call `callback` with each text or audio prompt. `prepare` runs before an example is submitted. */
export function onPrompt(panel, examples, callback, prepare = () => {}) {
  const form = panel.querySelector("form");
  const { prompt } = form.elements;
  prompt.value ||= examples[0];
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    callback(prompt.value);
  });
  addExampleButtons(panel, examples, (text) => {
    prompt.value = text;
    prepare(text);
    form.requestSubmit();
  });
  if (panel.querySelector(".record")) onAudioInput(panel, callback);
}
