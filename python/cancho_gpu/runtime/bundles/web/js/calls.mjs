// ---- Loading, and running a plan, on either device ----

/** A call or a load that was refused. `rule` is as in `cancho-gpu explain`. */
export class Refusal extends Error {
  name = "Refusal";

  constructor(rule, message) {
    super(message);
    this.rule = rule;
  }
}

/** An exception that a vectorized function raised. `name` is that of its class in Python. */
export class KernelError extends Error {
  constructor(name, message, place, element) {
    super(message);
    Object.assign(this, { name, place, element });
  }
}

/** Loads the module, and gives an async function for each of its plans. */
export async function load(options = {}) {
  refuseUnknown(options, ["bytes", "device"], "`load` has no option");
  const backEnd = await openBackEnd(options);
  const own = MANIFEST.buffers.map(({ bytes, start }) => {
    const buffer = backEnd.allocate(bytes, "the module's own arrays");
    if (start !== null) backEnd.write(buffer, backEnd.weights.subarray(start, start + bytes));
    return buffer;
  });
  backEnd.weights = null;

  let previous = Promise.resolve(); // calls share memory, so they take turns
  const entries = MANIFEST.plans.map((plan) => {
    const call = (tensors = {}, values = {}) => {
      const result = previous.then(() => backEnd.scoped(() => run(backEnd, own, plan, tensors, values)));
      previous = result.catch(() => {});
      return result;
    };
    return [plan.name, call];
  });
  return Object.fromEntries(entries);
}

async function run(backEnd, own, plan, tensors, values) {
  const { arrays, words } = checkedCall(plan, tensors, values);
  const buffers = arrays.map(({ tensor, shape }) => {
    const bytes = count(shape) * arrayType(tensor.dtype).BYTES_PER_ELEMENT;
    return backEnd.allocate(bytes, `\`${tensor.name}\`, which is ${tensor.dtype}${listed(shape)}`);
  });
  for (const { what, sizes } of plan.temporaries) {
    buffers.push(backEnd.allocate(Math.max(0, ...sizes.map((bytes) => evaluate(bytes, words))), what));
  }
  const bufferOf = (operand) => (operand.own === undefined ? buffers[operand.at] : own[operand.own]);
  const steps = prepared(backEnd, plan.steps, words, bufferOf);
  arrays.forEach(({ data }, at) => data && backEnd.write(buffers[at], bytesOf(data)));
  await replay(backEnd, steps);
  if (plan.record) await throwIfRaised(backEnd, plan.raises, bufferOf(plan.record), words);

  const written = arrays.flatMap(({ tensor, shape, data }, at) => {
    if (tensor.mode === "in") return [];
    return { name: tensor.name, shape, data: data ?? new (arrayType(tensor.dtype))(count(shape)), at };
  });
  await backEnd.read(written.map(({ data, at }) => [buffers[at], bytesOf(data)]));
  return Object.fromEntries(written.map(({ name, data, shape }) => [name, { data, shape }]));
}

/** Checks all that each kernel's proofs assumed, before any of them runs. */
function prepared(backEnd, steps, parameters, bufferOf) {
  return steps.flatMap((step) => {
    if (step.body) {
      const body = prepared(backEnd, step.body, parameters, bufferOf);
      return step.flag ? { ...step, body, flag: bufferOf(step.flag) } : { body, turns: evaluate(step.turns, parameters) };
    }
    const kernel = MANIFEST.kernels[step.kernel];
    const words = step.values.map((formula) => evaluate(formula, parameters));
    if (words.some((word) => word !== (word | 0))) {
      throw new Refusal("require", `a run-time size of ${kernel.name} is too large`);
    }
    requireAll(kernel.preconditions, words, `for ${kernel.name}`);
    const buffers = step.operands.map(bufferOf);
    const sizes = kernel.arguments.map(({ name, bytes }, at) => {
      const needed = evaluate(bytes, words);
      if (needed >= 0 && needed <= buffers[at].bytes) return needed;
      const has = `and its buffer has ${buffers[at].bytes}`;
      throw new Refusal("shape", `\`${name}\` of ${kernel.name} needs ${needed} bytes, ${has}`);
    });
    const instances = count(kernel.grid.map((extent) => Math.max(0, evaluate(extent, words))));
    return instances ? { launch: backEnd.prepare(kernel, { buffers, sizes, words, instances }) } : [];
  });
}

