"""What a test found out about some operators, and the folder where such results wait to become the matrix."""

import json
import os
import time
from dataclasses import asdict, dataclass

from relay_onnx.importer import ordering
from relay_onnx.importer.registry import canonical_domain, qualified
from relay_onnx.runtime.installed import installed_dialect

REFERENCE_COLUMN = "relax/llvm"
COMPILED, EMULATED, ON_GPU = "cuda-compiled", "cuda-emulated", "cuda"
"""The three tiers of CUDA, as the names of targets."""
PASSES = ("pass", "frozen")
FAILURES = ("wrong", "error", "crash", "hang")


@dataclass(frozen=True)
class Result:
    column: str
    """The dialect, with -tvm for TVM's own kernels, and the target's name: relax/baseline or relay-tvm/llvm."""
    suite: str
    """own, or the kind of an official case: node or simple."""
    case: str
    operators: list[str]
    outcome: str
    """One of PASSES or FAILURES, refused, exempt, or differs."""
    oracle: str = ""
    reason: str = ""
    gpu: str = ""
    """The card and the commit, for a result from the GPU bundle."""


def kernels_under_test():
    """Never auto, which would hide that a module cannot be lifted."""
    return os.environ.get("RELAY_TEST_KERNELS") or "own"


def column_of(target_name):
    return f"{installed_dialect()}{'-tvm' * (kernels_under_test() == 'tvm')}/{target_name}"


def operators_in(model):
    """The operators that a model's outputs depend on, those in subgraphs and in local functions included."""
    functions = {(canonical_domain(f.domain), f.name, f.overload): f for f in model.functions}
    found, expanded = set(), set()

    def visit(nodes, outputs):
        for node in ordering.needed_in_order(nodes, outputs):
            key = (canonical_domain(node.domain), node.op_type, node.overload)
            if key not in functions:
                found.add(qualified(*key[:2]))
            elif key not in expanded:
                expanded.add(key)
                visit(functions[key].node, functions[key].output)
            for graph in ordering.subgraphs(node):
                visit(graph.node, [info.name for info in graph.output])

    visit(model.graph.node, [info.name for info in model.graph.output])
    return sorted(found)


def one_line(error):
    return " ".join(str(error).split())[:400]


class Log:
    """One run's file of results. Each is written at once, so an interrupted run still counts."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{time.time_ns()}.jsonl"

    def add(self, result):
        with self.path.open("a") as file:
            file.write(json.dumps(asdict(result)) + "\n")


def read(folder):
    """The results of all runs. Where a case ran more than once in a column, the latest run speaks for it."""
    latest = {}
    for path in sorted(folder.glob("*.jsonl")):
        run = {}
        for line in path.read_text().splitlines():
            result = Result(**json.loads(line))
            run.setdefault((result.column, result.suite, result.case), []).append(result)
        latest |= run
    return [result for key in sorted(latest) for result in latest[key]]
