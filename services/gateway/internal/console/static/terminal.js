// A shell in a sandbox.

import { key, post } from "./api.js";
import { button, empty, h } from "./ui.js";

/** @param {string} name @returns {Promise<any>} */
const vendored = (name) => import(`./vendor/${name}.mjs`);

/** @type {import("./ui.js").View} */
export async function terminal(place, signal, id) {
  const start = button("Open a terminal", async () => {
    const [{ Terminal }, { FitAddon }] = await Promise.all([vendored("xterm"), vendored("addon-fit")]);
    // A guest's links are never opened.
    const term = new Terminal({ fontSize: 13, fontFamily: getComputedStyle(place).getPropertyValue("--mono"), theme: { background: "#0f1216" }, linkHandler: { activate() {} } });
    const fit = new FitAddon(), screen = h("div");
    place.replaceChildren(h("div.terminal-frame", {}, screen));
    term.loadAddon(fit);
    term.open(screen);
    fit.fit();
    term.focus();
    addEventListener("resize", () => fit.fit(), { signal });
    signal.addEventListener("abort", () => term.dispose());
    connect(term, id, signal, () => place.append(h("p", {}, start)));
  }, "primary");
  place.append(empty("A login shell", "It wakes the sandbox, and ends when you leave this page.", start));
}

/** @param {any} term @param {string} id @param {AbortSignal} signal @param {() => void} ended */
function connect(term, id, signal, ended) {
  const url = `${location.origin.replace("http", "ws")}/v1/sandboxes/${id}/terminal?terminal.columns=${term.cols}&terminal.rows=${term.rows}`;
  const socket = new WebSocket(url, ["airlock.v1", `airlock.key.${key.get()}`]);
  const send = (/** @type {string | Uint8Array<ArrayBuffer>} */ data) => socket.readyState === WebSocket.OPEN && socket.send(data);
  let process = "", why = "the connection was lost";
  socket.binaryType = "arraybuffer";
  socket.onmessage = ({ data }) => {
    if (typeof data !== "string") return term.write(new Uint8Array(data));
    const { started, exit, error } = JSON.parse(data);
    if (started) process = started.id;
    if (exit) [process, why] = ["", `exited with ${exit.exit_code}`];
    if (error) why = error.message;
  };
  socket.onclose = () => {
    if (signal.aborted) return;
    term.write(`\r\n[${why}]\r\n`);
    ended();
  };
  term.onData((/** @type {string} */ text) => send(new TextEncoder().encode(text)));
  term.onResize((/** @type {any} */ size) => send(JSON.stringify({ resize: { columns: size.cols, rows: size.rows } })));
  signal.addEventListener("abort", () => {
    socket.close();
    // The guest chose that id.
    if (/^\w+$/.test(process)) post(`sandboxes/${id}/processes/${process}/signal`, { signal: "HUP", main_only: true }).catch(() => {});
  });
}
