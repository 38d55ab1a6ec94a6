"""The matrix as Markdown and as JSON."""

import json

from tests.matrix.results import FAILURES
from tests.matrix.table import COLUMNS

_LETTERS = {"official": "S", "onnxruntime": "O", "onnx.reference": "R", "specification": "T", "": ""}

_PAGE = """\
# Operators

`make matrix` writes this page and [operators.json](operators.json) from test results, with onnx {onnx}. Do not edit
them. `llvm` is the CPU that ran the tests, and `baseline` a CPU without wide vectors. WebAssembly runs in Node.
A column "by TVM" is built with `kernels="tvm"`, and the others with our kernels. Where it can, "Relax by TVM"
avoids the inputs that [TVM's kernels get wrong](architecture.md#the-module): empty ones,
NaNs and infinities.

**{hardware}**
"CUDA compiled" means only that nvcc builds the kernels, and "CUDA emulated" that they give the right answers when run
on a CPU. [cuda.md](cuda.md) describes the three tiers.

## The official suite

These are onnx's node cases and its "simple" models, at the suite's tolerances, with shapes and dtypes checked.

- **Pass**: from an exported and reloaded library, compiled without sight of any input value.
- **Frozen**: passes through `relay_onnx.backend`, which compiles at the first run and freezes the operands that must
  be constant.
- **Refused**: an `UnsupportedError` that gives the reason.
- **Differs**: a known miss of the expected values. `tests/matrix/cases.py` lists each with its reason.
- **Exempt**: only shapes and dtypes are checked. The outputs are random, or the case's expanded graph cannot reach
  the accuracy that it asks for.
- **Failed**: a wrong answer, any other error, a crash or a hang.

{totals}

It has not been run in the other columns.

## By operator

A cell counts the cases that pass and hold the operator, by their oracle: **S** the official suite's expected values,
**O** onnxruntime, **R** `onnx.reference`, where onnxruntime lacks the operator, opset or dtype, and **T** an answer
that the test states. A number alone counts cases that were only compiled. A star means that others were refused.

{operators}

## Refusals

The most frequent message for each operator.

{refusals}
"""


def markdown(matrix):
    columns, gpus = matrix["columns"], matrix["gpus"]
    return _PAGE.format(
        onnx=matrix["onnx"],
        hardware=f"CUDA has run on {', '.join(gpus)}." if gpus else "CUDA has not yet run on hardware.",
        totals=_table(
            ["Column", "Suite", "Cases", "Pass", "Frozen", "Refused", "Exempt", "Differs", "Failed"], _totals(matrix)
        ),
        operators=_table(
            ["Operator", *map(_title, columns)],
            [[name, *(_cell(row[column]) for column in columns)] for name, row in matrix["operators"].items()],
        ),
        refusals=_table(["Operator", "Columns", "Message"], _refusals(matrix)),
    )


def as_json(matrix):
    """A line for each cell, so that a diff shows which have changed."""

    def lines(value, depth):
        if not isinstance(value, dict) or not value or depth == 3:
            return json.dumps(value)
        items = (f"{' ' * (depth + 1)}{json.dumps(key)}: {lines(item, depth + 1)}" for key, item in value.items())
        return "{\n" + ",\n".join(items) + f"\n{' ' * depth}}}"

    return lines(matrix, 0) + "\n"


def _title(column):
    return COLUMNS.get(column, column)


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(str(item).replace('|', '&#124;') for item in line)} |" for line in lines)


def _totals(matrix):
    for column in matrix["columns"]:
        for suite, counts in matrix["official"].get(column, {}).items():
            shown = [counts.get(outcome, 0) for outcome in ("pass", "frozen", "refused", "exempt", "differs")]
            yield [_title(column), suite, sum(counts.values()), *shown, sum(counts.get(kind, 0) for kind in FAILURES)]


def _cell(cell):
    if cell["status"] != "pass":
        return cell["status"]
    counts = (f"{n}{'/'.join(map(_LETTERS.get, oracles.split('/')))}" for oracles, n in cell["oracles"].items())
    return " ".join(counts) + "*" * ("reason" in cell)


def _refusals(matrix):
    for name, row in matrix["operators"].items():
        columns_by_reason = {}
        for column, cell in row.items():
            if "reason" in cell:
                columns_by_reason.setdefault(cell["reason"], []).append(_title(column))
        for reason, columns in columns_by_reason.items():
            yield [name, "; ".join(columns), reason]
