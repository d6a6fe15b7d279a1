// What a sandbox reached, and what happened to it.

import { get } from "./api.js";
import { bytes, clock, empty, h, live, report, state, table } from "./ui.js";

const mostShown = 500;

/** @type {import("./ui.js").View} */
export async function network(place, signal, id) {
  const none = empty("No connections yet", "Each request is listed here, with the reason if it is refused. To allow a host:", `airlock egress set ${id} --allow example.com`);
  const row = (/** @type {any} */ e) => [
    clock(e.time), state(e.verdict), h("span.mono", {}, `${e.method || e.protocol} ${e.host}${[0, 80, 443].includes(e.port) ? "" : `:${e.port}`}${e.path}`),
    e.status || "", e.received_bytes > 0 && bytes(e.received_bytes), [e.reason, ...e.secrets.map((/** @type {string} */ name) => `with ${name}`)].join(", "),
  ];
  place.append(none);
  (async () => {
    let shown = /** @type {any[]} */ ([]), token = "";
    do {
      const page = await get(`sandboxes/${id}/egress/log?follow=true&page_token=${encodeURIComponent(token)}`, signal);
      shown = [...page.entries.reverse(), ...shown].slice(0, mostShown);
      if (page.entries.length > 0) place.replaceChildren(table(["Time", "Verdict", "Request", "Status", "Received", "Reason"], shown.map(row), none));
      token = page.next_page_token;
    } while (token !== "");
  })().catch(report);
}

/** @type {import("./ui.js").View} */
export async function events(place, signal, id) {
  place.append(await live(signal, async () => {
    const rows = (await get(`sandboxes/${id}/events`, signal)).events.reverse().map((/** @type {any} */ e) => [clock(e.time), e.kind.toLowerCase().replaceAll("_", " "), e.worker, e.detail]);
    return table(["Time", "Event", "Worker", "Detail"], rows, empty("Nothing has happened yet", "Pauses, suspends and failures are listed here."));
  }));
}
