// Keeping parts of the page current, and saying so when they are not.

import { get, isTransient } from "./api.js";
import { find, focusOn, h, vendored } from "./ui.js";

const { default: morphdom } = await vendored("morphdom");

const pollMillis = 2000;
const gatewayMillis = 10_000;

/**
 * Waits until it is time to ask again. A hidden page does not ask.
 * @param {AbortSignal} signal
 */
export async function nextTurn(signal) {
  do {
    const over = new AbortController();
    await new Promise((resolve) => {
      setTimeout(resolve, pollMillis);
      addEventListener("refresh", resolve, { signal: over.signal });
      addEventListener("visibilitychange", resolve, { signal: over.signal });
    });
    over.abort();
  } while (document.hidden && !signal.aborted);
}

/**
 * Changes only what differs, which spares the focus, selections and clicks.
 * @param {HTMLElement} place
 * @param {import("./ui.js").Child | import("./ui.js").Child[]} content
 */
export function update(place, content) {
  const focused = document.activeElement;
  const hadFocus = place.contains(focused);
  morphdom(place, h(place.localName, {}, content), {
    childrenOnly: true,
    getNodeKey: (/** @type {HTMLElement} */ node) => node.dataset?.key,
    onBeforeElUpdated(/** @type {HTMLElement} */ old, /** @type {HTMLElement} */ next) {
      old.onclick = next.onclick;
      return !old.ariaBusy;
    },
  });
  // A row that has moved is the same element, but has lost the focus. One that is gone leaves it nearby.
  if (hadFocus && focused !== document.activeElement) focusOn(focused?.isConnected ? focused : place);
}

/** Tells open streams if the gateway itself is out of reach. They outlast the outages of other services. */
function checkGateway() {
  const signal = AbortSignal.timeout(gatewayMillis);
  fetch("icon.svg", { method: "HEAD", signal }).catch(() => dispatchEvent(new Event("gateway-lost")));
}

/**
 * Takes turns until one returns false, or the user leaves. An outage marks the place as stale for as long as it lasts.
 * @param {HTMLElement} place
 * @param {AbortSignal} signal
 * @param {() => Promise<boolean>} turn
 */
async function repeat(place, signal, turn) {
  for (let again = true; again && !signal.aborted;) {
    try {
      again = await turn();
      place.classList.remove("stale");
    } catch (/** @type {any} */ error) {
      if (signal.aborted) return;
      place.classList.add("stale");
      if (error.status === 0) checkGateway();
      find("#outage").textContent = `${error.message}. What you see may be out of date. Trying again…`;
      await nextTurn(signal);
      // What it showed is gone, say. Opening the page again finds out what to show instead.
      if (!isTransient(error) && !signal.aborted) dispatchEvent(new Event("reopen"));
    }
  }
}

/**
 * Renders a part of the page now, and then again and again.
 * @param {AbortSignal} signal
 * @param {() => Promise<import("./ui.js").Child | import("./ui.js").Child[]>} render
 */
export async function live(signal, render, place = h("div")) {
  async function show() {
    const content = await render();
    signal.throwIfAborted();
    update(place, content);
  }
  await show();
  repeat(place, signal, async () => {
    await nextTurn(signal);
    signal.throwIfAborted();
    await show();
    return true;
  });
  return place;
}

/**
 * Reads a log as it grows. After a cut it goes on from where it was.
 * @param {HTMLElement} place
 * @param {AbortSignal} signal
 * @param {string} path
 * @param {(entries: any[]) => void} show
 * @param {{reopens?: boolean}} [options] Whether the log may grow again after its end.
 */
export function follow(place, signal, path, show, { reopens = false } = {}) {
  let token = "";
  // The last page has no token, so it is read again. This many of its entries have been shown.
  let shown = 0;
  repeat(place, signal, async () => {
    const route = `${path}?page_token=${encodeURIComponent(token)}`;
    if (place.classList.contains("stale")) {
      // A call that follows may say nothing for 20 seconds, and so would not tell that the outage is over.
      await get(route, signal);
      return true;
    }
    const page = await get(`${route}&follow=true`, signal);
    if (page.entries.length > shown) show(page.entries.slice(shown));
    if (page.next_page_token !== "") {
      token = page.next_page_token;
      shown = 0;
      return true;
    }
    shown = page.entries.length;
    await nextTurn(signal);
    return reopens;
  });
}
