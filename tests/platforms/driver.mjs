// driver.c for WebAssembly. In Node it takes the same arguments, and a page imports `exchange`.
import { exampleInputs, load } from "./relay_onnx.mjs";

function joined(offsets, bytes) {
  const text = (start, i) => bytes.data.subarray(Number(start), Number(offsets.data[i + 1] ?? bytes.data.length) - 1);
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  return { dims: offsets.dims, data: Array.from(offsets.data, (start, i) => decoder.decode(text(start, i))) };
}

function split(tensor) {
  if (tensor.type !== "string") return [tensor];
  const texts = tensor.data.map((text) => [...new TextEncoder().encode(text), 0]);
  let size = 0;
  const offsets = BigInt64Array.from(texts, (text) => BigInt((size += text.length) - text.length));
  return [{ dims: tensor.dims, data: offsets }, { dims: [size], data: Uint8Array.from(texts.flat()) }];
}

export async function exchange(source, buffer) {
  const model = await load(source);
  let position = 0;
  const take = (size) => buffer.slice(position, (position += size));
  const numbers = (count) => Array.from(new BigInt64Array(take(8 * count)), Number);
  const empty = Object.fromEntries(model.inputs.flatMap((port) => port.dims.map((dim) => [dim, 0])));
  const samples = exampleInputs(model, empty);
  const next = (Type) => ({ dims: numbers(...numbers(1)), data: new Type(take(...numbers(1))) });
  const read = ({ name, type }) => [
    name,
    type === "string" ? joined(next(BigInt64Array), next(Uint8Array)) : next(samples[name].data.constructor),
  ];
  const outputs = model.run(Object.fromEntries(model.inputs.map(read)));
  const written = ({ dims, data }) => [BigInt64Array.from([dims.length, ...dims, data.byteLength], BigInt), data];
  return new Blob(model.outputs.flatMap(({ name }) => split(outputs[name])).flatMap(written)).arrayBuffer();
}

if (globalThis.process) {
  const { readFileSync, writeFileSync } = await import("node:fs");
  const [inputs, outputs, library] = process.argv.slice(2);
  try {
    writeFileSync(outputs, new Uint8Array(await exchange(library, new Uint8Array(readFileSync(inputs)).buffer)));
  } catch (error) {
    if (error.constructor !== Error) throw error;
    console.error(error.message);
    process.exitCode = 3;
  }
}
