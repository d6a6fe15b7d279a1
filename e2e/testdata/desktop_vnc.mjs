// Opens a desktop's preview as a person would, and prints the size of the screen that it shows.
import { chromium } from "playwright-core";

const [executablePath, link] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath });
const page = await browser.newPage();
page.setDefaultTimeout(600_000);
await page.goto(link);
await page.locator("html.noVNC_connected").waitFor({ state: "attached" });
console.log(await page.locator("#noVNC_container canvas").evaluate((canvas) => `${canvas.width}x${canvas.height}`));
await browser.close();
