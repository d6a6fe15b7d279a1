// Volumes, and the files of one.

import { get, list, post, remove } from "../lib/api.js";
import { ask, field, numberField } from "../lib/dialog.js";
import { age, bytes, mib } from "../lib/format.js";
import { live } from "../lib/live.js";
import { button, empty, h, heading, more, sandboxLink, table } from "../lib/ui.js";
import { files } from "../sandbox/files.js";

const defaultMiB = 10240;

/** @type {import("../lib/ui.js").Screen} */
export async function volumes(main, visit) {
  if (visit.parts[0]) return volume(main, visit);
  const create = button("New volume", askToCreate, { kind: "primary" });
  main.append(
    heading("Volumes", create),
    await live(visit.signal, async () => {
      const all = await list("volumes?page_size=1000", "volumes", visit.signal, 1);
      const none = empty(
        "No volumes yet",
        "A volume keeps data beyond its sandboxes:",
        "airlock create --volume NAME:/data",
      );
      const heads = ["Volume", "Size", "Stored", "Last commit", "Writer", "Readers", ""];
      return [table(heads, all.items.map(row), none), more(all, "airlock volume ls")];
    }),
  );
}

/** @type {import("../lib/ui.js").Screen} */
async function volume(main, visit) {
  const [name] = visit.parts;
  const top = await live(visit.signal, async () => {
    const v = await get(`volumes/${name}`, visit.signal);
    return heading(v.name, h("span.dim", {}, v.commit_time ? `As committed ${age(v.commit_time)}` : "Never committed"));
  });
  const place = h("div");
  main.append(top, place);
  await files(place, visit, `volume:${name}`);
}

function askToCreate() {
  ask("New volume", [field("Name", "name", { required: true }), numberField("Size in MiB", "size", defaultMiB)], {
    Create: ({ name, size }) => post("volumes", { name, size_mib: Number(size) }),
  });
}

/** @param {any} v */
function row(v) {
  const of = v.name;
  const askToGrow = () =>
    ask(`Grow ${of}`, [numberField("Size in MiB", "size", v.size_mib)], {
      Grow: ({ size }) => post(`volumes/${v.id}/resize`, { size_mib: Number(size) }),
    });
  const askToDelete = () => ask(`Delete volume ${of} and its files?`, [], { Delete: () => remove(`volumes/${v.id}`) });
  const commit = () => post(`sandboxes/${v.writer_id}/volumes/commit`);
  return {
    key: v.id,
    cells: [
      h("a.mono", { href: `#/volumes/${v.name}` }, v.name),
      mib(v.size_mib),
      bytes(v.stored_bytes),
      age(v.commit_time) || "never",
      v.writer_id !== "" && [sandboxLink(v.writer_id), " ", button("Commit", commit, { of, busy: "Committing…" })],
      v.reader_count,
      [button("Grow", askToGrow, { of }), button("Delete", askToDelete, { of, kind: "danger" })],
    ],
  };
}
