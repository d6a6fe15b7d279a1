// Browsing the files of a sandbox or a volume. The path is in the address, so a reload keeps it.

import { fileRoute, get, isNotFound, list, send } from "../lib/api.js";
import { age, bytes } from "../lib/format.js";
import { update } from "../lib/live.js";
import { button, empty, h, report, table } from "../lib/ui.js";
import { chooseUploads, uploadsTo } from "./upload.js";

const shownBytes = 256 << 10;
const downloadBytes = 1 << 30;

/** @param {string} text @param {string} path */
const link = (text, path) =>
  h("a.mono", { href: `${location.hash.split("?")[0]}?${new URLSearchParams({ path })}` }, text);

/** @type {import("../lib/ui.js").Tab} */
export async function files(place, { signal, query }, id) {
  const stat = (/** @type {string} */ path) => get(`${fileRoute(id, "/stat", path)}&follow_link=true`, signal);
  const path = query.get("path");
  let file;
  try {
    // Not every user has a home.
    file = await (path ? stat(path) : stat(id.startsWith("volume:") ? "/" : "~").catch(() => stat("/")));
  } catch (/** @type {any} */ error) {
    if (!path || !isNotFound(error)) throw error;
    place.append(h("div.bar", {}, trail(path)), empty("Nothing is there", error.message));
    return;
  }
  place.append(...(await (file.type === "FOLDER" ? folder : contents)(id, file, signal)));
}

/** @param {string} path */
function trail(path) {
  const parts = path.split("/").filter(Boolean);
  const links = parts.map((part, i) => link(`${i > 0 ? "/" : ""}${part}`, `/${parts.slice(0, i + 1).join("/")}`));
  return h("span.grow", {}, link("/ ", "/"), links);
}

/** @param {string} id @param {any} file @param {AbortSignal} signal */
async function folder(id, { path }, signal) {
  const listing = h("div");
  let pages = 1;
  let latest = 0;
  async function load() {
    latest++;
    const turn = latest;
    const entries = await list(fileRoute(id, "/list", path), "files", signal, pages);
    if (turn !== latest) return;
    const none = empty(
      "This folder is empty",
      "Upload a file, or copy a folder in:",
      `airlock cp ./project ${id}:${path}`,
    );
    const showMore = () => {
      pages++;
      return load();
    };
    update(listing, [
      table(["Name", "Size", "Mode", "Changed"], entries.items.map(row), none),
      entries.more && h("p", {}, button("Show more", showMore)),
    ]);
  }
  addEventListener("uploaded", () => load().catch(report), { signal });
  await load();
  const bar = h(
    "div.bar",
    {},
    trail(path),
    button("Refresh", load),
    button("Upload", () => chooseUploads(id, path)),
  );
  return [bar, uploadsTo(id), listing];
}

/** @param {any} f */
const row = (f) => ({
  key: f.name,
  cells: [
    link(f.type === "FOLDER" ? `${f.name}/` : f.name, f.path),
    f.type === "FILE" ? bytes(f.size_bytes) : f.link_target,
    h("span.mono", {}, f.mode),
    age(f.modify_time),
  ],
});

/** @param {string} id @param {any} file @param {AbortSignal} signal */
async function contents(id, file, signal) {
  if (file.type !== "FILE") {
    return [h("div.bar", {}, trail(file.path)), empty("This is not a file", "It is a device, a socket or a pipe.")];
  }
  const bar = h(
    "div.bar",
    {},
    trail(file.path),
    button("Download", () => download(id, file), { busy: "Downloading…" }),
  );
  const start = await send(`${fileRoute(id, "", file.path)}&length=${shownBytes}`, { signal });
  const text = await start.text();
  if (text.includes("\0")) return [bar, empty("This is not text", `Download it to see its ${bytes(file.size_bytes)}.`)];
  const cut = file.size_bytes > shownBytes ? `The first ${bytes(shownBytes)} of ${bytes(file.size_bytes)}.` : "";
  return [bar, h("pre.card", { tabIndex: 0 }, text), h("p.dim", {}, cut)];
}

/** It goes on if the tab is left. @param {string} id @param {any} file */
async function download(id, file) {
  const tooLarge = new Error(`That is over ${bytes(downloadBytes)}; use airlock cp.`);
  if (file.size_bytes > downloadBytes) throw tooLarge;
  // One byte more tells whether it has grown since it was listed.
  const blob = await (await send(`${fileRoute(id, "", file.path)}&length=${downloadBytes + 1}`)).blob();
  if (blob.size > downloadBytes) throw tooLarge;
  const href = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" }));
  h("a", { href, download: file.name }).click();
  URL.revokeObjectURL(href);
}
