"""Compile recorded cross-checks with nvcc, run them on the emulator, and tell the matrix of both."""

import argparse
import json
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor, TimeoutError
from pathlib import Path
from unittest import mock

import onnx
import pebble

import relay_onnx
from relay_onnx.backends.cuda import nvcc
from relay_onnx.backends.cuda.device import CudaDevice
from relay_onnx.backends.cuda.source import translation_unit
from relay_onnx.testing.comparison import assert_same
from tests.cuda import emulator
from tests.matrix.results import COMPILED, EMULATED, FAILURES, REFERENCE_COLUMN, Log, Result, one_line
from tests.support.processes import share_cores
from tests.support.recording import covering, recorded

ROOT = Path(__file__).parents[2]
ARCHITECTURES = ["sm_80", "sm_90"]
LEAST_SHARES = {COMPILED: 0.95, EMULATED: 0.90}
_BATCH = 12
_SECONDS_PER_CHECK = 300


def _start_worker(driver):
    os.environ["EMULATED_GPU"] = ARCHITECTURES[-1]
    emulator.load_driver(driver)
    warnings.simplefilter("ignore")


def _emulate(check):
    """The outcome, its reason, and the model's kernels if it has come as far as that."""
    kernels = None

    def without_nvcc(device):
        nonlocal kernels
        kernels = list(device.kernels)
        return emulator.with_source(emulator.NO_MACHINE_CODE, translation_unit(kernels))

    try:
        with mock.patch.object(CudaDevice, "fatbin", without_nvcc), tempfile.TemporaryDirectory() as folder:
            relay_onnx.compile(onnx.load_from_string(check.model), "cuda", **check.options).export(f"{folder}/model.so")
            model = relay_onnx.load(f"{folder}/model.so")
        for inputs, expected in check.datasets:
            feeds = {port.name: x for port, x in zip(model.inputs, inputs, strict=True)}
            assert_same(model.run(feeds), expected, check.rtol, check.atol)
    except relay_onnx.UnsupportedError as error:
        return "refused", one_line(error), kernels
    except AssertionError as error:
        return "wrong", one_line(error), kernels
    except Exception as error:
        return "error", f"{type(error).__name__}: {one_line(error)}", kernels
    return "pass", "", kernels


def emulated(checks, workers):
    """What `_emulate` gives for each check. A kernel that leaves its memory kills its worker."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        driver = emulator.build_driver(Path(folder))
        with pebble.ProcessPool(workers, initializer=_start_worker, initargs=(driver,), context=spawn) as pool:
            for future in [pool.schedule(_emulate, (check,), timeout=_SECONDS_PER_CHECK) for check in checks]:
                try:
                    yield future.result()
                except TimeoutError:
                    yield "hang", f"no answer within {_SECONDS_PER_CHECK} s", None
                except pebble.ProcessExpired as error:
                    yield "crash", f"the worker died with the status {error.exitcode}", None


def compiled(models):
    """The outcome and reason for each list of kernels. They go to nvcc together, and singly only if that fails."""
    try:
        nvcc.fatbin(translation_unit(kernel for kernels in models for kernel in kernels), ARCHITECTURES)
    except relay_onnx.ToolchainError as error:
        return [("error", one_line(error))] if len(models) == 1 else [compiled([kernels])[0] for kernels in models]
    return [("pass", "")] * len(models)


def run(checks, workers):
    """A result for each check in each tier."""
    built = []
    for check, (outcome, reason, kernels) in zip(checks, emulated(checks, workers), strict=True):
        yield Result(EMULATED, "own", check.name, check.operators, outcome, check.oracle, reason)
        if kernels is None:
            yield Result(COMPILED, "own", check.name, check.operators, outcome, "", reason)
        else:
            built.append((check, kernels))
    batches = [built[start : start + _BATCH] for start in range(0, len(built), _BATCH)]
    with ThreadPoolExecutor(workers) as pool:
        verdicts = pool.map(lambda batch: compiled([kernels for _, kernels in batch]), batches)
        for batch, outcomes in zip(batches, verdicts, strict=True):
            for (check, _), (outcome, reason) in zip(batch, outcomes, strict=True):
                yield Result(COMPILED, "own", check.name, check.operators, outcome, "", reason)


def passing_on_llvm(checks):
    """The operators of these checks, and any others that pass in the published matrix."""
    path = ROOT / "docs/operators.json"
    published = json.loads(path.read_text())["operators"] if path.exists() else {}
    names = {name for name, row in published.items() if row[REFERENCE_COLUMN]["status"] == "pass"}
    return names.union(*(check.operators for check in checks))


def main():
    parser = argparse.ArgumentParser("python -m tests.cuda.tiers", description=__doc__)
    parser.add_argument("checks", type=Path, help="the folder that RELAY_TEST_RECORD has filled")
    parser.add_argument("--only", metavar="REGEX", help="run all checks whose names match, not a covering few")
    parser.add_argument("--results", type=Path, default=ROOT / "build/results", metavar="FOLDER")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    share_cores()
    checks = recorded(args.checks)
    checks = covering(checks) if args.only is None else [check for check in checks if re.search(args.only, check.name)]
    if not checks:
        parser.error(f"there are no such checks in {args.checks}")

    log, results = Log(args.results), []
    for result in run(checks, args.workers):
        log.add(result)
        results.append(result)
        if result.outcome != "pass":
            print(f"{result.case} on {result.column}: {result.outcome}: {result.reason}", flush=True)
    holds = not any(result.outcome in FAILURES for result in results)
    wanted = passing_on_llvm(checks) if args.only is None else {name for check in checks for name in check.operators}
    for column, least in LEAST_SHARES.items():
        passes = [result for result in results if result.column == column and result.outcome == "pass"]
        missing = wanted.difference(*(result.operators for result in passes))
        print(f"{column}: {len(passes)} of {len(checks)} models, with {len(wanted) - len(missing)}", end=" ")
        print(f"of the {len(wanted)} operators that pass on llvm", *sorted(missing), sep="\n  not ")
        holds &= len(missing) <= (1 - least) * len(wanted)
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
