// Lets a cell import modules. It is a script that the inspector runs, which has neither form of import.
"use strict";

const path = require("node:path");
const vm = require("node:vm");

// Each call that is looked at costs two parses of the cell.
const maxCalls = 64;
// And each statement one.
const maxStatements = 1024;
const statement = /^[ \t]*import\s+(?:([\w$]+)\s*,?\s*)??(?:\*\s*as\s+([\w$]+)\s*|\{([^{}]*)\}\s*)?(?:from\s*)?("[^"\n]*"|'[^'\n]*')/gm;
const call = /(?<![\w$.])import(?=\s*\()/g;

// load imports as a module in the working directory would.
function load(name, options) {
  const importModuleDynamically = vm.constants.USE_MAIN_CONTEXT_DEFAULT_LOADER;
  const settings = { filename: path.resolve("cell.js"), importModuleDynamically };
  return vm.runInThisContext("(name, options) => import(name, options)", settings)(name, options);
}

function parses(code) {
  try {
    return Boolean(new vm.Script(`async () => {${code}\n}`));
  } catch {
    return false;
  }
}

function asDeclaration(_, first, all, named, source) {
  const loaded = `await __kernel.load(${source})`;
  const targets = [first && `{ default: ${first} }`, all, named && `{${named.replace(/\s+as\s+/g, ": ")}}`].filter(Boolean);
  const code = targets.length ? "const " + targets.map((target) => `${target} = ${loaded}`).join(", ") : `void (${loaded})`;
  // Or a next line that starts with a bracket would go on with it.
  return `${code};`;
}

// rewriteStatements leaves those in a string or a comment, where the cell parses with them as they are.
function rewriteStatements(code) {
  const found = [...code.matchAll(statement)];
  if (found.length > maxStatements) {
    throw new RangeError(`a cell that imports may have ${maxStatements} lines that start with "import", and this has more`);
  }
  const rewrite = (isKept) => {
    let index = 0;
    return code.replace(statement, (...match) => (isKept(index++) ? match[0] : asDeclaration(...match)));
  };
  const isText = found.map((_, tried) => parses(rewrite((index) => index === tried)));
  return rewrite((index) => isText[index]);
}

// rewriteImports takes statements and calls only outside strings and comments.
function rewriteImports(code) {
  if (!code.includes("import")) {
    return code;
  }
  const script = parses(code) ? code : rewriteStatements(code);
  let calls = 0;
  return script.replace(call, (word, at) => {
    const parsesWith = (text) => parses(script.slice(0, at) + text + script.slice(at + word.length));
    // Only a string or a comment can hold an "@".
    return ++calls <= maxCalls && !parsesWith("@") && parsesWith("__kernel.load") ? "__kernel.load" : word;
  });
}

module.exports = { load, rewriteImports };
