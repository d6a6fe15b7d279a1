// The console loses no work, and never looks alive when it is not.
import assert from "node:assert/strict";
import { existsSync, readFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import {
  api,
  args,
  close,
  confirm,
  context,
  dialog,
  go,
  hold,
  link,
  lose,
  origin,
  page,
  press,
  row,
  see,
  sh,
  step,
  upload,
} from "./browser.mjs";

const [gatewayPidFile] = args;
const { id } = await api("POST", "sandboxes", {});
const path = `sandboxes/${id}`;
const stateOf = async () => (await api("GET", path)).state;
const screen = page.locator(".xterm-rows");

async function type(command, output) {
  await see(/^Connected$/);
  await screen.filter({ hasText: /:~#\s*$/ }).waitFor();
  await page.locator(".terminal-frame").click();
  await page.keyboard.type(`${command}\n`);
  await see(output, screen);
}

/** Its supervisor starts another. */
async function killGateway() {
  const pid = Number(readFileSync(gatewayPidFile, "utf8"));
  process.kill(pid, "SIGKILL");
  while (existsSync(`/proc/${pid}`)) await setTimeout(20);
}

async function twoPolls() {
  for (let i = 0; i < 2; i++) await page.waitForResponse((response) => response.url().endsWith(path));
}

await step("a page that is opened during an outage", async () => {
  await page.route("**/v1/**", (route) => route.abort());
  await page.goto(link);
  await see("Airlock does not answer");
  await see("Try again");
  await page.unroute("**/v1/**");
  await see(id);
  await page.route("**/v1/**", (route) => route.fulfill({ status: 502, body: "<h1>Bad gateway</h1>" }));
  await see("may be out of date");
  await page.unroute("**/v1/**");
  await lose("may be out of date");
});

let child;
await step("a shell runs on, and a double click forks once", async () => {
  await press(id, "link");
  await press("Open a terminal");
  await see(`root@${id}`);
  // The terminal answers that question each time it is shown, which must be typed only the first time.
  await type("mark=$((6 * 7)); printf '\\e[c'; read -rsd c; echo set-$mark; sleep 999", "set-42");
  await press("Files", "link");
  await see(".bashrc");
  await press("Terminal", "link");
  await see(/^Connected$/);
  await press("Snapshot");
  await see("Saved as");
  const letFork = await hold("**/fork");
  await page.getByRole("button", { name: "Fork" }).dblclick();
  await see("Forking…");
  await press("Events", "link");
  await row("created").waitFor();
  await see("Forking…");
  await press("Terminal", "link");
  letFork();
  await see("Forked as");
  const { sandboxes } = await api("GET", "sandboxes");
  assert.equal(sandboxes.length, 2);
  child = sandboxes[1].id;
  assert.equal(await sh(id, "pgrep -cx sleep"), "1");
  await see(/^Connected$/);
  await page.locator(".terminal-frame").click();
  await page.keyboard.press("Control+C");
  await type("echo interrupted-$mark", "interrupted-42");
});

await step("the same shell after a reload, a suspend and a cut", async () => {
  await page.reload();
  await see("set-42", screen);
  await type("echo reloaded-$mark", /^reloaded-42/);
  await api("POST", `${path}/suspend`, {});
  await see("This sandbox is suspended");
  await twoPolls();
  assert.equal(await stateOf(), "SUSPENDED");
  await press("Wake it");
  await type("echo woken-$mark; until [ -e /go ]; do sleep 0.2; done; echo missed-$mark; touch /gone", "woken-42");
  const reconnect = await hold("**/processes/p*");
  await killGateway();
  await see("Not connected");
  await sh(id, "touch /go; until [ -e /gone ]; do sleep 0.2; done");
  reconnect();
  await type("echo after-$mark", "after-42");
  const outputs = (await screen.innerText()).match(/^\w+-42/gm);
  assert.deepEqual(
    outputs,
    ["set", "interrupted", "reloaded", "woken", "missed", "after"].map((word) => `${word}-42`),
  );
  assert.equal((await api("GET", `${path}/processes?running_only=true`)).processes.length, 1);

  await press("Other terminals");
  await row("-l").getByRole("button").click();
  await type("exit 3", "logout");
  await see("exited with 3");
  await press("Open a terminal");
  await press("End the shell");
  await see("exited with 129");
});

await step("the egress log carries on after a restart of the gateway", async () => {
  await press("Network", "link");
  await sh(id, "getent ahostsv4 before.test");
  await see("no rule allows before.test");
  await killGateway();
  await sh(id, "getent ahostsv4 after.test");
  await see("no rule allows after.test");
  await lose("may be out of date");
  const { entries } = await api("GET", `${path}/egress/log`);
  assert.equal(await row("before.test").count(), entries.filter((entry) => entry.host === "before.test").length);
});

await step("uploads", async () => {
  await sh(id, "mkdir -p '/srv/a b?#%/folder'; cd /srv/a*; echo old >kept");
  await go(`${path}/files?path=/srv`);
  await press("a b?#%/", "link");
  await see("kept");
  await page.reload();
  await see("kept");
  await upload(["kept", "new"], ["other", "1"]);
  await see("kept", dialog);
  await confirm("Upload only the others");
  await row("other").waitFor();
  assert.equal(await sh(id, "cat /srv/a*/kept"), "old");

  const release = await hold("**/files?*kept");
  await upload(["kept", "new"], ["folder", "2"], ["unwanted", "3"], ["last", "3"]);
  await confirm("Replace");
  await press("Stop unwanted");
  await page.getByRole("progressbar", { name: "kept" }).waitFor();
  await press("Events", "link");
  await row("resumed").first().waitFor();
  await page.goBack();
  release();
  await row("last").waitFor();
  await see(/failed: .*folder/);
  assert.equal(await sh(id, "cat /srv/a*/{kept,unwanted,last}"), "new3");
});

await step("a paused sandbox is not woken unasked", async () => {
  await api("POST", `${path}/pause`, {});
  await page.reload();
  await see("Do you want to wake it?");
  await twoPolls();
  assert.equal(await stateOf(), "PAUSED");
  await press("Wake it");
  await see("kept");
});

await step("a preview", async () => {
  await sh(
    id,
    `cd /srv/a*; python3 -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 &
    until curl -s localhost:8000; do sleep 0.2; done`,
  );
  await press("Ports", "link");
  const [guest] = await Promise.all([context.waitForEvent("page"), press("Open port 8000")]);
  await see("Directory listing", guest);
  assert.equal(guest.url(), `https://8000-${id}.localhost:${new URL(origin).port}/`);
  assert.deepEqual(await guest.evaluate(() => [window.opener, sessionStorage.length]), [null, 0]);
  assert.deepEqual(
    (await context.cookies()).map((cookie) => cookie.secure),
    [true],
  );
  await guest.close();
});

let grandchild;
await step("the focus stays while a list changes", async () => {
  await go("sandboxes");
  await page.getByRole("link", { name: child }).focus();
  grandchild = (await api("POST", `sandboxes/${child}/fork`, {})).children[0].sandbox.id;
  await see("running", row(grandchild));
  await page.keyboard.press("Enter");
  await page.getByRole("heading", { name: child }).waitFor();
});

await step("a deletion from elsewhere, which leaves one tree", async () => {
  await api("DELETE", `sandboxes/${child}`);
  await see("This does not exist, or has been deleted");
  await go("lineage");
  await see(grandchild, page.locator(".tree li li li"));
  await see("deleted", page.locator(".tree li li"));
  assert.equal(await page.locator(".tree > li").count(), 1);
});

await step("a failed sandbox", async () => {
  await go(`sandboxes/${grandchild}`);
  await see("Open a terminal");
  await api("POST", `sandboxes/${grandchild}/processes`, {
    command: "echo '<b>last words</b>' >/dev/console; poweroff",
  });
  await see("This sandbox has failed");
  await see(`It failed: ${(await api("GET", `sandboxes/${grandchild}`)).failure.reason}`);
  await see("<b>last words</b>");
  assert.doesNotMatch(await page.locator("main").innerText(), /Open a terminal|Fork\b|\bnull\b(?!\))|undefined/);
});

await step("the egress log goes on after a failure", async () => {
  await press("Network", "link");
  await see("No connections yet");
  await press("Restart");
  await confirm("Restart");
  await sh(grandchild, "getent ahostsv4 restarted.test");
  await see("no rule allows restarted.test");
});

await step("a fork whose answer is lost is not made twice", async () => {
  const count = async () => (await api("GET", "sandboxes")).sandboxes.length;
  const before = await count();
  await page.route("**/fork", (route) => route.fetch({ timeout: 0 }).then(() => route.abort()), { times: 1 });
  await press("Fork");
  await see("does not answer", page.locator("#notice"));
  await press("Fork");
  await see("Forked as");
  assert.equal(await count(), before + 1);
});

await step("a revoked key", async () => {
  const key = await api("POST", "keys", { tenant: "default" });
  await page.goto(`${origin}/console/#key=${key.secret}`);
  await see("New sandbox");
  await api("POST", `keys/${key.id}/revoke`, {});
  await see("Airlock refused the key");
  await see("API key");
});
await close();
