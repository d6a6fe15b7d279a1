// What has happened to a sandbox.

import { get } from "../lib/api.js";
import { live } from "../lib/live.js";
import { clock, empty, table, words } from "../lib/ui.js";

/** @type {import("../lib/ui.js").Tab} */
export async function events(place, { signal }, id) {
  place.append(
    await live(signal, async () => {
      const all = /** @type {any[]} */ ((await get(`sandboxes/${id}/events`, signal)).events);
      const rows = all.map((e, key) => ({ key, cells: [clock(e.time), words(e.kind), e.worker, e.detail] }));
      const none = empty("Nothing has happened yet", "Pauses, suspends and failures are listed here.");
      return table(["Time", "Event", "Worker", "Detail"], rows.reverse(), none);
    }),
  );
}
