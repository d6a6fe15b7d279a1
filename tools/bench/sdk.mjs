// Times the TypeScript SDK for sdks.go: each line of input names a call, and is answered with its milliseconds.
import { createInterface } from "node:readline";

import { Sandbox } from "airlock-sdk";

const box = await Sandbox.get(process.argv[2]);
const calls = {
  command: async () => (await box.run(["true"])).check(),
  upload: (path) => box.files.upload(path, "/bench"),
  download: (path) => box.files.download("/bench", path),
};
for await (const line of createInterface({ input: process.stdin })) {
  const [call, path] = line.split(" ");
  const start = performance.now();
  await calls[call](path);
  console.log(performance.now() - start);
}
