// ---- WebGPU ----

// The specification's flags. In Node they are no globals.
const [MAP_READ, COPY_SRC, COPY_DST, UNIFORM, STORAGE, COMPUTE] = [1, 4, 8, 64, 128, 4];

async function openBackEnd({ bytes, device }) {
  let weights = null;
  if (MANIFEST.weightBytes) {
    weights = checkedWeights(await fileBytes(new URL("./weights.bin", import.meta.url), bytes), "weights.bin");
  } else if (bytes !== undefined) {
    throw new Refusal("usage", "this module has no weights.bin, and takes no `bytes`");
  }
  device ??= await defaultDevice();
  if (typeof device.createComputePipelineAsync !== "function") {
    throw new Refusal("type", `\`device\` must be a GPUDevice, not ${kindOf(device)}`);
  }
  const pipelines = await Promise.all(MANIFEST.kernels.map(async (k) => [k, await compiled(device, k)]));
  return new WebGpuBackEnd(device, new Map(pipelines), weights);
}

async function defaultDevice() {
  const adapter = await globalThis.navigator?.gpu?.requestAdapter();
  if (!adapter) throw new Refusal("device", "there is no WebGPU adapter here; `load` also takes a `device`");
  const { maxBufferSize, maxStorageBufferBindingSize } = adapter.limits;
  return adapter.requestDevice({ requiredLimits: { maxBufferSize, maxStorageBufferBindingSize } });
}

async function compiled(device, kernel) {
  const entries = kernel.bindings.map((type, binding) => ({ binding, visibility: COMPUTE, buffer: { type } }));
  const layout = device.createBindGroupLayout({ entries });
  const module = device.createShaderModule({ code: kernel.source });
  try {
    const pipeline = await device.createComputePipelineAsync({
      layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
      compute: { module, entryPoint: kernel.name },
    });
    return { layout, pipeline };
  } catch (error) {
    const { messages } = await module.getCompilationInfo();
    throw new Refusal("device", `WebGPU cannot compile ${kernel.name}: ${messages[0]?.message ?? error.message}`);
  }
}

const MAX_PENDING = 256; // launches

/** Commands gather in one encoder until something is read, or there are many. */
class WebGpuBackEnd {
  #owned = []; // the buffers that were made since the current call began
  #errors = []; // for each action since the last `read`, a promise of its Refusal or of null
  #encoder = null;
  #launches = 0;

  constructor(device, pipelines, weights) {
    Object.assign(this, { device, pipelines, weights });
    this.limit = Math.min(device.limits.maxBufferSize, device.limits.maxStorageBufferBindingSize, 2 ** 31 - 16);
    if (MANIFEST.codebooks) {
      const { bytes, start } = MANIFEST.codebooks;
      this.write((this.codebooks = this.allocate(bytes, "the codebooks")), weights.subarray(start, start + bytes));
    }
  }

  async scoped(call) {
    this.#owned = [];
    try {
      this.capped = this.allocate(4, "a flag"); // a kernel sets it if the driver cut a loop short
      return await call();
    } finally {
      this.#encoder = null;
      this.#errors = [];
      for (const handle of this.#owned) handle.destroy();
    }
  }

  allocate(bytes, what, usage = STORAGE | COPY_SRC | COPY_DST) {
    const handle = this.#created(bytes, what, usage);
    this.#owned.push(handle);
    return { handle, bytes };
  }

  #created(bytes, what, usage) {
    const size = roundUp(Math.max(bytes, 1), 16);
    if (size > this.limit) {
      throw new Refusal("memory", `there is no room for ${what}: this device binds at most ${this.limit} bytes`);
    }
    return this.#checked(`allocate ${what}`, () => this.device.createBuffer({ size, usage }));
  }

  write({ handle }, bytes) {
    const whole = bytes.length - (bytes.length % 4); // copies go by words
    if (whole) this.device.queue.writeBuffer(handle, 0, bytes, 0, whole);
    if (whole < bytes.length) {
      this.device.queue.writeBuffer(handle, whole, Uint8Array.from({ length: 4 }, (_, n) => bytes[whole + n] ?? 0));
    }
  }

