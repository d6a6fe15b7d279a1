// Secrets. No call gives their values, so none can be shown.

import { get, isNotFound, list, put, remove } from "../lib/api.js";
import { ask, field, lines, linesField } from "../lib/dialog.js";
import { age } from "../lib/format.js";
import { live } from "../lib/live.js";
import { button, empty, h, heading, more, table, tags, words } from "../lib/ui.js";

/** @type {import("../lib/ui.js").Screen} */
export async function secrets(main, { signal }) {
  const create = button("New secret", () => askToCreate(signal), { kind: "primary" });
  main.append(
    heading("Secrets", create),
    await live(signal, async () => {
      const all = await list("secrets?page_size=100", "secrets", signal);
      const none = empty(
        "No secrets yet",
        "A sandbox can use a secret, and never read it:",
        "airlock secret set TOKEN --host api.example.com",
      );
      const heads = ["Secret", "Kind", "Sent to", "Sent as", "Set", "Problem", ""];
      return [table(heads, all.items.map(row), none), more(all, "airlock secret ls")];
    }),
  );
}

/** @param {any} s */
function row(s) {
  const askToDelete = () =>
    ask(`Delete secret ${s.name}?`, [h("p", {}, "Every sandbox that uses it loses it.")], {
      Delete: () => remove(`secrets/${s.name}`),
    });
  return {
    key: s.name,
    cells: [
      h("span.mono", {}, s.name),
      words(s.kind),
      tags(s.hosts),
      (s.header || s.query) && h("span.mono", {}, s.header || `?${s.query}=`),
      age(s.update_time),
      s.problem !== "" && h("span.problem", {}, s.problem),
      button("Delete", askToDelete, { of: s.name, kind: "danger" }),
    ],
  };
}

/** @param {AbortSignal} signal */
function askToCreate(signal) {
  ask(
    "New secret",
    [
      field("Name", "name", {
        required: true,
        pattern: "[A-Za-z_][A-Za-z0-9_.\\-]*",
        title: "Letters, digits and _.-",
      }),
      field("Value", "value", { required: true, type: "password" }),
      linesField("Sent to (a host on each line)", "hosts"),
      field("Header (optional)", "header", { placeholder: "Authorization: Bearer {}" }),
    ],
    {
      async Save({ name, value, hosts, header }) {
        // A value that is replaced cannot be got back.
        const taken = await get(`secrets/${name}`, signal).catch((error) =>
          isNotFound(error) ? false : Promise.reject(error),
        );
        if (taken)
          throw new Error(
            `There is a secret ${name} already. Choose another name, or replace it with airlock secret set.`,
          );
        await put(`secrets/${name}`, { value, hosts: lines(hosts), header });
      },
    },
  );
}
