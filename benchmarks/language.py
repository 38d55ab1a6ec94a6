"""SmolLM2 beside onnxruntime-genai and onnxruntime, and a generated decoder of 3 billion weights."""

import argparse
import contextlib
import itertools
import json
import operator
import statistics
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from tokenizers import Tokenizer

import relay_onnx
from benchmarks.decoders import Decoder
from benchmarks.engines import OURS, Job, onnxruntime_session
from benchmarks.generation import GENERATORS, onnxruntime_steps, our_steps
from benchmarks.language_models import TITLES, folder_of
from benchmarks.large_model import measure
from benchmarks.report import Report
from benchmarks.speed import machine
from benchmarks.worker import Worker
from relay_onnx.core.dtypes import Array
from relay_onnx.testing.comparison import relative_error

STEPS = 32
CONTEXTS = (32, 1024)
LONG_CONTEXTS = (1000, 2000, 4000, 8000)
LARGE = Decoder(layers=28, width=3072, heads=24, shared_heads=8, hidden=8192, vocabulary=128_256, context=8192)

TEXT = """The ferry left the harbour an hour late, because the fog had not lifted. Most of the passengers stayed inside,
where the windows ran with water and a radio read out the shipping forecast. A retired teacher was explaining to her
grandson why the tide turns twice a day: the moon pulls on the near side of the earth more than on the far side, so the
sea bulges in two places at once. He listened politely, and then asked whether fish notice. She said that many of them
plan their whole lives around it. By noon the island was in sight, low and green, with a white lighthouse at one end."""


def prompt(length: int) -> list[int]:
    tokens = Tokenizer.from_file(str(folder_of("genai-int4") / "tokenizer.json")).compile().encode(TEXT).ids
    return np.resize(tokens, length).tolist()


def size_of(folder: Path, pattern: str) -> int:
    return sum(file.stat().st_size for file in folder.glob(pattern))


def race(name: str, job: Job, context: int, rounds: int, report: Report) -> dict[str, list[int]]:
    """Gives each engine's tokens."""
    request = {"prompt": prompt(context), "steps": STEPS}
    with contextlib.ExitStack() as stack:
        workers = {engine: stack.enter_context(Worker(engine, job, GENERATORS[engine])) for engine in GENERATORS}
        for worker in workers.values():
            worker.run(request)
        runs: dict[str, list[list]] = {engine: [] for engine in workers}
        for turn in range(rounds):
            for engine in np.roll(list(workers), turn):
                runs[engine].append(workers[engine].run(request))
        memory = {engine: worker.peak_memory() / 1e6 for engine, worker in workers.items()}

    prefill = {engine: 1e3 * statistics.median(run[0] for run in runs[engine]) for engine in runs}
    decoding = {engine: 1e3 * statistics.median(t for run in runs[engine] for t in run[1]) for engine in runs}
    where = {"File": TITLES[name], "Context": str(context)}
    for phase, times, least in (("A token", decoding, 1.3), ("The prompt", prefill, 1.2)):
        ratio = min(elapsed for engine, elapsed in times.items() if engine != OURS) / times[OURS]
        cells = {f"{phase}, ms: {OURS}" if engine == OURS else engine: f"{t:.4g}" for engine, t in times.items()}
        verdict = report.judged(f"the speed-up of {phase.lower()} of {name} at {context}", ratio, least=least)
        report.add(**where, **cells, **{"Faster peer / ours": verdict})
    share = report.judged(f"the memory of {name} at {context}", memory[OURS] / memory["onnxruntime-genai"], most=1)
    cells = {f"Peak MB: {OURS}" if engine == OURS else engine: f"{size:.0f}" for engine, size in memory.items()}
    report.add(**where, **cells, **{"Ours / genai's": share})
    return {engine: runs[engine][0][2][:STEPS] for engine in runs}


def distance_ratio(name: str, job: Job) -> float:
    """Of the logits from those of the float model, ours over onnxruntime's. Half the text is decoded token by token."""
    tokens = prompt(128)
    pieces = [tokens[:64], *([token] for token in tokens[64:])]
    exact = Job(folder_of(f"{name.split('-')[0]}-fp32") / "model.onnx", job.library, job.threads)
    steps = [
        our_steps(relay_onnx.load(job.library)),
        *(onnxruntime_steps(onnxruntime_session(j), j) for j in (job, exact)),
    ]
    ours, theirs, expected = (np.concatenate(list(map(step, pieces))) for step in steps)
    return relative_error(ours, expected) / relative_error(theirs, expected)


