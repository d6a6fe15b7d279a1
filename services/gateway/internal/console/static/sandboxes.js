// The list of sandboxes, and the page of one.

import { get, post, send } from "./api.js";
import { files } from "./files.js";
import { events, network } from "./logs.js";
import { terminal } from "./terminal.js";
import { age, button, bytes, empty, h, heading, links, live, mib, more, sandboxLink, state, table, tags } from "./ui.js";

// Each measurement is a call to a worker.
const mostMeasured = 24;

/** @type {Map<string, {at: number, seconds: number}>} */
const lastCPU = new Map();

/** @param {any} sandbox @param {AbortSignal} signal */
async function measure(sandbox, signal) {
  const usage = ["RUNNING", "PAUSED"].includes(sandbox.state) && (await get(`sandboxes/${sandbox.id}/usage`, signal).catch(() => false));
  if (!usage) return { cpu: "–", memory: "–", disk: "–" };
  const before = lastCPU.get(sandbox.id), now = { at: Date.now(), seconds: parseFloat(usage.cpu_time) };
  lastCPU.set(sandbox.id, now);
  const cpu = before ? `${Math.max(0, Math.round((1e5 * (now.seconds - before.seconds)) / (now.at - before.at)))}%` : "…";
  return { cpu, memory: bytes(usage.memory_bytes), disk: bytes(usage.disk_bytes) };
}

/** @param {any} sandbox */
const labels = (sandbox) => tags(Object.entries(sandbox.labels).map((pair) => pair.join("=")));

/** @param {string} id */
const open = (id) => (location.hash = `#/sandboxes/${id}`);

/** @type {import("./ui.js").View} */
export async function sandboxes(main, signal, id, tab) {
  if (id) return sandbox(main, signal, id, tab ?? "terminal");
  const create = button("New sandbox", async () => open((await post("sandboxes")).id), "primary");
  main.append(heading("Sandboxes", create), await live(signal, async () => {
    const page = await get("sandboxes?newest_first=true&page_size=200", signal);
    const rows = await Promise.all(page.sandboxes.map(async (/** @type {any} */ s, /** @type {number} */ i) => {
      const use = await measure(i < mostMeasured ? s : {}, signal);
      return [sandboxLink(s.id), state(s.state), s.template, use.cpu, `${use.memory} of ${mib(s.memory_mib)}`, labels(s), age(s.create_time)];
    }));
    const none = empty("No sandboxes yet", "Make one with the button above, or from a terminal:", "airlock create --allow pypi.org");
    return h("div", {}, table(["Sandbox", "State", "Template", "CPU", "Memory", "Labels", "Created"], rows, none), more(page, "airlock ls"));
  }));
}

/** @param {any} s */
function actions(s) {
  const path = `sandboxes/${s.id}`;
  const fork = async () => {
    const [child] = (await post(`${path}/fork`)).children;
    if (child.problem) throw new Error(child.problem.message);
    open(child.sandbox.id);
  };
  const remove = async () => {
    if (!confirm(`Delete sandbox ${s.id} and its files?`)) return;
    await send(path, { method: "DELETE" });
    open("");
  };
  return [
    s.state === "RUNNING" && button("Pause", () => post(`${path}/pause`)),
    ["PAUSED", "SUSPENDED"].includes(s.state) && button("Resume", () => post(`${path}/resume`)),
    ["RUNNING", "PAUSED"].includes(s.state) && button("Suspend", () => post(`${path}/suspend`)),
    button("Snapshot", () => post(`${path}/snapshots`).then(() => (location.hash = "#/lineage"))),
    button("Fork", fork), button("Delete", remove, "danger"),
  ];
}

/** @type {import("./ui.js").View} */
async function sandbox(main, signal, id, tab) {
  const load = () => get(`sandboxes/${id}`, signal);
  let current = await load();
  const facts = await live(signal, async () => {
    const s = (current = await load()), use = await measure(s, signal);
    const all = {
      Template: s.template, CPU: `${use.cpu} of ${s.cpus} vCPU`, Memory: `${use.memory} of ${mib(s.memory_mib)}`, Disk: `${use.disk} of ${mib(s.disk_mib)}`,
      Worker: s.worker || "none", "May reach": s.egress.allow.length > 0 ? tags(s.egress.allow) : "nothing",
      ...(s.public_ports.length > 0 && { "Public ports": tags(s.public_ports) }), ...(s.failure && { Failure: s.failure.reason }),
    };
    return h("dl.card.facts", {}, Object.entries(all).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));
  });
  const top = await live(signal, async () => h("div.bar", {}, h("h1", {}, id), state(current.state), h("span.grow", {}, labels(current)), actions(current)));
  const body = h("div");
  main.append(top, facts, h("nav", {}, links(`sandboxes/${id}/`, ["Terminal", "Files", "Network", "Events"], tab)), body);
  await ({ files, network, events }[tab] ?? terminal)(body, signal, id);
}
