"""Run the official suite, replay cross-checks, judge results, or write them up as the matrix."""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path

from relay_onnx.testing.contexts import TARGETS, target_names
from tests.matrix import gate, render, replaying, results
from tests.matrix.cases import load_cases
from tests.matrix.catalogue import catalogue
from tests.matrix.official import judge, run_cases
from tests.matrix.table import summarise, with_hardware_results
from tests.support.recording import recorded

ROOT = Path(__file__).parents[2]


def official(args):
    """Run the official suite with the installed TVM, and record the results."""
    cases = [case for case in load_cases(ROOT / "build") if re.search(args.only, case.name)][:: args.every]
    passed = {(r.column, r.case) for r in results.read(args.results) if r.outcome in ("pass", "exempt") and args.resume}

    def pending(name):
        return [case for case in cases if (results.column_of(name), case.name) not in passed]

    return _run("official", pending, judge, args)


def replay(args):
    """Run again, on other targets, the cheapest recorded cross-checks that together hold every operator."""
    checks = recorded(args.checks) if args.all else replaying.cheapest(recorded(args.checks))
    if not checks:
        sys.exit(f"there are no cross-checks in {args.checks}")
    return _run("replay", lambda name: checks, replaying.replay, args)


def _run(title, cases_for, judge, args):
    log, counts = results.Log(args.results), Counter()
    for name in args.target or target_names():
        cases = cases_for(name)
        for done, result in enumerate(run_cases(cases, name, args.workers, args.timeout, judge), 1):
            log.add(result)
            counts[result.outcome] += 1
            if result.outcome in results.FAILURES:
                print(f"{result.case}: {result.outcome}: {result.reason}", flush=True)
            if done % 200 == 0:
                print(f"{result.column}: {done} of {len(cases)}", flush=True)
    failed = sum(counts[outcome] for outcome in results.FAILURES)
    print(", ".join(f"{outcome} {count}" for outcome, count in sorted(counts.items())))
    print(f"{title}: {counts['pass'] + counts['frozen']} passed, {failed} failed", end="")
    print(f", {counts['refused'] + counts['exempt'] + counts['differs']} skipped")
    return 1 if failed else 0


def check(args):
    """Fail on a wrong answer, an operator without a cross-check, or a loss against docs/operators.json."""
    published = json.loads((args.docs / "operators.json").read_text())
    found = results.read(args.results)
    complaints = gate.complaints(found, catalogue(), published)
    print("\n".join(complaints) or f"The matrix holds on {', '.join(sorted({r.column for r in found}))}.")
    return 1 if complaints else 0


def write(args):
    """Write operators.md and operators.json from the recorded results."""
    matrix = summarise(results.read(args.results), catalogue())
    if (published := args.docs / "operators.json").exists():
        matrix = with_hardware_results(matrix, json.loads(published.read_text()))
    args.docs.mkdir(parents=True, exist_ok=True)
    (args.docs / "operators.md").write_text(render.markdown(matrix))
    (args.docs / "operators.json").write_text(render.as_json(matrix))
    return 0


def main():
    parser = argparse.ArgumentParser("python -m tests.matrix", description=__doc__)
    commands = parser.add_subparsers(required=True)
    parsers = {}
    for command in (official, replay, check, write):
        parsers[command] = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        parsers[command].set_defaults(command=command)
        parsers[command].add_argument("--results", type=Path, default=ROOT / "build/results", metavar="FOLDER")
    for command in (check, write):
        parsers[command].add_argument("--docs", type=Path, default=ROOT / "docs", metavar="FOLDER")
    for command in (official, replay):
        option = parsers[command].add_argument
        choices = [*TARGETS, *["wasm32"] * (command is replay)]
        option("--target", action="append", choices=choices, help="repeatable; by default, all that can run here")
        option("--workers", type=int, default=2)
        option("--timeout", type=int, default=300, metavar="SECONDS", help="how long a case may take")
    parsers[replay].add_argument("checks", type=Path, help="the folder that RELAY_TEST_RECORD has filled")
    parsers[replay].add_argument("--all", action="store_true", help="and not only the cheapest")
    option = parsers[official].add_argument
    option("--only", default="", metavar="REGEX", help="run the cases whose names match")
    option("--every", type=int, default=1, metavar="N", help="run every Nth case")
    option("--resume", action="store_true", help="leave out the cases that have already passed")
    args = parser.parse_args()
    return args.command(args)


if __name__ == "__main__":
    sys.exit(main())
