// Drives E2B's JavaScript SDK.
import assert from "node:assert/strict";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { CommandExitError, FileNotFoundError, Sandbox, SandboxNotFoundError, Template, TimeoutError } from "e2b";

const sandbox = await Sandbox.create({ envs: { A: "1" }, metadata: { "a b": "c&d" }, network: { allowPublicTraffic: false } });
const sh = async (box, text) => (await box.commands.run(text)).stdout.trim();
assert.equal(await sh(sandbox, "echo $A $USER; printf '\\342\\202'; sleep .2; printf '\\254'"), "1 user\n€");
await assert.rejects(sh(sandbox, "exit 7"), (error) => error instanceof CommandExitError && error.exitCode === 7);
await assert.rejects(sandbox.commands.run("sleep 100", { timeoutMs: 500 }), TimeoutError);

let shown = "";
const terminal = await sandbox.pty.create({ cols: 99, rows: 20, onData: (data) => (shown += Buffer.from(data)) });
await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(shown, /20 99/);

await sandbox.files.write([{ path: "d/a", data: "a" }, { path: "d/b c", data: new Blob([new Uint8Array(3 << 20)]) }]);
assert.deepEqual((await sandbox.files.list("d")).map((e) => [e.path, e.size]), [["/home/user/d/a", 1], ["/home/user/d/b c", 3 << 20]]);
await assert.rejects(sandbox.files.read("missing"), FileNotFoundError);
let notify;
const changed = new Promise((resolve) => (notify = resolve));
const watch = await sandbox.files.watchDir("d", (event) => event.type === "write" && notify(event.name));
const form = new FormData();
form.append("file", new Blob(["signed"]));
assert.equal((await fetch(await sandbox.uploadUrl("d/a"), { method: "POST", body: form })).status, 200);
assert.equal(await changed, "a");
await watch.stop();
assert.match(sandbox.getHost(8000), new RegExp(`^8000-${sandbox.sandboxId}\\.localhost:\\d+$`));
assert.equal((await sandbox.getMetrics())[0].cpuCount, 1);

const [child] = await sandbox.fork({ timeoutMs: 300_000 });
assert.equal(await child.files.read("d/a"), "signed");
assert.equal((await Sandbox.list({ query: { metadata: { "a b": "c&d" } } }).nextItems()).length, 2);
const sleeper = await child.commands.run("sleep 100", { background: true });
await child.kill();
await assert.rejects(sleeper.wait(), TimeoutError);
await assert.rejects(Sandbox.connect(child.sandboxId), SandboxNotFoundError);

await sh(sandbox, "touch /dev/shm/in-memory");
await sandbox.pause({ keepMemory: false });
await sandbox.connect();
assert.equal(await sh(sandbox, "cat d/a; ls /dev/shm"), "signed");
await sandbox.kill();

const context = mkdtempSync(`${tmpdir()}/context-`);
writeFileSync(`${context}/a.txt`, "copied");
await Template.build(Template({ fileContextPath: context }).fromTemplate("base").copy("*.txt", "."), "mine", { memoryMB: 512 });
rmSync(context, { recursive: true });
const built = await Sandbox.create("mine");
assert.equal(await built.files.read("a.txt"), "copied");
await built.kill();
