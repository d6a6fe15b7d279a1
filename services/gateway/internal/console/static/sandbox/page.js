// The page of one sandbox: what it is, and below that one of its tabs.

import { get, post } from "../lib/api.js";
import { live } from "../lib/live.js";
import { button, empty, focusOn, h, labels, navLink, sandboxLink, state, tags, words } from "../lib/ui.js";
import { actions, askToRestart } from "./actions.js";
import { changes } from "./changes.js";
import { events } from "./events.js";
import { files } from "./files.js";
import { network } from "./network.js";
import { ports } from "./ports.js";
import { describeReach } from "./reach.js";
import { screen } from "./screen.js";
import { terminal } from "./terminal.js";
import { charts, measure } from "./usage.js";

/** @typedef {import("../lib/ui.js").Visit} Visit */

/** These call the guest, which would wake it. @type {Record<string, import("../lib/ui.js").Tab>} */
const guestTabs = { terminal, files, changes, ports, screen };
/** @type {Record<string, import("../lib/ui.js").Tab>} */
const tabs = { ...guestTabs, network, events };

/** @type {import("../lib/ui.js").Screen} */
export async function sandbox(main, visit) {
  const { signal, parts } = visit;
  const tab = Object.hasOwn(tabs, parts[1]) ? parts[1] : "terminal";
  const body = h("div");
  const showTab = tabShower(body, visit, tab);
  const reach = describeReach(signal);
  // The address may have a name, which can change or pass to another sandbox.
  let id = parts[0];
  const top = await live(signal, async () => {
    const s = await get(`sandboxes/${id}`, signal);
    id = s.id;
    showTab(s);
    const [usage, mayReach] = await Promise.all([measure(s, signal), reach(s)]);
    return [
      h("div.bar", {}, h("h1", {}, s.name || s.id), state(s.state), h("span.grow", {}, labels(s.labels)), actions(s)),
      h("dl.card.facts", {}, facts(s, mayReach), charts(s, usage.samples)),
      h("div", {}, troubles(s, usage.stall)),
    ];
  });
  const names = Object.keys(tabs);
  main.append(
    top,
    h(
      "nav",
      {},
      names.map((name) => navLink(`sandboxes/${id}/`, name, tab)),
    ),
    body,
  );
}

/** @param {any} s @param {import("../lib/ui.js").Child[]} mayReach */
function facts(s, mayReach) {
  const mounts = /** @type {any[]} */ (s.volumes).map(
    (v) => `${v.volume}:${v.path}${v.read_only ? ":ro" : ""}${v.copy ? " (a copy)" : ""}`,
  );
  const all = {
    Id: s.name !== "" && h("span.mono", {}, s.id),
    Template: s.template,
    Worker: s.worker || "none",
    "Forked from": s.parent_id !== "" && sandboxLink(s.parent_id),
    "May reach": mayReach,
    Volumes: mounts.length > 0 && tags(mounts),
    "Public ports": s.public_ports.length > 0 && tags(s.public_ports),
  };
  return Object.entries(all).map(
    ([name, value]) => value && h("div", { key: name }, h("dt", {}, name), h("dd", {}, value)),
  );
}

/** @param {any} s @param {string} stall */
const troubles = ({ failure, problem }, stall) => [
  Boolean(failure) &&
    h(
      "div.card.failure",
      {},
      h("p.problem", {}, `It failed: ${failure.reason}`),
      failure.console !== "" && h("pre", { tabIndex: 0, ariaLabel: "The end of its console" }, failure.console),
    ),
  Boolean(problem) && h("p.problem", {}, problem.message),
  stall !== "" && h("p.problem", {}, `It stands still: ${stall}`),
];

/**
 * Returns what keeps a tab in step with the sandbox's state.
 * @param {HTMLElement} body
 * @param {Visit} visit
 * @param {string} tab
 */
function tabShower(body, visit, tab) {
  const needsGuest = Object.hasOwn(guestTabs, tab);
  let shownFor = "";
  let leaving = new AbortController();
  return (/** @type {any} */ s) => {
    const phase = needsGuest ? s.state : "any";
    if (phase === shownFor) return;
    shownFor = phase;
    leaving.abort();
    leaving = new AbortController();
    const signal = AbortSignal.any([visit.signal, leaving.signal]);
    const place = h("div");
    const hadFocus = body.contains(document.activeElement);
    body.replaceChildren(place);
    if (hadFocus) focusOn(body);
    if (needsGuest && s.state !== "RUNNING") {
      place.append(notRunning(s));
      return;
    }
    const tryAgain = () => (shownFor = "");
    tabs[tab](place, { ...visit, signal }, s.id).catch((error) =>
      place.replaceChildren(empty("This cannot be shown", error.message, button("Try again", tryAgain))),
    );
  };
}

/** @param {any} s */
function notRunning(s) {
  const title = `This sandbox is ${words(s.state)}`;
  switch (s.state) {
    case "PAUSED":
    case "SUSPENDED": {
      const wake = button("Wake it", () => post(`sandboxes/${s.id}/resume`), { kind: "primary", busy: "Waking…" });
      return empty(title, "It has to run for this. Do you want to wake it?", wake);
    }
    case "FAILED":
      return empty(
        "This sandbox has failed",
        "A restart boots it from its own disk.",
        button("Restart it", () => askToRestart(s)),
      );
    case "LOST":
      return empty(title, "Its worker is silent. If that comes back, so does the sandbox.");
    default:
      return empty(title, "This will show once it runs.");
  }
}
