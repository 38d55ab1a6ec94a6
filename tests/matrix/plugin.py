"""The pytest plugin that carries the results of cross-checks from xdist's workers to the folder given by --results."""

import contextlib
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from relay_onnx import UnsupportedError
from tests.matrix.results import FAILURES, Log, Result, column_of, kernels_under_test, one_line, operators_in

_noted = []


def note(model, target_name, outcome, oracle="", reason=""):
    """Record a result of the running test."""
    _noted.append(Result(column_of(target_name), "own", "", operators_in(model), outcome, oracle, reason))


@contextlib.contextmanager
def noting_errors(model, target_name):
    """Record a refusal or a failure in the block."""
    try:
        yield
    except UnsupportedError as error:
        note(model, target_name, "refused", reason=one_line(error))
        raise
    except Exception as error:
        note(model, target_name, "wrong" if isinstance(error, AssertionError) else "error", reason=one_line(error))
        raise


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, metavar="FOLDER", help="record results there, for the operator matrix")


def pytest_configure(config):
    if config.option.results and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(Log(config.option.results)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """TVM's own build may refuse a model. Ours must compile all that the tests give it."""
    try:
        return (yield)
    except UnsupportedError as error:
        if kernels_under_test() == "tvm":
            pytest.skip(f"refused: {one_line(error)}")
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    expected = FAILURES if report.passed else ()  # a test that passes all the same was expecting the failure
    kept = [replace(result, case=item.nodeid) for result in _noted if result.outcome not in expected]
    report.matrix_results = [asdict(result) for result in kept]  # xdist sends a report's attributes along
    _noted.clear()
    return report


class Recorder:
    def __init__(self, log):
        self.log = log

    def pytest_runtest_logreport(self, report):
        for fields in getattr(report, "matrix_results", ()):
            self.log.add(Result(**fields))
