"""IEEE behaviour that Relay's operators lack: rounding to even, and an order in which NaN has a place."""

import numpy as np
from tvm import relay

from relay_onnx.core.dtypes import DType
from relay_onnx.dialects.relay.expressions import Expr, constant


def round_to_even(x: Expr, dtype: DType) -> Expr:
    """relay.round takes halves away from zero."""
    half = constant(0.5, dtype)
    away = relay.round(x)
    is_tie = relay.equal(relay.abs(away - x), half)
    return relay.where(is_tie, relay.round(x * half) * constant(2, dtype), away)


class Order:
    """Floats as integers that compare as they do, with NaN the greatest or, if `nan_is_least`, the least.

    TVM's max and min drop NaN, and start from the largest finite number, so they are run on these keys instead.
    Only operators that Relay can move between layouts are used.
    """

    def __init__(self, dtype: DType, *, nan_is_least: bool = False) -> None:
        self._float = dtype
        self._int = np.dtype(f"int{8 * dtype.itemsize}")
        self._nan_is_least = nan_is_least
        self._infinity = int(np.array(np.inf, dtype).view(self._int))
        self._magnitude_mask = constant(np.iinfo(self._int).max, self._int)

    def key(self, x: Expr) -> Expr:
        bits = relay.reinterpret(x, self._int.name)
        magnitude = relay.bitwise_and(bits, self._magnitude_mask)
        is_nan = self._sign(constant(self._infinity, self._int) - magnitude)
        if self._nan_is_least:
            is_negative = self._sign(relay.bitwise_or(bits, is_nan))
        else:
            is_negative = self._sign(relay.bitwise_and(bits, relay.bitwise_xor(is_nan, constant(-1, self._int))))
        return relay.bitwise_xor(magnitude, is_negative)

    def number(self, key: Expr) -> Expr:
        """The inverse of `key`. What an integer max or min gives for no elements becomes an infinity."""
        if self._nan_is_least:
            key = relay.minimum(key, constant(self._infinity, self._int))
        else:
            key = relay.maximum(key, constant(~self._infinity, self._int))
        bits = relay.bitwise_xor(key, relay.bitwise_and(self._sign(key), self._magnitude_mask))
        return relay.reinterpret(bits, self._float.name)

    def rank(self, x: Expr) -> Expr:
        """Like `key`, but equal for both zeros and for all NaNs, so that ties are ties."""
        zero = constant(0, self._float)
        key = self.key(relay.where(relay.equal(x, zero), zero, x))
        beyond = self._infinity + 1
        return relay.minimum(relay.maximum(key, constant(~beyond, self._int)), constant(beyond, self._int))

    def _sign(self, bits: Expr) -> Expr:
        """-1 for a negative integer, otherwise 0."""
        return relay.right_shift(bits, constant(8 * self._int.itemsize - 1, self._int))