def growth(name: str, job: Job, report: Report) -> None:
    """The states take turns, so that the machine's drift reaches them alike."""
    model = relay_onnx.load(job.library, threads=job.threads)
    steps = {context: our_steps(model) for context in LONG_CONTEXTS}
    for context, step in steps.items():
        for piece in np.reshape(prompt(context), (-1, 500)):
            step(piece)
    times: dict[int, list[float]] = {context: [] for context in steps}
    for _ in range(STEPS):
        for context, step in steps.items():
            times[context] += timeit.repeat(partial(step, [1]), number=1, repeat=2)[1:]
    medians = {context: 1e3 * statistics.median(seconds) for context, seconds in times.items()}
    first, second, *_, last = LONG_CONTEXTS
    slopes = [(medians[b] - medians[a]) / (b - a) for a, b in itertools.pairwise(LONG_CONTEXTS)]
    report.judged(
        f"the time for each token of context of {name} at {last}, over that at {second}",
        (medians[last] / last) / (medians[second] / second),
        most=1,
    )
    cells = {f"{'ms for a token at ' * (context == first)}{context}": f"{t:.3g}" for context, t in medians.items()}
    report.add(File=TITLES[name], **cells, **{"ms more for each 1,000": ", ".join(f"{1000 * s:.1f}" for s in slopes)})


def measure_file(name: str, args: argparse.Namespace, report: Report) -> None:
    folder = folder_of(name)
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(folder / "model.onnx", Path(scratch, "model.so"), args.threads)
        _, seconds = measure(Path(scratch), "-m", "relay_onnx", "compile", str(job.model), "--state", "auto")
        tokens = [race(name, job, context, args.rounds * (3 if context < 100 else 1), report) for context in CONTEXTS]
        if name.endswith("fp32"):
            same = min(sum(map(operator.eq, found[OURS], found["onnxruntime"])) for found in tokens)
            report.judged(f"the number of onnxruntime's tokens that {name} gives", same, least=STEPS)
            answers = f"{same} of its {STEPS} tokens"
        else:
            answers = (
                report.judged(f"the distance of {name}", distance_ratio(name, job), most=1.15) + " of its distance"
            )
        size = size_of(Path(scratch), "model.so*") / size_of(folder, "model.onnx*")
        report.add(
            File=TITLES[name],
            Seconds_to_compile=report.judged(f"the time to compile {name}", seconds, most=20),
            **{"Library / file": report.judged(f"the size of {name}", size, most=1.1), "Beside onnxruntime": answers},
        )
        if name in args.long:
            growth(name, job, report)


RUN_LARGE = """
import sys, numpy
from pathlib import Path
from benchmarks import engines, generation
job = engines.Job(Path(sys.argv[1], "model.onnx"), Path(sys.argv[1], "model.so"), 2)
if sys.argv[2] == engines.OURS:
    step = generation.our_steps(__import__("relay_onnx").load(job.library))
else:
    step = generation.onnxruntime_steps(engines.onnxruntime_session(job), job)
numpy.save(Path(sys.argv[1], sys.argv[2]), numpy.concatenate([step(tokens) for tokens in ([5, 70_000, 9], [11])]))
"""


def measure_large(report: Report) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with (folder / "model.onnx.data").open("wb") as file:

            def store(array: Array, name: str) -> onnx.TensorProto:
                dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                tensor = onnx.TensorProto(name=name, data_type=dtype, dims=array.shape, data_location="EXTERNAL")
                tensor.external_data.add(key="location", value="model.onnx.data")
                tensor.external_data.add(key="offset", value=str(file.tell()))
                file.write(array)
                return tensor

            onnx.save(LARGE.model(store), folder / "model.onnx")
        sizes = {"num_key_value_heads": LARGE.shared_heads, "head_size": LARGE.head_size}
        (folder / "genai_config.json").write_text(json.dumps({"model": {"decoder": sizes}}))
        size = size_of(folder, "model.onnx*")
        peak, seconds = measure(folder, "-m", "relay_onnx", "compile", "model.onnx", "--state", "auto")
        for engine in (OURS, "onnxruntime"):
            measure(Path(__file__).parents[1], "-c", RUN_LARGE, scratch, engine)
        error = relative_error(np.load(folder / f"{OURS}.npy"), np.load(folder / "onnxruntime.npy"))
    report.judged("the large decoder's distance from onnxruntime", error, most=0.05)
    report.add(
        Generated_decoder=f"{LARGE.parameters / 1e9:.1f} billion weights, {size / 1e9:.2f} GB",
        Seconds_to_compile=f"{seconds:.0f}",
        **{"Peak memory / file": report.judged("the memory to compile the large decoder", peak / size, most=3)},
        Distance_from_onnxruntime=f"{error:.1e}",
    )


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.language", description=__doc__)
    parser.add_argument("--files", nargs="*", choices=TITLES, default=list(TITLES))
    parser.add_argument(
        "--long", nargs="*", choices=TITLES, default=["genai-int4", "optimum-qdq"], help="up to 8,000 tokens"
    )
    parser.add_argument("--large", action=argparse.BooleanOptionalAction, default=True, help="it needs 4 GB of disk")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--rounds", type=int, default=3, help="at the long context; the short one has three times as many"
    )
    parser.add_argument("--output", type=Path, default=Path("build/bench/language.md"), metavar="FILE")
    args = parser.parse_args()
    report = Report()
    if args.large:  # first, since a child's peak memory starts from its parent's
        measure_large(report)
    for name in args.files:
        measure_file(name, args, report)
    page = f"{machine('onnxruntime', 'onnxruntime-genai')}. {args.threads} threads.\n\n{report}\n"
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(page)
    print(page)
    return 1 if report.misses else 0


if __name__ == "__main__":
    sys.exit(main())
