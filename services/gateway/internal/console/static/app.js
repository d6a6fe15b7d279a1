// Choosing the screen, and the header above it.

import { get, isNotFound, isTransient, key } from "./lib/api.js";
import { live, nextTurn } from "./lib/live.js";
import { button, empty, find, focusOn, h, navLink } from "./lib/ui.js";
import { endUploads } from "./sandbox/upload.js";
import { approvals, countApprovals } from "./screens/approvals.js";
import { fleet } from "./screens/fleet.js";
import { lineage } from "./screens/lineage.js";
import { sandboxes } from "./screens/sandboxes.js";
import { secrets } from "./screens/secrets.js";
import { signIn, takeKey } from "./screens/signin.js";
import { templates } from "./screens/templates.js";
import { volumes } from "./screens/volumes.js";

/** @type {Record<string, import("./lib/ui.js").Screen>} */
const screens = { sandboxes, lineage, templates, volumes, secrets, approvals, fleet };
// A header that gets no answer for this long reports an outage.
const silenceMillis = 10_000;
let leaving = new AbortController();

/** Reads #/SCREEN/PART/PART?QUERY. The parts go into the API's routes, so anything but a name is dropped. */
function readAddress() {
  const [path] = location.hash.split("?");
  const [, screen, ...parts] = path.split("/").map((part) => (/^\w[\w.-]*$/.test(part) ? part : ""));
  const query = new URLSearchParams(location.hash.slice(path.length));
  return { name: Object.hasOwn(screens, screen) ? screen : "sandboxes", parts, query };
}

/** @param {string} current @param {AbortSignal} signal */
async function renderNav(current, signal) {
  const waiting = await countApprovals(AbortSignal.any([signal, AbortSignal.timeout(silenceMillis)]));
  return Object.keys(screens).map((name) => {
    const badge = name === "approvals" && waiting !== "" && h("span.badge", {}, waiting);
    return navLink("", name, current, badge);
  });
}

/** @param {HTMLElement} main @param {AbortSignal} signal */
async function render(main, signal) {
  const { name, parts, query } = readAddress();
  const server = await get("server", signal);
  find("#who").replaceChildren(
    server.tenant,
    button("Sign out", () => signOut("")),
  );
  await Promise.all([
    // Its polls also tell every screen of an outage, and of a revoked key.
    live(signal, () => renderNav(name, signal), find("header nav")),
    screens[name](main, { signal, parts, query, server }),
  ]);
}

/** @param {any} error @param {AbortSignal} signal */
function explain(error, signal) {
  const back = h("a", { href: "#/sandboxes" }, "Back to the sandboxes");
  if (isNotFound(error)) return empty("This does not exist, or has been deleted", error.message, back);
  if (isTransient(error)) nextTurn(signal).then(() => (signal.aborted ? undefined : open()));
  return empty("This cannot be shown", error.message, h("div", {}, h("p", {}, button("Try again", open)), back));
}

/** Puts a screen in the last one's place. The focus stays on a link or button that both have. @param {HTMLElement} main */
function present(main) {
  const focused = document.activeElement;
  const hadFocus = find("main").contains(focused);
  find("main").replaceWith(main);
  if (!hadFocus || !focused) return;
  // A guest names the links to its files, so a link never passes for a button.
  const nameOf = (/** @type {Element} */ element) => `${element.localName} ${element.ariaLabel ?? element.textContent}`;
  const twin = [...main.querySelectorAll("nav a, button")].find((other) => nameOf(other) === nameOf(focused));
  focusOn(main.querySelector("[autofocus]") ?? twin ?? main.querySelector("[aria-current]") ?? main);
}

/** Stops all that the last screen does. */
function leave() {
  leaving.abort();
  leaving = new AbortController();
  find("header nav").classList.remove("stale");
  find("main").classList.add("left");
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  return leaving.signal;
}

/** @param {string} why */
function signOut(why) {
  leave();
  key.set("");
  endUploads();
  find("header nav").replaceChildren();
  find("#who").replaceChildren();
  find("#notice").hidden = true;
  present(h("main", {}, signIn(why, open)));
}

async function open() {
  if (location.hash.startsWith("#key=")) {
    endUploads();
    const problem = takeKey(new URLSearchParams(location.hash.slice(1)).get("key") ?? "");
    history.replaceState(null, "", "#/sandboxes");
    if (problem) return signOut(problem);
  }
  if (key.get() === "") return signOut("");
  const signal = leave();
  const main = h("main");
  await render(main, signal).catch((error) => main.replaceChildren(explain(error, signal)));
  if (!signal.aborted) present(main);
}

addEventListener("hashchange", open);
addEventListener("reopen", open);
addEventListener("key-refused", (event) => signOut(/** @type {CustomEvent} */ (event).detail));
open();
