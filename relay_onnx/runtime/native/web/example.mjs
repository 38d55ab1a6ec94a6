#!/usr/bin/env node
// Runs the model beside this program on generated inputs, and prints each output's shape and first values.
//
//     node example.mjs [DIM=SIZE]...     an open dim that is not named here gets a small size that the model accepts
import { exampleInputs, load } from "./relay_onnx.mjs";

const VALUES_SHOWN = 8;

// Names and strings come from the model, so control characters in them are kept from the terminal.
const printable = (text) => text.replace(/\p{Cc}/gu, (c) => `\\x${c.charCodeAt(0).toString(16).padStart(2, "0")}`);

function sizeIn(setting, model) {
  const [, dim, size] = /^(.*)=(\d+)$/s.exec(setting) ?? [];
  if (model.inputs.some((port) => port.dims.includes(dim))) return [dim, Number(size)];
  throw new Error(`'${setting}' is not DIM=SIZE for an open dim of the model's inputs`);
}

try {
  const model = await load(new URL("model.wasm", import.meta.url));
  const sizes = Object.fromEntries(process.argv.slice(2).map((setting) => sizeIn(setting, model)));
  const outputs = model.run(exampleInputs(model, sizes), model.hasState ? model.newState() : undefined);
  for (const { name } of model.outputs) {
    const { data, dims, type } = outputs[name];
    const values = [...data.slice(0, VALUES_SHOWN), ...(data.length > VALUES_SHOWN ? ["..."] : [])];
    console.log(printable([`${name}: ${type}[${dims.join(", ")}] =`, ...values].join(" ")));
  }
} catch (error) {
  console.error(`error: ${printable(error.message)}`);
  process.exitCode = 2;
}
