// The tree of forks and snapshots.

import { get, post } from "./api.js";
import { age, button, bytes, empty, h, heading, live, more, sandboxLink, state } from "./ui.js";

/** @type {import("./ui.js").View} */
export async function lineage(main, signal) {
  main.append(heading("Forks and snapshots"), await live(signal, async () => {
    const [boxes, saved] = await Promise.all([get("sandboxes?newest_first=true&page_size=1000", signal), get("snapshots?page_size=1000", signal)]);
    const start = async (/** @type {string} */ id) => (location.hash = `#/sandboxes/${(await post("sandboxes", { from_snapshot: id })).id}`);
    /** @type {{id: string, parent: string, line: import("./ui.js").Child[]}[]} */
    const nodes = [
      ...boxes.sandboxes.reverse().map((/** @type {any} */ s) => ({
        id: s.id, parent: s.parent_id || s.from_snapshot,
        line: [sandboxLink(s.id), state(s.state), h("span.dim", {}, `${s.parent_id ? "forked" : "created"} ${age(s.create_time)}`)],
      })),
      ...saved.snapshots.map((/** @type {any} */ s) => ({
        id: s.id, parent: s.sandbox_id,
        line: [h("span.mono", { title: s.id }, s.name || s.id), h("span.dim", {}, `${s.checkpoint ? "checkpoint" : "snapshot"} of ${bytes(s.size_bytes)}, ${age(s.create_time)}`), button("Start a copy", () => start(s.id))],
      })),
    ];
    const children = Map.groupBy(nodes, (node) => node.parent), known = new Set(nodes.map((node) => node.id));
    // What descends from something deleted still belongs together.
    for (const id of children.keys()) {
      if (id && !known.has(id)) nodes.push({ id, parent: "", line: [h("span.mono.dim", {}, id), state("deleted")] });
    }
    /** @type {(node: typeof nodes[0]) => Node} */
    const branch = (node) => h("li", {}, h("div.bar", {}, node.line), children.has(node.id) && h("ul", {}, children.get(node.id)?.map(branch) ?? []));
    const roots = nodes.filter((node) => !node.parent && children.has(node.id));
    if (roots.length === 0) return empty("No forks or snapshots yet", "A fork is a copy of a sandbox, with its memory and processes:", "airlock fork ID -n 3");
    return h("div", {}, h("ul.card.tree", {}, roots.map(branch)), more(saved, "airlock snapshot ls"));
  }));
}
