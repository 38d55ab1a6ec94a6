"""Cross-checks as files, so that they can be run again where pytest cannot: in batches, or on another machine."""

import hashlib
import os
import pickle
from dataclasses import dataclass
from pathlib import Path

from tests.matrix.results import operators_in


@dataclass(frozen=True)
class CrossCheck:
    name: str
    model: bytes
    operators: list[str]
    options: dict
    """For `relay_onnx.compile`."""
    datasets: list[tuple[list, list]]
    """Inputs and expected outputs, in graph order."""
    oracle: str
    rtol: float
    atol: float


def record(model, options, datasets, answers, rtol, atol):
    """Keep a cross-check that has passed, if RELAY_TEST_RECORD names a folder."""
    if folder := os.environ.get("RELAY_TEST_RECORD"):
        answers, data = list(answers), model.SerializeToString()
        digest = hashlib.sha256(data + repr(options).encode()).hexdigest()[:12]
        name = f"{os.environ['PYTEST_CURRENT_TEST'].removesuffix(' (call)')} {digest}"
        pairs = [(inputs, answer.outputs) for inputs, answer in zip(datasets, answers, strict=True)]
        check = CrossCheck(name, data, operators_in(model), options, pairs, answers[0].oracle, rtol, atol)
        Path(folder).mkdir(parents=True, exist_ok=True)
        (Path(folder) / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.pickle").write_bytes(pickle.dumps(check))


def recorded(folder):
    return sorted((pickle.loads(path.read_bytes()) for path in folder.glob("*.pickle")), key=lambda check: check.name)


def cover(checks, cost=lambda check: 1, chosen=()):
    """Those chosen and then, until every operator is there, always the one that adds the most for its cost."""
    chosen, priced = list(chosen), [(check, cost(check)) for check in checks]
    missing = {name for check in checks for name in check.operators}.difference(*(c.operators for c in chosen))

    def worth(pair):
        check, price = pair
        return len(missing.intersection(check.operators)) / price, -len(check.model)

    while missing:
        chosen.append(max(priced, key=worth)[0])
        missing.difference_update(chosen[-1].operators)
    return chosen


def covering(checks):
    """What CUDA replays: the checks of its own tests, and few others."""
    return cover(checks, chosen={c.model: c for c in checks if c.name.startswith("tests/cuda/")}.values())