async function replay(backEnd, steps) {
  for (const { launch, body, turns, flag, repeats } of steps) {
    if (launch) {
      launch();
    } else if (flag) {
      while (await isSet(backEnd, flag)) {
        await replay(backEnd, body);
        if (!repeats) break;
      }
    } else {
      for (let turn = 0; turn < turns; ++turn) await replay(backEnd, body);
    }
  }
}

async function isSet(backEnd, flag) {
  const byte = new Uint8Array(1);
  await backEnd.read([[flag, byte]]);
  return byte[0] !== 0;
}

async function throwIfRaised(backEnd, raises, buffer, words) {
  const record = new BigInt64Array(buffer.bytes / 8);
  await backEnd.read([[buffer, bytesOf(record)]]);
  let [tag, number, position] = [...record].map(Number);
  if (!tag) return;
  const { name, message, place, axes } = raises.find((site) => site.tag === tag && site.number === number);
  const numberAt = ([at, dtype]) => new (arrayType(dtype))(record.buffer, 8 * (3 + at), 1)[0];
  const text = message.map((part) => (typeof part === "string" ? part : numberAt(part))).join("");
  const element = [];
  for (const [axis, formula] of [...axes].reverse()) {
    const length = evaluate(formula, words);
    element.unshift([axis, position % length]);
    position = Math.floor(position / length);
  }
  throw new KernelError(name, text, place, Object.fromEntries(element));
}

// ---- Formulas, which are in postfix order ----

const floorDiv = (a, b) => a / b - (a % b !== 0n && a < 0n !== b < 0n ? 1n : 0n);
const OPERATIONS = {
  add: (a, b) => a + b,
  mul: (a, b) => a * b,
  div: (a, b) => (b ? floorDiv(a, b) : 0n),
  mod: (a, b) => (b ? a - floorDiv(a, b) * b : 0n),
  min: (a, b) => (a < b ? a : b),
  max: (a, b) => (a > b ? a : b),
};

/** A formula's value, or undefined if it needs a word that is not yet known. */
function evaluate(formula, words) {
  const stack = [];
  for (const token of formula.split(" ")) {
    if (token === "word") {
      const word = words[stack.pop()];
      if (word === undefined) return undefined;
      stack.push(BigInt(word));
    } else {
      stack.push(token in OPERATIONS ? OPERATIONS[token](...stack.splice(-2)) : BigInt(token));
    }
  }
  return Number(stack[0]);
}

// ---- The module's own file ----

/** The bytes that `load` was given, or else those of a file beside this one. */
async function fileBytes(url, given) {
  if (given instanceof ArrayBuffer) return new Uint8Array(given);
  if (ArrayBuffer.isView(given)) return bytesOf(given);
  if (given !== undefined) throw new Refusal("type", `\`bytes\` must be an ArrayBuffer or a view of one, not ${kindOf(given)}`);
  try {
    if (url.protocol === "file:") return bytesOf(await process.getBuiltinModule("fs/promises").readFile(url));
    const response = await fetch(url);
    if (!response.ok) throw new Error(`status ${response.status}`);
    return new Uint8Array(await response.arrayBuffer());
  } catch (error) {
    throw new Refusal("io", `cannot read ${url}: ${error.message}`);
  }
}

/** The weights, which follow the digest of the build that wrote them. */
function checkedWeights(bytes, file) {
  const { digest, weightBytes } = MANIFEST;
  if (bytes.length !== digest.length + weightBytes || String.fromCharCode(...bytes.subarray(0, digest.length)) !== digest) {
    throw new Refusal("io", `${file} is damaged, or is from another build than index.mjs`);
  }
  return bytes.subarray(digest.length);
}

const arrayType = (dtype) => globalThis[ARRAYS[dtype][0]];
const bytesOf = (view) => new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
const count = (shape) => shape.reduce((product, extent) => product * extent, 1);
const kindOf = (value) => Object.prototype.toString.call(value).slice("[object ".length, -1);
const listed = (shape) => `[${shape.join(", ")}]`;
const member = (object, name) => (Object.hasOwn(object, name) ? object[name] : undefined);
const roundUp = (size, step) => Math.ceil(size / step) * step;
