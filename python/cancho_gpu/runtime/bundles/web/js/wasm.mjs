// ---- WebAssembly ----

const PAGE = 65536;

async function openBackEnd({ bytes, device }) {
  if (device !== undefined) throw new Refusal("usage", "this module is for wasm, and takes no `device`");
  const binary = await fileBytes(new URL("./kernels.wasm", import.meta.url), bytes);
  const module = await WebAssembly.compile(binary).catch((error) => {
    throw new Refusal("io", `kernels.wasm is damaged, or this engine lacks SIMD: ${error.message}`);
  });
  const [section = []] = WebAssembly.Module.customSections(module, "weights");
  const weights = checkedWeights(new Uint8Array(section), "kernels.wasm");
  const memory = new WebAssembly.Memory({ initial: MANIFEST.staticBytes / PAGE });
  const { exports } = await WebAssembly.instantiate(module, { env: { memory } });
  return new WasmBackEnd(exports, memory, weights);
}

/** Buffers are stacked in the module's memory, and a call's are dropped when it ends. */
class WasmBackEnd {
  #top = MANIFEST.staticBytes;

  constructor(exports, memory, weights) {
    Object.assign(this, { exports, memory, weights });
    this.scratch = this.allocate(Math.max(8, ...MANIFEST.kernels.map((k) => k.scratchBytes)), "the scratch");
  }

  async scoped(call) {
    const top = this.#top;
    try {
      return await call();
    } finally {
      this.#top = top;
    }
  }

  allocate(bytes, what) {
    const buffer = { address: this.#top, bytes };
    const top = roundUp(buffer.address + bytes, 64);
    const had = this.memory.buffer.byteLength;
    try {
      if (bytes >= 2 ** 31 || top > 2 ** 32 - PAGE) {
        throw new RangeError("a tensor must have less than 2 GiB, and all together less than 4 GiB");
      }
      if (top > had) this.memory.grow(Math.ceil((top - had) / PAGE));
    } catch (error) {
      throw new Refusal("memory", `WebAssembly's 32-bit memory has no room for ${what}: ${error.message}`);
    }
    this.#top = top;
    this.#view(buffer).fill(0, 0, had - buffer.address); // new pages are zeros already
    return buffer;
  }

  write(buffer, bytes) {
    this.#view(buffer).set(bytes);
  }

  /** Fills each array of bytes from the start of its buffer. */
  async read(pairs) {
    for (const [buffer, bytes] of pairs) bytes.set(this.#view(buffer).subarray(0, bytes.length));
  }

  /** Gives a function that runs the launch. */
  prepare(kernel, { buffers, words, instances }) {
    const block = Int32Array.from([...buffers.map(({ address }) => address), ...words]);
    const tensors = this.allocate(block.byteLength, `the arguments of ${kernel.name}`);
    this.write(tensors, bytesOf(block));
    const dyn = tensors.address + 4 * buffers.length;
    return () => {
      this.#view(this.scratch).fill(0, 0, 8); // here a kernel notes what its last instance left to reuse
      this.exports[kernel.launcher](tensors.address, dyn, 0n, BigInt(instances), this.scratch.address);
    };
  }

  #view({ address, bytes }) {
    return new Uint8Array(this.memory.buffer, address, bytes);
  }
}
