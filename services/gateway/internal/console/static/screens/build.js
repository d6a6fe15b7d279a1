// One build: its log as it grows, and why it failed.

import { get, post } from "../lib/api.js";
import { follow, live } from "../lib/live.js";
import { button, code, h, heading, state } from "../lib/ui.js";

const mostCharacters = 256 << 10;

/** @type {import("../lib/ui.js").Screen} */
export async function build(main, { signal, parts: [id] }) {
  const top = await live(signal, async () => {
    const b = await get(`builds/${id}`, signal);
    const underWay = ["QUEUED", "RUNNING"].includes(b.state);
    const cancel = underWay && button("Cancel the build", () => post(`builds/${id}/cancel`), { kind: "danger" });
    return [heading(`Build of ${b.name}`, state(b.state), cancel), b.failure ? renderFailure(b.failure) : false];
  });
  const cut = h(
    "p.dim",
    { hidden: true },
    "This is the end of the log. ",
    code(`airlock template log ${id}`),
    " has it all.",
  );
  const log = h("pre.card.log", { tabIndex: 0, ariaLabel: "Log" });
  main.append(top, h("h2", {}, "Log"), cut, log);

  let text = "";
  follow(log, signal, `builds/${id}/log`, (entries) => {
    for (const entry of entries) {
      if (entry.kind === "OUTPUT") text += entry.text;
      else text += `${text === "" || text.endsWith("\n") ? "" : "\n"}${entry.text}\n`;
    }
    if (text.length > mostCharacters) cut.hidden = false;
    text = text.slice(-mostCharacters);
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 20;
    log.textContent = text;
    if (atEnd) log.scrollTop = log.scrollHeight;
  });
}

/** @param {any} failure */
const renderFailure = ({ message, step, line, output }) =>
  h(
    "div.card.failure",
    {},
    h("p.problem", {}, message),
    step !== "" && h("p", {}, line > 0 ? `On line ${line}: ` : "In the step ", code(step)),
    output !== "" && h("pre", {}, output),
  );
