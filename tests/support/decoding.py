"""Small decoders, and stepping through one beside onnxruntime."""

import numpy as np
import onnx

from benchmarks.decoders import Decoder
from relay_onnx.testing.oracle import OnnxRuntime
from tests.support.checking import assert_same, parse, random

BUILT = Decoder(layers=2, width=64, heads=4, shared_heads=2, hidden=96, vocabulary=50, context=600, accuracy_level=0)


def spelled_out():
    """As optimum writes attention: the heads are repeated, both factors are scaled, and the mask is cut to fit."""
    model = parse("""
        g (float[batch, new, 32] x, float[batch, new, 8] turn, bool[batch, 1, new, total] mask,
           float[batch, 2, past, 8] past_k, float[batch, 2, past, 8] past_v) => (y, present_k, present_v)
        <int64[4] split = {0, 0, -1, 8}, int64[5] copies = {1, 1, 2, 1, 1}, int64[4] merged = {0, 4, -1, 8},
         int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3}, float root = {0.6},
         float nothing = {0}, float hidden = {-3.4e38}> {
            HEADS
            turns = Unsqueeze(turn, one)
            turned_q = Mul(q, turns)
            turned_k = Mul(k, turns)
            present_k = Concat<axis = -2>(past_k, turned_k)
            present_v = Concat<axis = -2>(past_v, v)
            REPEATS
            length = Shape<start = 2, end = 3>(all_k)
            cut = Slice(mask, zero, length, three)
            bias = Where(cut, nothing, hidden)
            flipped = Transpose<perm = [0, 1, 3, 2]>(all_k)
            scaled_q = Mul(turned_q, root)
            scaled_k = Mul(flipped, root)
            scores = MatMul(scaled_q, scaled_k)
            biased = Add(scores, bias)
            weights = Softmax(biased)
            y = MatMul(weights, all_v)
        }""".replace("HEADS", _each("qkv", _HEADS)).replace("REPEATS", _each("kv", _REPEATS)))  # fmt: skip
    for seed, (name, columns) in enumerate([("q", 32), ("k", 16), ("v", 16)]):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random(32, columns, seed=seed) / 6, f"w_{name}"))
    return model


_HEADS = "flat_@ = MatMul(x, w_@) split_@ = Reshape(flat_@, split) @ = Transpose<perm = [0, 2, 1, 3]>(split_@) "
_REPEATS = "wide_@ = Unsqueeze(present_@, two) copied_@ = Expand(wide_@, copies) all_@ = Reshape(copied_@, merged) "


def _each(names, text):
    return "".join(text.replace("@", name) for name in names)


def tokens(past, new, batch=1):
    ids = np.random.default_rng([past, new]).integers(0, BUILT.vocabulary, (batch, new))
    return {"input_ids": ids, "attention_mask": np.ones((batch, past + new), np.int64)}


def vectors(past, new, batch=1):
    """For `spelled_out`. Each query sees the 250 keys up to its own."""
    behind = past + np.arange(new)[:, None] - np.arange(past + new)
    mask = np.tile((behind >= 0) & (behind < 250), (batch, 1, 1, 1))
    return {"x": random(batch, new, 32, seed=past), "turn": random(batch, new, 8, seed=past), "mask": mask}


class ByHand:
    """onnxruntime, with the outputs present* fed back."""

    def __init__(self, model, batch=1, head_size=BUILT.head_size):
        self._session = OnnxRuntime(model)
        self._names = [info.name for info in model.graph.input if info.name.startswith("past")]
        self.caches = {name: np.zeros((batch, 2, 0, head_size), np.float32) for name in self._names}

    def run(self, inputs):
        result, *caches = self._session.run(inputs | self.caches)
        self.caches = dict(zip(self._names, caches, strict=True))
        return [result]


def assert_follows(compiled, reference, steps, state=None):
    """Gives the state after these inputs."""
    state = state or compiled.new_state()
    for inputs in steps:
        assert_same(compiled.run(inputs, state=state), reference.run(inputs), 1e-4, 1e-4)
    held = state.to_dict()
    assert list(held) == list(reference.caches)
    assert_same(list(held.values()), list(reference.caches.values()), 1e-4, 1e-4)
    return state


def in_turn(make, *counts, **options):
    """The inputs of steps with so many new tokens."""
    return [make(sum(counts[:step]), new, **options) for step, new in enumerate(counts)]
