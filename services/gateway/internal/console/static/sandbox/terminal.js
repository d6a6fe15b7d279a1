// A shell in a sandbox. It belongs to the sandbox, and runs on when the page is left.

import { create, get, post } from "../lib/api.js";
import { age } from "../lib/format.js";
import { button, empty, h, table, vendored } from "../lib/ui.js";
import { attach } from "./attach.js";

/** @typedef {import("../lib/ui.js").Visit} Visit */

/** @param {string} id */
const lastUsed = (id) => `airlock-terminal-${id}`;

/** @type {import("../lib/ui.js").Tab} */
export async function terminal(place, visit, id) {
  const { processes } = await get(`sandboxes/${id}/processes?running_only=true`, visit.signal);
  const running = /** @type {any[]} */ (processes).filter((p) => p.terminal && isId(p.id));
  const last = sessionStorage.getItem(lastUsed(id));
  if (last && running.some((p) => p.id === last)) {
    await show(place, visit, id, last);
    return;
  }
  const rows = running.map((p) => ({
    key: p.id,
    cells: [
      h("span.mono", {}, p.command),
      p.user,
      age(p.start_time),
      button("Attach", async () => (await show(place, visit, id, p.id)).focus(), { of: p.id }),
    ],
  }));
  place.replaceChildren(
    empty("A login shell", "It runs on when you leave this page, until you end it.", openButton(place, visit, id)),
    table(["Terminal", "User", "Started", ""], rows, h("div")),
  );
}

/** The guest chooses a process's id, which goes into routes. @param {string} text */
const isId = (text) => /^\w+$/.test(text);

/** @param {HTMLElement} place @param {Visit} visit @param {string} id */
const openButton = (place, visit, id) =>
  button(
    "Open a terminal",
    async () => {
      const shell = await create(`sandboxes/${id}/processes`, {
        command: 'exec "$0" -l',
        terminal: { columns: 80, rows: 24 },
      });
      if (!isId(shell.id)) throw new Error("The sandbox gave its shell an id that cannot be used.");
      (await show(place, visit, id, shell.id)).focus();
    },
    { kind: "primary", busy: "Opening…" },
  );

/**
 * @param {HTMLElement} place
 * @param {Visit} visit
 * @param {string} id
 * @param {string} process
 * @returns {Promise<{focus: () => void}>}
 */
async function show(place, visit, id, process) {
  sessionStorage.setItem(lastUsed(id), process);
  const [{ Terminal }, { FitAddon }] = await Promise.all([vendored("xterm"), vendored("addon-fit")]);
  visit.signal.throwIfAborted();
  const term = new Terminal({
    fontSize: 13,
    fontFamily: getComputedStyle(document.body).getPropertyValue("--mono"),
    theme: { background: "#0f1216" },
    scrollback: 10_000,
    // A guest's links are never opened.
    linkHandler: { activate() {} },
  });
  const closing = new AbortController();
  const signal = AbortSignal.any([visit.signal, closing.signal]);
  const status = h("span.grow.dim", { role: "status" });
  const end = () => post(`sandboxes/${id}/processes/${process}/signal`, { signal: "HUP", main_only: true });
  const detach = async () => {
    sessionStorage.removeItem(lastUsed(id));
    await terminal(place, visit, id);
  };
  const bar = h("div.bar", {}, status, button("Other terminals", detach), button("End the shell", end));
  const screen = h("div");
  place.replaceChildren(bar, h("div.terminal-frame", {}, screen));

  const fit = new FitAddon();
  term.loadAddon(fit);
  term.open(screen);
  // This also fires when the page is first shown, and when something else takes the terminal's place.
  const sizes = new ResizeObserver(() => (place.contains(screen) ? fit.fit() : closing.abort()));
  sizes.observe(screen);
  signal.addEventListener("abort", () => {
    sizes.disconnect();
    term.dispose();
  });

  attach(term, id, process, signal, (text) => (status.textContent = text)).then((why) => {
    status.textContent = why;
    bar.replaceChildren(status, openButton(place, visit, id));
  });
  return term;
}
