// Calls the daemon. Paths are relative, so the page also works under a proxy's prefix.

const KEY_ITEM = "gpuloom-admin-key";
const UNREACHABLE = "The daemon does not answer.";

export class ApiError extends Error {
  constructor(message, { status = 0, code = null } = {}) {
    super(message);
    Object.assign(this, { status, code });
  }
}

/** Returns null if the browser forbids storage. The key then lasts until the page is reloaded. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

export class Api {
  #key = withStorage((storage) => storage.getItem(KEY_ITEM)) ?? "";

  get hasKey() {
    return this.#key !== "";
  }

  useKey(key) {
    this.#key = key;
    withStorage((storage) => (key ? storage.setItem(KEY_ITEM, key) : storage.removeItem(KEY_ITEM)));
  }

  /** Sends a GET, or a POST if there is a `body`. */
  async json(path, { body, signal } = {}) {
    const response = await this.#send(path, body, signal);
    return response.json().catch(() => Promise.reject(new ApiError(UNREACHABLE)));
  }

  /** Yields each server-sent event. Throws on an error, or if `isLast` accepted none of them. */
  async *events(path, { body, signal, isLast }) {
    const response = await this.#send(path, body, signal);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    let complete = false;
    for (;;) {
      const { done, value } = await reader.read().catch(() => ({ done: true }));
      if (done) break;
      const lines = (rest + value).split("\n");
      rest = lines.pop();
      for (const line of lines.filter((text) => text.startsWith("data: {"))) {
        const event = JSON.parse(line.slice("data: ".length));
        if (event.error) throw new ApiError(event.error.message, { code: event.error.code });
        complete ||= isLast(event);
        yield event;
      }
    }
    if (!complete) throw new ApiError("The connection was lost before the answer was complete.");
  }

  async #send(path, body, signal) {
    // A header holds bytes, and the daemon compares the key's UTF-8.
    const key = Array.from(new TextEncoder().encode(this.#key), (byte) => String.fromCharCode(byte)).join("");
    // The Authorization header stays free for a proxy that has its own password.
    const headers = key ? { "x-admin-key": key, "x-api-key": key } : {};
    if (body) headers["content-type"] = "application/json";
    const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal, cache: "no-store" };
    const response = await fetch(path, request).catch(() => Promise.reject(new ApiError(UNREACHABLE)));
    if (response.ok) return response;
    const { status } = response;
    const error = (await response.json().catch(() => null))?.error;
    throw new ApiError(error?.message ?? `The server answered ${status}.`, { status, code: error?.code });
  }
}