  /** Runs all that is pending, and fills each array of bytes from the start of its buffer. */
  async read(pairs) {
    const capped = new Uint8Array(4);
    const copies = [[this.capped, capped], ...pairs].map(([buffer, bytes]) => {
      const handle = this.#created(bytes.length, "a copy of a result", MAP_READ | COPY_DST);
      this.#copy(buffer.handle, 0, handle, 0, bytes.length);
      return { handle, bytes };
    });
    this.#submit();
    try {
      const failure = (await Promise.all(this.#errors.splice(0))).find(Boolean);
      if (failure) throw failure;
      await Promise.all(copies.map(({ handle }) => handle.mapAsync(MAP_READ))).catch((error) => {
        throw new Refusal("device", `WebGPU cannot read a result, as when its device is lost: ${error.message}`);
      });
      for (const { handle, bytes } of copies) {
        bytes.set(new Uint8Array(handle.getMappedRange(), 0, bytes.length));
        if (capped[0]) throw new Refusal("device", "this driver ends a thread's loops early, and a kernel has longer ones");
      }
    } finally {
      for (const { handle } of copies) handle.destroy();
    }
  }

  /** Gives a function that adds the launch to the pending commands. */
  prepare(kernel, { buffers, sizes, words, instances }) {
    const across = this.device.limits.maxComputeWorkgroupsPerDimension;
    if (instances >= 2 ** 31) {
      throw new Refusal("device", `the grid of ${kernel.name} has ${instances} instances, and webgpu runs fewer than 2^31`);
    }
    // A kernel with more tensors than a device has bindings finds some of them in one pool.
    let end = 0;
    const pooled = kernel.pooled.map((at) => {
      const start = end;
      end += roundUp(sizes[at], 16);
      return { handle: buffers[at].handle, start, size: sizes[at], isWritten: kernel.arguments[at].isWritten };
    });
    const pool = pooled.length && this.allocate(end, `the smaller tensors of ${kernel.name} together`);
    const block = Int32Array.from([...words, ...pooled.map(({ start }) => start / 4)]);
    const uniforms = this.allocate(block.byteLength, "run-time values", UNIFORM | COPY_DST);
    this.write(uniforms, bytesOf(block));
    const bound = [
      uniforms,
      ...buffers.filter((_, at) => !kernel.pooled.includes(at)),
      kernel.scratchBytes && this.allocate(kernel.scratchBytes * instances, `the scratch of ${kernel.name}`),
      pool,
      kernel.bindsCodebooks && this.codebooks,
      this.capped,
    ];
    const entries = bound.filter(Boolean).map(({ handle }, binding) => ({ binding, resource: { buffer: handle } }));
    const { layout, pipeline } = this.pipelines.get(kernel);
    const group = this.#checked(`bind ${kernel.name}`, () => this.device.createBindGroup({ layout, entries }));
    const rows = Math.ceil(instances / across);
    return () => {
      for (const { handle, start, size } of pooled) this.#copy(handle, 0, pool.handle, start, size);
      const pass = this.#commands().beginComputePass();
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, group);
      pass.dispatchWorkgroups(Math.ceil(instances / rows), rows);
      pass.end();
      for (const { handle, start, size, isWritten } of pooled) {
        if (isWritten) this.#copy(pool.handle, start, handle, 0, size);
      }
      if (++this.#launches % MAX_PENDING === 0) this.#submit();
    };
  }

  #submit() {
    this.#checked("run the kernels", () => this.device.queue.submit([this.#encoder.finish()]));
    this.#encoder = null;
  }

  #commands() {
    return (this.#encoder ??= this.device.createCommandEncoder());
  }

  #copy(source, from, target, to, size) {
    this.#commands().copyBufferToBuffer(source, from, target, to, roundUp(size, 4));
  }

  /** Does `action`. WebGPU reports a failure only later, so the next `read` throws it. */
  #checked(what, action) {
    const scopes = { validation: "device", "out-of-memory": "memory" };
    for (const filter of Object.keys(scopes)) this.device.pushErrorScope(filter);
    try {
      return action();
    } finally {
      for (const rule of Object.values(scopes).reverse()) {
        const refusal = (error) => error && new Refusal(rule, `WebGPU cannot ${what}: ${error.message}`);
        this.#errors.push(this.device.popErrorScope().then(refusal, refusal));
      }
    }
  }
}
