// Editing a sandbox's rules. Each press changes one, so edits from elsewhere are kept.

import { get, patch, post } from "../lib/api.js";
import { live } from "../lib/live.js";
import { button, h, report, whileBusy } from "../lib/ui.js";

/** @param {string} id @param {AbortSignal} signal */
export async function rules(id, signal) {
  const change = (/** @type {object} */ body) => post(`sandboxes/${id}/egress/rules`, body);
  const present = await live(signal, async () => {
    const { egress, ask } = await get(`sandboxes/${id}`, signal);
    /** @type {(kind: "allow" | "deny", other: "allow" | "deny") => HTMLElement[]} */
    const listOf = (kind, other) =>
      egress[kind].map((/** @type {string} */ rule) => {
        const drop = async () => {
          // The API takes a rule out of both lists, so the other one is read afresh.
          const now = (await get(`sandboxes/${id}`, signal)).egress;
          await change({ remove: [rule], [other]: now[other].includes(rule) ? [rule] : [] });
        };
        const remove = button("×", drop, { kind: "bare" });
        remove.ariaLabel = `Remove ${kind} ${rule}`;
        return h(`span.tag.${kind}`, { key: `${kind} ${rule}` }, `${kind} ${rule}`, remove);
      });
    const toggle = button(ask ? "Refuse instead" : "Ask instead", () => patch(`sandboxes/${id}`, { ask: !ask }));
    return h(
      "div.bar",
      {},
      h("span.grow", {}, listOf("allow", "deny"), listOf("deny", "allow")),
      h("span.dim", {}, ask ? "Anything else waits for approval." : "Anything else is refused."),
      toggle,
    );
  });
  return h("div.rules", {}, present, addForm(change));
}

/** @param {(body: object) => Promise<unknown>} change */
function addForm(change) {
  const input = /** @type {HTMLInputElement} */ (
    h("input.grow.mono", {
      required: true,
      ariaLabel: "Rule",
      autocapitalize: "off",
      placeholder: "example.com, or GET example.com/docs, or @profile",
    })
  );
  const onsubmit = (/** @type {SubmitEvent} */ event) => {
    event.preventDefault();
    const chosen = /** @type {HTMLButtonElement} */ (event.submitter);
    const typed = input.value;
    whileBusy(chosen, async () => {
      await change({ [chosen.value]: [typed.trim()] });
      if (input.value === typed) input.value = "";
    }).catch(report);
  };
  return h(
    "form.bar",
    { onsubmit },
    input,
    h("button", { value: "allow" }, "Allow"),
    h("button", { value: "deny" }, "Deny"),
  );
}
