// Drives a sandbox's browser through a preview, logs in if it is given a name, and prints the page's title.
import dns from "node:dns";
import { chromium } from "playwright-core";

// In place of a wildcard record for the previews' domain.
for (const resolver of [dns, dns.promises]) {
  const { lookup } = resolver;
  resolver.lookup = (_, ...rest) => lookup("127.0.0.1", ...rest);
}

const [link, name] = process.argv.slice(2);
const { origin, searchParams } = new URL(link);
const timeout = 600_000;
const browser = await chromium.connectOverCDP(origin, {
  headers: { "Airlock-Token": searchParams.get("airlock_token") },
  timeout,
});
const [page] = browser.contexts()[0].pages();
page.setDefaultTimeout(timeout);
await page.goto("https://site.test/account");
if (name) {
  await page.getByRole("textbox").fill(name);
  await Promise.all([page.waitForEvent("load"), page.keyboard.press("Enter")]);
}
console.log(await page.title());
await browser.close();
