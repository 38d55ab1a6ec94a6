"""Trials in worker processes, so that a crash or a hang is an outcome of its seed like any other."""

import multiprocessing
from concurrent.futures import FIRST_COMPLETED, TimeoutError, wait
from itertools import islice
from pathlib import Path

import pebble

from tests.fuzz.case import count
from tests.fuzz.generator import generate
from tests.fuzz.reduction import reduce
from tests.fuzz.trial import REJECTED, Verdict, judge
from tests.matrix.results import one_line
from tests.support.processes import share_cores

FOLDER = Path("build/fuzz")

_TRIALS_PER_WORKER = 300  # compiled code is never unloaded
_MOST_TRIALS = 200
_MOST_TRIALS_OF_A_HANG = 12


def _judge_seed(seed, compiler):
    try:
        case = generate(seed)
    except Exception as error:  # a faulty motif must not end a long run
        return Verdict(REJECTED, f"{type(error).__name__}: {one_line(error)}")
    return judge(case, compiler)


class Net:
    def __init__(self, workers=1, timeout=120):
        share_cores()
        self._workers = workers
        self._timeout = timeout
        self._pool = pebble.ProcessPool(workers, _TRIALS_PER_WORKER, context=multiprocessing.get_context("spawn"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pool.stop()
        self._pool.join()

    def cast(self, seeds, compiler):
        """Each seed with its verdict, as it finishes. Seeds are drawn only as they are needed."""
        seeds = iter(seeds)
        running = {}
        while True:
            for seed in islice(seeds, 2 * self._workers - len(running)):
                running[self._start(_judge_seed, seed, compiler)] = seed
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), self._verdict(future)

    def judge(self, case, compiler):
        return self._verdict(self._start(judge, case, compiler))

    def judge_seed(self, seed, compiler):
        return self._verdict(self._start(_judge_seed, seed, compiler))

    def reduce(self, case, verdict, compiler):
        """The smallest case with the same outcome."""
        most_trials = _MOST_TRIALS_OF_A_HANG if verdict.outcome == "hang" else _MOST_TRIALS
        return reduce(case, lambda simpler: self.judge(simpler, compiler).outcome == verdict.outcome, most_trials)

    def report(self, seed, verdict, compiler, folder):
        """Reduces a failure, keeps it in the folder, and tells how to repeat it."""
        case = generate(seed)
        smallest = self.reduce(case, verdict, compiler)
        folder /= str(seed)
        case.save(folder / "whole")
        smallest.save(folder / "reduced")
        command = f"python -m tests.fuzz --target '{compiler.target}' --threads {compiler.threads}"
        command += f" --kernels {compiler.kernels}"
        sizes = f"{count(case.model.graph.node)} nodes to {count(smallest.model.graph.node)}"
        lines = [
            f"Seed {seed}, reduced from {sizes}: {self.judge(smallest, compiler)}",
            str(smallest),
            f"# the whole graph:   {command} --first {seed} --count 1",
            f"# the reduced graph: {command} --replay {folder / 'reduced'}",
        ]
        return "\n".join(lines)

    def _start(self, trial, *arguments):
        return self._pool.schedule(trial, arguments, timeout=self._timeout)

    def _verdict(self, future):
        try:
            return future.result()
        except TimeoutError:
            return Verdict("hang", f"no answer within {self._timeout} s")
        except pebble.ProcessExpired as error:
            return Verdict("crash", f"the worker died with the status {error.exitcode}")
