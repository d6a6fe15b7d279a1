// Templates and their builds; workers and their pools.

import { get } from "./api.js";
import { age, bytes, empty, h, heading, live, mib, more, state, table, tags } from "./ui.js";

/** @type {import("./ui.js").View} */
export async function templates(main, signal) {
  main.append(heading("Templates"), await live(signal, async () => {
    const [versions, builds] = await Promise.all([get("templates?page_size=1000", signal), get("builds?page_size=1000", signal)]);
    const none = empty("No builds this week", "Make a template from any image or Dockerfile:", "airlock template build py --image python:3.13-slim");
    return h("div", {},
      table(["Name", "Tags", "Version", "Size", "Default", "Built"], versions.templates.map((/** @type {any} */ t) =>
        [t.name, tags(t.tags), h("span.mono.dim", { title: t.digest }, t.digest.slice(7, 19) || "built in"), t.digest && bytes(t.size_bytes), `${t.cpus} vCPU, ${mib(t.memory_mib)}`, age(t.create_time)]), none),
      more(versions, "airlock template ls"), h("h2", {}, "Builds"),
      table(["Build", "State", "Template", "Started", "Failure"], builds.builds.reverse().slice(0, 50).map((/** @type {any} */ b) =>
        [h("span.mono", {}, b.id), state(b.state), b.name, age(b.create_time), b.failure && `${b.failure.step}: ${b.failure.message}`]), none),
      more(builds, "airlock template builds"));
  }));
}

/** @type {import("./ui.js").View} */
export async function fleet(main, signal) {
  if (!(await get("server", signal)).operator) {
    main.append(heading("Workers"), empty("This needs an operator's key", "Workers and pools are shared by all tenants."));
    return;
  }
  main.append(heading("Workers"), await live(signal, async () => {
    const [machines, { pools }] = await Promise.all([get("workers?page_size=1000", signal), get("pools", signal)]);
    return h("div", {},
      table(["Worker", "State", "VMM", "Sandboxes", "vCPUs", "Memory", "Warm VMs"], machines.workers.map((/** @type {any} */ w) => [
        w.name, state(w.draining ? "draining" : w.state), `${w.vmm} ${w.vmm_version}${w.emulated ? ", emulated" : ""}`,
        w.used.sandboxes, `${w.used.cpus} of ${w.capacity.cpus}`, `${mib(w.used.memory_mib)} of ${mib(w.capacity.memory_mib)}`, w.warm_vms,
      ]), empty("No worker has joined", "Make a token for one:", "airlock worker token NAME")),
      more(machines, "airlock worker ls"), h("h2", {}, "Pools"),
      table(["Template", "Tenant", "Size", "Per worker", "Ready", "Problem"], pools.map((/** @type {any} */ p) =>
        [p.template, p.tenant || "all", `${p.cpus} vCPU, ${mib(p.memory_mib)}`, p.max_size > p.size ? `${p.size} to ${p.max_size}` : p.size, p.ready, p.problem]),
      empty("No pools", "A pool of warm VMs makes a create take milliseconds:", "airlock pool set base 4")));
  }));
}
