"""Compile recorded cross-checks with nvcc, run them on the emulator, and tell the matrix of both."""

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, TimeoutError
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pebble

import relay_onnx
from relay_onnx.backends.cuda import nvcc
from relay_onnx.backends.cuda.device import CudaDevice
from relay_onnx.backends.cuda.source import translation_unit
from tests.cuda import emulator
from tests.matrix.cases import Case, load_cases
from tests.matrix.official import judge, result_of
from tests.matrix.replaying import cheapest, replay
from tests.matrix.results import (
    COMPILED,
    EMULATED,
    FAILURES,
    REFERENCE_COLUMN,
    Log,
    column_of,
    kernels_under_test,
    one_line,
)
from tests.support.processes import share_cores
from tests.support.recording import covering, recorded

ROOT = Path(__file__).parents[2]
ARCHITECTURES = ["sm_80", "sm_90"]
LEAST_SHARES = {COMPILED: 0.95, EMULATED: 0.95}
_BATCH = 12
_CHECKS_PER_WORKER = 300  # a loaded library is never unloaded
_SECONDS_PER_CHECK = 300


def _start_worker(driver):
    os.environ["EMULATED_GPU"] = ARCHITECTURES[-1]
    emulator.load_driver(driver)
    warnings.simplefilter("ignore")


@contextlib.contextmanager
def _without_nvcc():
    """Gives a list that collects the kernels of what is built within."""
    kernels = []

    def fatbin(device):
        kernels.extend(device.kernels)
        return emulator.with_source(emulator.NO_MACHINE_CODE, translation_unit(device.kernels))

    with mock.patch.object(CudaDevice, "fatbin", fatbin):
        yield kernels


def _emulate(check):
    """The outcome, its reason, and the model's kernels."""
    collecting = _without_nvcc
    if kernels_under_test() == "tvm":
        from tests.cuda.relay_device import receiving_kernels as collecting
    with collecting() as kernels:
        return *(judge if isinstance(check, Case) else replay)(check, "cuda"), kernels


def emulated(checks, workers):
    """What `_emulate` gives for each check. A kernel that leaves its memory kills its worker."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        driver = emulator.build_driver(Path(folder))
        with pebble.ProcessPool(
            workers, _CHECKS_PER_WORKER, initializer=_start_worker, initargs=(driver,), context=spawn
        ) as pool:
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
    """A result for each check in each tier. Official cases are only emulated."""
    built = []
    for check, (outcome, reason, kernels) in zip(checks, emulated(checks, workers), strict=True):
        yield (result := result_of(check, EMULATED, outcome, reason))
        if isinstance(check, Case):
            continue
        if kernels or outcome == "pass":
            built.append((result, kernels))
        else:
            yield replace(result, column=column_of(COMPILED), oracle="")
    batches = [built[start : start + _BATCH] for start in range(0, len(built), _BATCH)]
    with ThreadPoolExecutor(workers) as pool:
        verdicts = pool.map(lambda batch: compiled([kernels for _, kernels in batch]), batches)
        for batch, outcomes in zip(batches, verdicts, strict=True):
            for (result, _), (outcome, reason) in zip(batch, outcomes, strict=True):
                yield replace(result, column=column_of(COMPILED), outcome=outcome, oracle="", reason=reason)


def passing_on_llvm(checks):
    """The operators of these checks, and any others that pass in the published matrix."""
    path = ROOT / "docs/operators.json"
    published = json.loads(path.read_text())["operators"] if path.exists() else {}
    names = {name for name, row in published.items() if row[REFERENCE_COLUMN]["status"] == "pass"}
    return names.union(*(check.operators for check in checks))


def main():
    parser = argparse.ArgumentParser("python -m tests.cuda.tiers", description=__doc__)
    parser.add_argument(
        "checks",
        type=Path,
        nargs="?",
        help="the folder that RELAY_TEST_RECORD has filled; without it, the official suite",
    )
    parser.add_argument("--only", metavar="REGEX", help="run all checks whose names match, not a covering few")
    parser.add_argument("--results", type=Path, default=ROOT / "build/results", metavar="FOLDER")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    share_cores()
    checks = recorded(args.checks) if args.checks else load_cases(ROOT / "build")
    if args.only is not None:
        checks = [check for check in checks if re.search(args.only, check.name)]
    elif args.checks:
        checks = (cheapest if kernels_under_test() == "tvm" else covering)(checks)
    if not checks:
        parser.error(f"there are no such checks in {args.checks}")

    log, results = Log(args.results), []
    for result in run(checks, args.workers):
        log.add(result)
        results.append(result)
        if result.outcome in FAILURES or (args.checks and result.outcome != "pass"):
            print(f"{result.case} on {result.column}: {result.outcome}: {result.reason}", flush=True)
    holds = not any(result.outcome in FAILURES for result in results)
    if not args.checks:
        print(", ".join(f"{outcome} {n}" for outcome, n in sorted(Counter(r.outcome for r in results).items())))
        return 0 if holds else 1
    wanted = passing_on_llvm(checks) if args.only is None else {name for check in checks for name in check.operators}
    for tier, least in LEAST_SHARES.items():
        column = column_of(tier)
        passes = [result for result in results if result.column == column and result.outcome == "pass"]
        missing = wanted.difference(*(result.operators for result in passes))
        print(f"{column}: {len(passes)} of {len(checks)} models, with {len(wanted) - len(missing)}", end=" ")
        print(f"of the {len(wanted)} operators that pass on llvm", *sorted(missing), sep="\n  not ")
        holds &= len(missing) <= (1 - least) * len(wanted)
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
