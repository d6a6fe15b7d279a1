// The code interpreter's rewriting of imports breaks no cell, and changes no text that only looks like one.
import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { Script } from "node:vm";
import { chooser } from "./random.mjs";

const { rewriteImports } = createRequire(import.meta.url)(process.argv[3]);

const lookalikes = [
  "'import(\"a\")';", "`\nimport a from 'a'\n`;", "// import('a')\n", "/*\nimport 'a'\n*/", "/import(a)/;",
  "a.import('a');", "reimport('a');", "\n",
];
const imports = [
  "await import('a');", "`${await import('a')}`;", "\nimport 'a';", "\nimport A from 'a';", '\nimport * as A from "a";',
  "\nimport { a as A } from 'a';", "\nimport A, {\n  b as Ab,\n} from 'a';",
];
const scraps = ["import", " ", "\n", "(", ")", "{", "}", "'", '"', "`", "*", "as", "from", ",", "a", "/", "\\", "@"];

function parses(code) {
  try {
    return Boolean(new Script(`async () => {${code}\n}`));
  } catch {
    return false;
  }
}

assert.match(rewriteImports("import a from 'a'\n[1].map(a)"), /;\n\[1\]/);

for (let seed = 0; seed < Number(process.argv[2]); seed++) {
  const { some } = chooser(seed);
  const plain = some(lookalikes, 6).join("");
  assert.equal(rewriteImports(plain), plain, `seed ${seed}`);

  const parts = some([...lookalikes, ...imports], 6).map((part, i) => part.replaceAll("A", `name${i}`));
  const rewritten = rewriteImports(parts.join(""));
  assert.ok(parses(rewritten), `seed ${seed}: ${rewritten}`);
  for (const part of parts) {
    assert.equal(rewritten.includes(part), lookalikes.includes(part), `seed ${seed}: ${part} in ${rewritten}`);
  }

  const noise = some(scraps, 12).join("");
  assert.ok(parses(rewriteImports(noise)) || !parses(noise), `seed ${seed}: ${noise}`);
}
