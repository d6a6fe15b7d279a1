// The buttons that change a sandbox. None but Delete leaves its page, so work in a tab goes on.

import { create, isCreating, patch, post, remove, willRejoin } from "../lib/api.js";
import { ask, field, numberField } from "../lib/dialog.js";
import { button, h, leadTo, notify, sandboxLink } from "../lib/ui.js";

/** @param {any} s */
export function actions(s) {
  const path = `sandboxes/${s.id}`;
  const onWorker = ["RUNNING", "PAUSED"].includes(s.state);
  const hasMemory = onWorker || s.state === "SUSPENDED";
  const settled = hasMemory || s.state === "FAILED";
  /** @type {(label: string, act: () => unknown, busy?: string, key?: string) => HTMLElement} */
  const action = (label, act, busy, key = label) => button(label, act, { busy, key });
  // The work may have begun before another tab was chosen, under a button that is gone.
  /** @type {(label: string, busy: string, route: string, act: (route: string) => unknown) => HTMLElement} */
  const making = (label, busy, route, act) => action(isCreating(route) ? busy : label, () => act(route), busy, label);
  return [
    // One takes the other's place, and its focus.
    ["RUNNING", "PAUSING"].includes(s.state)
      ? action("Pause", () => post(`${path}/pause`), "Pausing…")
      : (hasMemory || s.state === "RESUMING") && action("Resume", () => post(`${path}/resume`), "Resuming…", "Pause"),
    onWorker && action("Suspend", () => post(`${path}/suspend`), "Suspending…"),
    hasMemory && making("Snapshot", "Saving…", `${path}/snapshots`, snapshot),
    hasMemory && making("Fork", "Forking…", `${path}/fork`, fork),
    settled && action("Restart", () => askToRestart(s)),
    settled && action("Resize", () => askToResize(s)),
    action("Rename", () => askToRename(s)),
    button("Delete", () => askToDelete(s), { kind: "danger", key: "Delete" }),
  ];
}

/** @param {string} route */
const sinceWhen = (route) => willRejoin(route) && ". It may be from your earlier press, and lack what came since.";

/** @param {string} route */
async function snapshot(route) {
  const caveat = sinceWhen(route);
  const { id } = await create(route);
  notify("Saved as ", h("a.mono", { href: "#/lineage" }, id), caveat);
}

/** @param {string} route */
async function fork(route) {
  const caveat = sinceWhen(route);
  const [child] = (await create(route)).children;
  if (child.problem) throw new Error(child.problem.message);
  notify("Forked as ", sandboxLink(child.sandbox.id), caveat);
}

/** @param {any} s */
export function askToRestart(s) {
  ask(`Restart ${s.name || s.id}?`, [h("p", {}, "Its files stay. No process does.")], {
    Restart: () => post(`sandboxes/${s.id}/restart`),
  });
}

/** @param {any} s */
function askToResize(s) {
  const titles = { cpus: "vCPUs", memory_mib: "Memory in MiB", disk_mib: "Disk in MiB" };
  const sizes = Object.entries(titles).map(([name, title]) => numberField(title, name, s[name]));
  const restart = field("Restart it, which ends its processes. Other vCPUs or memory need that.", "restart", {
    type: "checkbox",
  });
  ask(`Resize ${s.name || s.id}`, [...sizes, restart, s.state !== "RUNNING" && h("p", {}, "It runs afterwards.")], {
    Resize(values) {
      const changed = Object.keys(titles).filter((name) => Number(values[name]) !== s[name]);
      if (changed.length === 0) return;
      if (!values.restart && changed.some((name) => name !== "disk_mib")) {
        throw new Error("Other vCPUs or memory need a restart. Tick the box for one.");
      }
      const size = Object.fromEntries(changed.map((name) => [name, Number(values[name])]));
      return post(`sandboxes/${s.id}/resize`, { ...size, restart: Boolean(values.restart) });
    },
  });
}

/** @param {any} s */
function askToRename(s) {
  ask(`Rename ${s.name || s.id}`, [field("Name", "name", { value: s.name })], {
    Rename: ({ name }) => patch(`sandboxes/${s.id}`, { name }),
  });
}

/** @param {any} s */
function askToDelete(s) {
  ask(`Delete ${s.name || s.id} and its files?`, [], {
    Delete: () => leadTo(() => remove(`sandboxes/${s.id}`).then(() => "#/sandboxes")),
  });
}
