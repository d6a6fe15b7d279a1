// Templates, and the list of builds.

import { list, remove } from "../lib/api.js";
import { ask } from "../lib/dialog.js";
import { age, bytes, mib } from "../lib/format.js";
import { live } from "../lib/live.js";
import { button, empty, h, heading, more, state, table, tags } from "../lib/ui.js";
import { build } from "./build.js";

const buildsShown = 50;

/** @type {import("../lib/ui.js").Screen} */
export async function templates(main, visit) {
  if (visit.parts[0]) return build(main, visit);
  main.append(
    heading("Templates"),
    await live(visit.signal, async () => {
      const [versions, builds] = await Promise.all([
        list("templates?page_size=1000", "templates", visit.signal, 1),
        list(`builds?newest_first=true&page_size=${buildsShown}`, "builds", visit.signal, 1),
      ]);
      const noBuilds = empty(
        "No builds this week",
        "Make a template from any image or Dockerfile:",
        "airlock template build py --image python:3.13-slim",
      );
      return [
        table(["Name", "Tags", "Version", "Size", "Default", "Built", ""], versions.items.map(versionRow), h("div")),
        more(versions, "airlock template ls"),
        h("h2", {}, "Builds"),
        table(["Build", "State", "Template", "Started", "Failure"], builds.items.map(buildRow), noBuilds),
        more(builds, "airlock template builds"),
      ];
    }),
  );
}

/** @param {any} t */
function versionRow(t) {
  const reference = `${t.name}@${t.digest}`;
  const version = t.digest.slice("sha256:".length).slice(0, 12);
  const askToDelete = () =>
    ask(
      `Delete version ${version} of ${t.name}?`,
      [h("p", {}, "Its tags and pools go too. Sandboxes and snapshots that were made from it stay.")],
      { Delete: () => remove(`templates/${encodeURIComponent(reference)}`) },
    );
  return {
    key: reference,
    cells: [
      t.name,
      tags(t.tags),
      h("span.mono.dim", { title: t.digest }, version || "built in"),
      t.digest && bytes(t.size_bytes),
      `${t.cpus} vCPU, ${mib(t.memory_mib)}`,
      age(t.create_time),
      t.digest && button("Delete", askToDelete, { of: `${t.name} ${version}`, kind: "danger" }),
    ],
  };
}

/** @param {any} b */
function buildRow(b) {
  const link = h("a.mono", { href: `#/templates/${b.id}` }, b.id);
  return { key: b.id, cells: [link, state(b.state), b.name, age(b.create_time), b.failure?.message] };
}
