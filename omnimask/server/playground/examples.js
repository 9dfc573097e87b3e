// Example inputs for nano, for open-vocabulary models, and for models that only take audio.

import { createElement } from "./dom.js";

/** Render `layers` on a new canvas. Each layer is a [color, SVG path] pair in a 64 by 64 coordinate system. */
function renderSampleImage(size, background, ...layers) {
  const context = createElement("canvas", { width: size, height: size }).getContext("2d");
  context.scale(size / 64, size / 64);
  for (const [color, path] of [[background, "M0 0h64v64H0z"], ...layers]) {
    context.fillStyle = color;
    context.fill(new Path2D(path));
  }
  return context.canvas;
}

const buildCirclePath = (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 0 0 ${2 * r} 0a${r} ${r} 0 0 0 ${-2 * r} 0`;

// `edit` maps each prompt to a rectangle to mask in the first image: left, top, right and bottom, as fractions.
const getNanoExamples = () => ({
  previewCount: 12,
  images: {
    "A yellow circle on blue": renderSampleImage(64, "#2850dc", ["#f0d228", buildCirclePath(16, 16, 15)]),
    "A red triangle on white": renderSampleImage(64, "#f5f5f5", ["#dc2828", "M32 17l15 30H17z"]),
    "A green square on black": renderSampleImage(64, "#0f0f0f", ["#28aa46", "M33 33h30v30H33z"]),
  },
  draw: [
    "a yellow seven on a blue background",
    "a red triangle in the top left on a white background",
    "a green circle",
    "three",
  ],
  maskRectanglesByPrompt: {
    "a white five in the top left on a blue background": [0, 0, 0.5, 0.5],
    "a yellow circle in the top right on a blue background": [0, 0, 1, 0.5],
  },
  ask: [
    "What is this?",
    "What colour is it?",
    "What colour is the background?",
    "Where is it?",
    "Describe the picture.",
  ],
  transcribe: ["four two seven", "a blue square on a yellow background", "what colour is the background"],
  speak: [
    "What is this? A red circle. Where is it? Top left.",
    "A green triangle on a white background.",
    "Three one four one five nine.",
  ],
});

const getOpenVocabularyExamples = () => ({
  previewCount: 4, // each preview runs the image decoder
  images: {
    "A house in the sun": renderSampleImage(
      512,
      "#9fd4f5",
      ["#ffd84a", buildCirclePath(51, 13, 7)],
      ["#5cab5a", "M0 46q32-10 64 0v18H0z"],
      ["#f7efe0", "M14 34h22v18H14z"],
      ["#c2452f", "M11 34l14-12 14 12z"],
      ["#6b4630", "M18 41h6v11h-6zM28 39h5v5h-5z"],
    ),
    "A boat at night": renderSampleImage(
      512,
      "#17224d",
      ["#f4f0d8", buildCirclePath(13, 13, 6)],
      ["#2b5596", "M0 46h64v18H0z"],
      ["#f5f5f5", "M36 16v25H22zM38 21l11 20H38z"],
      ["#b5622f", "M19 43h33l-6 7H25z"],
    ),
  },
  draw: [
    "A lighthouse on a cliff at sunset",
    "A fox asleep in fresh snow, in watercolour",
    "A bowl of noodles on a wooden table",
  ],
  maskRectanglesByPrompt: {
    "A house on a hill, with a hot-air balloon in the sky": [0.625, 0, 1, 0.5],
    "A house on a hill, beside a tall oak tree": [0.625, 0.25, 1, 0.875],
  },
  ask: ["Describe the picture.", "What time of day is it?", "Which colours stand out?"],
  transcribe: ["The next train leaves at half past nine.", "Please water the tomatoes before you go."],
  speak: [
    "Hello! You can hear this sentence while I am still working on the next one. Here it comes.",
    "今天天气很好，我们去公园散步吧。",
  ],
});

const getAudioOnlyExamples = () => ({
  ...getOpenVocabularyExamples(),
  asksAboutAudio: true, // an audio clip is the subject of the text question, instead of being the question
  ask: ["What can you hear?", "Which instruments are playing?", "How does the speaker feel?"],
});

export function getExamples({ words, capabilities }) {
  if (words) return getNanoExamples();
  const isAudioOnly = capabilities.includes("audio_input") && !capabilities.includes("speech");
  return isAudioOnly ? getAudioOnlyExamples() : getOpenVocabularyExamples();
}
