"""Run applications unchanged on onnxruntime and on relay_onnx.ort, compare what they say, and time their starts."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks import language_models
from benchmarks.models import CACHE, environment
from relay_onnx.cli import terminal

ENGINES = {"onnxruntime": "onnxruntime", "relay_onnx": "relay_onnx.ort"}

_PACKAGES = (
    "magika==1.0.3",
    "rapidocr-onnxruntime==1.4.4",
    "ddddocr==1.6.1",
    "faster-whisper==1.2.1",
    "piper-tts==1.8.0",
)
_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_RECORDING = CACHE / "speech.wav"

_START = """
import importlib, json, sys, time
import numpy
started = time.perf_counter()
module = importlib.import_module(sys.argv[1])
imported = time.perf_counter()
session = module.InferenceSession(sys.argv[2], providers=["CPUExecutionProvider"])
print(json.dumps([imported - started, time.perf_counter() - imported]))
"""


def _small(*arguments):
    return [environment("applications-environment", *_PACKAGES), *arguments]


def _optimum(*arguments):
    return [language_models.optimum_python(), *arguments]


def _piper(recording=os.devnull):
    hf_hub_download(_VOICE[0], f"{_VOICE[1]}.json")
    return _small("speak", hf_hub_download(*_VOICE), recording)


def _whisper():
    if not _RECORDING.exists():
        _outcome(_piper(_RECORDING), "onnxruntime")
    return _small("detect_speech", _RECORDING)


APPLICATIONS = {
    "magika": lambda: _small("magika"),
    "rapidocr": lambda: _small("rapidocr"),
    "ddddocr": lambda: _small("ddddocr"),
    "faster-whisper": _whisper,
    "piper": _piper,
    "optimum-embedding": lambda: _optimum("embed", "Xenova/all-MiniLM-L6-v2"),
    "optimum-generation": lambda: _optimum("generate", language_models.folder_of("optimum-fp32")),
}
"""Each gives a Python, a function in programs.py, and its arguments."""


def _printed(*command):
    settings = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "RELAY_ONNX_PATH": json.dumps(_paths())}
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def _paths():
    return [str(Path(__file__).parents[1]), *sys.path]


def _outcome(application, engine):
    python, function, *arguments = application
    return _printed(python, Path(__file__).with_name("programs.py"), function, engine, *arguments)


def is_same(ours, theirs):
    """Texts and whole numbers are equal, and floats are within 1e-3, or 1e-5 of zero."""
    if isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-3, abs_tol=1e-5)
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(is_same, ours, theirs))
    return ours == theirs


def start_times(model, repeats):
    """For each engine, the milliseconds to import it and to create a session: medians over new processes."""
    runs = [
        [_printed(sys.executable, "-c", _START, module, model) for module in ENGINES.values()] for _ in range(repeats)
    ]
    return [[1e3 * statistics.median(times) for times in zip(*own, strict=True)] for own in zip(*runs, strict=True)]


def compare(names):
    """Gives the models that the applications have used, and the names of those that say something else."""
    models = []
    differing = []
    for name in names:
        application = APPLICATIONS[name]()
        theirs, ours = (_outcome(application, engine) for engine in ENGINES)
        agrees = is_same(ours["answer"], theirs["answer"]) and theirs["is_real_loaded"] and not ours["is_real_loaded"]
        terminal.say(f"{name}: {'the same' if agrees else 'DIFFERENT'}: {json.dumps(ours['answer']):.200}")
        if not agrees:
            terminal.say(f"  here: {json.dumps(ours)}\n  on onnxruntime: {json.dumps(theirs)}")
            differing.append(name)
        models += [(name, model) for model in dict.fromkeys(ours["models"])]
    return models, differing


def time_starts(models, repeats):
    """Gives the models whose sessions onnxruntime creates faster."""
    rows = [("Application", "Model", "Size", "Session", "onnxruntime's", "Ratio", "Import", "onnxruntime's")]
    slower = []
    for name, model in models:
        (their_import, theirs), (our_import, ours) = start_times(model, repeats)
        size = terminal.scaled(os.path.getsize(model), "B")
        times = [terminal.duration(time) for time in (ours, theirs, our_import, their_import)]
        rows.append((name, Path(model).name, size, *times[:2], f"{theirs / ours:.1f}", *times[2:]))
        if ours >= theirs:
            slower.append(model)
    terminal.table(rows)
    return slower


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--applications", nargs="+", choices=APPLICATIONS, default=list(APPLICATIONS))
    parser.add_argument("--repeats", type=int, default=5, help="how often each start is timed")
    args = parser.parse_args()
    models, differing = compare(args.applications)
    if failed := differing + time_starts(models, args.repeats):
        sys.exit(f"Different, or slower to start: {', '.join(failed)}")


if __name__ == "__main__":
    main()
