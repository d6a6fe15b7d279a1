// However a stream is split, and wherever it is cut, the events are those that arrived whole.
import assert from "node:assert/strict";
import { parseEvents } from "./node_modules/airlock-sdk/dist/wire.js";
import { chooser } from "./random.mjs";

const parts = ["a", "€", "😀", "\u2028", "\u0085", "\ufeff", "\n", "\r", '"', "data: ", "event: error", "\0"];

for (let seed = 0; seed < Number(process.argv[2]); seed++) {
  const { below, some } = chooser(seed);
  const events = some([0], 6).map(() => ({ text: some(parts, 8).join("") }));
  let stream = Buffer.alloc(0);
  const ends = events.map((event) => {
    const text = `${some([": ping\n\n"], 1)}event: stdout\nid: 1-2\ndata: ${JSON.stringify(event)}\n\n`;
    stream = Buffer.concat([stream, Buffer.from(text)]);
    return stream.length - 1;
  });
  stream = Buffer.concat([stream, Buffer.from('event: error\ndata: {"code": 14, "message": "cut", "details": []}\n')]);
  const length = below(2) ? stream.length : below(stream.length);
  async function* pieces() {
    for (let at = 0, next; at < length; at = next) {
      next = Math.min(length, at + 1 + below(40));
      yield stream.subarray(at, next);
    }
  }
  const got = [];
  try {
    for await (const event of parseEvents(pieces())) got.push(event);
  } catch (error) {
    got.push(error.message);
  }
  const want = [...events.filter((_, i) => ends[i] <= length), ...(length === stream.length ? ["cut"] : [])];
  assert.deepEqual(got, want, `seed ${seed}`);
}
