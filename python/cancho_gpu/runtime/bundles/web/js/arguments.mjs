// ---- Checking a call's arguments ----

// For each type, the typed arrays that may hold it. Results are of the first.
const ARRAYS = {
  f64: ["Float64Array"],
  f32: ["Float32Array"],
  f16: ["Uint16Array"],
  bf16: ["Uint16Array"],
  f8e4m3: ["Uint8Array"],
  f8e5m2: ["Uint8Array"],
  i64: ["BigInt64Array"],
  i32: ["Int32Array"],
  i16: ["Int16Array"],
  i8: ["Int8Array"],
  u64: ["BigUint64Array"],
  u32: ["Uint32Array"],
  u16: ["Uint16Array"],
  u8: ["Uint8Array", "Uint8ClampedArray"],
  bool: ["Uint8Array"],
};

/** Each tensor's shape with the caller's data for it, and the run-time values as 32-bit words. */
function checkedCall(plan, tensors, values) {
  const open = plan.values.filter((value) => !value.fixed);
  refuseUnknown(tensors, plan.tensors.map(({ name }) => name), `\`${plan.name}\` has no tensor`);
  refuseUnknown(values, open.map(({ name }) => name), `\`${plan.name}\` takes no run-time value`);
  const given = plan.tensors.map((tensor) => givenArray(tensor, member(tensors, tensor.name)));

  const words = [];
  const set = (value, number) => encoded(value, number).forEach((x, n) => (words[value.word + n] = x));
  for (const value of plan.values) {
    value.fixed?.forEach((word, n) => (words[value.word + n] = word));
    if (member(values, value.name) !== undefined) set(value, values[value.name]);
  }
  // Shapes show the sizes that are left, and then lengths do.
  for (const array of [...given.filter((x) => x.shape), ...given.filter((x) => x.data && !x.shape)]) {
    const shape = array.shape ?? shapeFromLength(array, words);
    array.tensor.sizes.forEach((at, axis) => {
      const size = plan.values[at];
      if (size && words[size.word] === undefined && shape[axis] !== undefined) set(size, shape[axis]);
    });
  }
  const missing = open.find((value) => words[value.word] === undefined);
  if (missing) throw new Refusal("unbound", `the run-time value \`${missing.name}\` is needed`);

  const sizes = plan.values.filter(({ dtype }) => dtype === "size");
  const when = sizes.map(({ name, word }) => `${name} = ${words[word]}`).join(", ");
  requireAll(plan.preconditions, words, `when ${when}`);
  const arrays = given.map((array) => ({ ...array, shape: checkedShape(array, words) }));
  requireApart(arrays.filter(({ data }) => data));
  return { arrays, words };
}

function givenArray(tensor, given) {
  if (given === undefined) {
    if (tensor.mode === "out") return { tensor };
    throw new Refusal("usage", `the tensor \`${tensor.name}\` is needed`);
  }
  const { data, shape } = ArrayBuffer.isView(given) || !given?.data ? { data: given } : given;
  if (!ArrayBuffer.isView(data) || !ARRAYS[tensor.dtype].includes(kindOf(data))) {
    const needed = `its data must be a ${ARRAYS[tensor.dtype][0]}, not ${kindOf(data)}`;
    throw new Refusal("type", `\`${tensor.name}\` is ${tensor.type}, so ${needed}`);
  }
  if (tensor.dtype === "bool" && data.some((byte) => byte > 1)) {
    throw new Refusal("type", `\`${tensor.name}\` is ${tensor.type}, so each of its bytes must be 0 or 1`);
  }
  if (shape === undefined) return { tensor, data };
  if (!Array.isArray(shape) || ![...shape].every((extent) => Number.isInteger(extent) && extent >= 0)) {
    throw new Refusal("shape", `the shape of \`${tensor.name}\` must be an array of whole numbers`);
  }
  if (shape.length !== tensor.shape.length) throw wrongShape(tensor, `is ${listed(shape)}`);
  return { tensor, data, shape };
}

/** The extents that are known, with the last unknown one if the array's length settles it. */
function shapeFromLength({ tensor, data }, words) {
  const shape = tensor.shape.map((formula) => evaluate(formula, words));
  const known = shape.filter((extent) => extent !== undefined);
  if (known.length !== shape.length - 1 || count(known) <= 0) return shape;
  if (data.length % count(known)) throw wrongShape(tensor, `has ${data.length} elements`);
  return shape.map((extent) => extent ?? data.length / count(known));
}

function checkedShape({ tensor, data, shape }, words) {
  const needed = tensor.shape.map((formula) => evaluate(formula, words));
  if (needed.some((extent) => extent < 0)) {
    throw new Refusal("shape", `\`${tensor.name}\` is ${tensor.type}, which would be ${listed(needed)}`);
  }
  if (shape?.some((extent, axis) => extent !== needed[axis])) {
    throw wrongShape(tensor, `is ${listed(shape)}`, needed);
  }
  if (data && data.length !== count(needed)) throw wrongShape(tensor, `has ${data.length} elements`, needed);
  return needed;
}

function wrongShape(tensor, found, needed) {
  const here = needed && !tensor.type.endsWith(listed(needed)) ? `, here ${listed(needed)}` : "";
  return new Refusal("shape", `\`${tensor.name}\` is ${tensor.type}${here}, but its array ${found}`);
}

function requireApart(arrays) {
  const end = (data) => data.byteOffset + data.byteLength;
  const overlap = (a, b) => a.buffer === b.buffer && Math.max(a.byteOffset, b.byteOffset) < Math.min(end(a), end(b));
  for (const { tensor, data } of arrays.filter((array) => array.tensor.mode !== "in")) {
    const other = arrays.find((array) => array.tensor !== tensor && overlap(data, array.data));
    if (other) {
      throw new Refusal("alias", `\`${tensor.name}\` is written, but its array overlaps \`${other.tensor.name}\``);
    }
  }
}

/** A run-time value as signed 32-bit words. One of 64 bits takes two, the low one first. */
function encoded({ name, dtype, range }, number) {
  const shown = ["number", "bigint"].includes(typeof number) ? number : kindOf(number);
  if (!range) {
    if (typeof number !== "number") throw new Refusal("type", `\`${name}\` must be a number, not ${kindOf(number)}`);
    return new Int32Array(arrayType(dtype).of(number).buffer);
  }
  const [lowest, highest] = range.map(BigInt);
  if (Number.isInteger(number) && !Number.isSafeInteger(number) && number >= lowest && number <= highest) {
    throw new Refusal("require", `\`${name}\` may have been rounded; give it as a bigint`);
  }
  if (!(typeof number === "bigint" || Number.isSafeInteger(number)) || number < lowest || number > highest) {
    throw new Refusal("require", `\`${name}\` must be a whole number from ${lowest} to ${highest}, not ${shown}`);
  }
  return new Int32Array(BigInt64Array.of(BigInt(number)).buffer, 0, dtype.endsWith("64") ? 2 : 1);
}

function refuseUnknown(given, known, complaint) {
  if (kindOf(given) !== "Object") {
    throw new Refusal("usage", `arguments go by name in an object, as in { x }, not as ${kindOf(given)}`);
  }
  const unknown = Object.keys(given).find((name) => !known.includes(name));
  if (unknown !== undefined) {
    throw new Refusal("usage", `${complaint} \`${unknown}\`; there are: ${known.join(", ") || "none"}`);
  }
}

function requireAll(preconditions, words, context) {
  const unmet = preconditions.find(({ slack }) => evaluate(slack, words) < 0);
  if (unmet) throw new Refusal("require", `\`${unmet.text}\` does not hold ${context}`);
}
