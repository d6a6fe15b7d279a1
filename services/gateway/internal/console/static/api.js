// Calls to the HTTP API. The key lasts as long as the tab, and is never a cookie.

export const key = {
  get: () => sessionStorage.getItem("airlock-key") ?? "",
  /** @param {string} secret */
  set: (secret) => sessionStorage.setItem("airlock-key", secret),
};

/**
 * @param {string} path
 * @param {RequestInit} [options]
 */
export async function send(path, options = {}) {
  const response = await fetch(`/v1/${path}`, { ...options, headers: { Authorization: `Bearer ${key.get()}` } });
  if (response.ok) return response;
  const { message } = await response.json().catch(() => ({ message: response.statusText }));
  throw Object.assign(new Error(message), { status: response.status });
}

/**
 * @param {string} path
 * @param {AbortSignal} [signal]
 * @returns {Promise<any>}
 */
export const get = async (path, signal) => (await send(path, { signal })).json();

/**
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<any>}
 */
export const post = async (path, body = {}) => (await send(path, { method: "POST", body: JSON.stringify(body) })).json();

/** Writes the API's escape for a byte that is not UTF-8 as that byte. @param {string} path */
export const encodePath = (path) => encodeURIComponent(path).replaceAll("%00", "%");
