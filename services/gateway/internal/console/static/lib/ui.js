// Building blocks. All text goes in as text nodes, so none can become markup.

/** @typedef {Node | string | number | false | undefined} Child */
/** @typedef {{signal: AbortSignal, parts: string[], query: URLSearchParams, server: any}} Visit */
/** @typedef {(place: HTMLElement, visit: Visit) => Promise<void>} Screen */
/** @typedef {(place: HTMLElement, visit: Visit, id: string) => Promise<void>} Tab */

const noticeMillis = 15_000;
// A second press within this time is a double click, however quick the first was.
const pressMillis = 500;

/**
 * @param {string} spec A tag, and classes after dots.
 * @param {Record<string, unknown>} [properties] `key` tells a refresh which element this one is.
 * @param {...(Child | Child[])} children
 * @returns {HTMLElement}
 */
export function h(spec, { key, ...properties } = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  if (key !== undefined) element.dataset.key = String(key);
  for (const child of children.flat()) {
    if (child !== false && child !== undefined) element.append(child instanceof Node ? child : String(child));
  }
  return element;
}

/** @param {string} selector */
export const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/** Focuses any element, without making it a stop of the Tab key. @param {Element} target */
export function focusOn(target) {
  const element = /** @type {HTMLElement} */ (target);
  if (element.tabIndex < 0) element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

/** Does what leads to another page, and goes there unless the user has moved on. @param {() => Promise<string>} act */
export async function leadTo(act) {
  const from = location.hash;
  const address = await act();
  if (location.hash === from) location.hash = address;
}

/** @param {string} name @returns {Promise<any>} */
export const vendored = (name) => import(`../vendor/${name}.mjs`);

/** Has all that is live on the page load again now. */
export const refresh = () => dispatchEvent(new Event("refresh"));

let hiding = 0;

/** @param {...Child} text */
export function notify(...text) {
  const notice = find("#notice");
  notice.replaceChildren(h("span", {}, text));
  notice.hidden = false;
  notice.onclick = () => (notice.hidden = true);
  clearTimeout(hiding);
  hiding = setTimeout(() => (notice.hidden = true), noticeMillis);
}

/** @param {any} error */
export function report(error) {
  if (error.name !== "AbortError") notify(h("span.problem", {}, error.message));
}

/**
 * Does one piece of work for a button, which takes no press meanwhile. Disabling it would take its focus.
 * @param {HTMLElement} element
 * @param {() => unknown} act
 * @param {string} [busyLabel]
 */
export async function whileBusy(element, act, busyLabel) {
  if (element.ariaBusy) return;
  const label = element.textContent;
  const pressed = new Promise((resolve) => setTimeout(resolve, pressMillis));
  element.ariaBusy = "true";
  element.textContent = busyLabel ?? label;
  try {
    await act();
  } finally {
    await pressed;
    element.ariaBusy = null;
    element.textContent = label;
    refresh();
  }
}

/**
 * @param {string} label
 * @param {() => unknown} act
 * @param {{kind?: string, busy?: string, of?: string, key?: string}} [options] `of` names a row, for screen readers.
 */
export function button(label, act, { kind = "plain", busy, of, key } = {}) {
  const onclick = (/** @type {Event} */ event) =>
    whileBusy(/** @type {HTMLElement} */ (event.currentTarget), act, busy).catch(report);
  return h(`button.${kind}`, { type: "button", onclick, key, ariaLabel: of && `${label} ${of}` }, label);
}

/** @param {string} title @param {string} advice @param {Child} [how] A command, or what to press. */
export const empty = (title, advice, how) =>
  h("div.card.empty", {}, h("strong", {}, title), h("p", {}, advice), typeof how === "string" ? code(how) : how);

/**
 * @param {string[]} heads
 * @param {{key: string | number, cells: (Child | Child[])[]}[]} rows
 * @param {Node} otherwise
 */
export function table(heads, rows, otherwise) {
  if (rows.length === 0) return otherwise;
  const cell = (/** @type {Child | Child[]} */ content, /** @type {number} */ column) => {
    const element = h("td", {}, content);
    // A narrow screen shows it beside the cell.
    element.dataset.head = heads[column];
    return element;
  };
  return h(
    "div.card",
    {},
    h(
      "table",
      {},
      h(
        "thead",
        {},
        h(
          "tr",
          {},
          heads.map((head) => h("th", {}, head)),
        ),
      ),
      h(
        "tbody",
        {},
        rows.map(({ key, cells }) => h("tr", { key }, cells.map(cell))),
      ),
    ),
  );
}

/** @param {string} base @param {string} part @param {string} current @param {Child} [badge] */
export function navLink(base, part, current, badge) {
  const name = part[0].toUpperCase() + part.slice(1);
  return h("a", { href: `#/${base}${part}`, ariaCurrent: part === current ? "page" : null }, name, badge);
}

/** @param {string} title @param {...(Child | Child[])} rest */
export const heading = (title, ...rest) => h("div.bar", {}, h("h1.grow", {}, title), ...rest);

/** @param {string} name */
export const state = (name) => h(`span.state.${name.toLowerCase()}`, {}, words(name));

/** Spells one of the API's constants for people. @param {string} name */
export const words = (name) => name.toLowerCase().replaceAll("_", " ");

/** @param {string} text */
export const code = (text) => h("code", {}, text);

/** @param {string[]} texts */
export const tags = (texts) => texts.map((text) => h("span.tag", {}, text));

/** @param {Record<string, string>} pairs */
export const labels = (pairs) => tags(Object.entries(pairs).map((pair) => pair.join("=")));

/** @param {string} id @param {string} [name] */
export const sandboxLink = (id, name) => h("a.mono", { href: `#/sandboxes/${id}`, title: id }, name || id);

/** @param {string} time */
export const clock = (time) =>
  h("span.dim.mono", { title: time }, new Date(time).toLocaleTimeString([], { hour12: false }));

/** @param {{more: boolean}} listing @param {string} command */
export const more = (listing, command) =>
  listing.more && h("p.dim", {}, "There are more. ", code(command), " lists them all.");
