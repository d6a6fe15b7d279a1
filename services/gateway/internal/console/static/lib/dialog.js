// Questions and forms, over the page.

import { h, report, whileBusy } from "./ui.js";

/** @typedef {Record<string, string>} Values What the fields hold, by name and trimmed. */

/**
 * Asks, and closes once the chosen action has worked. If that fails, the cause is shown and what was typed stays.
 * @param {string} title
 * @param {import("./ui.js").Child[]} body
 * @param {Record<string, (values: Values) => unknown>} actions By their labels. Enter in a field takes the first.
 */
export function ask(title, body, actions) {
  const problem = h("p.problem", { role: "alert" });
  const hasFields = body.some((part) => part instanceof HTMLLabelElement);
  const cancel = h("button", { type: "button", autofocus: !hasFields, onclick: () => dialog.close() }, "Cancel");
  const choices = Object.keys(actions).map((label) => h("button.primary", { value: label }, label));
  const form = /** @type {HTMLFormElement} */ (
    h("form", {}, h("h2", {}, title), body, problem, h("div.bar.end", {}, cancel, choices))
  );
  const dialog = /** @type {HTMLDialogElement} */ (h("dialog.card", { ariaLabel: title }, form));

  form.onsubmit = (event) => {
    event.preventDefault();
    if (choices.some((choice) => choice.ariaBusy)) return;
    const chosen = /** @type {HTMLButtonElement} */ (event.submitter);
    const values = Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value).trim()]));
    whileBusy(
      chosen,
      async () => {
        await actions[chosen.value](values);
        dialog.close();
      },
      `${chosen.value}…`,
    ).catch((error) => {
      problem.textContent = error.message;
      if (!dialog.open) report(error);
    });
  };
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
}

/** @param {string} label @param {string} name @param {Record<string, unknown>} [properties] */
export const field = (label, name, properties = {}) =>
  h("label", {}, label, h("input", { name, autocomplete: "off", autocapitalize: "off", ...properties }));

/** @param {string} label @param {string} name @param {number} value */
export const numberField = (label, name, value) =>
  field(label, name, { type: "number", required: true, min: 1, value });

/** @param {string} label @param {string} name */
export const linesField = (label, name) =>
  h("label", {}, label, h("textarea.mono", { name, rows: 3, autocapitalize: "off" }));

/** @param {string} text What a linesField holds. */
export const lines = (text) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
