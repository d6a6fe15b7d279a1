// What a sandbox asks for, its rules, and what it has reached.

import { post } from "../lib/api.js";
import { ask } from "../lib/dialog.js";
import { bytes, request } from "../lib/format.js";
import { follow, live, update } from "../lib/live.js";
import { button, clock, empty, h, state, table } from "../lib/ui.js";
import { renderApprovals } from "../screens/approvals.js";
import { rules } from "./rules.js";

const mostShown = 500;

/** @type {import("../lib/ui.js").Tab} */
export async function network(place, { signal }, id) {
  const [waiting, editor] = await Promise.all([
    live(signal, () => renderApprovals(id, signal, h("div"))),
    rules(id, signal),
  ]);
  const log = h(
    "div",
    {},
    empty("No connections yet", "Each request is listed here, with the reason if it is refused."),
  );
  place.append(waiting, editor, log);

  /** @type {{key: number, entry: any}[]} */
  let shown = [];
  let count = 0;
  const show = (/** @type {any[]} */ entries) => {
    const added = entries.map((entry) => ({ key: count++, entry }));
    shown = [...added.reverse(), ...shown].slice(0, mostShown);
    const rows = shown.map(({ key, entry }) => ({ key, cells: cells(id, entry) }));
    update(log, table(["Time", "Verdict", "Request", "Status", "Received", "Reason", ""], rows, h("div")));
  };
  // It ends when the sandbox fails, and goes on after a restart.
  follow(log, signal, `sandboxes/${id}/egress/log`, show, { reopens: true });
}

/** @param {string} id @param {any} e */
function cells(id, e) {
  // Rows move as others come, so the question names what was really pressed.
  const allow = () =>
    ask(`Allow ${e.allow}?`, [h("p", {}, "The sandbox may then send anything there.")], {
      Allow: () => post(`sandboxes/${id}/egress/rules`, { allow: [e.allow] }),
    });
  const secrets = /** @type {string[]} */ (e.secrets).map((name) => `with ${name}`);
  return [
    clock(e.time),
    state(e.verdict),
    h("span.mono", {}, request(e)),
    e.status || "",
    e.received_bytes > 0 && bytes(e.received_bytes),
    [e.reason, ...secrets, e.cached && "from the cache"].filter(Boolean).join(", "),
    e.allow !== "" && button("Allow", allow, { of: e.allow }),
  ];
}
