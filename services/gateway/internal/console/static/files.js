// Browsing a sandbox's files.

import { encodePath, get, send } from "./api.js";
import { age, button, bytes, empty, h, more, report, table } from "./ui.js";

const shownBytes = 256 << 10;
const downloadBytes = 1 << 30;

/** @type {import("./ui.js").View} */
export async function files(place, signal, id) {
  const route = (/** @type {string} */ part, /** @type {string} */ path) => `sandboxes/${id}/files${part}?path=${encodePath(path)}`;

  /** @param {string} text @param {string} path */
  const link = (text, path) => h("a.mono", { href: location.hash, onclick: () => (show(path).catch(report), false) }, text);

  /** @param {any} file */
  async function download(file) {
    if (file.size_bytes > downloadBytes) throw new Error("That is over 1 GiB; use airlock cp.");
    const blob = await (await send(`${route("", file.path)}&length=${downloadBytes}`, { signal })).blob();
    const href = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" }));
    h("a", { href, download: file.name }).click();
    URL.revokeObjectURL(href);
  }

  /** @param {string} folder */
  function upload(folder) {
    const input = /** @type {HTMLInputElement} */ (h("input", { type: "file", multiple: true }));
    input.onchange = () => Promise.all([...(input.files ?? [])].map((file) => send(route("", `${folder}/${file.name}`), { method: "PUT", body: file })))
      .then(() => show(folder)).catch(report);
    input.click();
  }

  /** @param {any} file */
  async function contents(file) {
    const text = await (await send(`${route("", file.path)}&length=${shownBytes}`, { signal })).text();
    if (text.includes("\0")) return empty("This is not text", `Download it to see its ${bytes(file.size_bytes)}.`);
    return h("div", {}, h("pre.card", {}, text), file.size_bytes > shownBytes && h("p.dim", {}, `The first ${bytes(shownBytes)} of ${bytes(file.size_bytes)}.`));
  }

  /** @param {any} folder */
  async function entries(folder) {
    const page = await get(route("/list", folder.path), signal);
    const rows = page.files.map((/** @type {any} */ f) =>
      [link(f.type === "FOLDER" ? `${f.name}/` : f.name, f.path), f.type === "FILE" ? bytes(f.size_bytes) : f.link_target, h("span.mono", {}, f.mode), age(f.modify_time)]);
    return h("div", {}, table(["Name", "Size", "Mode", "Changed"], rows, empty("This folder is empty", "Upload a file, or copy a folder in:", `airlock cp ./project ${id}:`)), more(page, "ls"));
  }

  /** @param {string} path */
  async function show(path) {
    const file = await get(`${route("/stat", path)}&follow_link=true`, signal), isFolder = file.type === "FOLDER";
    const parts = file.path.split("/").filter(Boolean);
    const trail = parts.map((/** @type {string} */ part, /** @type {number} */ i) => link(`${i > 0 ? "/" : ""}${part}`, `/${parts.slice(0, i + 1).join("/")}`));
    const act = isFolder ? button("Upload", () => upload(file.path)) : button("Download", () => download(file));
    place.replaceChildren(h("div.bar", {}, h("span.grow", {}, link("/ ", "/"), trail), act), await (isFolder ? entries : contents)(file));
  }

  await show("~").catch(() => show("/")).catch((error) => place.append(empty("Its files cannot be read", error.message)));
}
