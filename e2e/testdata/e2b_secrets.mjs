// Drives the Secret class of E2B's JavaScript SDK. The secret "2nd" exists.
import assert from "node:assert/strict";
import { Secret } from "e2b";

const made = await Secret.create("from-js", "a-long-value", { metadata: { a: "b" } });
assert.deepEqual([made.version, made.metadata, Secret.fill(made.name)], [1, { a: "b" }, "${e2b.secrets.from-js}"]);
assert.equal((await Secret.update(made.secretId, "another-value")).version, 2);
assert.deepEqual((await Secret.list().nextItems()).map((secret) => secret.name), ["2nd", "from-js"]);
assert.deepEqual([await Secret.destroy("from-js"), await Secret.exists("from-js")], [true, false]);
