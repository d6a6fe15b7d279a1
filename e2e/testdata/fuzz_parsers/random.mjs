// Seeded choices, which Math.random cannot give.
import { createHash } from "node:crypto";

export function chooser(seed) {
  let count = 0;
  const below = (limit) => createHash("sha256").update(`${seed} ${count++}`).digest().readUInt32LE() % limit;
  const some = (parts, most) => Array.from({ length: below(most + 1) }, () => parts[below(parts.length)]);
  return { below, some };
}
