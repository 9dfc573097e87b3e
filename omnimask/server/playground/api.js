// HTTP client. Paths are relative, so that the page works behind a proxy's path prefix.

let apiKey = "";

export function setApiKey(value) {
  apiKey = value;
}

/** Send a GET, or a POST if there is a `body` (FormData or JSON). Throw an Error with `status` on failure. */
export async function request(path, body, signal) {
  const headers = apiKey ? { Authorization: `Bearer ${apiKey}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const errorBody = await response.json().catch(() => null); // a proxy's error page is not JSON
  const message = errorBody?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export function buildFormData(fields) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) form.append(name, value);
  return form;
}

const createStreamError = () => new Error("The connection broke before the answer was complete.");

export async function* readChunks(stream) {
  const reader = stream.getReader();
  while (true) {
    const { done, value } = await reader.read().catch(() => Promise.reject(createStreamError()));
    if (done) return;
    yield value;
  }
}

/** Yield the server-sent events of `response`, and throw on an error event. */
export async function* readEvents(response) {
  let partialLine = "";
  for await (const text of readChunks(response.body.pipeThrough(new TextDecoderStream()))) {
    const lines = (partialLine + text).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw createStreamError();
}
