// Several workers, and 10,000 sandboxes.
import assert from "node:assert/strict";
import { assertFits, close, fill, link, page, press, see, shoot, step } from "./browser.mjs";

await page.goto(link);

await step("finding one sandbox", async () => {
  await see("agent-10000.dev");
  await press("Older", "link");
  await see("agent-9900.dev");
  const wanted = { "T-17.d": "agent-17.dev", "job=run-4242%": "agent-4242.dev", xxxxxxxxxxxxxxxxxxx3: "agent-3.dev" };
  for (const [typed, name] of Object.entries(wanted)) {
    await fill("Find a sandbox", typed);
    await see(name);
    assert.equal(await page.locator("tbody tr").count(), 1);
  }
  await page.reload();
  await see("agent-3.dev");
  // These mean nothing special.
  await fill("Find a sandbox", "%_'");
  await see("No sandbox matches");
});

await step("workers", async () => {
  await press("Fleet", "link");
  const stateOf = (name) => page.locator(`tr[data-key="${name}"] [data-head="State"]`);
  await see("lost", stateOf("lost"));
  await stateOf("draining")
    .filter({ hasText: /^ready\s+draining$/ })
    .waitFor();
  await stateOf("a")
    .filter({ hasText: /^ready\s*$/ })
    .waitFor();
  await shoot("fleet");
  await assertFits();
});
await close();
