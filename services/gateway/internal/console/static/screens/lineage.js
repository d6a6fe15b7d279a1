// The tree of forks and snapshots.

import { list, remove } from "../lib/api.js";
import { ask } from "../lib/dialog.js";
import { age, bytes } from "../lib/format.js";
import { live } from "../lib/live.js";
import { button, empty, h, heading, more, sandboxLink, state } from "../lib/ui.js";
import { createAndOpen } from "./sandboxes.js";

/** @typedef {{id: string, ancestors: string[], line: import("../lib/ui.js").Child[]}} Member */

/** @type {import("../lib/ui.js").Screen} */
export async function lineage(main, { signal }) {
  main.append(
    heading("Forks and snapshots"),
    await live(signal, async () => {
      const [boxes, snapshots] = await Promise.all([
        list("sandboxes?newest_first=true&page_size=1000", "sandboxes", signal, 1),
        list("snapshots?page_size=1000", "snapshots", signal, 1),
      ]);
      const members = [...boxes.items.reverse().map(sandboxMember), ...snapshots.items.map(snapshotMember)];
      const trees = renderTrees(members, boxes.more || snapshots.more ? "unlisted" : "deleted");
      return [
        trees.length > 0
          ? h("ul.card.tree", {}, trees)
          : empty(
              "No forks or snapshots yet",
              "A fork is a copy of a sandbox, with its memory and processes:",
              "airlock fork ID -n 3",
            ),
        more(boxes, "airlock ls"),
        more(snapshots, "airlock snapshot ls"),
      ];
    }),
  );
}

/** @param {any} s @returns {Member} */
function sandboxMember(s) {
  const origin = h("span.dim", {}, `${s.parent_id ? "forked" : "created"} ${age(s.create_time)}`);
  return { id: s.id, ancestors: s.ancestors, line: [sandboxLink(s.id, s.name), state(s.state), origin] };
}

/** @param {any} s @returns {Member} */
function snapshotMember(s) {
  const of = s.name || s.id;
  const start = () => createAndOpen({ from_snapshot: s.id });
  const askToDelete = () =>
    ask(`Delete snapshot ${of}?`, [h("p", {}, "Sandboxes that were started from it go on.")], {
      Delete: () => remove(`snapshots/${s.id}`),
    });
  return {
    id: s.id,
    ancestors: s.ancestors,
    line: [
      h("span.mono", { title: s.id }, of),
      h("span.dim", {}, `${s.checkpoint ? "checkpoint" : "snapshot"} of ${bytes(s.size_bytes)}, ${age(s.create_time)}`),
      button("Start a copy", start, { busy: "Starting…" }),
      button("Delete", askToDelete, { of, kind: "danger" }),
    ],
  };
}

/** Maps each id to its parent's, also for ancestors that are gone. @param {Member[]} members */
function parentsOf(members) {
  /** @type {Map<string, string>} */
  const parents = new Map();
  // A long list of ancestors has a gap before its end, so nearer links are trusted first.
  const depth = Math.max(0, ...members.map((member) => member.ancestors.length));
  for (let i = 0; i < depth; i++) {
    for (const { id, ancestors } of members) {
      const child = i === 0 ? id : ancestors[i - 1];
      if (ancestors[i] && !parents.has(child)) parents.set(child, ancestors[i]);
    }
  }
  return parents;
}

/** @param {Member[]} members @param {string} absence What is said of an ancestor that is not among them. */
function renderTrees(members, absence) {
  const lines = new Map(members.map((member) => [member.id, member.line]));
  const parents = parentsOf(members);
  const children = Map.groupBy(parents.keys(), (id) => parents.get(id) ?? "");
  /** @type {(id: string) => Node} */
  const branch = (id) => {
    const below = children.get(id) ?? [];
    // Of a row of absent ancestors, the last is enough.
    if (!lines.has(id) && below.length === 1 && !lines.has(below[0])) return branch(below[0]);
    const line = lines.get(id) ?? [h("span.mono.dim", {}, id), state(absence)];
    return h("li", { key: id }, h("div.bar", {}, line), below.length > 0 && h("ul", {}, below.map(branch)));
  };
  return [...children.keys()].filter((id) => !parents.has(id)).map(branch);
}
