// driver.c for WebAssembly. In Node it takes the same arguments, and a page imports `exchange`.
import { exampleInputs, load } from "./relay_onnx.mjs";

export async function exchange(source, buffer) {
  const model = await load(source);
  let position = 0;
  const take = (size) => buffer.slice(position, (position += size));
  const numbers = (count) => Array.from(new BigInt64Array(take(8 * count)), Number);
  const empty = Object.fromEntries(model.inputs.flatMap((port) => port.dims.map((dim) => [dim, 0])));
  const samples = exampleInputs(model, empty);
  const read = ({ name }) => {
    const dims = numbers(...numbers(1));
    return [name, { dims, data: new samples[name].data.constructor(take(...numbers(1))) }];
  };
  const outputs = model.run(Object.fromEntries(model.inputs.map(read)));
  const written = ({ dims, data }) => [BigInt64Array.from([dims.length, ...dims, data.byteLength], BigInt), data];
  return new Blob(model.outputs.flatMap(({ name }) => written(outputs[name]))).arrayBuffer();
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
