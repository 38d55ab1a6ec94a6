/** A type that JavaScript has no array for is given as its bits: bool and those of 8 bits or fewer in a Uint8Array, and
 * float16 and bfloat16 in a Uint16Array. */
export type Data =
  | Float32Array
  | Float64Array
  | Int8Array
  | Int16Array
  | Int32Array
  | BigInt64Array
  | Uint8Array
  | Uint16Array
  | Uint32Array
  | BigUint64Array
  | string[];

/** Elements in row-major order. */
export interface Tensor {
  data: Data;
  dims: number[];
  /** NumPy's name, such as "float32", or "string". An input need not have one. */
  type?: string;
}

/** One tensor. A sequence `s` is the ports `s.data` and `s.table`, and maps `m` are `m.keys` and `m.values`. */
export interface Port {
  name: string;
  type: string;
  /** A dim that is known only at run time is its name. */
  dims: (number | string)[];
  /** In bytes. Strings have none. */
  elementSize?: number;
}

/** What a model that was compiled with --state carries from one run to the next. */
export interface State {
  copy(): State;
  /** Free its memory now, and not when it is collected. */
  dispose(): void;
}

export interface Model {
  readonly inputs: Port[];
  readonly outputs: Port[];
  readonly metadata: Record<string, string>;
  /** Sizes that the model accepts, for the open dims that cannot be 1. */
  readonly exampleSizes: Record<string, number>;
  readonly hasState: boolean;
  /** The outputs belong to the caller. After an error the model still works, and the state is as it was. */
  run(inputs: Record<string, Tensor>, state?: State): Record<string, Required<Tensor>>;
  /** Zeros, with the dim that grows empty. */
  newState(): State;
}

/** In Node, a string may also be a file's path. */
export type Source = string | URL | Response | ArrayBuffer | ArrayBufferView;

/** A model with more than 512 MiB of weights keeps them in a file. By default that is read from beside the model. */
export function load(source: Source, options?: { weights?: Source }): Promise<Model>;

/** Inputs to try a model with. An open dim that has no size here gets a small one. */
export function exampleInputs(model: Model, sizes?: Record<string, number>): Record<string, Tensor>;
