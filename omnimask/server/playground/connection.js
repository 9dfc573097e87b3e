// The API key form, and the request for the loaded model.

import { request, setApiKey } from "./api.js";

const STORAGE_KEY = "omnimask-key";
const form = document.querySelector("#key-form");
const toggle = document.querySelector("#key-toggle");
const errorElement = document.querySelector("#connection-error");

function setFormVisible(isVisible) {
  form.hidden = !isVisible;
  toggle.setAttribute("aria-expanded", isVisible);
  if (!isVisible) return;
  form.elements.key.focus();
  form.elements.key.select();
}

/** Return `sessionStorage`, or null if the browser blocks it. Without storage, a reload discards the API key. */
function getSessionStorage() {
  try {
    return sessionStorage;
  } catch {
    return null;
  }
}

/** Resolve to the model's entry in /v1/models, once the server has accepted the key. */
export function connect() {
  return new Promise((resolve) => {
    async function tryConnect() {
      const key = form.elements.key.value.trim();
      setApiKey(key);
      try {
        const { data } = await (await request("v1/models")).json();
        getSessionStorage()?.setItem(STORAGE_KEY, key);
        errorElement.textContent = "";
        setFormVisible(false);
        resolve(data[0]);
      } catch (error) {
        const authMessage = key ? "The server refused that key." : "This server needs an API key.";
        errorElement.textContent = error.status === 401 ? authMessage : error.message;
        if (error.status === 401) setFormVisible(true);
      }
    }

    toggle.addEventListener("click", () => setFormVisible(form.hidden));
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      tryConnect();
    });
    form.elements.key.value = getSessionStorage()?.getItem(STORAGE_KEY) ?? "";
    tryConnect();
  });
}
