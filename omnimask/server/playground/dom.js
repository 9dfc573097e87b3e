// DOM helpers.

/** Create an element. String children become text nodes, never markup. */
export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Set `aria-pressed` on `button`, and clear it on its siblings. */
export function setPressed(button) {
  for (const other of button.parentElement.children) other.setAttribute("aria-pressed", other === button);
}

export function onFileSelected(input, callback) {
  input.addEventListener("change", () => {
    const [file] = input.files;
    input.value = ""; // otherwise selecting the same file again fires no event
    if (file) callback(file);
  });
}

/** Copy `image` to `canvas`, resizing the canvas to match. */
export function copyToCanvas(image, canvas = createElement("canvas")) {
  Object.assign(canvas, { width: image.width, height: image.height, hidden: false });
  canvas.classList.toggle("pixelated", image.width <= 128);
  canvas.getContext("2d").drawImage(image, 0, 0);
  return canvas;
}
