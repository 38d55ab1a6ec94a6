// web.py's half in Node. The engines take turns in short rounds, and the speed-up is the median over pairs of those.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const ROUND_MILLISECONDS = 100;
const WARM_UP_SHARE = 0.2; // V8 optimises code only once it has run

const request = JSON.parse(readFileSync(0, "utf8"));
const { load } = await import(pathToFileURL(`${request.bundle}/relay_onnx.mjs`));
const ort = createRequire(`${request.peer}/`)("onnxruntime-web");
ort.env.wasm.numThreads = 1;
ort.env.logLevel = "error";

const ARRAYS = { float32: Float32Array, int32: Int32Array, int64: BigInt64Array };
const tensors = Object.entries(request.feeds).map(([name, { type, dims, values }]) => [
  name,
  { type, dims, data: ARRAYS[type].from(values, type === "int64" ? BigInt : Number) },
]);
const feeds = Object.fromEntries(tensors);
const peerFeeds = Object.fromEntries(tensors.map(([name, x]) => [name, new ort.Tensor(x.type, x.data, x.dims)]));

const model = await load(`${request.bundle}/model.wasm`);
const session = await ort.InferenceSession.create(readFileSync(request.model), { logSeverityLevel: 3 });
const ours = async () => model.run(feeds);
const peer = () => session.run(peerFeeds);

const median = (numbers) => numbers.toSorted((a, b) => a - b)[numbers.length >> 1];

async function round(run) {
  const times = [];
  for (const first = performance.now(); performance.now() - first < ROUND_MILLISECONDS; ) {
    const start = performance.now();
    await run();
    times.push(performance.now() - start);
  }
  return median(times);
}

async function pairs(seconds) {
  const found = [];
  for (const end = performance.now() + 1000 * seconds; performance.now() < end; ) {
    found.push({ ours: await round(ours), peer: await round(peer) });
  }
  return found;
}

function distance(actual, expected) {
  let difference = 0;
  let size = 0;
  expected.forEach((value, i) => {
    difference += Number(actual[i] - value) ** 2;
    size += Number(value) ** 2;
  });
  return Math.sqrt(difference / size);
}

const actual = await ours();
const expected = await peer();
await pairs(WARM_UP_SHARE * request.seconds);
const timed = await pairs((1 - WARM_UP_SHARE) * request.seconds);
const result = {
  ours: median(timed.map((pair) => pair.ours)),
  peer: median(timed.map((pair) => pair.peer)),
  speedup: median(timed.map((pair) => pair.peer / pair.ours)),
  distance: Math.max(...Object.keys(expected).map((name) => distance(actual[name].data, expected[name].data))),
};
console.log(JSON.stringify(result));
