// A first look at the console, and a sandbox's network.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import {
  api,
  args,
  assertFits,
  close,
  confirm,
  context,
  fill,
  go,
  link,
  lose,
  origin,
  page,
  press,
  row,
  see,
  sh,
  shoot,
  step,
  upload,
} from "./browser.mjs";

const [newcomersKey, id, child, preview] = args;

await step("signing in", async () => {
  await page.goto(origin);
  const causes = {
    " ": "blank",
    [`“${newcomersKey}”`]: "quotation marks",
    "air\u200block": "U+200B",
    wrong: "not valid",
  };
  for (const [typed, cause] of Object.entries(causes)) {
    await fill("API key", typed);
    await press("Sign in");
    await see(cause);
  }
  await fill("API key", ` ${newcomersKey} `);
  await press("Sign in");
  await see("No sandboxes yet");
  await shoot("empty");
  const texts = {
    Lineage: "No forks or snapshots yet",
    Templates: "No builds this week",
    Volumes: "No volumes yet",
    Secrets: "No secrets yet",
    Approvals: "Nothing is waiting",
    Fleet: "needs an operator's key",
  };
  for (const [screen, text] of Object.entries(texts)) {
    await press(screen, "link");
    await see(text);
  }
  await press("Sign out");
  await see("API key");
});

await step("lists", async () => {
  await page.goto("about:blank");
  await page.goto(link);
  await see("try=<b>bold</b>");
  assert.doesNotMatch(page.url(), /key/);
  await see(/\d+%/);
  await shoot("sandboxes");
  await assertFits();
  await press("Lineage", "link");
  await page.locator("li li", { hasText: child }).waitFor();
  await see("before-upgrade");
  await shoot("lineage");
  await assertFits();
  await press("Fleet", "link");
  await see("Per worker");
});

await step("a terminal", async () => {
  await press("Sandboxes", "link");
  await press("fix-tests", "link");
  await press("Open a terminal");
  await see(`root@${id}`);
  await see("Connected");
  await page.keyboard.type("echo $((6 * 7)) | tee typed | sed 's/.*/<i>&<\\/i>/'\n");
  await see("<i>42</i>");
  await shoot("terminal");
  await assertFits();
});

await step("the egress log", async () => {
  await press("Network", "link");
  await see("no rule allows tracker.test");
  await see("no rule allows POST pypi.test");
  const allowed = row("GET pypi.test/simple/pandas/");
  await see('allowed by the rule "GET pypi.test"', allowed);
  await see("200", allowed);
  assert.equal(await allowed.getByRole("button").count(), 0);
  await page.waitForFunction(() => document.querySelector("polyline").points.length > 3);
  await shoot("network");
  await assertFits();

  await press("Allow tracker.test");
  await confirm("Allow");
  assert.equal(await sh(id, "curl -s https://tracker.test/"), "hello from tracker.test");
  await see("allowed", row("GET tracker.test/"));
});

await step("rules", async () => {
  await fill(/^Rule$/, "no such rule");
  await press("Allow", "button", page.locator(".rules"));
  await page.locator("#notice .problem").waitFor();
  assert.equal(await page.getByLabel(/^Rule$/).inputValue(), "no such rule");
  await fill(/^Rule$/, "git.test");
  await press("Deny");
  await see("deny git.test");
  await press("Remove allow git.test");
  await lose("allow git.test");
  assert.deepEqual((await api("GET", `sandboxes/${id}`)).egress, {
    allow: ["GET pypi.test", "tracker.test"],
    deny: ["git.test"],
  });
});

await step("approvals", async () => {
  await press("Ask instead");
  await see("waits for approval");
  const status = (host) => sh(id, `curl -so /dev/null -w '%{http_code}' https://${host}/a`);
  const [approved, rejected] = [status("one.test"), status("two.test")];
  await see("2", page.locator(".badge"));
  await press("Approve GET one.test/a");
  await confirm("Only this once");
  assert.equal(await approved, "200");
  await page.locator("header").getByText("Approvals").click();
  await page.getByRole("heading", { name: "Approvals" }).waitFor();
  await press("Reject GET two.test/a");
  assert.equal(await rejected, "403");
  const always = status("three.test");
  await press("Approve GET three.test/a");
  await confirm("Always allow three.test");
  assert.deepEqual([await always, await status("three.test")], ["200", "200"]);
});

await step("files", async () => {
  await go(`sandboxes/${id}/files`);
  await press("site/", "link");
  await see("index.html");
  await upload(["sent.txt", "uploaded"]);
  await row("sent.txt").waitFor();
  await page.emulateMedia({ colorScheme: "dark" });
  await shoot("files");
  await assertFits();
  await press("<img src=x onerror=alert(2)>", "link");
  await see("<img src=x onerror=alert(1)>");
  const [download] = await Promise.all([page.waitForEvent("download"), press("Download")]);
  assert.equal(readFileSync(await download.path(), "utf8"), "<img src=x onerror=alert(1)>\n");

  await sh(id, "mkdir /many; cd /many; touch $(seq 1000 2000)");
  await go(`sandboxes/${id}/files?path=/many`);
  await press("Show more");
  await see(/^2000$/);
});

await step("pause and delete", async () => {
  await go(`sandboxes/${child}/events`);
  await page.getByRole("heading", { name: child }).waitFor();
  await press("Pause");
  await page.locator(".state.paused").waitFor();
  await page.locator("button:focus:not([aria-busy])", { hasText: "Resume" }).press("Enter");
  await page.locator(".state.running").waitFor();
  await press("Suspend");
  await page.locator(".state.suspended").waitFor();
  await press("Delete");
  await confirm("Delete");
  await see("New sandbox");
  assert.equal(await page.getByText(child).count(), 0);
});

await step("a private preview opens by its link, and its page finds nothing of ours", async () => {
  const guest = await context.newPage();
  await guest.goto(preview.replace("/?", "/sent.txt?"));
  const found = await guest.evaluate(
    async (api) => [
      document.body.textContent,
      location.search,
      document.cookie,
      (await fetch("/")).status,
      await fetch(`${api}/healthz`).catch(() => "refused"),
    ],
    origin,
  );
  assert.deepEqual(found, ["uploaded", "", "", 200, "refused"]);
});
await close();
