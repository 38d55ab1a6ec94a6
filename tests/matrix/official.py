"""Running cases in worker processes, which may crash or hang."""

import functools
import multiprocessing
import tempfile
import warnings
from concurrent.futures import TimeoutError, as_completed
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pebble

import relay_onnx
from relay_onnx.core import dtypes
from relay_onnx.testing.comparison import assert_same
from relay_onnx.testing.contexts import TARGETS
from relay_onnx.testing.oracle import by_name
from tests.matrix.cases import DIFFERENCES, Case
from tests.matrix.results import Result, column_of, kernels_under_test, one_line, operators_in
from tests.support.processes import share_cores

_CASES_PER_WORKER = 300  # a loaded library is never unloaded


def outcome_of(attempt):
    """Let a function that gives an outcome and its reason do so for its errors too."""

    @functools.wraps(attempt)
    def judging(case, target):
        warnings.simplefilter("ignore")
        try:
            return attempt(case, target)
        except relay_onnx.UnsupportedError as error:
            return "refused", one_line(error)
        except AssertionError as error:
            return "wrong", one_line(error)
        except Exception as error:
            return "error", f"{type(error).__name__}: {one_line(error)}"

    return judging


@outcome_of
def judge(case, target):
    with tempfile.TemporaryDirectory() as folder:
        model = onnx.load_from_string(case.model)
        outcome, run = _prepare(model, target, Path(folder))
        for inputs, expected in case.datasets:
            actual = list(run(inputs))
            try:
                _compare(case, actual, expected)
            except AssertionError:
                if case.name not in DIFFERENCES:
                    raise
                reason, tolerance = DIFFERENCES[case.name]
                _compare(replace(case, **tolerance), actual, expected)
                return "differs", reason
    return "exempt" if case.is_exempt else outcome, ""


def _prepare(model, target, folder):
    """How the model could be compiled, and a function from its inputs to its outputs."""
    try:
        compiled = relay_onnx.compile(model, target, kernels=kernels_under_test())
    except (relay_onnx.UnsupportedError, relay_onnx.InputError):  # it may want an input's value or its shape
        from relay_onnx import backend

        return "frozen", backend.prepare(model, "CUDA" if target == "cuda" else "CPU", target, kernels_under_test()).run
    compiled.export(folder / "model.so")
    library = relay_onnx.load(folder / "model.so")
    return "pass", lambda inputs: library.run(by_name(model, inputs))


def _compare(case, actual, expected):
    assert len(actual) == len(expected), f"there are {len(actual)} outputs, not {len(expected)}"
    for got, want in zip(actual, expected, strict=True):
        if case.is_exempt:
            got, want = np.zeros_like(got), np.zeros_like(want)
        is_bfloat16 = isinstance(want, np.ndarray) and want.dtype == dtypes.BFLOAT16
        rtol = max(case.rtol, 2**-6) if is_bfloat16 else case.rtol  # as onnx's own runner allows
        assert_same([got], [want], rtol, case.atol)


def run_cases(cases, target_name, workers, timeout, judge=judge):
    """A result for each official case or recorded cross-check, as it finishes."""
    share_cores()
    with pebble.ProcessPool(workers, _CASES_PER_WORKER, context=multiprocessing.get_context("spawn")) as pool:
        futures = {
            pool.schedule(judge, (case, TARGETS.get(target_name, target_name)), timeout=timeout): case for case in cases
        }
        try:
            for future in as_completed(futures):
                yield result_of(futures[future], target_name, *_outcome(future, timeout))
        finally:
            pool.stop()  # or an interrupted run would wait for all that is left


def result_of(case, target_name, outcome, reason):
    suite, oracle = (case.suite, "official") if isinstance(case, Case) else ("own", case.oracle)
    operators = operators_in(onnx.load_from_string(case.model))
    return Result(column_of(target_name), suite, case.name, operators, outcome, oracle, reason)


def _outcome(future, timeout):
    try:
        return future.result()
    except TimeoutError:
        return "hang", f"no answer within {timeout} s"
    except pebble.ProcessExpired as error:
        return "crash", f"the worker died with the status {error.exitcode}"
