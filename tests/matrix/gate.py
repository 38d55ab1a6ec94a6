"""What stops a change from landing."""

from tests.matrix.results import FAILURES, PASSES, REFERENCE_COLUMN
from tests.matrix.table import summarise


def complaints(results, operators, published):
    """Judge each column, and each suite in it, that has results. `published` is the matrix in docs/."""
    if not results:
        return ["there are no results"]
    matrix = summarise(results, operators)
    ran = {(result.column, "own" if result.suite == "own" else "official") for result in results}
    return [
        *(f"{r.case} on {r.column}: {r.outcome}: {r.reason}" for r in results if r.outcome in FAILURES),
        *_unchecked(matrix, operators, ran),
        *_lost_cells(matrix, published, ran),
        *_lost_cases(matrix, published),
    ]


def _passes(counts, outcomes=PASSES):
    return sum(counts.get(outcome, 0) for outcome in outcomes)


def _unchecked(matrix, operators, ran):
    for name, way in operators.items():
        if way == "converter" or (way == "function body" and "." not in name):
            for column, cell in matrix["operators"][name].items():
                # The other columns may replay only what has passed, and answer to the published cells alone.
                if column in ("relax/llvm", "relay/llvm") and (column, "own") in ran and not _is_checked(cell, column):
                    yield f"{name} has a {way}, but no cross-check on {column}"


def _is_checked(cell, column):
    """Where the official cases show that an operator works, a test of its refusal is not enough."""
    own = cell.get("own", {})
    return _passes(own) or (own and (column != REFERENCE_COLUMN or cell["status"] == "refused"))


def _lost_cells(matrix, published, ran):
    for name, row in published["operators"].items():
        for column, source in sorted(ran):
            cell = matrix["operators"].get(name, {}).get(column, {})
            if _passes(row.get(column, {}).get(source, {})) and not _passes(cell.get(source, {})):
                yield f"{name} no longer passes any {source} case on {column}: {cell.get('reason', 'none ran')}"


def _lost_cases(matrix, published):
    for column, suites in matrix["official"].items():
        for suite, before in published["official"].get(column, {}).items():
            for outcomes, how in ((PASSES, "pass"), (["pass"], "pass without frozen operands")):
                now, then = _passes(suites.get(suite, {}), outcomes), _passes(before, outcomes)
                if now < then:
                    yield f"{now} official {suite} cases {how} on {column}, down from {then}"
