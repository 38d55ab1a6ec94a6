"""One step of gradient descent: the optimisers of ai.onnx.preview.training."""

from collections.abc import Callable, Sequence

from relay_onnx.core import Value, ops
from relay_onnx.core.dtypes import FLOAT64
from relay_onnx.errors import ModelError
from relay_onnx.importer.operands import one_of
from relay_onnx.importer.registry import converter

_DOMAIN = "ai.onnx.preview.training"


def _each(update: Callable[..., Sequence[Value]], rate: Value, tensors: Sequence[Value], kinds: int) -> list[Value]:
    """Inputs and outputs are ordered by kind: all the weights, then all the gradients, and so on."""
    count, spare = divmod(len(tensors), kinds)
    if spare or not count:
        raise ModelError(f"each optimised tensor needs {kinds} inputs, but there are {len(tensors)} in all")
    results = [update(rate.reshape().astype(tensors[first].dtype), *tensors[first::count]) for first in range(count)]
    return [value for kind in zip(*results, strict=True) for value in kind]


@converter("Adagrad", domain=_DOMAIN)
def adagrad(
    rate: Value, step: Value, *tensors: Value, decay_factor: float, epsilon: float, norm_coefficient: float
) -> list[Value]:
    def update(rate: Value, x: Value, gradient: Value, squares: Value) -> Sequence[Value]:
        gradient += norm_coefficient * x
        squares += gradient * gradient
        return x - rate * gradient / (ops.sqrt(squares) + epsilon), squares

    return _each(update, rate / (1 + step.astype(rate.dtype) * decay_factor), tensors, 3)


@converter("Adam", domain=_DOMAIN)
def adam(
    rate: Value,
    step: Value,
    *tensors: Value,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> list[Value]:
    def update(rate: Value, x: Value, gradient: Value, velocity: Value, squares: Value) -> Sequence[Value]:
        gradient += norm_coefficient * x
        velocity = alpha * velocity + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        return (1 - norm_coefficient_post) * (x - rate * velocity / (ops.sqrt(squares) + epsilon)), velocity, squares

    time = step.astype(FLOAT64)
    correction = ops.where(step > 0, ops.sqrt(1 - ops.power(beta, time)) / (1 - ops.power(alpha, time)), 1)
    return _each(update, rate.astype(FLOAT64) * correction, tensors, 4)


@converter("Momentum", domain=_DOMAIN)
def momentum(
    rate: Value, step: Value, *tensors: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Value]:
    looks_ahead = one_of(mode, "mode", "standard", "nesterov") == "nesterov"

    def update(rate: Value, x: Value, gradient: Value, velocity: Value) -> Sequence[Value]:
        gradient += norm_coefficient * x
        velocity = alpha * velocity + ops.where(step.reshape() > 0, beta * gradient, gradient)
        return x - rate * (gradient + alpha * velocity if looks_ahead else velocity), velocity

    return _each(update, rate, tensors, 3)
