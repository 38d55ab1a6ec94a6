"""Check every case in this folder, and time the real models beside PyTorch where that is installed."""

import argparse
import importlib.util
import json
import multiprocessing
import pickle
import statistics
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE / "packages"))

import numpy as np  # noqa: E402
from comparison import assert_same, relative_error  # noqa: E402

import relay_onnx  # noqa: E402
from relay_onnx.runtime import gpu  # noqa: E402
from relay_onnx.runtime.library import Library  # noqa: E402

SECONDS_PER_CASE = 60
REPEATS = 8  # only launches that keep coming back are replayed as a graph


def fields_of(library):
    return pickle.loads(library.with_suffix(".pickle").read_bytes())


def judge(library):
    case = fields_of(library)
    try:
        model = relay_onnx.load(library)
        for feeds, expected in case["datasets"] * REPEATS:
            assert_same(model.run(feeds), expected, case["rtol"], case["atol"])
    except Exception as error:
        return "wrong" if isinstance(error, AssertionError) else "error", " ".join(str(error).split())[:400]
    return "pass", ""


def serve(connection):
    while True:
        connection.send(judge(connection.recv()))


def outcomes(libraries):
    """A failed kernel ruins its process's use of the GPU, so each failure gets a new worker."""
    spawn, worker = multiprocessing.get_context("spawn"), None
    for library in libraries:
        if worker is None:
            ours, theirs = spawn.Pipe()
            worker = spawn.Process(target=serve, args=(theirs,), daemon=True)
            worker.start()
            theirs.close()
        ours.send(library)
        try:
            outcome = ours.recv() if ours.poll(SECONDS_PER_CASE) else ("hang", f"no answer in {SECONDS_PER_CASE} s")
        except (EOFError, OSError):
            outcome = "crash", "the worker died"
        if outcome[0] != "pass" or library == libraries[-1]:
            worker.kill()
            worker = None
        yield outcome


def milliseconds(call, runs):
    """The median, after as many runs again to warm up."""
    times = []
    for _ in range(2 * runs):
        start = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[runs:])


def measure(library, device, runs):
    """With PyTorch at hand, inputs and outputs stay on the device for both."""
    case = fields_of(library)
    report = {key: case[key] for key in ("model", "variant", "tolerance")} | {"peers": {}}
    model = relay_onnx.load(library)
    feeds = {name: np.repeat(x, case["batch"], 0) for name, x in case["feeds"].items()}
    outputs = model.run(feeds)
    if importlib.util.find_spec("torch"):
        import peers
        import torch

        feeds = {name: torch.from_numpy(x).to(device) for name, x in feeds.items()}
        outputs = [torch.from_dlpack(output).cpu().numpy() for output in model.run(feeds)]
        if case["model"] in peers.MODELS:
            for peer, is_compiled in (("PyTorch", False), ("torch.compile", True)):
                calls = peers.calls(case["model"], feeds, device, getattr(torch, case["precision"]), is_compiled)
                try:
                    report["peers"][peer] = min(milliseconds(call, runs) for call in calls)
                except Exception as error:  # torch.compile needs Triton and a C compiler
                    print(f"{library.stem}: {peer} has failed: {' '.join(str(error).split())[:200]}", flush=True)
    expected = [np.repeat(y, case["batch"], 0) for y in case["expected"]]
    error = max(relative_error(*pair) for pair in zip(outputs, expected, strict=True))
    return report | {"relative_error": error, "ms": milliseconds(lambda: model.run(feeds), runs)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=HERE, metavar="FOLDER", help="where to write the results")
    parser.add_argument("--runs", type=int, default=100, help="how many runs of each model are timed")
    parser.add_argument("--only", default="*", metavar="GLOB", help="which libraries to time, such as 'minilm-*'")
    args = parser.parse_args()
    libraries = sorted(HERE.glob("cases/*.so"))
    kind = Library(libraries[0]).description.target["kind"]
    card = gpu.require().name if kind == "cuda" else ""
    args.out.mkdir(parents=True, exist_ok=True)

    passed = 0
    with (args.out / f"{time.time_ns()}.jsonl").open("w", buffering=1) as results:
        for library, (outcome, reason) in zip(libraries, outcomes(libraries), strict=True):
            case = fields_of(library)
            result = {"column": f"relax/{kind}", "suite": "own", "case": case["name"], "operators": case["operators"]}
            result |= {"outcome": outcome, "oracle": case["oracle"], "reason": reason, "gpu": card}
            print(json.dumps(result), file=results)
            passed += outcome == "pass"
            if outcome != "pass":
                print(f"{case['name']}: {outcome}: {reason}", flush=True)
    print(f"{passed} of {len(libraries)} cases pass on {card or 'the CPU'}", flush=True)

    timings = []
    for path in sorted(HERE.glob(f"timed/{args.only}.so")):
        timings.append(row := measure(path, "cuda" if card else "cpu", args.runs))
        (args.out / "timings.json").write_text(json.dumps({"gpu": card, "models": timings}, indent=1))
        others = "".join(f", {peer} {ms:.3f} ms" for peer, ms in row["peers"].items())
        print(f"{path.stem}: {row['ms']:.3f} ms{others}, relative error {row['relative_error']:.1e}", flush=True)
    return 0 if passed == len(libraries) and all(row["relative_error"] <= row["tolerance"] for row in timings) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except relay_onnx.Error as error:
        sys.exit(f"error: {error}")
