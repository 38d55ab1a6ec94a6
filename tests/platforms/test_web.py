"""The ES module, and the bundle's page."""

import re

import pytest

import relay_onnx
from tests.platforms.browser import evaluate
from tests.platforms.elsewhere import bundled, run
from tests.support.checking import parse
from tests.support.deployed import LOG, LOOKUP, dense, tool

PRELUDE = """
    import assert from "node:assert/strict";
    import { readFileSync } from "node:fs";
    import { load } from "./relay_onnx.mjs";
    const floats = (dims, ...values) => ({ dims, data: Float32Array.from(values) });
    const integers = (dims, ...values) => ({ dims, data: BigInt64Array.from(values, BigInt) });
"""


def in_module(model, folder, script, **options):
    bundled(relay_onnx.compile(model, "wasm32", **options), folder)
    (folder / "test.mjs").write_text(PRELUDE + script)
    run(tool("node"), "test.mjs", cwd=folder)


def test_loading_running_and_bad_input(tmp_path):
    script = """
        const bytes = readFileSync("model.wasm");
        const feeds = { x: floats([3], 5, 6, 7), index: integers([3], 2, 0, -1) };
        const url = new URL("model.wasm", import.meta.url);
        for (const source of ["model.wasm", url, url.href, bytes, new Uint8Array(bytes).buffer, new Response(bytes)]) {
            assert.deepEqual((await load(source)).run(feeds), { y: { ...floats([3], 7, 5, 7), type: "float32" } });
        }
        await assert.rejects(load(bytes.subarray(0, 1000)), WebAssembly.CompileError);
        await assert.rejects(load(Uint8Array.of(0, 97, 115, 109, 1, 0, 0, 0)), /did not make/);

        const model = await load(bytes);
        const { y } = model.run(feeds);
        assert.deepEqual(model.inputs[1], { name: "index", type: "int64", dims: ["n"], elementSize: 8 });
        const faults = [
            [{ index: undefined }, /'index' is missing/],
            [{ other: feeds.x }, /no input 'other'/],
            [{ index: floats([3], 0, 0, 0) }, /must be a BigInt64Array/],
            [{ x: floats([1.5], 1) }, /whole numbers/],
            [{ x: floats([3], 1) }, /has 4 bytes/],
            [{ x: floats([2], 1, 2) }, /the dim 'n' is 2/],
            [{ index: integers([3], 0, 9, 0) }, /out of range/],
        ];
        for (const [change, message] of faults) assert.throws(() => model.run({ ...feeds, ...change }), message);
        const zeros = (Type) => ({ dims: [1e7], data: new Type(1e7) });
        assert.equal(model.run({ x: zeros(Float32Array), index: zeros(BigInt64Array) }).y.data.length, 1e7);
        assert.deepEqual([...y.data], [7, 5, 7]);
    """
    in_module(LOOKUP, tmp_path, script)


def test_a_state(tmp_path):
    script = """
        const model = await load("model.wasm");
        const step = (state, index, ...x) =>
            [...model.run({ x: floats([2, 1], ...x), index: integers([], index) }, state).y.data];
        const state = model.newState();
        assert.deepEqual(step(state, 0, 1, 2), [1, 2]);
        const branch = state.copy();
        assert.throws(() => step(state, 5, 9, 9), /out of range/);
        assert.deepEqual([step(state, 1, 3, 4), step(state, 0, 0, 0), step(branch, 1, 5, 6)], [[3, 4], [1, 2], [5, 6]]);
        branch.dispose();
        branch.dispose();
        assert.throws(() => step(branch, 0, 0, 0), /disposed/);
        assert.throws(() => step(undefined, 0, 0, 0), /newState/);
        const other = await load("model.wasm");
        assert.throws(() => step(other.newState(), 0, 0, 0), /another model/);
    """
    in_module(LOG, tmp_path, script, state="auto")


def test_strings_and_maps(tmp_path):
    model = parse(
        """g (string[n] x, float[n, 2] scores) => (string[n] y, seq(map(string, float)) labels) {
            y = StringConcat(x, x)
            labels = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "sí"]>(scores)
        }""",
        ai_onnx_ml=1,
    )
    script = r"""
        const model = await load("model.wasm");
        assert.deepEqual(model.inputs[0], { name: "x", type: "string", dims: ["n"] });
        const run = (data, count = data.length) =>
            model.run({ x: { dims: [count], data }, scores: floats([count, 2], ...Array(2 * count).fill(0.5)) });
        const texts = ["", "a\0b", "\ufeff€", "😀"];
        const outputs = run(texts);
        assert.deepEqual(outputs.y, { type: "string", dims: [4], data: texts.map((text) => text + text) });
        assert.deepEqual([outputs["labels.keys"].data, outputs["labels.values"].dims], [["no", "sí"], [4, 2]]);
        assert.deepEqual(run([]).y.data, []);
        for (const data of [[1], Array(1), "a", Uint8Array.of(97)]) assert.throws(() => run(data), /array of strings/);
        assert.throws(() => run(["a"], 2), /'x' has 1 strings, but its dims take 2/);
        assert.throws(() => run(["\ud83d"]), /surrogate/);
    """
    in_module(model, tmp_path, script)
    assert "y: string[2] = 11 11" in run(tool("node"), tmp_path / "example.mjs", "n=2")


def test_a_size_beyond_32_bits_is_an_error_and_does_not_wrap_around(tmp_path):
    script = """
        const model = await load("model.wasm");
        const expand = (size) => model.run({ x: floats([1], 3), shape: integers([1], size) }).y.data;
        for (const size of [2 ** 30 + 1, 2 ** 29 + 1]) assert.throws(() => expand(size), /not enough memory/);
        assert.deepEqual([...expand(2)], [3, 3]);
    """
    in_module(parse("g (float[1] x, int64[1] shape) => (float[?] y) { y = Expand(x, shape) }"), tmp_path, script)


def test_a_model_too_large_for_32_bits_is_refused():
    with pytest.raises(relay_onnx.UnsupportedError, match="too large for addresses of 32 bits"):
        relay_onnx.compile(
            parse("g (float[40000, 1] x, float[40000] z) => (float[?, ?] y) { y = Add(x, z) }"), "wasm32"
        )


def test_the_page_shows_the_result_and_the_time(tmp_path):
    model = dense()
    model.graph.output[0].name = model.graph.node[-1].output[0] = "<b>y</b>"
    bundled(relay_onnx.compile(model, "wasm32"), tmp_path)
    script = """
        const frame = document.body.appendChild(document.createElement("iframe"));
        frame.src = "index.html?n=300";
        const text = () => frame.contentDocument.body?.textContent ?? "";
        const status = () => frame.contentDocument.getElementById("status")?.textContent ?? "Loading";
        while (status().startsWith("Loading")) await new Promise((wake) => setTimeout(wake, 50));
        return text();"""
    shown = evaluate(tmp_path, script).decode()
    assert "<b>y</b>: float32[300, 96] = 0.0203" in shown and re.search(r"took \d+\.\d ms", shown)
