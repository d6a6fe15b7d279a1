// Uploads. They go one at a time, and go on while the user looks at other screens.

import { fileRoute, get, isNotFound, putFile } from "../lib/api.js";
import { ask } from "../lib/dialog.js";
import { button, h, report, tags, words } from "../lib/ui.js";

const mostFiles = 200;

/** The lines that show each sandbox's latest uploads. @type {Map<string, HTMLElement>} */
const boards = new Map();
let queue = Promise.resolve();
let unfinished = 0;
let signedIn = new AbortController();

addEventListener("beforeunload", (event) => unfinished > 0 && event.preventDefault());

/** Leaves nothing to the next key, which may be another tenant's. */
export function endUploads() {
  signedIn.abort();
  signedIn = new AbortController();
  boards.clear();
}

/** @param {string} id */
export function uploadsTo(id) {
  const board = boards.get(id) ?? h("div.uploads");
  boards.set(id, board);
  return board;
}

/** @param {string} id @param {string} folder */
export function chooseUploads(id, folder) {
  const input = /** @type {HTMLInputElement} */ (h("input", { type: "file", multiple: true }));
  input.onchange = () => checkAndSend(id, folder, [...(input.files ?? [])]).catch(report);
  input.click();
}

/** @param {string} id @param {string} folder @param {File[]} chosen */
async function checkAndSend(id, folder, chosen) {
  if (chosen.length > mostFiles) throw new Error(`That is over ${mostFiles} files; use airlock cp.`);
  await checkAwake(id, signedIn.signal);
  const board = uploadsTo(id);
  if (unfinished === 0) board.replaceChildren();
  const checking = h("p.dim", {}, "Looking for files of those names…");
  board.append(checking);
  /** @type {File[]} */
  const taken = [];
  try {
    for (const file of chosen) {
      if (await exists(id, `${folder}/${file.name}`)) taken.push(file);
    }
  } finally {
    checking.remove();
  }
  const start = (/** @type {File[]} */ files) => files.forEach((file) => board.append(enqueue(id, folder, file)));
  if (taken.length === 0) return start(chosen);
  const others = chosen.filter((file) => !taken.includes(file));
  ask(
    `Replace what is in ${folder}?`,
    [h("p", {}, "These are there already: ", tags(taken.map((file) => file.name)))],
    {
      ...(others.length > 0 && { "Upload only the others": () => start(others) }),
      Replace: () => start(chosen),
    },
  );
}

/** @param {string} id @param {string} path */
async function exists(id, path) {
  try {
    await get(fileRoute(id, "/stat", path), signedIn.signal);
    return true;
  } catch (error) {
    if (isNotFound(error)) return false;
    throw error;
  }
}

/** An upload would undo a pause or a suspend. @param {string} id @param {AbortSignal} signal */
async function checkAwake(id, signal) {
  if (id.startsWith("volume:")) return;
  const { state } = await get(`sandboxes/${id}`, signal);
  if (state !== "RUNNING") throw new Error(`the sandbox is ${words(state)}`);
}

/** Returns the upload's line. @param {string} id @param {string} folder @param {File} file */
function enqueue(id, folder, file) {
  const stopping = new AbortController();
  const signal = AbortSignal.any([signedIn.signal, stopping.signal]);
  const name = h("span.mono", {}, file.name);
  const progress = /** @type {HTMLProgressElement} */ (
    h("progress", { max: file.size || 1, value: 0, ariaLabel: file.name })
  );
  const line = h(
    "div.bar",
    {},
    name,
    progress,
    button("Stop", () => stopping.abort(), { of: file.name }),
  );
  unfinished++;
  queue = queue.then(async () => {
    try {
      await checkAwake(id, signal);
      await putFile(fileRoute(id, "", `${folder}/${file.name}`), file, signal, (sent) => (progress.value = sent));
      dispatchEvent(new Event("uploaded"));
      line.replaceChildren(name, h("span.succeeded", {}, "uploaded"));
    } catch (/** @type {any} */ error) {
      const why = signal.aborted ? "stopped" : `failed: ${error.message}`;
      line.replaceChildren(name, h("span.problem", {}, why));
      if (!line.isConnected && !signal.aborted) report(new Error(`The upload of ${file.name} ${why}`));
    }
    unfinished--;
  });
  return line;
}
