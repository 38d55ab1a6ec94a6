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
const sizeOf = (dims) => dims.reduce((a, b) => a * b, 1);

// Compiled code has a tensor of strings as two: their offsets, and their UTF-8 with a NUL after each.
const tensorCount = (port) => (port.type === "string" ? 2 : 1);

function encodeStrings({ data, dims }) {
  const bytes = new Uint8Array(data.reduce((total, text) => total + 3 * text.length + 1, 0));
  const encoder = new TextEncoder();
  let size = 0;
  const offsets = BigInt64Array.from(data, (text) => {
    const start = size;
    size += encoder.encodeInto(text, bytes.subarray(start)).written + 1;
    return BigInt(start);
  });
  return [{ data: offsets, dims }, { data: bytes.subarray(0, size), dims: [size] }];
}

function decodeStrings(offsets, bytes) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const starts = [...Array.from(offsets, Number), bytes.length];
  return Array.from(offsets, (_, i) => decoder.decode(bytes.subarray(starts[i], starts[i + 1] - 1)));
}

/** The types of the tensors that a model's input or output is made of. */
function partsOf({ kind, dtype, key_dtype }) {
  if (kind === "tensor") return [dtype];
  if (key_dtype) return [key_dtype, dtype];
  return kind === "sequence" ? [dtype, "int64"] : ["bool", dtype, "int64"];
}

/** From what the model declares, and the tensors that compiled code has for it. */
function portsOf(declared, tensors) {
  const remaining = [...tensors];
  return declared.flatMap(partsOf).map((type) => {
    const [{ name, shape: dims, element_size: elementSize }] = remaining.splice(0, tensorCount({ type }));
    return type === "string" ? { name: name.slice(0, -".offsets".length), type, dims } : { name, type, dims, elementSize };
  });
}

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
    // Node 18 has no such global.
    const { crypto = (await import(/* webpackIgnore: true */ /* @vite-ignore */ "node:crypto")).webcrypto } = globalThis;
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

const areStrings = (data) => Array.isArray(data) && [...data].every((text) => typeof text === "string");

/** The tensors that compiled code takes for an input. That checks their sizes. */
function tensorsFor(tensor, port) {
  if (!tensor) throw new TypeError(`the input '${port.name}' is missing`);
  const { data, dims } = tensor;
  const Type = arrayFor(port);
  const isOfType = Type ? data?.[Symbol.toStringTag] === Type.name : areStrings(data);
  if (!isOfType || (tensor.type ?? port.type) !== port.type) {
    const wanted = Type ? `a ${Type.name}` : "an array of strings";
    throw new TypeError(`the input '${port.name}' is ${port.type}, so its data must be ${wanted}`);
  }
  if (!Array.isArray(dims) || !dims.every(Number.isSafeInteger)) {
    throw new TypeError(`the dims of the input '${port.name}' must be an array of whole numbers`);
  }
  if (Type) return [tensor];
  if (data.length !== sizeOf(dims)) {
    throw new TypeError(`the input '${port.name}' has ${data.length} strings, but its dims take ${sizeOf(dims)}`);
  }
  if (data.some((text) => /\p{Surrogate}/u.test(text))) {
    throw new TypeError(`the input '${port.name}' holds half of a surrogate pair, which UTF-8 cannot`);
  }
  return encodeStrings(tensor);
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
    const withoutState = (ports) => {
      for (let left = stateCount; left > 0; ) left -= tensorCount(ports.pop());
      return ports;
    };
    this.inputs = withoutState(portsOf(description.inputs, description.input_tensors));
    this.outputs = withoutState(portsOf(description.outputs, description.output_tensors));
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
    const inputs = this.inputs.flatMap((port) => tensorsFor(Object.hasOwn(feeds, port.name) && feeds[port.name], port));
    const outputCount = this.outputs.reduce((count, port) => count + tensorCount(port), 0);

    const copies = [];
    const copyIn = (array) => copies[copies.push(runtime.copyIn(array)) - 1];
    try {
      const words = new Uint32Array(TENSOR_WORDS * (inputs.length + outputCount));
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
      return copyOut(runtime, this.outputs, results);
    } finally {
      copies.forEach((address) => runtime.exports.free(address));
    }
  }
}

function copyOut(runtime, ports, results) {
  let position = 0;
  const next = (Type) => {
    const [data, size, rank, shape] = runtime.view(Uint32Array, results + 4 * TENSOR_WORDS * position++, TENSOR_WORDS);
    const dims = Array.from(runtime.view(BigInt64Array, shape, rank), Number);
    return { data: runtime.view(Type, data, size / Type.BYTES_PER_ELEMENT), dims };
  };
  const output = (port) => {
    const { data, dims } = next(arrayFor(port) ?? BigInt64Array);
    return { data: port.type === "string" ? decodeStrings(data, next(Uint8Array).data) : data.slice(), dims, type: port.type };
  };
  return Object.fromEntries(ports.map((port) => [port.name, output(port)]));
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

/** Floats go from -1 to 1. Integers alternate between 1 and 0, which serve as indices and masks.
 * Strings are "1", and other types 0. */
export function exampleInputs(model, sizes = {}) {
  const chosen = new Map(Object.entries({ ...model.exampleSizes, ...sizes }));
  const generate = (port) => {
    const Type = arrayFor(port);
    const dims = port.dims.map((dim) => (typeof dim === "number" ? dim : (chosen.get(dim) ?? 1)));
    if (port.type === "string") return { data: Array(sizeOf(dims)).fill("1"), dims };
    const element = (_, i) => {
      if (Type.name.startsWith("Float")) return ((i * 7) % 17) / 8 - 1;
      const bit = port.type.includes("float") ? 0 : 1 - (i % 2);
      return Type.name.startsWith("Big") ? BigInt(bit) : bit;
    };
    return { data: Type.from({ length: sizeOf(dims) }, element), dims };
  };
  return Object.fromEntries(model.inputs.map((port) => [port.name, generate(port)]));
}
