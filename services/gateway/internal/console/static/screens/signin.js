// Asking for a key.

import { key } from "../lib/api.js";
import { code, h } from "../lib/ui.js";

/**
 * Keeps what was typed or pasted as the key, or says why it cannot be one.
 * @param {string} typed
 */
export function takeKey(typed) {
  const secret = typed.trim();
  if (secret === "") return "The key is blank. Paste one in.";
  if (/^["'`]|[\u2018-\u201f]/.test(secret)) return "The key has quotation marks. Paste it without them.";
  const odd = secret.match(/[^!-~]/u)?.[0].codePointAt(0);
  if (odd !== undefined) {
    const number = odd.toString(16).toUpperCase().padStart(4, "0");
    return `The key has a space or another character that no key has (U+${number}). Copy it again.`;
  }
  key.set(secret);
  return "";
}

/** @param {string} why It is asked again. @param {() => void} done */
export function signIn(why, done) {
  const input = /** @type {HTMLInputElement} */ (
    h("input", { type: "password", autocomplete: "off", autofocus: true })
  );
  const problem = h("p.problem", { role: "alert" }, why);
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    problem.textContent = takeKey(input.value);
    if (problem.textContent === "") done();
  };
  return h(
    "form.card",
    { onsubmit },
    h("h1", {}, "Sign in"),
    h("p.dim", {}, code("airlock console"), " prints a link that signs you in."),
    h("label", {}, "API key", input),
    problem,
    h("button.primary", {}, "Sign in"),
  );
}
