// A desktop's screen: a picture of it here, and the screen itself in a tab of its own.

import { post } from "../lib/api.js";
import { button, empty, h } from "../lib/ui.js";
import { openPreview } from "./ports.js";

const desktopPort = 49999;
const mostPixels = 8192;
const commandNotFound = 127;

/** @type {import("../lib/ui.js").Tab} */
export async function screen(place, { server }, id) {
  const picture = h("div");
  const taken = h("span.grow.dim");
  // It is not live, since asking would keep the sandbox awake.
  async function load() {
    const shot = await post(`sandboxes/${id}/exec`, {
      argv: ["scrot", "--pointer", "-"],
      binary_output: true,
      max_output_bytes: 4 << 20,
      timeout: "60s",
    });
    if (shot.exit_code === commandNotFound) {
      place.replaceChildren(
        empty("This sandbox has no screen", "Those of the template desktop do:", "airlock template install desktop"),
      );
      return;
    }
    if (shot.truncated) throw new Error("The picture is over 4 MiB.");
    if (shot.exit_code !== 0) throw new Error(`No picture was taken: ${atob(shot.stderr_bytes).slice(0, 500)}`);
    picture.replaceChildren(await draw(shot.stdout_bytes));
    taken.textContent = `As at ${new Date().toLocaleTimeString([], { hour12: false })}`;
  }
  const control = button("Use the screen", () => openPreview(server, id, desktopPort), { kind: "primary" });
  place.append(h("div.bar", {}, taken, button("Refresh", load), control), picture);
  await load();
}

/** A canvas holds only pixels, whatever the guest sent. @param {string} base64 */
async function draw(base64) {
  const data = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  // A small file can stand for gigabytes of pixels. A PNG gives its width and height at a fixed place.
  const header = new DataView(data.buffer);
  const isPNG = base64.startsWith("iVBORw0KGgoAAAANSUhEU") && data.length > 24;
  if (!isPNG || Math.max(header.getUint32(16), header.getUint32(20)) > mostPixels) {
    throw new Error(`The sandbox gave no PNG of up to ${mostPixels} pixels a side.`);
  }
  const bitmap = await createImageBitmap(new Blob([data], { type: "image/png" }));
  const properties = { width: bitmap.width, height: bitmap.height, role: "img", ariaLabel: "The screen" };
  const canvas = /** @type {HTMLCanvasElement} */ (h("canvas.card", properties));
  canvas.getContext("bitmaprenderer")?.transferFromImageBitmap(bitmap);
  return canvas;
}
