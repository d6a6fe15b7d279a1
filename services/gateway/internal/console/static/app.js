// Signing in, and choosing the view.

import { get, key } from "./api.js";
import { fleet, templates } from "./fleet.js";
import { sandboxes } from "./sandboxes.js";
import { lineage } from "./lineage.js";
import { button, empty, h, links, report } from "./ui.js";

/** @type {Record<string, import("./ui.js").View>} */
const views = { sandboxes, lineage, templates, fleet };
/** @param {string} selector */
const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
let leaving = new AbortController();

function signIn() {
  const input = /** @type {HTMLInputElement} */ (h("input", { type: "password", required: true, autocomplete: "off" }));
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    find("#notice").hidden = true;
    key.set(input.value.trim());
    show();
  };
  find("header nav").replaceChildren();
  find("#who").replaceChildren();
  return h("form.card", { onsubmit }, h("h1", {}, "Sign in"),
    h("p.dim", {}, h("code", {}, "airlock console"), " prints a link that signs you in."),
    h("label", {}, "API key", input), h("button.primary", {}, "Sign in"));
}

async function show() {
  if (location.hash.startsWith("#key=")) {
    key.set(location.hash.slice(5));
    history.replaceState(null, "", "#/sandboxes");
  }
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const [, name, ...parts] = (location.hash || "#/sandboxes").split("/").map((part) => part.replace(/[^a-z0-9]/g, ""));
  const main = h("main");
  try {
    if (key.get() === "") {
      main.append(signIn());
    } else {
      const server = await get("server", signal);
      find("header nav").replaceChildren(...links("", ["Sandboxes", "Lineage", "Templates", "Fleet"], name));
      find("#who").replaceChildren(server.tenant, button("Sign out", () => (key.set(""), show())));
      await (Object.hasOwn(views, name) ? views[name] : sandboxes)(main, signal, ...parts);
    }
  } catch (/** @type {any} */ error) {
    if (error.status === 401 || find("#who").childElementCount === 0) {
      report(error);
      main.replaceChildren(signIn());
    } else {
      main.replaceChildren(empty("This cannot be shown", error.message, h("a", { href: "#/sandboxes" }, "Back to the sandboxes")));
    }
  }
  if (!signal.aborted) find("main").replaceWith(main);
}

addEventListener("hashchange", show);
show();
