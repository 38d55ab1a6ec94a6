"""Pack prebuilt libraries, their answers, the runtime and one script, for a machine with a GPU and no network."""

import argparse
import importlib.metadata
import multiprocessing
import pickle
import shutil
import subprocess
import sys
import tarfile
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx

import relay_onnx
from benchmarks.models import model_path, sample_inputs
from relay_onnx.runtime.library import Library
from relay_onnx.testing import comparison
from relay_onnx.testing.oracle import OnnxRuntime
from tests.cuda.on_gpu import seeded
from tests.support.recording import covering, recorded

MAX_BYTES = 60 << 20
TIMED = ("vit", "resnet50", "mobilenetv2", "minilm")
_PACKAGES = ("ml_dtypes", "numpy")
_THIS_PYTHON = "{}.{}".format(*sys.version_info)
_LARGE = 4096
_FIRST_TAG = 0x2000_0000  # the bits of about 1e-19, which no constant of a model is near


def add_case(folder, number, check, target):
    warnings.simplefilter("ignore")
    model = relay_onnx.compile(onnx.load_from_string(check.model), target, **check.options)
    names = [port.name for port in model.inputs]
    datasets = [(dict(zip(names, inputs, strict=True)), outputs) for inputs, outputs in check.datasets]
    fields = {name: getattr(check, name) for name in ("name", "operators", "oracle", "rtol", "atol")}
    library = _exported(model, folder / "cases" / f"{number:03}.so")
    library.with_suffix(".pickle").write_bytes(pickle.dumps(fields | {"datasets": datasets}))


def add_timed(folder, name, source, feeds, target):
    """This replaces the large weights of `source`."""

    def export():
        model = relay_onnx.compile(source, target, shape={key: x.shape for key, x in feeds.items()})
        return _exported(model, folder / "timed" / f"{name}.so")

    generated = _seed_weights(source, lambda: Library(export()).weights())
    library = export()
    image = bytearray(library.read_bytes())
    fields = {"feeds": feeds, "expected": OnnxRuntime(source).run(feeds), "holes": seeded.cut_out(image, generated)}
    library.write_bytes(image)
    library.with_suffix(".pickle").write_bytes(pickle.dumps(fields))


def _add_real_model(folder, name, target):
    add_timed(folder, name, onnx.load(model_path(name)), sample_inputs(name), target)


def _exported(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    model.export(path)
    return path


def _seed_weights(model, compiled_weights):
    """Give large initializers such values that, as the compiler lays them out, they are a generator's output.

    The layout is found by compiling the model with a distinct tag for each element. Weights that the compiler does
    more to than move, as Winograd's convolution does, keep their own values.
    """
    large = [t for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT and np.prod(t.dims) >= _LARGE]
    values = np.concatenate([onnx.numpy_helper.to_array(tensor).ravel() for tensor in large])
    starts = np.cumsum([0, *(np.prod(tensor.dims) for tensor in large)])

    def assign(elements):
        for tensor, part in zip(large, np.split(elements, starts[1:-1]), strict=True):
            tensor.CopyFrom(onnx.numpy_helper.from_array(part.reshape(tensor.dims), tensor.name))

    assign(np.arange(_FIRST_TAG, _FIRST_TAG + values.size, dtype=np.uint32).view(np.float32))
    origins = np.frombuffer(compiled_weights(), np.uint32) - np.uint32(_FIRST_TAG)
    owners = np.searchsorted(starts, origins, side="right")
    generated = []
    for run in np.split(origins, np.flatnonzero(np.diff(owners)) + 1):
        if run.size >= _LARGE and run[0] < values.size:
            generated.append(seeded.Weights(len(generated), run.size, float(values[run].std())))
            values[run] = generated[-1].values()
    assign(values)
    return generated


def add_runtime(folder, python=_THIS_PYTHON):
    """The script, and all that it imports."""
    packages, here = folder / "packages", Path(__file__).parent
    if python == _THIS_PYTHON:
        for name in _PACKAGES:
            _copy_installed(name, packages, _is_needed)
    else:
        pinned = [f"{name}=={importlib.metadata.version(name)}" for name in _PACKAGES]
        options = ["--quiet", "--no-compile", "--no-deps", "--only-binary=:all:", f"--python-version={python}"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, f"--target={packages}", *pinned], check=True)
    ours = Path(relay_onnx.__file__).parent
    shutil.copytree(ours, packages / "relay_onnx", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(comparison.__file__, packages)  # its own package needs onnx
    for name in ("peers.py", "seeded.py"):
        shutil.copy(here / "on_gpu" / name, packages)
    shutil.copy(here / "on_gpu/run.py", folder)


def _is_needed(file):
    is_test = "tests" in file.parts and file.name != "_natype.py"  # numpy.testing imports that one in NumPy 2.2
    return not is_test and not {"..", "__pycache__"} & set(file.parts)


def _copy_installed(name, packages, is_wanted):
    for file in filter(is_wanted, importlib.metadata.files(name)):
        (packages / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file.locate(), packages / file)


def main():
    parser = argparse.ArgumentParser("python -m tests.cuda.bundle", description=__doc__)
    parser.add_argument("checks", type=Path, help="the folder that RELAY_TEST_RECORD has filled")
    parser.add_argument("archive", type=Path, help="the .tar.gz to write")
    parser.add_argument("--target", default="cuda -arch=sm_80,sm_90")
    parser.add_argument("--python", default="3.12", help="the version on the other machine")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    checks = covering(recorded(args.checks))
    if not checks:
        parser.error(f"there are no checks in {args.checks}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        add_runtime(folder, args.python)
        with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
            jobs = [pool.submit(_add_real_model, folder, name, args.target) for name in TIMED]
            jobs += [pool.submit(add_case, folder, number, check, args.target) for number, check in enumerate(checks)]
            for job in jobs:
                job.result()
        with tarfile.open(args.archive, "w:gz", compresslevel=6) as archive:
            archive.add(folder, "gpu-bundle")
    size = args.archive.stat().st_size
    print(f"{args.archive}: {len(checks)} cases and {len(TIMED)} timed models in {size / 2**20:.1f} MiB")
    return 0 if size <= MAX_BYTES else f"that is more than {MAX_BYTES >> 20} MiB"


if __name__ == "__main__":
    sys.exit(main())
