// The list of sandboxes.

import { create, get, list } from "../lib/api.js";
import { ask, field, lines, linesField } from "../lib/dialog.js";
import { age, bytes, mib } from "../lib/format.js";
import { live } from "../lib/live.js";
import { button, empty, h, heading, labels, leadTo, refresh, sandboxLink, state, table } from "../lib/ui.js";
import { sandbox } from "../sandbox/page.js";
import { measure, percent } from "../sandbox/usage.js";

const pageSize = 100;
// Each measurement is a call to a worker.
const mostMeasured = 24;
const measureMillis = 10_000;
const typingMillis = 200;

/** @type {import("../lib/ui.js").Screen} */
export async function sandboxes(main, visit) {
  if (visit.parts[0]) return sandbox(main, visit);
  const { signal, query } = visit;
  const add = button("New sandbox", () => askToCreate(signal), { kind: "primary" });
  main.append(
    heading("Sandboxes", searchBox(visit), add),
    await live(signal, async () => {
      // What was typed during a call would otherwise wait for the next turn.
      for (;;) {
        const asked = String(query);
        const listing = await renderList(new URLSearchParams(asked), signal);
        if (asked === String(query)) return listing;
      }
    }),
  );
}

/** Keeps its text in the visit's query, and in the address. @param {import("../lib/ui.js").Visit} visit */
function searchBox({ signal, query }) {
  const box = /** @type {HTMLInputElement} */ (
    h("input.search", {
      type: "search",
      value: query.get("find") ?? "",
      maxLength: 256,
      placeholder: "Name, id or label",
      ariaLabel: "Find a sandbox",
    })
  );
  let waiting = 0;
  box.oninput = () => {
    clearTimeout(waiting);
    waiting = setTimeout(() => {
      if (signal.aborted) return;
      query.set("find", box.value);
      query.delete("page");
      history.replaceState(null, "", `#/sandboxes?${query}`);
      refresh();
    }, typingMillis);
  };
  return box;
}

/** @param {URLSearchParams} query @param {AbortSignal} signal */
async function renderList(query, signal) {
  const search = (query.get("find") ?? "").trim();
  const token = query.get("page") ?? "";
  const filter = new URLSearchParams({ search, page_token: token });
  const page = await get(`sandboxes?newest_first=true&page_size=${pageSize}&${filter}`, signal);
  const rows = await Promise.all(
    /** @type {any[]} */ (page.sandboxes).map(async (s, i) => {
      const now = i < mostMeasured ? (await measure(s, signal, measureMillis)).now : undefined;
      const memory = `${now ? bytes(now.memory) : "–"} of ${mib(s.memory_mib)}`;
      const cells = [state(s.state), s.template, percent(now), memory, labels(s.labels), age(s.create_time)];
      return { key: s.id, cells: [sandboxLink(s.id, s.name), ...cells] };
    }),
  );
  const none =
    search || token
      ? empty("No sandbox matches", "Try a part of its name, the start of its id, or a label as KEY=VALUE.")
      : empty(
          "No sandboxes yet",
          "Make one with the button above, or from a terminal:",
          "airlock create --allow pypi.org",
        );
  const pageLink = (/** @type {string} */ text, /** @type {string} */ page) =>
    h("a", { key: text, href: `#/sandboxes?${new URLSearchParams({ find: search, page })}` }, text);
  return [
    table(["Sandbox", "State", "Template", "CPU", "Memory", "Labels", "Created"], rows, none),
    h(
      "p.bar",
      {},
      token !== "" && pageLink("Newest", ""),
      page.next_page_token !== "" && pageLink("Older", page.next_page_token),
    ),
  ];
}

/** @param {AbortSignal} signal */
async function askToCreate(signal) {
  const { items } = await list("templates?page_size=1000", "templates", signal);
  const tagged = items.flatMap((t) => t.tags.map((/** @type {string} */ tag) => `${t.name}:${tag}`));
  const names = new Set(["base", ...tagged.map((name) => name.replace(/:latest$/, ""))]);
  ask(
    "New sandbox",
    [
      field("Name (optional)", "name"),
      h(
        "label",
        {},
        "Template",
        h(
          "select",
          { name: "template" },
          [...names].map((name) => h("option", {}, name)),
        ),
      ),
      linesField("May reach (a host or a rule on each line)", "allow"),
    ],
    {
      Create: ({ name, template, allow }) => createAndOpen({ name, template, egress: { allow: lines(allow) } }),
    },
  );
}

/** @param {object} request */
export const createAndOpen = (request) => leadTo(async () => `#/sandboxes/${(await create("sandboxes", request)).id}`);
