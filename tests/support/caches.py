"""Models as a download cache holds them."""

import hashlib

import numpy as np
import onnx

from tests.support.checking import parse


def cached(cache, files, shared=(), repository="model"):
    """Copy a folder's files into a cache like Hugging Face's, those named into its shared store. Gives the snapshot."""
    root = cache / f"models--someone--{repository}"
    snapshot = root / "snapshots" / "main"
    for folder in (snapshot, root / "blobs", cache / "blobs"):
        folder.mkdir(parents=True, exist_ok=True)
    (cache / "blobs" / ".huggingface-shared-blobs").write_text("1\n")
    for file in files.iterdir():
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        (snapshot / file.name).symlink_to(f"../../blobs/{digest}")
        if file.name in shared:
            (cache / "blobs" / digest[:2]).mkdir(exist_ok=True)
            (root / "blobs" / digest).symlink_to(f"../../blobs/{digest[:2]}/{digest}")
        (root / "blobs" / digest).write_bytes(file.read_bytes())
    return snapshot


def scattered_model(folder, shared=("weights",)):
    """A cached model that adds 1111 to `x`, with external tensors in each place where one can be."""
    model = parse(
        """g (float[2] x) => (float[2] y) {
            top = ReduceMax<keepdims = 0>(large)
            flat = Reshape(x, shape)
            ten = Constant<value = float[1] {0}>()
            yes = Constant<value = bool {1}>()
            hundred = If(yes) <
                then_branch = t () => (float[1] a) { a = Identity(inner) },
                else_branch = e () => (float[1] b) { b = Identity(ten) }>
            thousand = local.Thousand()
            y = Sum(flat, top, ten, hundred, thousand)
        }
        <domain: "local", opset_import: ["": 21]>
        Thousand () => (z) { z = Constant<value = float[1] {0}>() }""",
        local=1,
    )
    tensor = onnx.numpy_helper.from_array
    nodes = model.graph.node
    model.graph.initializer.extend([tensor(np.ones(1 << 18, np.float32), "large"), tensor(np.int64([2]), "shape")])
    nodes[2].attribute[0].t.CopyFrom(tensor(np.float32([10])))
    nodes[4].attribute[0].g.initializer.append(tensor(np.float32([100]), "inner"))
    model.functions[0].node[0].attribute[0].t.CopyFrom(tensor(np.float32([1000])))
    (folder / "files").mkdir()
    options = {"location": "weights", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, folder / "files" / "model.onnx", save_as_external_data=True, **options)
    return cached(folder / "hub", folder / "files", shared) / "model.onnx"
