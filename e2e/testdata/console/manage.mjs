// Sandboxes, builds, snapshots, volumes and secrets, made and removed in the console.
import assert from "node:assert/strict";
import {
  api,
  args,
  assertFits,
  close,
  confirm,
  dialog,
  fill,
  go,
  link,
  lose,
  page,
  press,
  row,
  see,
  sh,
  shoot,
  step,
  upload,
} from "./browser.mjs";

const [id, secretValue] = args;
const path = `sandboxes/${id}`;
const fact = (name) => page.locator(`.facts [data-key="${name}"]`);
await page.goto(link);

await step("what a sandbox may reach", async () => {
  await press(id, "link");
  await see("cap", fact("May reach"));
  assert.deepEqual(await fact("May reach").locator("dd > div").allTextContents(), [
    "web.test",
    "the hosts of KEPT",
    "but never web.test/admin/bad.test",
    "within the tenant's cap: *.testless capped.test",
  ]);
});

await step("changed files", async () => {
  await sh(id, "echo '<b>new</b>' >'/srv/<b>'; rm /etc/motd");
  await press("Changes", "link");
  await see("deleted", row("/etc/motd"));
  await press("/srv/<b>", "link");
  await see("<b>new</b>");
});

// TestDesktop has a real one.
await step("the screen", async () => {
  await press("Screen", "link");
  await see("has no screen");
  const picture = await page.screenshot({ clip: { x: 0, y: 0, width: 30, height: 20 } });
  await sh(
    id,
    `printf '#!/bin/sh\\necho ${picture.toString("base64")} | base64 -d' >/usr/bin/scrot; chmod +x /usr/bin/scrot`,
  );
  await page.reload();
  assert.deepEqual(await page.getByRole("img", { name: "The screen" }).evaluate((c) => [c.width, c.height]), [30, 20]);
});

await step("rename and resize", async () => {
  await press("Events", "link");
  await row("created").waitFor();
  await press("Rename");
  await fill(/^Name$/, "Not a name!");
  await press("Rename", "button", dialog);
  await see("name", dialog.getByRole("alert"));
  await fill(/^Name$/, "dev");
  await confirm("Rename");
  await page.getByRole("heading", { name: "dev" }).waitFor();

  await press("Resize");
  await fill("Memory in MiB", "768");
  await press("Resize", "button", dialog);
  await see("need a restart", dialog);
  await shoot("resize");
  await fill("Memory in MiB", "512");
  await fill("Disk in MiB", "9216");
  await confirm("Resize");
  await see("of 9 GiB", fact("Disk"));
  await press("Resize");
  await fill("Memory in MiB", "384");
  await dialog.getByRole("checkbox").check();
  await confirm("Resize");
  await see("of 384 MiB", fact("Memory"));
  await row("restarted").waitFor();
});

await step("a snapshot is copied and deleted", async () => {
  await api("POST", `${path}/snapshots`, { name: "saved" });
  await go("lineage");
  await press("Start a copy");
  await fact("Template").waitFor();
  const copy = page.url().split("/").at(-1);
  assert.equal(await sh(copy, "cat /srv/*"), "<b>new</b>");
  await api("DELETE", `sandboxes/${copy}`);
  await go("lineage");
  await press("Delete saved");
  await confirm("Delete");
  await see("No forks or snapshots yet");
});

const startBuild = (name, text) => api("POST", "builds", { name, dockerfile: { content: btoa(text) } });

await step("a build's log, and why it failed", async () => {
  const failing = await startBuild(
    "bad",
    "FROM base\nRUN echo '<b>'$((6 * 7)); sleep 1; echo late-$((6 * 7)); exit 3\n",
  );
  await go("templates");
  await press(failing.id, "link");
  await see(/<b>42\s+late-42/, page.getByLabel("Log"));
  await see("On line 2");
  await see("late-42", page.locator(".failure pre"));
  await shoot("build");
  await assertFits();

  const endless = await startBuild("slow", "FROM base\nRUN echo waiting-$((6 * 7)); sleep 999\n");
  await go(`templates/${endless.id}`);
  await see("waiting-42");
  await press("Cancel the build");
  await see("cancelled", page.locator(".bar"));
});

await step("a template is deleted", async () => {
  const made = await startBuild("tiny", "FROM base\nENV A=1\n");
  await go(`templates/${made.id}`);
  await see("succeeded");
  await go("sandboxes");
  await press("New sandbox");
  await fill("Name", "made-here");
  await dialog.getByRole("combobox").selectOption("tiny");
  await fill("May reach", " a.test\r\n\r\nb.test ");
  await confirm("Create");
  await see("tiny", fact("Template"));
  assert.deepEqual((await api("GET", "sandboxes/made-here")).egress.allow, ["a.test", "b.test"]);
  await api("DELETE", "sandboxes/made-here");
  await go("templates");
  await see("Builds");
  assert.deepEqual(await page.locator('[data-head="Template"]').allTextContents(), ["tiny", "slow", "bad"]);
  await assertFits();
  await page.getByRole("button", { name: "Delete tiny" }).click();
  await confirm("Delete");
  assert.deepEqual(
    (await api("GET", "templates")).templates.map((t) => t.name),
    ["base"],
  );
});

await step("volumes", async () => {
  await press("Volumes", "link");
  await press("New volume");
  await fill("Name", "data");
  await fill("Size", "64");
  await confirm("Create");
  await press("Grow data");
  await fill("Size", "128");
  await confirm("Grow");
  await see("128 MiB");
  await assertFits();
  await press("data", "link");
  await upload(["set.csv", "1,2"]);
  await press("set.csv", "link");
  await see("1,2");
  const writer = await api("POST", "sandboxes", { volumes: [{ volume: "data", path: "/data" }] });
  await sh(writer.id, "head -c 20M /dev/urandom >/data/more");
  await press("Volumes", "link");
  await press("Commit data");
  await see(/^[2-9]\d(\.\d)? MiB$/, page.locator('[data-head="Stored"]'));
  await api("DELETE", `sandboxes/${writer.id}`);
  await press("Delete data");
  await confirm("Delete");
  await see("No volumes yet");
});

await step("secrets", async () => {
  await press("Secrets", "link");
  await see("api.test", row("KEPT"));
  await press("New secret");
  await fill("Name", "KEPT");
  await fill("Value", "typed-in-the-console");
  await fill("Sent to", "other.test");
  await press("Save", "button", dialog);
  await see("already", dialog);
  await fill("Name", "NEW");
  await confirm("Save");
  await see("other.test", row("NEW"));
  assert.doesNotMatch(await page.content(), new RegExp(`typed-in-the-console|${secretValue}`));
  await assertFits();
  await press("Delete NEW");
  await confirm("Delete");
  await lose("other.test");
});
await close();
