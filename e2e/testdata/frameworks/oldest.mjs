// The oldest E2B SDK for JavaScript that one of the frameworks accepts.
import assert from "node:assert/strict";
import { NotFoundError, Sandbox, TimeoutError } from "e2b-oldest";

const sandbox = await Sandbox.create({ metadata: { sdk: "the oldest" }, envs: { GIVEN: "given" } });
assert.equal((await sandbox.commands.run("echo $GIVEN $USER")).stdout, "given user\n");
await assert.rejects(sandbox.commands.run("exit 3"), { exitCode: 3 });
await assert.rejects(sandbox.commands.run("sleep 60", { timeoutMs: 2000 }), TimeoutError);
const reader = await sandbox.commands.run("head -n 1", { background: true, stdin: true });
await sandbox.commands.sendStdin(reader.pid, "line\n");
assert.equal((await reader.wait()).stdout, "line\n");

await sandbox.files.write("/dev/shm/folder/kept", "memory");
assert.deepEqual((await sandbox.files.list("/dev/shm/folder")).map((entry) => [entry.name, entry.size]), [["kept", 6]]);
await assert.rejects(sandbox.files.read("missing"), NotFoundError);

await sandbox.pause();
const listed = await Sandbox.list({ query: { metadata: { sdk: "the oldest" } } }).nextItems();
assert.deepEqual(listed.map((info) => [info.sandboxId, info.state]), [[sandbox.sandboxId, "paused"]]);
const resumed = await Sandbox.connect(sandbox.sandboxId);
assert.equal(await resumed.files.read("/dev/shm/folder/kept"), "memory");

await resumed.kill();
assert.equal(await resumed.isRunning(), false);
