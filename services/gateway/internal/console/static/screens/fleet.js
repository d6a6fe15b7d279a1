// Workers and their pools.

import { get, list } from "../lib/api.js";
import { bytes, mib } from "../lib/format.js";
import { live } from "../lib/live.js";
import { empty, h, heading, more, state, table } from "../lib/ui.js";

/** @type {import("../lib/ui.js").Screen} */
export async function fleet(main, { signal, server }) {
  if (!server.operator) {
    main.append(
      heading("Workers"),
      empty("This needs an operator's key", "Workers and pools are shared by all tenants."),
    );
    return;
  }
  main.append(
    heading("Workers"),
    await live(signal, async () => {
      const [workers, { pools }] = await Promise.all([
        list("workers?page_size=1000", "workers", signal, 1),
        get("pools", signal),
      ]);
      return [
        table(
          ["Worker", "State", "VMM", "Sandboxes", "vCPUs", "Memory", "Free disk", "Warm VMs"],
          workers.items.map(workerRow),
          empty("No worker has joined", "Make a token for one:", "airlock worker token NAME"),
        ),
        more(workers, "airlock worker ls"),
        h("h2", {}, "Pools"),
        table(
          ["Template", "Tenant", "Size", "Per worker", "Ready", "Problem"],
          pools.map(poolRow),
          empty("No pools", "A pool of warm VMs makes a create take milliseconds:", "airlock pool set base 4"),
        ),
      ];
    }),
  );
}

/** @param {any} w */
function workerRow(w) {
  // Only a worker that is heard says what it runs, and what it has.
  const heard = w.vmm !== "";
  return {
    key: w.name,
    cells: [
      w.name,
      [state(w.state), " ", w.draining && state("draining"), w.problem !== "" && h("div.problem", {}, w.problem)],
      heard && `${w.vmm} ${w.vmm_version}${w.emulated ? ", emulated" : ""}`,
      w.used.sandboxes,
      `${w.used.cpus} of ${w.capacity.cpus}`,
      `${mib(w.used.memory_mib)} of ${mib(w.capacity.memory_mib)}`,
      heard && bytes(w.disk_free_bytes),
      heard && w.warm_vms,
    ],
  };
}

/** @param {any} p @param {number} index */
const poolRow = (p, index) => ({
  key: `pool ${index}`,
  cells: [
    p.template,
    p.tenant || "all",
    `${p.cpus} vCPU, ${mib(p.memory_mib)}`,
    p.max_size > p.size ? `${p.size} to ${p.max_size}` : p.size,
    p.ready,
    p.problem,
  ],
});
