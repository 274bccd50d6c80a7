// Runs a test's JavaScript against a built module. Arguments: its index.mjs, and for WebGPU the
// `webgpu` package's index.js. On stdin is JSON of `code`, an async function's body, and `given`.
// Typed arrays travel in both directions as { kind, base64 }, and the result goes to stdout.
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const [index, dawn] = process.argv.slice(2).map((path) => pathToFileURL(path));
const module = await import(index);
if (dawn) {
  const gpu = (await import(dawn)).create([]);
  Object.defineProperty(globalThis, "navigator", { value: { gpu } });
}

const decoded = (_, x) =>
  x?.base64 === undefined ? x : new globalThis[x.kind](new Uint8Array(Buffer.from(x.base64, "base64")).buffer);
const encoded = (_, x) =>
  ArrayBuffer.isView(x)
    ? { kind: x.constructor.name, base64: Buffer.from(x.buffer, x.byteOffset, x.byteLength).toString("base64") }
    : x;

/** The rule and message with which a promise is refused. */
const refusal = (promise) =>
  promise.then(
    () => "not refused",
    (error) => (error instanceof module.Refusal ? `${error.rule}: ${error.message}` : error.stack),
  );

const { code, given } = JSON.parse(readFileSync(0, "utf8"), decoded);
const AsyncFunction = (async () => {}).constructor;
const run = new AsyncFunction("load", "refusal", ...Object.keys(given), code);
const result = await run(module.load, refusal, ...Object.values(given));
process.stdout.write(JSON.stringify(result, encoded), () => process.exit(0)); // a device would keep Node running
