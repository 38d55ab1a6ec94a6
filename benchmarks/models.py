"""The real models, fetched or exported by name into a cache, and the inputs that they are measured on."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np

from relay_onnx.core.dtypes import Array

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "relay-onnx"

TITLES = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "mobilenetv2": "MobileNetV2",
    "minilm": "MiniLM, 128 tokens",
    "minilm-int8": "MiniLM int8, 128 tokens",
    "vit": "ViT-base",
    "distilgpt2": "distilgpt2, 64 tokens",
    "whisper-encoder": "whisper-tiny encoder",
    "lstm": "LSTM, 2 layers, 100 steps",
    "mlp": "MLP 64-128-128-8",
}
"""The models that are timed."""

_ON_THE_HUB = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "whisper-decoder": ("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
EXPORT_NEEDS = ("torch==2.13.0", "transformers>=5,<6", "onnxscript")


def model_path(name: str) -> Path:
    path = CACHE / "models" / f"{name}.onnx"
    if not path.exists():
        print(f"Getting {name} into {path.parent}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.onnx")
        if name in _ON_THE_HUB:
            from huggingface_hub import hf_hub_download

            shutil.copyfile(hf_hub_download(*_ON_THE_HUB[name]), partial)
        else:
            python = environment("export-environment", *EXPORT_NEEDS)
            subprocess.run([python, Path(__file__).with_name("export.py"), name, partial], check=True)
        partial.replace(path)
    return path


def environment(name: str, *packages: str) -> Path:
    """Its Python. PyTorch is large and only exports, so each tool gets an environment, when it is first needed."""
    folder = CACHE / name
    python = folder / "bin/python"
    ready = folder / "ready"
    if not ready.exists():
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        ready.touch()
    return python


def tolerance(name: str, precision: str = "float32") -> float:
    """The relative L2 error allowed. Dynamic quantisation turns a last-bit difference into a whole step."""
    return 5e-2 if name.endswith("int8") else 1e-4 if precision == "float32" else 2e-2


def sentences(batch: int, length: int, seed: int = 0) -> dict[str, Array]:
    """MiniLM's inputs. Each row after the first ends in more padding."""
    ids = np.random.default_rng(seed).integers(1000, 20000, (batch, length))
    mask = np.arange(length) < np.maximum(length - 2 * np.arange(batch), 1)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def sample_inputs(name: str) -> dict[str, Array]:
    """Seeded inputs for a model in TITLES."""
    rng = np.random.default_rng(0)
    if name.startswith("minilm"):
        return sentences(1, 128)
    if name == "distilgpt2":
        return {"input_ids": rng.integers(0, 50000, (1, 64))}
    input_name, shape = {
        "whisper-encoder": ("input_features", (1, 80, 3000)),
        "lstm": ("x", (100, 1, 128)),
        "mlp": ("x", (1, 64)),
    }.get(name, ("pixel_values", (1, 3, 224, 224)))
    return {input_name: rng.standard_normal(shape, np.float32)}
