"""Attention that reads its keys where they lie, for one query and for many."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.kernels.sweeping import on_relax
from tests.support.checking import assert_same, parse, random, runner

KERNEL = on_relax({"cached_attention"})


def attend(q, k, v, bias=0):
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) + bias
    weights = np.exp(scores - scores.max(3, keepdims=True))
    return weights / weights.sum(3, keepdims=True) @ v


def attention(heads, shared, depth, width, mask="", attributes=""):
    return parse(
        f"""g (float[b, {heads}, m, {depth}] q, float[b, {shared}, n, {depth}] k, float[b, {shared}, n, {width}] v
        {mask}) => (y) {{ y = Attention{attributes}(q, k, v{", bias" * bool(mask)}) }}""",
        opset=23,
    )


@pytest.mark.parametrize(("heads", "shared", "depth", "width"), [(6, 2, 16, 40), (2, 2, 12, 5), (7, 1, 3, 16)])
def test_head_groups_and_sizes(sweep, heads, shared, depth, width):
    model = attention(heads, shared, depth, width, f", float[b, {heads}, m, n] bias")
    sweep.check(KERNEL, model, attend, {"b": (1, 2), "m": (1, 20), "n": (1, 600)}, tolerance=1e-5)


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e4])
def test_only_keys_without_weight_are_left_out(hidden):
    run = runner(attention(4, 2, 8, 8, ", float[b, 1, m, n] bias"))
    for queries in (1, 70):
        q, k, v = random(2, 4, queries, 8), random(2, 2, 900, 8), random(2, 2, 900, 8, seed=1)
        bias = np.full((2, 1, queries, 900), hidden, np.float32)
        for sample, row in np.ndindex(2, queries):
            bias[sample, 0, row, [300 * sample + row, 500 + 3 * row]] = 0
        expected = attend(q, k, v, bias)
        if hidden < -1e30:
            v[:, :, 800:] = np.nan  # so that reading them would show
        assert_same(run([q, k, v, bias]), [expected.astype(np.float32)], atol=1e-5)


def test_a_query_that_a_finite_mask_hides_everything_from_sees_it_all():
    q, k, v = random(1, 4, 3, 8), random(1, 2, 300, 8), random(1, 2, 300, 8, seed=1)
    bias = np.full((1, 1, 3, 300), np.finfo(np.float32).min)
    bias[..., :2, :5] = 0
    (y,) = runner(attention(4, 2, 8, 8, ", float[b, 1, m, n] bias"))([q, k, v, bias])
    assert_same([y], [attend(q, k, v, bias).astype(np.float32)], atol=1e-5)


def test_one_query_sums_many_keys_accurately():
    q, k, v = random(1, 2, 1, 4), random(1, 1, 2_000_000, 4) / 8, np.abs(random(1, 1, 2_000_000, 4, seed=1))
    (y,) = runner(attention(2, 1, 4, 4))([q, k, v])
    np.testing.assert_allclose(y, attend(q.astype(float), k, v), rtol=4e-6)


def test_the_widest_heads_fit_the_stack_that_the_manual_asks_for(sweep):
    run = runner(attention(2, 1, 1024, 1024), sweep.target)
    q, k, v = random(1, 2, 35, 1024), random(1, 1, 9, 1024), random(1, 1, 9, 1024, seed=1)
    usual = threading.stack_size(512 << 10)
    try:
        with ThreadPoolExecutor(1) as thread:
            results = thread.submit(run, [q, k, v]).result()
    finally:
        threading.stack_size(usual)
    assert_same(results, [attend(q, k, v).astype(np.float32)], atol=1e-5)


@pytest.mark.parametrize("shared", [1, 8192])
def test_thousands_of_narrow_heads_fit_the_stack(shared):
    q, k, v = random(1, 8192, 1, 16), random(1, shared, 5, 16), random(1, shared, 5, 2)
    assert_same(runner(attention(8192, shared, 16, 2))([q, k, v]), [attend(q, k, v).astype(np.float32)], atol=1e-5)
