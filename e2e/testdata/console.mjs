// Uses the console in a real browser.
import assert from "node:assert/strict";
import { chromium } from "playwright-core";

const [executablePath, link, newcomersKey, id, child, preview, pictures] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath });
const page = await browser.newPage({ viewport: { width: 1200, height: 680 } });
const { origin } = new URL(link), faults = [];
page.setDefaultTimeout(120_000);
page.on("pageerror", (error) => faults.push(error.message));
page.on("console", (message) => /Content Security|Trusted/.test(message.text()) && faults.push(message.text()));
page.on("request", (request) => new URL(request.url()).origin === origin || faults.push(request.url()));
page.on("dialog", (dialog) => (dialog.type() === "confirm" ? dialog.accept() : (faults.push("a guest's script ran"), dialog.dismiss())));
const see = (text) => page.getByText(text).first().waitFor();
const press = (name, role = "button") => page.getByRole(role, { name, exact: true }).first().click();
const shoot = (name) => page.screenshot({ path: `${pictures}/${name}.png` });

await page.goto(origin);
await page.getByLabel("API key").fill("wrong");
await press("Sign in");
await see("not valid");
await page.getByLabel("API key").fill(newcomersKey);
await press("Sign in");
await see("No sandboxes yet");
await shoot("empty");
for (const [view, text] of Object.entries({ Lineage: "No forks or snapshots yet", Templates: "No builds this week", Fleet: "needs an operator's key" })) {
  await press(view, "link");
  await see(text);
}
await press("Sign out");

await page.goto("about:blank");
await page.goto(link);
await see("try=<b>bold</b>");
assert.doesNotMatch(page.url(), /key/);
await see(/\d+%/);
await shoot("sandboxes");
await press("Lineage", "link");
await page.locator("li li", { hasText: child }).waitFor();
await see("before-upgrade");
await shoot("lineage");
await press("Fleet", "link");
await see("Per worker");
await shoot("fleet");

await press("Sandboxes", "link");
await press(id, "link");
await press("Open a terminal");
await see(`root@${id}`);
await page.keyboard.type("echo $((6 * 7)) | tee typed | sed 's/.*/<i>&<\\/i>/'\n");
await see("<i>42</i>");
await shoot("terminal");
await press("Network", "link");
await see("no rule allows tracker.test");
await see("no rule allows POST pypi.test");
await see(/\d+%/);
await shoot("network");
await press("Files", "link");
await press("site/", "link");
await see("index.html");
const [chooser] = await Promise.all([page.waitForEvent("filechooser"), press("Upload")]);
await chooser.setFiles({ name: "sent.txt", mimeType: "text/plain", buffer: Buffer.from("uploaded") });
await see("sent.txt");
await page.emulateMedia({ colorScheme: "dark" });
await shoot("files");
await press("<img src=x onerror=alert(2)>", "link");
await see("<img src=x onerror=alert(1)>");

await page.goto(`${origin}/console/#/sandboxes/${child}/events`);
await see(child);
await press("Pause");
await page.locator(".state.paused").waitFor();
await press("Delete");
await see("New sandbox");
assert.equal(await page.getByText(child).count(), 0);
assert.deepEqual(faults, []);

// A private preview opens by its link, and its page finds nothing of ours.
const guest = await browser.newPage();
await guest.goto(preview.replace("/?", "/sent.txt?"));
const found = await guest.evaluate(async (api) =>
  [document.body.textContent, location.search, document.cookie, (await fetch("/")).status, await fetch(`${api}/healthz`).catch(() => "refused")], origin);
assert.deepEqual(found, ["uploaded", "", "", 200, "refused"]);
await browser.close();
