/** The typed array of each element type. Floats of under 32 bits are held as their bits. */
export interface Arrays {
  f64: Float64Array;
  f32: Float32Array;
  f16: Uint16Array;
  bf16: Uint16Array;
  f8e4m3: Uint8Array;
  f8e5m2: Uint8Array;
  i64: BigInt64Array;
  i32: Int32Array;
  i16: Int16Array;
  i8: Int8Array;
  u64: BigUint64Array;
  u32: Uint32Array;
  u16: Uint16Array;
  u8: Uint8Array | Uint8ClampedArray;
  bool: Uint8Array;
}

/** Elements in row-major order, and their shape. */
export interface Tensor<Data> {
  data: Data;
  shape: readonly number[];
}

/** A tensor, or only its data where the rest of the call settles its shape. */
export type Argument<Data> = Tensor<Data> | Data;

export interface LoadOptions {
  /** The contents of kernels.wasm or weights.bin, which is otherwise read from beside the module. */
  bytes?: ArrayBuffer | ArrayBufferView;
  /** For WebGPU, a GPUDevice to use in place of a new one. */
  device?: object;
}

/** A call or a load that was refused. */
export declare class Refusal extends Error {
  /** As in `cancho-gpu explain`, such as "shape". */
  readonly rule: string;
}

/** An exception that a vectorized function raised. `name` is that of its class in Python. */
export declare class KernelError extends Error {
  /** The file and line of the `raise`. */
  readonly place: string;
  /** The first element at fault, by axis. */
  readonly element: Record<string, number>;
}

/** Loads the module, and gives an async function for each of its plans. */
export declare function load(options?: LoadOptions): Promise<Plans>;
