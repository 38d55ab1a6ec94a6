"""Compile generated graphs, compare them with onnxruntime, and reduce those that fail."""

import argparse
import itertools
import sys
import time
from collections import Counter
from pathlib import Path

from tests.fuzz.case import Case
from tests.fuzz.net import FOLDER, Net
from tests.fuzz.trial import ILL_CONDITIONED, PASS, REJECTED, Compiler

_USUAL_COUNT = 300
_PROGRESS_EVERY = 100
_MOST_UNJUDGED = 0.02
"""The share of graphs that may be rejected or ill-conditioned. Beyond it, the net itself has a fault."""


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the seeds count up from this one")
    parser.add_argument("--count", type=int, help=f"how many graphs; {_USUAL_COUNT} unless --minutes is given")
    parser.add_argument("--minutes", type=float, help="start no graph after this long")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--threads", type=int, default=1, help="for each compiled model")
    parser.add_argument("--kernels", choices=["auto", "own", "tvm"], default="own")
    parser.add_argument("--timeout", type=float, default=60, metavar="SECONDS", help="after which a graph has hung")
    parser.add_argument("--reduce", type=int, default=10, metavar="N", help="reduce only the first N failures")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where to keep those")
    parser.add_argument("--replay", type=Path, metavar="FOLDER", help="run one case that was kept, and nothing else")
    return parser


def _seeds(options):
    seeds = itertools.count(options.first)
    if options.minutes is None:
        return itertools.islice(seeds, _USUAL_COUNT if options.count is None else options.count)
    deadline = time.monotonic() + 60 * options.minutes
    return itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.islice(seeds, options.count))


def _summary(tally):
    outcomes = dict.fromkeys((PASS, ILL_CONDITIONED, REJECTED), 0) | tally
    return f"{tally.total()} graphs: " + ", ".join(f"{number} {outcome}" for outcome, number in outcomes.items())


def _fuzz(net, compiler, options):
    tally = Counter()
    failures = 0
    for seed, verdict in net.cast(_seeds(options), compiler):
        tally[verdict.outcome] += 1
        failures += verdict.is_failure
        if verdict.outcome != PASS:
            print(f"Seed {seed}: {verdict}", flush=True)
        if verdict.is_failure and failures <= options.reduce:
            print(f"\n{net.report(seed, verdict, compiler, options.folder)}\n", flush=True)
        if tally.total() % _PROGRESS_EVERY == 0:
            print(f"So far {_summary(tally)}", flush=True)
    print(_summary(tally))
    unjudged = tally[REJECTED] + tally[ILL_CONDITIONED]
    return tally[PASS] > 0 and not failures and unjudged <= max(_MOST_UNJUDGED * tally.total(), 1)


def _replay(net, compiler, folder):
    case = Case.load(folder)
    verdict = net.judge(case, compiler)
    print(case, verdict, sep="\n")
    return verdict.outcome == PASS


def main(arguments=None):
    options = _parser().parse_args(arguments)
    compiler = Compiler(options.target, options.threads, options.kernels)
    with Net(options.workers, options.timeout) as net:
        passed = _replay(net, compiler, options.replay) if options.replay else _fuzz(net, compiler, options)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
