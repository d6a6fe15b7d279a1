// Requests that wait for someone to decide.

import { get, isForbidden, list, post } from "../lib/api.js";
import { ask } from "../lib/dialog.js";
import { age, request } from "../lib/format.js";
import { live } from "../lib/live.js";
import { button, empty, h, heading, more, sandboxLink, table } from "../lib/ui.js";

/** @type {import("../lib/ui.js").Screen} */
export async function approvals(main, { signal }) {
  const none = () =>
    empty("Nothing is waiting", "A sandbox can ask about what no rule covers:", "airlock create --ask");
  main.append(heading("Approvals"), await live(signal, () => renderApprovals("", signal, none())));
}

/** The text of the header's badge. @param {AbortSignal} signal */
export async function countApprovals(signal) {
  try {
    const page = await get("egress/approvals?page_size=99", signal);
    return `${page.approvals.length || ""}${page.next_page_token && "+"}`;
  } catch (error) {
    // A sandbox's token may not list them.
    if (isForbidden(error)) return "";
    throw error;
  }
}

/** @param {string} sandbox Empty for all. @param {AbortSignal} signal @param {Node} otherwise */
export async function renderApprovals(sandbox, signal, otherwise) {
  const pending = await list(`egress/approvals?page_size=200&sandbox_id=${sandbox}`, "approvals", signal, 1);
  const rows = pending.items.map((a) => {
    const path = `egress/approvals/${a.id}`;
    const of = request(a);
    // Rows move as others go, so the question names what was really pressed.
    const askToApprove = () =>
      ask("Approve this request?", [h("p.mono", {}, of)], {
        "Only this once": () => post(`${path}/approve`),
        ...(a.rule !== "" && { [`Always allow ${a.rule}`]: () => post(`${path}/approve`, { always: true }) }),
      });
    return {
      key: a.id,
      cells: [
        sandboxLink(a.sandbox_id),
        h("span.mono", {}, of),
        age(a.create_time),
        [
          button("Approve", askToApprove, { of }),
          button("Reject", () => post(`${path}/reject`), { of, kind: "danger" }),
        ],
      ],
    };
  });
  return [table(["Sandbox", "Asks for", "Since", ""], rows, otherwise), more(pending, "airlock egress pending")];
}
