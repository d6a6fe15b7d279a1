// The ports that a sandbox listens on, and their previews.

import { fileRoute, isNotFound, post, send } from "../lib/api.js";
import { update } from "../lib/live.js";
import { button, empty, h, notify, table } from "../lib/ui.js";

// On this port's host the gateway answers E2B's SDKs itself.
const gatewaysPort = 49983;
const mostTableBytes = 4 << 20;
const mostShown = 200;

/** @type {import("../lib/ui.js").Tab} */
export async function ports(place, { signal, server }, id) {
  const row = (/** @type {number} */ port) => ({
    key: port,
    cells: [port, button("Open", () => openPreview(server, id, port), { of: `port ${port}` })],
  });
  // It is not live, since asking would keep the sandbox awake.
  async function load() {
    const found = await Promise.all(["tcp", "tcp6"].map((name) => listeningIn(id, `/proc/net/${name}`, signal)));
    const all = [...new Set(found.flat())].filter((port) => port !== gatewaysPort).sort((a, b) => a - b);
    const none = empty("Nothing listens", "Start a web server in it, such as:", "python3 -m http.server");
    update(place, [
      h(
        "div.bar",
        {},
        h("span.grow.dim", {}, "A preview opens in a new tab, and works for an hour."),
        button("Refresh", load),
      ),
      table(["Port", ""], all.slice(0, mostShown).map(row), none),
      all.length > mostShown && h("p.dim", {}, `These are the first ${mostShown}.`),
    ]);
  }
  await load();
}

/** @param {string} id @param {string} file One of Linux's tables of sockets. @param {AbortSignal} signal */
async function listeningIn(id, file, signal) {
  try {
    const response = await send(`${fileRoute(id, "", file)}&length=${mostTableBytes}`, { signal });
    // A line has a number, the local and the remote address, and the state, of which 0A is "listening".
    const listening = (await response.text()).matchAll(/^ *\d+: \w+:([0-9A-F]{4}) \w+:\w+ 0A /gm);
    return [...listening].map(([, port]) => parseInt(port, 16));
  } catch (error) {
    // A kernel may lack IPv6.
    if (isNotFound(error)) return [];
    throw error;
  }
}

/**
 * Opens a port on its own origin, with a token that is good for nothing else.
 * @param {any} server
 * @param {string} id
 * @param {number} port
 */
export async function openPreview(server, id, port) {
  const { secret } = await post(`sandboxes/${id}/tokens`, { port });
  const domain = server.preview_domain;
  const host = domain.includes(":") || location.port === "" ? domain : `${domain}:${location.port}`;
  const href = `${location.protocol}//${port}-${id}.${host}/?airlock_token=${secret}`;
  open(href, "_blank", "noopener");
  // Some browsers block a tab that opens this long after the click.
  notify(h("a", { href, target: "_blank", rel: "noopener" }, `The preview of port ${port}`), " opens in a new tab.");
}
