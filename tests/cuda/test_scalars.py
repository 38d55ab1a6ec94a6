"""Counters, conditions and sizes stay on the host: the emulator counts what is copied back, and what is launched."""

import numpy as np
import pytest

import relay_onnx
from tests.cuda.checking import agrees
from tests.support.checking import parse, random


def costs(driver, run, inputs):
    """How many copies from the GPU, and how many launches, a run takes."""
    before = np.array([driver.emulated_downloads(), driver.emulated_launches()])
    run(inputs)
    return np.array([driver.emulated_downloads(), driver.emulated_launches()]) - before


def test_a_scan_of_open_length_copies_back_only_its_outputs(emulated):
    model = parse("""
        g (float[3] start, float[n, 3] xs) => (float[3] total, float[n, 3] running) {
            total, running = Scan<num_scan_inputs = 1, body = step (float[3] sum, float[3] x)
                    => (float[3] a, float[3] b) {
                a = Add(sum, x)
                b = Neg(a)
            }>(start, xs)
        }""")
    short, long = ([random(3), random(n, 3)] for n in (2, 12))
    run = agrees(model, short, long)
    assert costs(emulated, run, long).tolist() == [2, 2 * 12]


def test_nested_loops_and_branches_on_counters_copy_nothing_in_an_iteration(emulated):
    """`a` and `b` change places, and `a` overflows. The final `b` goes to a kernel, and `a` to the caller."""
    model = parse("""
        g (int64 count, int32 seed, int32 factor, float[2] x) => (int32 last, float[2] y)
            <int32 first = {-7}, int64 two = {2}, int64 zero = {0}> {
            last, other, z = Loop<body = outer (int64 i, bool go, int32 a, int32 b, float[2] v)
                    => (bool on, int32 next_a, int32 next_b, float[2] w) {
                on = Identity(go)
                next_a = Mul(b, factor)
                next_b = Identity(a)
                parity = Mod(i, two)
                is_even = Equal(parity, zero)
                w = If(is_even) <
                    then_branch = even () => (float[2] repeated) {
                        repeated = Loop<body = inner (int64 j, bool more, float[2] u) => (bool still, float[2] sum) {
                            still = Less(j, two)
                            difference = Sub(j, i)
                            step = Cast<to = 1>(difference)
                            sum = Add(u, step)
                        }>(i, is_even, v)
                    },
                    else_branch = odd () => (float[2] negated) { negated = Neg(v) }>
            }>(count, , seed, first, x)
            scale = Cast<to = 1>(other)
            y = Mul(z, scale)
        }""")
    none, short, long = ([np.array(n), np.array(3, np.int32), np.array(-70001, np.int32), random(2)] for n in (0, 1, 9))
    run = agrees(model, none, short, long)
    assert costs(emulated, run, long)[0] == costs(emulated, run, none)[0]


def test_a_condition_on_data_takes_one_copy_in_each_iteration(emulated):
    model = parse("""
        g (float x) => (float y, int64 steps, int64 digits) <int64 most = {50}, bool yes = {1}, int64 zero = {0}> {
            y, steps, digits = Loop<body = halve (int64 i, bool go, float v, int64 n, int64 total)
                    => (bool on, float half, int64 m, int64 sum) <float two = {2}, int64 one = {1}> {
                half = Div(v, two)
                on = Greater(half, two)
                m = Add(n, one)
                whole = Cast<to = 7>(half)
                sum = Add(total, whole)
            }>(most, yes, x, zero, zero)
        }""")
    short, long = ([np.array(2.0**power, np.float32)] for power in (3, 13))
    run = agrees(model, short, long, [np.array(2.0**55, np.float32)])
    assert (costs(emulated, run, long) - costs(emulated, run, short))[0] == 10


def test_shape_arithmetic_launches_nothing(emulated):
    model = parse("""
        g (float[n, m] x) => (float[?] y) <int64 first = {0}, int32 three = {3}, int64[1] axes = {0}> {
            shape = Shape(x)
            rows = Gather(shape, first)
            narrow = Cast<to = 6>(rows)
            tripled = Mul(narrow, three)
            wide = Cast<to = 7>(tripled)
            sizes = Unsqueeze(wide, axes)
            y = ConstantOfShape(sizes)
        }""")
    assert costs(emulated, agrees(model, [random(2, 3)]), [random(2, 3)]).tolist() == [1, 1]


def test_checks_of_elements_take_one_copy_and_report_the_first_failure(emulated):
    model = parse("""
        g (int32[4] x, int32[7] table, int64[2] a, int64[2] b, int32[2] divisor) => (int32[2] y) {
            first = Gather(x, a)
            second = Gather(table, b)
            sum = Add(first, second)
            y = Div(sum, divisor)
        }""")
    tables, good, far = [random(n, dtype="int32") for n in (4, 7)], np.array([3, -4]), np.array([0, 2**40])
    ones, zeros = np.ones(2, np.int32), np.zeros(2, np.int32)
    run = agrees(model, [*tables, good, good, ones])
    assert costs(emulated, run, [*tables, good, good, ones])[0] == 2
    for inputs, message in [([far, far, ones], "a dim of 4"), ([good, far, zeros], "a dim of 7")]:
        with pytest.raises(relay_onnx.InputError, match=message):
            run([*tables, *inputs])


def test_a_size_waits_for_the_checks_before_it(emulated):
    model = parse("""
        g (int64[2] sizes, int64[1] at) => (float[?] y) {
            shape = Gather(sizes, at)
            y = ConstantOfShape(shape)
        }""")
    sizes = np.array([3, 2**31 - 1])
    with pytest.raises(relay_onnx.InputError, match="out of range"):
        agrees(model, [sizes, np.array([0])])([sizes, np.array([2])])
