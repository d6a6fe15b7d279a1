// Calls to the HTTP API. The key lasts as long as the tab, and is never a cookie.

// Longer than the 20 seconds for which a followed log waits.
const readTimeoutMillis = 60_000;
const mostPages = 10;
const retryMillis = 5 * 60_000;

export const key = {
  get: () => sessionStorage.getItem("airlock-key") ?? "",
  /** @param {string} secret */
  set: (secret) => sessionStorage.setItem("airlock-key", secret),
};

/** A call that failed. Its status is 0 if no answer came. */
class ApiError extends Error {
  /** @param {number} status @param {string} [message] */
  constructor(status, message) {
    super(message || (status === 0 ? "Airlock does not answer" : `Airlock does not answer (HTTP ${status})`));
    this.status = status;
  }
}

/** Whether Airlock may not have heard the call, or its answer may be lost. @param {unknown} error */
const isOutage = (error) => error instanceof ApiError && [0, 502, 503, 504].includes(error.status);

/** Whether the same call may work in a moment. @param {unknown} error */
export const isTransient = (error) =>
  isOutage(error) || (error instanceof ApiError && [429, 500].includes(error.status));

/** @param {unknown} error */
export const isNotFound = (error) => error instanceof ApiError && error.status === 404;

/** @param {unknown} error */
export const isForbidden = (error) => error instanceof ApiError && error.status === 403;

/**
 * @param {string} path
 * @param {RequestInit} [options]
 */
export async function send(path, options = {}) {
  const headers = { ...options.headers, Authorization: `Bearer ${key.get()}` };
  const response = await fetch(`/v1/${path}`, { ...options, headers }).catch(unanswered);
  if (response.ok) return response;
  // A proxy in front of the gateway may answer with a page of its own.
  const { message } = await response.json().catch(() => ({}));
  if (response.status === 401 && headers.Authorization === `Bearer ${key.get()}`) {
    dispatchEvent(new CustomEvent("key-refused", { detail: `Airlock refused the key: ${message}` }));
  }
  throw new ApiError(response.status, message);
}

/** @param {Error} error @returns {never} */
function unanswered(error) {
  throw error.name === "AbortError" ? error : new ApiError(0);
}

/**
 * @param {string} path
 * @param {AbortSignal} signal
 * @returns {Promise<any>}
 */
export async function get(path, signal) {
  const response = await send(path, { signal: AbortSignal.any([signal, AbortSignal.timeout(readTimeoutMillis)]) });
  return response.json().catch(unanswered);
}

/**
 * Reads a list, up to a limit of pages.
 * @param {string} path It has a query already.
 * @param {string} field
 * @param {AbortSignal} signal
 * @returns {Promise<{items: any[], more: boolean}>}
 */
export async function list(path, field, signal, pages = mostPages) {
  const items = [];
  let token = "";
  do {
    const page = await get(`${path}&page_token=${encodeURIComponent(token)}`, signal);
    items.push(...page[field]);
    token = page.next_page_token;
    pages--;
  } while (token !== "" && pages > 0);
  return { items, more: token !== "" };
}

/**
 * @param {string} method
 * @returns {(path: string, body?: object, headers?: Record<string, string>) => Promise<any>}
 */
const withBody =
  (method) =>
  async (path, body = {}, headers = {}) => {
    const response = await send(path, { method, headers, body: JSON.stringify(body) });
    return response.json().catch(unanswered);
  };

export const post = withBody("POST");
export const put = withBody("PUT");
export const patch = withBody("PATCH");

/**
 * The creates that have had no answer, by their requests. `expiry` is the timer of one whose answer was lost.
 * @type {Map<string, {key: string, waiting: boolean, expiry?: number}>}
 */
const attempts = new Map();

/**
 * Posts what makes something. While an attempt has had no answer, another joins it, and makes nothing more.
 * @param {string} path
 * @param {object} [body]
 */
export async function create(path, body = {}) {
  const request = path + JSON.stringify(body);
  const attempt = attempts.get(request) ?? { key: crypto.getRandomValues(new Uint32Array(4)).join("-"), waiting: true };
  attempts.set(request, attempt);
  const forget = () => attempts.get(request) === attempt && attempts.delete(request);
  attempt.waiting = true;
  clearTimeout(attempt.expiry);
  try {
    const made = await post(path, body, { "Idempotency-Key": attempt.key });
    forget();
    return made;
  } catch (error) {
    attempt.waiting = false;
    const stillUnknown = attempt.expiry === undefined ? isOutage(error) : isTransient(error);
    if (stillUnknown) attempt.expiry = setTimeout(forget, retryMillis);
    else forget();
    throw error;
  }
}

/** Whether a create with no body is under way. @param {string} path */
export const isCreating = (path) => attempts.get(`${path}{}`)?.waiting ?? false;

/** Whether the next create with no body will join an earlier one. @param {string} path */
export const willRejoin = (path) => attempts.has(`${path}{}`);

/** @param {string} path */
export const remove = (path) => send(path, { method: "DELETE" });

/**
 * Sends a file. Unlike fetch, XMLHttpRequest tells how far that has got.
 * @param {string} path
 * @param {File} file
 * @param {AbortSignal} signal
 * @param {(bytes: number) => void} onProgress
 * @returns {Promise<void>}
 */
export const putFile = (path, file, signal, onProgress) =>
  new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const request = new XMLHttpRequest();
    request.open("PUT", `/v1/${path}`);
    request.setRequestHeader("Authorization", `Bearer ${key.get()}`);
    request.responseType = "json";
    request.upload.onprogress = (event) => onProgress(event.loaded);
    request.onloadend = () => {
      if (request.status === 200) resolve();
      else reject(new ApiError(request.status, request.response?.message));
    };
    signal.addEventListener("abort", () => request.abort());
    request.send(file);
  });

/**
 * @param {string} id A sandbox, or "volume:NAME".
 * @param {"" | "/stat" | "/list"} call
 * @param {string} path The API's escape for a byte that is not UTF-8 is sent as that byte.
 */
export const fileRoute = (id, call, path) =>
  `sandboxes/${id}/files${call}?path=${encodeURIComponent(path).replaceAll("%00", "%")}`;
