"""A MatMulNBits, and what it computes in float64."""

from dataclasses import dataclass

import numpy as np

from tests.support.checking import assert_same, random
from tests.support.operands import contrib, whole_range

ROWS = (0, 1, 2, 3, 4, 5, 13, 300)


@dataclass(frozen=True)
class Blocks:
    bits: int
    block: int
    depth: int
    columns: int
    zeros: str | None = None
    code: int | None = None
    """The value of every byte, if they are not to be random."""

    def model(self, level=0):
        node = f"""product = ms.MatMulNBits
            <K={self.depth}, N={self.columns}, bits={self.bits}, block_size={self.block}, accuracy_level={level}>
            (x, w, scales{", zeros" * bool(self.zeros)})
            y = Neg(product)"""
        model, _ = contrib(node, "y", {"x": random(1, self.depth)}, self._weights())
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
        return model

    def product(self, x, in_int8=False):
        weights = self._weights()
        blocks = weights["scales"].shape[1]
        zeros = weights.get("zeros", np.array(2 ** (self.bits - 1)))
        zeros = self._unpacked(zeros)[:, :blocks] if self.zeros == "packed" else zeros
        real = (self._unpacked(weights["w"]) - zeros[..., None]) * weights["scales"][..., None].astype(float)
        x = np.pad(x, [(0, 0), (0, -self.depth % self.block)])
        if in_int8:
            groups = x.reshape(-1, min(self.block, 32))
            peaks = np.maximum(np.abs(groups).max(1, keepdims=True), np.float32(1e-30))
            x = (np.rint(groups.astype(float) * (127 / peaks)) * (peaks / 127)).reshape(x.shape)
        return -x @ real.reshape(self.columns, -1).T

    def _weights(self):
        blocks = -(-self.depth // self.block)
        codes = whole_range(self.columns, blocks, self.block * self.bits // 8)
        weights = {"w": codes if self.code is None else np.full_like(codes, self.code)}
        weights["scales"] = random(self.columns, blocks) / 2**self.bits
        if self.zeros == "packed":
            weights["zeros"] = whole_range(self.columns, -(-blocks * self.bits // 8))
        elif self.zeros:
            weights["zeros"] = random(self.columns, blocks, seed=1) + 2 ** (self.bits - 1)
        return weights

    def _unpacked(self, packed):
        codes = (packed[..., None].astype(int) >> np.arange(0, 8, self.bits)) & (2**self.bits - 1)
        return codes.reshape(*packed.shape[:-1], -1)


def assert_near(actual, expected):
    assert_same([actual], [expected.astype(np.float32)], 0, 4e-6 * np.abs(expected).max(initial=1))
