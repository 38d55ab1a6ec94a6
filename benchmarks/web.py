"""Time models in Node on one thread, as WebAssembly of ours and beside onnxruntime-web."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.applications import SHIPPED
from benchmarks.building import command_line_case
from benchmarks.models import CACHE, TITLES, tolerance
from benchmarks.report import table
from benchmarks.speed import machine
from relay_onnx.runtime.library import Library

_PEER = "onnxruntime-web"
_LEAST_SPEEDUP = 1.3
_MOST_CODE_BYTES = 500_000


def _peer() -> Path:
    folder = CACHE / _PEER
    if not (folder / "node_modules" / _PEER).exists():
        npm = [shutil.which("npm") or "npm", "install", "--silent", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run([*npm, "--prefix", folder, _PEER], check=True)
    return folder


def measure(name: str, args: argparse.Namespace) -> tuple[list[str], bool]:
    """A row of the table, and whether it is within the targets."""
    model, feeds, options = command_line_case(name)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "relay_onnx", "compile", model, "--target", "wasm32", *options]
        subprocess.run([*command, "--bundle", folder], check=True, stdout=subprocess.DEVNULL)
        library = Library(Path(folder, "model.wasm"))
        code_bytes = len(library.image) - library.description.weights.size
        request = {
            "bundle": folder,
            "peer": str(_peer()),
            "model": str(model),
            "feeds": {
                key: {"type": x.dtype.name, "dims": x.shape, "values": x.ravel().tolist()} for key, x in feeds.items()
            },
            "seconds": args.seconds,
        }
        script = Path(__file__).with_suffix(".mjs")
        result = json.loads(subprocess.check_output(["node", script], input=json.dumps(request), text=True))
    is_good = result["speedup"] >= _LEAST_SPEEDUP and code_bytes < _MOST_CODE_BYTES
    times = [f"{result['ours']:.3g}", f"{result['peer']:.3g}", f"{result['speedup']:.2f}"]
    row = [name, *times, f"{code_bytes / 1e3:.0f}", f"{result['distance']:.1e}"]
    return row, is_good and result["distance"] <= tolerance(name)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.web", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*TITLES, *SHIPPED], default=["mobilenetv2", "minilm", "silero"])
    parser.add_argument("--seconds", type=float, default=15, help="how long each model is timed")
    args = parser.parse_args()
    results = {name: measure(name, args) for name in args.models}
    version = json.loads((_peer() / "node_modules" / _PEER / "package.json").read_text())["version"]
    node = subprocess.check_output(["node", "--version"], text=True).strip()
    print(f"{machine()}, Node {node}, {_PEER} {version}.\n")
    heading = ["Model", "relay-onnx, ms", f"{_PEER}, ms", "Speed-up", "kB of code", "Distance"]
    print(table(heading, [row for row, _ in results.values()]))
    if misses := [name for name, (_, is_good) in results.items() if not is_good]:
        print(f"\nMissed a target: {', '.join(misses)}")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
