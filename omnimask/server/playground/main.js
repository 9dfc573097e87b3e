// Builds the page, and adapts it to the loaded model.

import { setUpAsk } from "./ask.js";
import { connect } from "./connection.js";
import { createElement } from "./dom.js";
import { setUpDraw } from "./draw.js";
import { setUpEdit } from "./edit.js";
import { getExamples } from "./examples.js";
import { navigateTo, getPanel, showPanel } from "./navigation.js";
import { setUpSpeak } from "./speak.js";
import { setUpTranscribe } from "./transcribe.js";

const TASKS = { draw: setUpDraw, edit: setUpEdit, ask: setUpAsk, transcribe: setUpTranscribe, speak: setUpSpeak };

function showModelInfo(model) {
  document.querySelector("#model").textContent = `${model.id} · ${model.profile}`;
  document.querySelector("#vocabulary").hidden = !model.words;
  document.querySelector("#words").append(...(model.words ?? []).map((word) => createElement("li", {}, word)));
}

function enableControls(capabilities) {
  for (const controls of document.querySelectorAll("[data-needs]")) {
    controls.disabled = !capabilities.includes(controls.dataset.needs);
    if (!controls.disabled) continue;
    controls.title = `This needs ${controls.dataset.needs.replace("_", " ")}, which the server does not offer.`;
    if (controls.matches("form > *")) controls.before(createElement("p", { className: "notice" }, controls.title));
  }
}

function setUpTasks(examples) {
  const receivers = {};
  const sendToPanel = (task, item) => {
    navigateTo(task);
    receivers[task](item);
  };
  for (const [task, setUp] of Object.entries(TASKS)) receivers[task] = setUp(getPanel(task), examples, sendToPanel);
}

for (const slot of document.querySelectorAll("[data-template]")) {
  slot.append(document.getElementById(slot.dataset.template).content.cloneNode(true));
}
showPanel();
connect().then((model) => {
  showModelInfo(model);
  enableControls(model.capabilities);
  setUpTasks(getExamples(model));
  showPanel();
});
