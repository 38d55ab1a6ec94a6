"""SmolLM2-135M-Instruct, in the five forms that its usual tools give it. Each is a folder in the cache."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.models import CACHE, EXPORT_NEEDS, environment

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"

TITLES = {
    "genai-int4": "genai's builder, int4",
    "genai-fp32": "genai's builder, float32",
    "optimum-fp32": "optimum, float32",
    "optimum-nbits": "optimum, MatMulNBits",
    "optimum-qdq": "optimum, DequantizeLinear",
}

_QUANTIZE = """
import logging, sys, onnx
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer
logging.disable()
config = DefaultWeightOnlyQuantConfig(block_size=32, is_symmetric=True, quant_format=QuantFormat[sys.argv[3]])
quantizer = MatMulNBitsQuantizer(onnx.load(sys.argv[1]), algo_config=config)
quantizer.process()
onnx.save(quantizer.model.model, sys.argv[2])
"""


def folder_of(name: str) -> Path:
    """It holds model.onnx, and the genai_config.json with which onnxruntime-genai runs that."""
    folder = CACHE / "models" / f"smollm2-{name}"
    if not folder.exists():
        print(f"Making {folder}", file=sys.stderr)
        partial = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        tool, form = name.split("-")
        (_by_builder if tool == "genai" else _by_optimum)(form, partial)
        partial.replace(folder)
    return folder


def optimum_python() -> Path:
    return environment("optimum-environment", EXPORT_NEEDS[0], "optimum-onnx[onnxruntime]")


def _by_builder(precision: str, folder: Path) -> None:
    python = environment("builder-environment", *EXPORT_NEEDS, "onnxruntime-genai")
    options = ["-p", precision, "-e", "cpu", "-o", folder, "-c", CACHE / "builder", "--extra_options", "hf_token=false"]
    _run(python, "-m", "onnxruntime_genai.models.builder", "-m", REPOSITORY, *options)


def _by_optimum(form: str, folder: Path) -> None:
    if form == "fp32":
        command = optimum_python().with_name("optimum-cli")
        _run(command, "export", "onnx", "-m", REPOSITORY, "--task", "text-generation-with-past", folder)
    else:
        models = folder_of("optimum-fp32") / "model.onnx", folder / "model.onnx"
        _run(sys.executable, "-c", _QUANTIZE, *models, {"nbits": "QOperator", "qdq": "QDQ"}[form])
    config = json.loads((folder_of("genai-int4") / "genai_config.json").read_text())
    config["model"]["decoder"]["inputs"]["position_ids"] = "position_ids"
    config["search"]["past_present_share_buffer"] = False
    (folder / "genai_config.json").write_text(json.dumps(config))


def _run(*command: str | Path) -> None:
    result = subprocess.run(
        command, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}, capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        sys.exit(result.stderr)
