// The scenarios of sdks_test.go. Its arguments are a scenario, a sandbox and an empty folder.
import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { readFileSync, readdirSync, writeFileSync } from "node:fs";

import { AirlockError, Client, Sandbox, Volume } from "airlock-sdk";

const [scenario, sandbox, folder] = process.argv.slice(2);
const noise = createHash("shake128", { outputLength: 1_000_000 }).digest();

async function failure(promise) {
  try {
    await promise;
  } catch (error) {
    if (error instanceof AirlockError) return error;
    throw error;
  }
  throw new Error("it did not fail");
}

async function all(items) {
  const list = [];
  for await (const item of items) list.push(item);
  return list;
}

async function until(running, ending) {
  let text = "";
  for await (const output of running.output()) {
    text += output.text;
    if (text.includes(ending)) return text;
  }
  throw new Error(`it ended after ${text}`);
}

const namesOf = async (items) => (await all(items)).map((item) => item.name);

const scenarios = {
  async commands(box) {
    const failed = await box.run("echo out; echo err >&2; exit 3");
    const late = await box.run("sleep 99", { timeoutMs: 100 });
    const long = await box.run("printf aaaaaaaaaa", { maxOutputBytes: 5 });
    return [
      failed.exitCode,
      failed.stdout,
      failed.stderr,
      (await box.run(["echo", "a b; $x"])).stdout,
      (await box.run("echo $A $PWD", { env: { A: "1" }, cwd: "/tmp" })).stdout,
      (await box.run("tr a-z A-Z", { stdin: "fed" })).stdout,
      (await box.run("true", { stdin: Buffer.alloc(50e6) })).exitCode,
      [late.exitCode, late.timedOut],
      [long.stdout, long.truncated],
      (await failure(box.run("echo why >&2; exit 2").then((result) => result.check()))).message,
    ];
  },

  async streaming(box) {
    let text = "";
    // The command gets on only if its first output is heard while it runs. That ends inside a character.
    const onStdout = async (piece) => {
      text += piece;
      await box.files.write("/tmp/heard", "");
    };
    const script = String.raw`printf 'first\n\342'; until [ -e /tmp/heard ]; do sleep .05; done
      printf '\202\254\342\200\250\342'; printf '\377\0\n' >&2`;
    const result = await box.run(script, { onStdout });
    return [text, [...result.stderrBytes]];
  },

  async processes(box) {
    const cat = await box.start("cat", { openStdin: true });
    await cat.write("one\n");
    const first = await until(cat, "\n");
    await cat.write("two\n", { close: true });
    const sleeper = await box.process((await box.start(["sleep", "99"])).id);
    await sleeper.kill("TERM");
    const rest = await cat.wait();
    return [first, rest.stdout, (await sleeper.wait()).exitCode, rest.exitCode];
  },

  async terminal(box) {
    const shell = await box.terminal({ command: "stty -echo; stty size; read _; stty size; exit 7" });
    const before = await until(shell, "\n");
    await shell.resize(132, 50);
    await shell.write("\n");
    const result = await shell.wait();
    return [before.trim(), result.stdout.trim(), result.exitCode];
  },

  async files(box) {
    const name = "/tmp/d/a &?#%+.txt";
    const info = await box.files.write(name, "\ufeffé\r\n", { mode: 0o600 });
    await box.files.write("/tmp/d/c", new Uint8Array([0, 255]));
    await box.files.move("/tmp/d/c", "/tmp/d/b");
    await box.files.writeArchive("/tmp/e", box.files.readArchive("/tmp/d"));
    const saw = [
      await box.files.readText(name),
      [...(await box.files.read("/tmp/d/b"))],
      [info.size, info.mode, info.type],
      await namesOf(box.files.list("/tmp/d")),
    ];
    const part = Buffer.concat(await all(box.files.stream(name, { offset: 3, length: 2 })));
    const there = await box.files.exists(name);
    await box.files.remove("/tmp/d", { recursive: true });
    saw.push([there, await box.files.exists(name)], part.toString());
    saw.push((await box.run("find /tmp/e -name '*.txt' -exec cat {} +")).stdout);
    const events = [];
    for await (const event of box.files.watch("/tmp/e")) {
      if (events.push(event.type) === 2) break;
      await box.files.mkdir("/tmp/e/many");
    }
    (await box.run("cd /tmp/e/many; touch $(seq 1500)")).check();
    return [...saw, events, new Set(await namesOf(box.files.list("/tmp/e/many"))).size];
  },

  async ports(box) {
    await box.files.write("/srv/index.html", "served");
    const server = await box.start("python3 -u -m http.server -b 127.0.0.1 8000", { cwd: "/srv" });
    await until(server, "Serving");
    const page = execFileSync("curl", ["-sSL", "-b", "", await box.previewUrl(8000)]).toString();
    await server.kill();
    return [page];
  },

  async rules(box) {
    const result = await box.run("curl -s http://sdk.test/");
    // Suggestions come from the log, which is written a moment later.
    for await (const entry of box.egress.log({ follow: true })) {
      if (entry.host === "sdk.test") break;
    }
    const suggested = await box.egress.suggest();
    await box.egress.allow("sdk.test");
    const policy = await box.egress.deny("bad.test");
    return [
      result.refused.map((refusal) => refusal.host),
      suggested.length,
      policy.allow,
      policy.deny,
      (await box.egress.remove("sdk.test")).allow,
      (await all(box.egress.log())).at(-1).verdict,
    ];
  },

  async errors(box) {
    const stranger = new Client({ apiKey: "wrong" });
    const lost = new Client({ url: "http://127.0.0.1:1", retryForMs: 100 });
    const cases = [
      [await failure(Sandbox.create({ template: "nothing" })), "choose from: base"],
      [await failure(box.files.read("/nothing")), "/nothing"],
      [await failure(box.egress.allow("a b c d")), "a b c d"],
      [await failure(Sandbox.get("..")), "want an id"],
      [await failure(Sandbox.get(box.id, { client: stranger })), "key"],
      [await failure(Sandbox.create({ client: lost })), "AIRLOCK_URL"],
      [await failure(box.files.read("/bin/bash", { maxBytes: 10 })), "maxBytes"],
      [await failure(box.files.write("/tmp", Buffer.alloc(50e6))), "/tmp"],
    ];
    return cases.map(([error, advice]) => [error.name, error.reason, error.outcomeUnknown, error.message.includes(advice)]);
  },

  async interruptions(box) {
    await failure(box.run("echo abandoned; sleep 99", { onStdout: () => Promise.reject(new AirlockError("enough")) }));
    const listed = (await box.client.api.listProcesses({ sandbox_id: box.id })).processes;
    const abandoned = await box.process(listed.find((each) => JSON.stringify(each).includes("abandoned")).id);
    const killed = await abandoned.wait();
    const script = "echo; until [ -e /tmp/awake ]; do sleep .05; done; exit 5";
    const error = await failure(box.run(script, { timeoutMs: 60_000, onStdout: () => box.suspend() }));
    await box.files.write("/tmp/awake", "");
    return [killed.exitCode, error.reason, error.outcomeUnknown, (await (await box.process(error.processId)).wait()).exitCode];
  },

  async branches() {
    const labels = { tree: "a b" };
    const count = async () => (await all(Sandbox.list(labels))).length;
    const word = (box) => box.files.readText("/dev/shm/word");
    const box = await Sandbox.create({ labels });
    const saw = [await count()];
    await box.files.write("/dev/shm/word", "before");
    const saved = await box.snapshot();
    const children = await box.fork(2);
    await box.files.write("/dev/shm/word", "after");
    saw.push(await count(), await Promise.all(children.map(word)));
    await Promise.all(children.map((child) => child.delete()));
    await box.suspend();
    await box.resume();
    saw.push(await word(box));
    await box.rollback(saved);
    saw.push(await word(box));
    await box[Symbol.asyncDispose]();
    return [...saw, await count()];
  },

  async volumes() {
    const volume = await Volume.create("kept", { sizeMib: 64 });
    const saw = [await namesOf(Volume.list())];
    const box = await Sandbox.create({ volumes: ["kept:/data"] });
    await box.run("echo 42 >/data/answer");
    saw.push((await failure(volume.delete())).reason);
    await box.delete();
    saw.push(await (await Volume.get("kept")).files.readText("/answer"));
    await volume.delete();
    return [...saw, await namesOf(Volume.list())];
  },

  async output(box) {
    const lines = Array.from({ length: 50_000 }, (_, n) => `${n + 1}\n`).join("");
    const result = await box.run("echo once >>/tmp/runs; seq 50000; seq 50000 >&2");
    const background = await (await box.start("seq 50000")).wait();
    const whole = result.stdout === lines && result.stderr === lines;
    return [whole, result.truncated, await box.files.readText("/tmp/runs"), background.stdout === lines];
  },

  async input(box) {
    const result = await box.run("md5sum", { stdin: noise });
    return [result.stdout.split(" ")[0] === createHash("md5").update(noise).digest("hex")];
  },

  async transfers(box) {
    const copy = `${folder}/copy`;
    writeFileSync(copy, noise);
    await box.files.upload(copy, "/tmp/uploaded");
    await box.files.write("/tmp/written", noise);
    writeFileSync(copy, "old");
    await box.files.download("/tmp/uploaded", copy);
    await failure(box.files.download("/nothing", copy));
    return [noise.equals(readFileSync(copy)), noise.equals(await box.files.read("/tmp/written")), readdirSync(folder)];
  },
};

console.log(JSON.stringify(await scenarios[scenario](await Sandbox.get(sandbox))));
