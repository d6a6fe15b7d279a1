// ComputeSDK's E2B provider. Its suite for providers is not published, so this calls each method for sandboxes.
import assert from "node:assert/strict";
import { e2b } from "@computesdk/e2b";

const compute = e2b({});
const sandbox = await compute.sandbox.create({ envs: { GIVEN: "given" }, metadata: { by: "computesdk" } });
const listed = async () => (await compute.sandbox.list()).map((found) => found.sandboxId);
assert.deepEqual(await listed(), [sandbox.sandboxId]);
assert.equal((await sandbox.getInfo()).id, sandbox.sandboxId);

const failed = await sandbox.runCommand("echo $GIVEN; echo wrong >&2; exit 3");
assert.deepEqual([failed.stdout, failed.stderr, failed.exitCode], ["given\n", "wrong\n", 3]);
assert.equal((await sandbox.runCommand("printenv OWN PWD", { env: { OWN: "a b" }, cwd: "/tmp" })).stdout, "a b\n/tmp\n");
assert.equal((await sandbox.runCommand("sh -c 'sleep 1; touch /tmp/later'", { background: true })).exitCode, 0);
assert.equal((await sandbox.runCommand("until [ -e /tmp/later ]; do sleep 0.2; done")).exitCode, 0);
assert.ok((await sandbox.getUrl({ port: 8000 })).startsWith(`https://8000-${sandbox.sandboxId}.`));

const files = sandbox.filesystem;
await files.mkdir("/tmp/a/b");
await files.writeFile("/tmp/a/b/note", "héllo");
assert.deepEqual((await files.readdir("/tmp/a/b")).map((entry) => [entry.name, entry.size]), [["note", 6]]);
const again = await compute.sandbox.getById(sandbox.sandboxId);
assert.equal(await again.filesystem.readFile("/tmp/a/b/note"), "héllo");

const snapshot = await compute.snapshot.create(sandbox.sandboxId);
await files.remove("/tmp/a");
assert.equal(await files.exists("/tmp/a"), false);
await assert.rejects(files.readFile("/tmp/a/b/note"));
const copy = await compute.sandbox.create({ snapshotId: snapshot.id });
assert.equal(await copy.filesystem.readFile("/tmp/a/b/note"), "héllo");

await copy.destroy();
await compute.sandbox.destroy(sandbox.sandboxId);
assert.equal(await compute.sandbox.getById(sandbox.sandboxId), null);
assert.deepEqual(await listed(), []);
