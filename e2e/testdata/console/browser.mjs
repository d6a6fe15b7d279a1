// What the console's tests share: a real browser, and the API for what is done "from elsewhere".
import assert from "node:assert/strict";
import { chromium } from "playwright-core";

const [executablePath, signInLink, pictures, ...rest] = process.argv.slice(2);
export const link = signInLink;
export const args = rest;
export const { origin } = new URL(link);

const browser = await chromium.launch({ executablePath });
export const context = await browser.newContext({ viewport: { width: 1200, height: 720 }, ignoreHTTPSErrors: true });
context.setDefaultTimeout(120_000);
export const page = await context.newPage();

const faults = [];
page.on("pageerror", (error) => faults.push(error.stack));
page.on("console", (message) => /Content Security|Trusted/.test(message.text()) && faults.push(message.text()));
page.on("request", (request) => new URL(request.url()).origin === origin || faults.push(request.url()));
page.on("dialog", (dialog) => {
  faults.push(`a dialog opened, as a guest's script would open one: ${dialog.type()}`);
  dialog.dismiss();
});

export const go = (address) => page.goto(`${origin}/console/#/${address}`);
export const see = (text, within = page) => within.getByText(text).filter({ visible: true }).first().waitFor();
export const lose = (text, within = page) => within.getByText(text).first().waitFor({ state: "hidden" });
export const row = (text) => page.getByRole("row").filter({ hasText: text });
export const shoot = (name) => page.screenshot({ path: `${pictures}/${name}.png` });
export const fill = (label, text) => page.getByLabel(label).fill(text);
export const dialog = page.getByRole("dialog");

/** A busy button ignores presses, so this waits for it as a person would. */
export const press = (name, role = "button", within = page) =>
  within.getByRole(role, { name, exact: true }).and(page.locator(":not([aria-busy])")).first().click();

export async function confirm(name) {
  await press(name, "button", dialog);
  await dialog.waitFor({ state: "hidden" });
}

export async function upload(...files) {
  const [chooser] = await Promise.all([page.waitForEvent("filechooser"), press("Upload")]);
  await chooser.setFiles(files.map(([name, text]) => ({ name, mimeType: "text/plain", buffer: Buffer.from(text) })));
}

export async function api(method, path, body) {
  const headers = { Authorization: `Bearer ${process.env.AIRLOCK_API_KEY}`, Connection: "close" };
  const response = await fetch(`${process.env.AIRLOCK_URL}/v1/${path}`, {
    method,
    headers,
    body: body && JSON.stringify(body),
  });
  const answer = await response.json();
  assert.ok(response.ok, `${method} ${path}: ${answer.message}`);
  return answer;
}

export const sh = async (id, command) => (await api("POST", `sandboxes/${id}/exec`, { command })).stdout.trim();

export async function assertFits() {
  const size = page.viewportSize();
  await page.setViewportSize({ width: 360, height: 740 });
  // A terminal follows a moment later.
  await page.waitForFunction(() =>
    [document.documentElement, ...document.querySelectorAll("main div.card")].every(
      (element) => element.scrollWidth <= element.clientWidth,
    ),
  );
  await shoot(`phone-${page.url().split("?")[0].split("/").at(-1)}`);
  await page.setViewportSize(size);
}

export async function step(name, run) {
  const began = Date.now();
  try {
    await run();
    assert.deepEqual(faults, []);
  } catch (error) {
    console.error(
      `In "${name}", with ${JSON.stringify(faults)}, the page says:\n${await page.locator("body").innerText()}`,
    );
    throw error;
  }
  console.log(`${name}: ${((Date.now() - began) / 1000).toFixed(1)} s`);
}

export const close = () => browser.close();

/** Keeps the page's calls to a route waiting, so that a passing state can be seen. Returns what lets them go. */
export async function hold(pattern) {
  let release;
  const released = new Promise((resolve) => (release = resolve));
  await page.route(pattern, (route) => released.then(() => route.continue()));
  return release;
}
