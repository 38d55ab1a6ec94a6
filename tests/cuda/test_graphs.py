"""Launches that keep coming back are replayed as CUDA graphs, with whatever has changed in them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relay_onnx
from tests.cuda.checking import agrees, downloaded, uploaded
from tests.support.checking import assert_same, oracle, parse, random, runner

CHAIN = parse("""
    g (float[n, 5] x) => (float[n, 5] y) {
        a = Softmax(x)
        b = Softmax(a)
        c = Softmax(b)
        d = Softmax(c)
        e = Softmax(d)
        y = Add(e, x)
    }""")


def datasets(*heights):
    return [[random(height, 5, seed=seed)] for seed, height in enumerate(heights)]


def graphs_in(driver, run, inputs):
    before = driver.emulated_graph_launches()
    run(inputs)
    return driver.emulated_graph_launches() - before


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90"])
def test_each_size_that_keeps_coming_gets_a_graph(emulated, monkeypatch, gpu):
    monkeypatch.setenv("EMULATED_GPU", gpu)
    run = agrees(CHAIN, *datasets(*[2, 30] * 5))
    assert [graphs_in(emulated, run, inputs) for inputs in datasets(2, 30, 7)] == [1, 1, 0]


def test_a_graph_takes_the_tensors_of_each_run(emulated):
    model, before = relay_onnx.compile(CHAIN, "cuda"), emulated.emulated_graph_launches()
    inputs = datasets(*[3] * 8)
    placed = [uploaded(emulated, x) for (x,) in inputs]
    outputs = [model.run({"x": x}) for x in placed]
    for (y,), dataset in zip(outputs, inputs, strict=True):
        assert_same([downloaded(emulated, y)], oracle(CHAIN, dataset))
    assert emulated.emulated_graph_launches() - before == 6


def test_more_sizes_than_are_remembered_and_threads(emulated):
    run, inputs = runner(CHAIN, "cuda"), [x for x in datasets(*range(1, 71)) for _ in range(4)]
    expected = [oracle(CHAIN, dataset) for dataset in inputs[::4]]
    run(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        for number, outputs in enumerate(pool.map(run, inputs)):
            assert_same(outputs, expected[number // 4])


def test_a_driver_that_refuses_graphs_launches_one_by_one(emulated, monkeypatch):
    monkeypatch.setenv("EMULATED_NO_GRAPHS", "1")
    assert graphs_in(emulated, agrees(CHAIN, *datasets(*[2] * 7)), *datasets(2)) == 0


def test_a_loop_longer_than_the_queue(emulated):
    model = parse("""
        g (int64 count, float x) => (float y) {
            y = Loop<body = step (int64 i, bool go, float v) => (bool on, float w) {
                on = Identity(go)
                term = Cast<to = 1>(i)
                w = Sub(term, v)
            }>(count, , x)
        }""")
    inputs = [[np.array(1100), np.array(x, np.float32)] for x in range(8)]
    assert graphs_in(emulated, agrees(model, *inputs, tolerance=0), inputs[0]) == 2
