// Drives E2B's code interpreter for JavaScript.
import assert from "node:assert/strict";
import { Sandbox } from "@e2b/code-interpreter";

const sandbox = await Sandbox.create();
await sandbox.runCode("x = 6");
const done = await sandbox.runCode("print('out'); x * 7");
assert.deepEqual([done.text, done.logs.stdout.join("")], ["42", "out\n"]);
assert.equal((await sandbox.runCode("missing")).error.name, "NameError");
assert.deepEqual((await sandbox.runCode("echo $((6 * 7))", { language: "bash" })).logs.stdout, ["42\n"]);
await sandbox.runCode("const x = await 7", { language: "javascript" });
assert.equal((await sandbox.runCode("x * 6", { language: "javascript" })).text, "42");
// With no token, its port runs no one's code.
const headers = { "E2b-Sandbox-Id": sandbox.sandboxId, "E2b-Sandbox-Port": "49999" };
assert.equal((await fetch(`${process.env.E2B_SANDBOX_URL}/health`, { headers })).status, 403);
await sandbox.kill();
