// Joins a terminal to a process, and joins it again after a cut, with no output lost or shown twice.

import { get, isNotFound, key } from "../lib/api.js";
import { nextTurn } from "../lib/live.js";

// Past this, the terminal catches up before it takes more.
const mostUndrawnBytes = 8 << 20;
const quietMillis = 10_000;
const mostMessageBytes = 256 << 10;

/**
 * @typedef {object} Session
 * @property {any} term
 * @property {string} path The process's route.
 * @property {number} epoch
 * @property {number} offset How much of its output the terminal has been given.
 * @property {AbortSignal} signal
 * @property {(text: string) => void} say
 */

/**
 * @param {any} term
 * @param {string} id
 * @param {string} process
 * @param {AbortSignal} signal
 * @param {(text: string) => void} say Shows the state of the connection.
 * @returns {Promise<string>} Why it is over.
 */
export async function attach(term, id, process, signal, say) {
  const session = { term, path: `sandboxes/${id}/processes/${process}`, epoch: 0, offset: 0, signal, say };
  say("Connecting…");
  while (!signal.aborted) {
    try {
      // Any call to the guest would undo a suspend.
      if ((await get(`sandboxes/${id}`, signal)).state === "RUNNING") {
        const exit = await stream(session, (await get(session.path, signal)).output_end);
        if (exit) return `The shell exited with ${exit.exit_code}.`;
      }
    } catch (error) {
      if (isNotFound(error)) return "The shell is gone, as after a restart or a rollback.";
    }
    say("Not connected, so keys are not sent. Trying again…");
    await nextTurn(signal);
  }
  return "";
}

/**
 * Serves one connection.
 * @param {Session} session
 * @param {{epoch: number, offset: string}} end Of the output so far.
 * @returns {Promise<any>} How the process ended, unless it was the connection that did.
 */
async function stream(session, end) {
  const { term } = session;
  // A rollback voids all that was shown.
  const fromStart = session.epoch !== end.epoch;
  if (fromStart) {
    term.reset();
    session.epoch = end.epoch;
    session.offset = 0;
  }
  const url = `${location.origin.replace("http", "ws")}/v1/${session.path}/terminal`;
  const protocols = ["airlock.v1", `airlock.key.${key.get()}`];
  const socket = new WebSocket(`${url}?epoch=${session.epoch}&offset=${session.offset}`, protocols);
  socket.binaryType = "arraybuffer";
  const over = new AbortController();
  const signal = AbortSignal.any([session.signal, over.signal]);

  // Old output may hold questions to the terminal. Its answers to those would now be typed at the prompt.
  let replaying = fromStart;
  const noteDrawn = (/** @type {number} */ offset) => {
    if (replaying && offset < Number(end.offset)) return;
    replaying = false;
    if (!signal.aborted) session.say("Connected");
  };
  const listeners = relayInput(term, socket, () => replaying);

  let undrawn = 0;
  let heardAt = Date.now();
  const exit = await new Promise((resolve) => {
    const cut = () => resolve(undefined);
    socket.addEventListener("close", cut);
    signal.addEventListener("abort", cut);
    // A browser may take minutes to notice that a connection has died. One that has just spoken is alive.
    addEventListener("gateway-lost", () => Date.now() - heardAt > quietMillis && cut(), { signal });
    socket.addEventListener(
      "message",
      ({ data }) => {
        heardAt = Date.now();
        if (typeof data === "string") {
          const event = JSON.parse(data);
          if (event.next) session.offset = Number(event.next.offset);
          if (event.gap) term.write(`\r\n[${event.gap.missed_bytes} bytes of output are no longer kept]\r\n`);
          if (event.started || event.gap) noteDrawn(session.offset);
          if (event.exit) resolve(event.exit);
          return;
        }
        session.offset += data.byteLength;
        undrawn += data.byteLength;
        const { offset } = session;
        term.write(new Uint8Array(data), () => {
          undrawn -= data.byteLength;
          if (replaying) noteDrawn(offset);
        });
        if (undrawn > mostUndrawnBytes) cut();
      },
      { signal },
    );
  });
  over.abort();
  socket.close();
  for (const listener of listeners) listener.dispose();
  if (!session.signal.aborted) await new Promise((resolve) => term.write("", resolve));
  return exit;
}

/**
 * @param {any} term
 * @param {WebSocket} socket
 * @param {() => boolean} muted
 * @returns {{dispose: () => void}[]}
 */
function relayInput(term, socket, muted) {
  const isOpen = () => socket.readyState === WebSocket.OPEN;
  const sendSize = () => isOpen() && socket.send(JSON.stringify({ resize: { columns: term.cols, rows: term.rows } }));
  const sendKeys = (/** @type {string} */ text) => {
    if (!isOpen() || muted()) return;
    const data = new TextEncoder().encode(text);
    for (let at = 0; at < data.length; at += mostMessageBytes) socket.send(data.subarray(at, at + mostMessageBytes));
  };
  socket.addEventListener("open", sendSize);
  return [term.onData(sendKeys), term.onResize(sendSize)];
}
