// Drives the volumes of E2B's JavaScript SDK.
import assert from "node:assert/strict";
import { Sandbox, Volume } from "e2b";

const volume = await Volume.create("js");
assert.equal((await volume.writeFile("/d/a", new Blob([new Uint8Array(3 << 20)]))).size, 3 << 20);
assert.deepEqual((await volume.list("/d")).map((entry) => [entry.path, entry.type]), [["/d/a", "file"]]);

const sandbox = await Sandbox.create({ volumeMounts: { "/mnt/data": volume } });
await sandbox.commands.run("wc -c </mnt/data/d/a >/mnt/data/count");
await assert.rejects(Sandbox.create({ volumeMounts: { "/mnt/data": "js" } }), /one writer at a time/);
await sandbox.kill();

assert.equal(await (await Volume.connect(volume.volumeId)).readFile("/count"), `${3 << 20}\n`);
assert.equal(await Volume.destroy(volume.volumeId), true);
