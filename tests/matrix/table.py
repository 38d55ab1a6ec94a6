"""Results, summed up as the matrix that docs/operators.json holds."""

import re
from collections import Counter, defaultdict

import onnx

from tests.matrix.results import FAILURES, PASSES

COLUMNS = {
    "relax/llvm": "Relax, llvm",
    "relax/baseline": "Relax, baseline",
    "relax/wasm32": "Relax, WebAssembly",
    "relax/cuda-compiled": "Relax, CUDA compiled",
    "relax/cuda-emulated": "Relax, CUDA emulated",
    "relax/cuda": "Relax, CUDA on a GPU",
    "relax-tvm/llvm": "Relax by TVM, llvm",
    "relay/llvm": "Relay, llvm",
    "relay/baseline": "Relay, baseline",
    "relay/cuda-compiled": "Relay, CUDA compiled",
    "relay/cuda-emulated": "Relay, CUDA emulated",
    "relay-tvm/llvm": "Relay by TVM, llvm",
    "relay-tvm/baseline": "Relay by TVM, baseline",
    "relay-tvm/cuda-compiled": "Relay by TVM, CUDA compiled",
    "relay-tvm/cuda-emulated": "Relay by TVM, CUDA emulated",
}
"""Always shown. A result in any other column adds that column."""


def with_hardware_results(matrix, published):
    """A GPU is seldom at hand, so its column stays as it was published until there are new results."""
    if matrix["gpus"]:
        return matrix
    rows = {
        name: row
        | {
            column: cell
            for column, cell in published["operators"].get(name, {}).items()
            if column in row and column.endswith("/cuda")
        }
        for name, row in matrix["operators"].items()
    }
    return matrix | {"gpus": published["gpus"], "operators": rows}


def summarise(results, operators):
    """A cell for each operator and column, and the totals of the official suite."""
    columns = list(COLUMNS) + sorted({result.column for result in results} - set(COLUMNS))
    passing = {(name, result.column) for result in results if result.outcome in PASSES for name in result.operators}
    evidence, totals = defaultdict(list), defaultdict(lambda: defaultdict(Counter))
    for result in results:
        for name in _concerned(result, passing):
            evidence[name, result.column].append(result)
        if result.suite != "own":
            totals[result.column][result.suite][result.outcome] += 1
    return {
        "onnx": onnx.__version__,
        "columns": columns,
        "gpus": sorted({result.gpu or "an unnamed GPU" for result in results if result.column.endswith("/cuda")}),
        "official": {
            column: {suite: dict(sorted(counts.items())) for suite, counts in totals[column].items()}
            for column in columns
            if column in totals
        },
        "operators": {name: {column: _cell(evidence[name, column]) for column in columns} for name in operators},
    }


def _concerned(result, passing):
    """A refused model of several operators speaks of those that the message names, or else of those that never pass."""
    if result.outcome != "refused" or len(result.operators) == 1:
        return result.operators
    named = set(re.findall(r"([\w.]+)(?:, | \()opset \d", result.reason)) & set(result.operators)
    return named or [name for name in result.operators if (name, result.column) not in passing]


def _cell(results):
    outcomes = {result.outcome for result in results}
    if outcomes & set(FAILURES):
        cell = {"status": "fail"}
    elif outcomes & set(PASSES):
        cell = {
            "status": "pass",
            "oracles": dict(sorted(Counter(r.oracle for r in results if r.outcome in PASSES).items())),
        }
    else:
        cell = {"status": "refused" if "refused" in outcomes else "not run"}
    for source in ("own", "official"):
        counts = Counter(r.outcome for r in results if (r.suite == "own") == (source == "own"))
        if counts:
            cell[source] = dict(sorted(counts.items()))
    if reasons := [result.reason for result in results if result.outcome == "refused"]:
        cell["reason"] = Counter(reasons).most_common(1)[0][0]
    return cell
