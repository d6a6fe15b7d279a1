// Runs cells of JavaScript in one global scope, as a browser's console does, and reports to server.py.
"use strict";

const inspector = require("node:inspector");
const { createRequire } = require("node:module");
const net = require("node:net");
const path = require("node:path");
const readline = require("node:readline");
const util = require("node:util");
const vm = require("node:vm");
const { load, rewriteImports } = require("./imports.cjs");

const channel = new net.Socket({ fd: Number(process.argv.pop()) });
const session = new inspector.Session();
const callInterruptibly = new vm.Script("call()");
const caller = vm.createContext();
// Cells and the inspector reach these as __kernel.
const own = { received: undefined, load };
let interrupt = () => {};

function emit(event) {
  channel.write(JSON.stringify(event) + "\n");
}

function display(value, main = false) {
  const result = { type: "result", is_main_result: main, text: typeof value === "string" ? value : util.inspect(value) };
  if (Array.isArray(value) || (value && Object.getPrototypeOf(value) === Object.prototype)) {
    try {
      result.json = JSON.parse(JSON.stringify(value));
    } catch {
      // A cycle or a BigInt has only its text.
    }
  }
  emit(result);
}

// valueOf gives the value that the inspector describes.
function valueOf({ objectId, value, unserializableValue }) {
  session.post("Runtime.evaluate", { expression: "__kernel", objectGroup: "cell" }, (_, { result }) => {
    session.post("Runtime.callFunctionOn", {
      objectId: result.objectId,
      functionDeclaration: "function (value) { this.received = value; }",
      arguments: [{ objectId, value, unserializableValue }],
    });
  });
  return own.received;
}

// evaluate has the inspector run the code, since only its replMode allows both await and a second `let` of one name.
function evaluate(code, count) {
  return new Promise((resolve, reject) => {
    interrupt = () => reject(Object.assign(new Error("the cell was interrupted"), { name: "Interrupted" }));
    const request = { expression: `${code}\n//# sourceURL=cell-${count}`, replMode: true, awaitPromise: true, objectGroup: "cell" };
    caller.call = () => session.post("Runtime.evaluate", request, (error, answer) => (error ? reject(error) : resolve(answer)));
    callInterruptibly.runInContext(caller, { breakOnSigint: true });
  });
}

async function run(code, count) {
  const answer = await evaluate(rewriteImports(code), count);
  if (answer.exceptionDetails) {
    throw valueOf(answer.exceptionDetails.exception);
  }
  const value = valueOf(answer.result);
  // The promise of a call that was not awaited stands for its outcome.
  const outcome = util.types.isPromise(value) ? await Promise.race([value, new Promise((resolve) => (interrupt = resolve))]) : value;
  if (outcome !== undefined) {
    display(outcome, true);
  }
}

function report(error) {
  if (!util.types.isNativeError(error) && !(error instanceof Error)) {
    return emit({ type: "error", name: "Error", value: typeof error === "string" ? error : util.inspect(error), traceback: "" });
  }
  const lines = String(error.stack).split("\n");
  const firstOwn = lines.findIndex((line) => line.includes("node:inspector") || line.includes(__filename));
  const traceback = (firstOwn < 0 ? lines : lines.slice(0, firstOwn)).join("\n");
  emit({ type: "error", name: String(error.name), value: String(error.message), traceback });
}

async function execute({ code, count, env, variables }) {
  Object.assign(process.env, variables);
  const before = Object.keys(env).map((name) => [name, process.env[name]]);
  Object.assign(process.env, env);
  await run(code, count).catch(report);
  session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  own.received = undefined;
  for (const [name, value] of before) {
    delete process.env[name];
    if (value !== undefined) {
      process.env[name] = value;
    }
  }
}

async function main() {
  session.connect();
  Object.defineProperty(globalThis, "__kernel", { value: own });
  Object.assign(globalThis, { display: (value) => display(value), require: createRequire(path.resolve("cell.js")) });
  // What a cell has left running must not end the context.
  process.on("uncaughtException", (error) => console.error(error));
  // Node warns of the loader that imports.cjs uses, which is nothing that a cell could act on.
  const warn = process.emitWarning;
  process.emitWarning = (warning, ...rest) => String(warning).includes("USE_MAIN_CONTEXT") || warn(warning, ...rest);
  process.on("SIGINT", () => interrupt());
  channel.write("\n");
  for await (const line of readline.createInterface({ input: channel })) {
    await execute(JSON.parse(line));
    channel.write("\n");
  }
  process.exit();
}

main();
