// Runs a model that relay-onnx has compiled for wasm32, in Node or a browser. relay_onnx.d.mts documents it.

const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint64: BigUint64Array,
};
// The other types are their bits.
const UNSIGNED = { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array };

// From the C interface, with addresses of 32 bits.
const FORMAT = 2;
const ALIGNMENT = 64;
const HEADER = { format: 16, fieldsSize: 24, descriptionSize: 32, weightsOffset: 40, size: 56 };
const TENSOR_WORDS = 4;

const arrayFor = (port) => ARRAYS[port.type] ?? UNSIGNED[port.elementSize];

/** The bytes of a source, and its URL if it has one. */
async function read(source, base) {
  if (source instanceof ArrayBuffer || ArrayBuffer.isView(source)) return { bytes: source };
  const isFetched = source instanceof Response || /^(https?|data|blob):/.test(base ?? source);
  if (globalThis.process?.versions?.node && !isFetched) {
    const { pathToFileURL } = await import(/* webpackIgnore: true */ /* @vite-ignore */ "node:url");
    const { readFile } = await import(/* webpackIgnore: true */ /* @vite-ignore */ "node:fs/promises");
    const url = base || /^file:/.test(source) ? new URL(source, base) : pathToFileURL(source);
    return { bytes: await readFile(url), url };
  }
  const response = source instanceof Response ? source : await fetch(base ? new URL(source, base) : source);
  if (!response.ok) throw new Error(`cannot read ${response.url}: status ${response.status}`);
  return { bytes: await response.arrayBuffer(), url: response.url };
}

/** The module's memory, and its functions. */
class Runtime {
  static async start(bytes) {
    const runtime = new Runtime();
    const module = await WebAssembly.compile(bytes);
    if (!WebAssembly.Module.exports(module).some(({ name }) => name === "relay_onnx_header")) {
      throw new Error("this is a WebAssembly module that relay-onnx did not make");
    }
    // The C library names a few more calls to the system, which a model never makes.
    const system = {};
    for (const { name } of WebAssembly.Module.imports(module)) {
      system[name] = () => {
        throw new Error(`the model has called ${name}`);
      };
    }
    system.random_get = (address, size) => {
      crypto.getRandomValues(runtime.view(Uint8Array, address, size));
      return 0;
    };
    runtime.exports = (await WebAssembly.instantiate(module, { wasi_snapshot_preview1: system })).exports;
    runtime.exports._initialize();
    return runtime;
  }

  /** It lasts until the memory grows. */
  view(Type, address, length) {
    return new Type(this.exports.memory.buffer, address >>> 0, length);
  }

  allocate(size) {
    const rounded = (Math.floor(size / ALIGNMENT) + 1) * ALIGNMENT;
    const address = rounded < 2 ** 31 && this.exports.aligned_alloc(ALIGNMENT, rounded);
    if (!address) throw new RangeError("there is not enough memory to run the model on these inputs");
    return address >>> 0;
  }

  copyIn(array) {
    const address = this.allocate(array.byteLength);
    this.view(Uint8Array, address, array.byteLength).set(new Uint8Array(array.buffer, array.byteOffset, array.byteLength));
    return address;
  }

  lastError() {
    const rest = this.view(Uint8Array, this.exports.relay_onnx_last_error());
    return new Error(new TextDecoder().decode(rest.subarray(0, rest.indexOf(0))));
  }

  description() {
    const header = this.exports.relay_onnx_header.value;
    const field = (name) => this.view(Uint32Array, header + HEADER[name], 1)[0];
    if (field("format") !== FORMAT) throw new Error(`the model has format ${field("format")}, and this reads ${FORMAT}`);
    const text = this.view(Uint8Array, header + HEADER.size + field("fieldsSize"), field("descriptionSize"));
    return JSON.parse(new TextDecoder().decode(text));
  }
}

function checked(tensor, port) {
  const Type = arrayFor(port);
  if (!tensor) throw new TypeError(`the input '${port.name}' is missing`);
  const { data, dims } = tensor;
  if (data?.[Symbol.toStringTag] !== Type.name || (tensor.type ?? port.type) !== port.type) {
    throw new TypeError(`the input '${port.name}' is ${port.type}, so its data must be a ${Type.name}`);
  }
  if (!Array.isArray(dims) || !dims.every(Number.isSafeInteger)) {
    throw new TypeError(`the dims of the input '${port.name}' must be an array of whole numbers`);
  }
  return tensor;
}

// What each Model and State holds. It is not for their users.
const hidden = new WeakMap();

function held(owner, what) {
  if (!hidden.has(owner)) throw new TypeError(`the ${what} has been disposed of, or is not one`);
  return hidden.get(owner);
}

const states = new FinalizationRegistry(({ runtime, handle }) => runtime.exports.relay_onnx_state_destroy(handle));

class State {
  constructor(runtime, handle) {
    if (!handle) throw runtime.lastError();
    hidden.set(this, { runtime, handle });
    states.register(this, { runtime, handle }, this);
  }

