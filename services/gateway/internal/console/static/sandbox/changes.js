// What differs from the template's files.

import { list } from "../lib/api.js";
import { update } from "../lib/live.js";
import { button, empty, h, more, state, table } from "../lib/ui.js";

const mostPages = 3;

/** @type {import("../lib/ui.js").Tab} */
export async function changes(place, { signal }, id) {
  const row = (/** @type {any} */ { kind, path }) => {
    const href = `#/sandboxes/${id}/files?${new URLSearchParams({ path })}`;
    return {
      key: path,
      cells: [state(kind), kind === "DELETED" ? h("span.mono", {}, path) : h("a.mono", { href }, path)],
    };
  };
  // It is not live, since asking would keep the sandbox awake.
  async function load() {
    const all = await list(`sandboxes/${id}/files/changes?page_size=1000`, "changes", signal, mostPages);
    update(place, [
      h("div.bar", {}, h("span.grow.dim", {}, "Against its template"), button("Refresh", load)),
      table(["Change", "Path"], all.items.map(row), empty("Nothing has changed", "Its files are its template's.")),
      more(all, `airlock diff ${id}`),
    ]);
  }
  await load();
}
