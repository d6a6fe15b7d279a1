// Building blocks. All text goes in as text nodes, so none can become markup.

/** @typedef {Node | string | number | false | undefined} Child */
/** @typedef {(main: HTMLElement, signal: AbortSignal, ...parts: string[]) => Promise<void>} View */

/**
 * @param {string} spec A tag, and classes after dots.
 * @param {Record<string, unknown>} [properties]
 * @param {...(Child | Child[])} children
 * @returns {HTMLElement}
 */
export function h(spec, properties = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  element.append(...children.flat().filter((c) => c !== false && c !== undefined).map((c) => (c instanceof Node ? c : String(c))));
  return element;
}

let hiding = 0;

/** @param {any} error */
export function report(error) {
  if (error.name === "AbortError") return;
  const notice = /** @type {HTMLElement} */ (document.getElementById("notice"));
  notice.textContent = error instanceof TypeError ? `Airlock does not answer: ${error.message}` : error.message;
  notice.hidden = false;
  clearTimeout(hiding);
  hiding = setTimeout(() => (notice.hidden = true), 8000);
}

/**
 * Keeps a part of the page current. It is only replaced when it has changed, which spares selections and clicks.
 * @param {AbortSignal} signal
 * @param {() => Promise<Node>} render
 */
export async function live(signal, render) {
  const place = h("div", {}, await render());
  (async () => {
    while (!signal.aborted) {
      await new Promise((resolve) => setTimeout(resolve, 2000));
      const next = document.hidden || signal.aborted ? undefined : await render().catch(report);
      if (next && !next.isEqualNode(place.firstChild)) place.replaceChildren(next);
    }
  })();
  return place;
}

/**
 * @param {string} label
 * @param {() => unknown} act
 */
export function button(label, act, kind = "plain") {
  const element = /** @type {HTMLButtonElement} */ (h(`button.${kind}`, { type: "button" }, label));
  element.onclick = async () => {
    element.disabled = true;
    await Promise.resolve().then(act).catch(report);
    element.disabled = false;
  };
  return element;
}

/** @param {string} title @param {string} advice @param {string | Node} [how] */
export const empty = (title, advice, how) =>
  h("div.card.empty", {}, h("strong", {}, title), h("p", {}, advice), typeof how === "string" ? h("code", {}, how) : how);

/** @param {string[]} heads @param {(Child | Child[])[][]} rows @param {Node} otherwise */
export const table = (heads, rows, otherwise) =>
  rows.length === 0 ? otherwise : h("div.card", {}, h("table", {},
    h("thead", {}, h("tr", {}, heads.map((head) => h("th", {}, head)))),
    h("tbody", {}, rows.map((row) => h("tr", {}, row.map((cell) => h("td", {}, cell)))))));

/** @param {string} base @param {string[]} names @param {string} current */
export const links = (base, names, current) =>
  names.map((name) => h("a", { href: `#/${base}${name.toLowerCase()}`, ariaCurrent: name.toLowerCase() === current ? "page" : null }, name));

/** @param {string} title @param {...Child} rest */
export const heading = (title, ...rest) => h("div.bar", {}, h("h1.grow", {}, title), rest);

/** @param {string} name */
export const state = (name) => h(`span.state.${name.toLowerCase()}`, {}, name.toLowerCase().replaceAll("_", " "));

/** @param {string[]} texts */
export const tags = (texts) => texts.map((text) => h("span.tag", {}, text));

/** @param {string} id */
export const sandboxLink = (id) => h("a.mono", { href: `#/sandboxes/${id}` }, id);

/** @param {number | string} count */
export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, Number(count))) / 10));
  return `${+(Number(count) / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} count */
export const mib = (count) => bytes(count * 2 ** 20);

/** @param {string | null} time */
export function age(time) {
  if (!time) return "";
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60000);
  if (minutes < 60) return minutes < 1 ? "just now" : `${minutes} min ago`;
  return minutes < 2880 ? `${Math.floor(minutes / 60)} h ago` : `${Math.floor(minutes / 1440)} days ago`;
}

/** @param {string} time */
export const clock = (time) => h("span.dim.mono", { title: time }, new Date(time).toLocaleTimeString([], { hour12: false }));

/** @param {{next_page_token: string}} page @param {string} command */
export const more = (page, command) => page.next_page_token !== "" && h("p.dim", {}, "There are more. ", h("code", {}, command), " lists them all.");