  copy() {
    const { runtime, handle } = held(this, "state");
    return new State(runtime, runtime.exports.relay_onnx_state_copy(handle));
  }

  dispose() {
    const state = hidden.get(this);
    if (states.unregister(this)) state.runtime.exports.relay_onnx_state_destroy(state.handle);
    hidden.delete(this);
  }
}

class Model {
  constructor(runtime, handle, description) {
    const stateCount = description.state?.length ?? 0;
    const ports = (tensors) =>
      tensors
        .slice(0, tensors.length - stateCount)
        .map(({ name, dtype, shape, element_size }) => ({ name, type: dtype, dims: shape, elementSize: element_size }));
    this.inputs = ports(description.input_tensors);
    this.outputs = ports(description.output_tensors);
    this.metadata = description.metadata ?? {};
    this.exampleSizes = description.example_sizes ?? {};
    this.hasState = stateCount > 0;
    hidden.set(this, { runtime, handle });
  }

  newState() {
    const { runtime, handle } = held(this, "model");
    return new State(runtime, runtime.exports.relay_onnx_state_create(handle));
  }

  run(feeds, state) {
    const { runtime, handle } = held(this, "model");
    if (state ? held(state, "state").runtime !== runtime : this.hasState) {
      throw new TypeError(state ? "the state belongs to another model" : "pass a state from newState()");
    }
    const unknown = Object.keys(feeds).find((name) => !this.inputs.some((port) => port.name === name));
    if (unknown !== undefined) throw new TypeError(`the model has no input '${unknown}'`);
    const inputs = this.inputs.map((port) => checked(Object.hasOwn(feeds, port.name) && feeds[port.name], port));

    const copies = [];
    const copyIn = (array) => copies[copies.push(runtime.copyIn(array)) - 1];
    try {
      const words = new Uint32Array(TENSOR_WORDS * (inputs.length + this.outputs.length));
      inputs.forEach(({ data, dims }, position) => {
        const shape = copyIn(BigInt64Array.from(dims, BigInt));
        words.set([copyIn(data), data.byteLength, dims.length, shape], TENSOR_WORDS * position);
      });
      const given = copyIn(words);
      const results = given + 4 * TENSOR_WORDS * inputs.length;
      const failed = state
        ? runtime.exports.relay_onnx_run_with_state(handle, held(state).handle, given, results)
        : runtime.exports.relay_onnx_run(handle, given, results);
      if (failed) throw runtime.lastError();
      return Object.fromEntries(
        this.outputs.map((port, position) => [port.name, copyOut(runtime, port, results + 4 * TENSOR_WORDS * position)]),
      );
    } finally {
      copies.forEach((address) => runtime.exports.free(address));
    }
  }
}

function copyOut(runtime, port, tensor) {
  const [data, size, rank, shape] = runtime.view(Uint32Array, tensor, TENSOR_WORDS);
  return {
    data: runtime.view(arrayFor(port), data, size / port.elementSize).slice(),
    dims: Array.from(runtime.view(BigInt64Array, shape, rank), Number),
    type: port.type,
  };
}

async function separateWeights(runtime, stored, source, modelUrl) {
  if (!source && !modelUrl) throw new Error(`the model keeps its weights in ${stored.file}; pass it as { weights }`);
  const { bytes } = await (source ? read(source) : read(encodeURIComponent(stored.file), modelUrl));
  if (bytes.byteLength !== stored.size) throw new Error(`${stored.file} is truncated or damaged`);
  return runtime.copyIn(ArrayBuffer.isView(bytes) ? bytes : new Uint8Array(bytes));
}

export async function load(source, options = {}) {
  const { bytes, url } = await read(source);
  const runtime = await Runtime.start(bytes);
  const description = runtime.description();
  const weights = description.weights.file ? await separateWeights(runtime, description.weights, options.weights, url) : 0;
  const { relay_onnx_start, relay_onnx_entry, relay_onnx_state_entry } = runtime.exports;
  const handle = relay_onnx_start(relay_onnx_entry.value, relay_onnx_state_entry.value, weights, 1);
  if (!handle) throw runtime.lastError();
  return new Model(runtime, handle, description);
}

/** Floats go from -1 to 1. Integers alternate between 1 and 0, which serve as indices and masks. Other types are 0. */
export function exampleInputs(model, sizes = {}) {
  const chosen = new Map(Object.entries({ ...model.exampleSizes, ...sizes }));
  const generate = (port) => {
    const Type = arrayFor(port);
    const dims = port.dims.map((dim) => (typeof dim === "number" ? dim : (chosen.get(dim) ?? 1)));
    const element = (_, i) => {
      if (Type.name.startsWith("Float")) return ((i * 7) % 17) / 8 - 1;
      const bit = port.type.includes("float") ? 0 : 1 - (i % 2);
      return Type.name.startsWith("Big") ? BigInt(bit) : bit;
    };
    return { data: Type.from({ length: dims.reduce((a, b) => a * b, 1) }, element), dims };
  };
  return Object.fromEntries(model.inputs.map((port) => [port.name, generate(port)]));
}
