// The screen of a real desktop.
import assert from "node:assert/strict";
import { args, close, context, go, link, page, press, see, shoot, step } from "./browser.mjs";

const [id] = args;
context.setDefaultTimeout(600_000);
await page.goto(link);
await see("New sandbox");

await step("the screen", async () => {
  await go(`sandboxes/${id}/screen`);
  const size = await page.getByRole("img", { name: "The screen" }).evaluate((canvas) => [canvas.width, canvas.height]);
  assert.deepEqual(size, [1024, 768]);
  await shoot("screen");
  const [viewer] = await Promise.all([context.waitForEvent("page"), press("Use the screen")]);
  await viewer.locator("html.noVNC_connected").waitFor({ state: "attached" });
});
await close();
