// What sandboxes use, as measured while the console is open.

import { get } from "../lib/api.js";
import { bytes, mib } from "../lib/format.js";
import { h } from "../lib/ui.js";

/** @typedef {{at: number, cpuSeconds: number, cores?: number, memory: number, disk: number}} Sample */

const keptMillis = 3 * 60_000;
// A rate over less time than this is mostly noise.
const leastMillis = 1000;

/** @type {Map<string, Sample[]>} */
const history = new Map();

/**
 * Takes a sample, if the sandbox has a VM. That does not wake it.
 * @param {any} sandbox
 * @param {AbortSignal} signal
 * @param {number} [freshMillis] How long the last sample will do, once there are two to give a rate.
 * @returns {Promise<{samples: Sample[], now?: Sample, stall: string}>}
 */
export async function measure(sandbox, signal, freshMillis = 0) {
  const hasVM = ["RUNNING", "PAUSED"].includes(sandbox.state);
  const known = history.get(sandbox.id) ?? [];
  const newest = known.at(-1);
  if (hasVM && newest?.cores !== undefined && Date.now() - newest.at < freshMillis) {
    return { samples: known, now: newest, stall: "" };
  }
  // A silent worker must not hold up the rest of the page.
  const soon = AbortSignal.any([signal, AbortSignal.timeout(3000)]);
  const usage = hasVM && (await get(`sandboxes/${sandbox.id}/usage`, soon).catch(() => false));
  if (!usage) return { samples: [], stall: "" };

  const at = Date.now();
  for (const [id, old] of history) {
    if (old.every((sample) => sample.at < at - keptMillis)) history.delete(id);
  }
  const samples = (history.get(sandbox.id) ?? []).filter((sample) => sample.at >= at - keptMillis);
  const last = samples.at(-1);
  if (!last || at - last.at >= leastMillis) {
    const cpuSeconds = parseFloat(usage.cpu_time);
    // The count starts again with each VM.
    const cores = last && Math.max(0, (1000 * (cpuSeconds - last.cpuSeconds)) / (at - last.at));
    samples.push({ at, cpuSeconds, cores, memory: Number(usage.memory_bytes), disk: Number(usage.disk_bytes) });
  }
  history.set(sandbox.id, samples);
  return { samples, now: samples.at(-1), stall: usage.stall?.reason ?? "" };
}

/** @param {Sample} [sample] */
export const percent = (sample) => (sample?.cores === undefined ? "–" : `${Math.round(100 * sample.cores)}%`);

/** @param {any} s @param {Sample[]} samples */
export function charts(s, samples) {
  const now = samples.at(-1);
  /** @type {(name: string, text: string, share: (sample: Sample) => number) => HTMLElement} */
  const fact = (name, text, share) =>
    h("div", { key: name }, h("dt", {}, name), h("dd", {}, text, chart(name, samples, share)));
  return [
    fact("CPU", `${percent(now)} of ${s.cpus} vCPU`, (sample) => (sample.cores ?? 0) / s.cpus),
    fact(
      "Memory",
      `${now ? bytes(now.memory) : "–"} of ${mib(s.memory_mib)}`,
      (sample) => sample.memory / 2 ** 20 / s.memory_mib,
    ),
    fact(
      "Disk",
      `${now ? bytes(now.disk) : "–"} of ${mib(s.disk_mib)}`,
      (sample) => sample.disk / 2 ** 20 / s.disk_mib,
    ),
  ];
}

/**
 * Draws the samples across the chart's whole width. Its top is all that the sandbox may use.
 * @param {string} name
 * @param {Sample[]} samples
 * @param {(sample: Sample) => number} share
 */
function chart(name, samples, share) {
  const span = Math.max(1, (samples.at(-1)?.at ?? 0) - (samples[0]?.at ?? 0));
  const points = samples.map((sample) => `${(sample.at - samples[0].at) / span},${1 - Math.min(1, share(sample))}`);
  const figure = svg("svg", {
    viewBox: "0 0 1 1",
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": `${name} over time`,
  });
  figure.append(svg("polyline", { points: points.join(" ") }));
  return figure;
}

/** @param {string} tag @param {Record<string, string>} attributes */
function svg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}
