"""A graph under construction.

Each node is computed as it is added, for every run. So the shapes and the ranges of its operands are known to whatever
adds the next, and no shape has to be inferred.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx

from tests.fuzz.case import count, declaration, names_read
from tests.fuzz.stepwise import HALF, Stepper, held, is_float, released

MOST_NODES = 25
_LARGEST_VALUE = 1e4
_ATTEMPTS = 30


class Misfit(Exception):
    """A motif does not suit its operand, and another is tried."""


def require(condition):
    if not condition:
        raise Misfit


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    examples: list[np.ndarray]
    """Its value in each run."""

    @property
    def dtype(self):
        return self.examples[0].dtype

    @property
    def rank(self):
        return self.examples[0].ndim

    @property
    def dims(self):
        """For each axis, its size in each run."""
        return list(zip(*(x.shape for x in self.examples), strict=True))

    @property
    def size(self):
        return max(x.size for x in self.examples)

    @property
    def peak(self):
        return float(np.max([np.abs(x).max(initial=0) for x in self.examples]))

    def least(self, axis):
        return min(self.dims[axis])

    def most(self, axis):
        return max(self.dims[axis])

    def is_fixed(self, axis):
        return self.least(axis) == self.most(axis)

    def fixed(self, axis):
        """The size of an axis that must exist, and be the same in every run."""
        require(-self.rank <= axis < self.rank and self.is_fixed(axis))
        return self.least(axis)

    def port(self):
        return declaration(self.name, released(self.examples[0]).dtype, [None] * self.rank)


class Dice:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def between(self, least, most):
        require(least <= most)
        return int(self.rng.integers(least, most + 1))

    def pick(self, options):
        options = list(options)
        return options[self.between(0, len(options) - 1)]

    def weighted(self, weights):
        shares = np.array(list(weights.values()), float)
        return list(weights)[self.rng.choice(len(shares), p=shares / shares.sum())]

    def shuffled(self, *items):
        return [items[position] for position in self.rng.permutation(len(items))]

    def normal(self, *shape):
        return self.rng.standard_normal(shape)


class Draft(Dice):
    """A motif is a function that takes a draft and one of its tensors, adds a few nodes, and gives their result."""

    def __init__(self, seed, runs, motifs, largest_size, declared_dim):
        super().__init__(seed)
        self.scopes = [{} for _ in range(runs)]
        self.motifs = motifs
        """With the weight of each."""
        self.largest_size = largest_size
        self.declared_dim = declared_dim
        """From a dim's size in each run to what an input says of it: a size, a name or None."""
        self.depth = 0
        self.nodes = []
        self.inputs = []
        self.weights = []
        self.pool = []
        """The tensors that motifs may build on."""
        self._numbers = itertools.count()

    def nested(self, runs=None):
        """The draft of a subgraph, which sees all that this one has, in those runs that reach it."""
        inner = Draft(self.rng, 0, self.motifs, self.largest_size, self.declared_dim)
        inner.scopes = [dict(scope) for run, scope in enumerate(self.scopes) if runs is None or runs[run]]
        inner.pool = [inner.tensor(x.name) for x in self.pool]
        inner.depth = self.depth + 1
        inner._numbers = self._numbers
        return inner

    def tensor(self, name):
        return Tensor(name, [scope[name] for scope in self.scopes])

    def graph(self, outputs):
        name = f"body{next(self._numbers)}" if self.depth else "g"
        read = names_read(self.nodes)
        weights = [weight for weight in self.weights if weight.name in read]
        return onnx.helper.make_graph(self.nodes, name, self.inputs, [y.port() for y in outputs], weights)

    def parameter(self, examples, has_rank=True):
        """An input of a loop's body, which declares no sizes."""
        x = self._define("p", examples)
        self.inputs.append(x.port() if has_rank else declaration(x.name, released(x.examples[0]).dtype, None))
        return self._offered(x)

    def fed(self, examples):
        """A further input of the model."""
        require(self.depth == 0)
        x = self._define("x", examples)
        dims = [self.declared_dim(sizes) for sizes in x.dims]
        self.inputs.append(declaration(x.name, released(x.examples[0]).dtype, dims))
        return self._offered(x)

    def random_input(self, dims, dtype=np.float32, mean=0):
        """Each of `dims` is a size, or a size for each run."""
        sizes = [np.broadcast_to(dim, len(self.scopes)) for dim in dims]
        shapes = [[int(size[run]) for size in sizes] for run in range(len(self.scopes))]
        require(max(map(np.prod, shapes)) <= self.largest_size)
        examples = [np.asarray(mean + self.normal(*shape)) for shape in shapes]
        return self.fed([np.asarray(x > -0.5) if dtype is bool else released(x.astype(dtype)) for x in examples])

    def open_dim(self, least, most):
        """A size for each run."""
        return tuple(self.between(least, most) for _ in self.scopes)

    def constant(self, array):
        x = self._define("w", [array] * len(self.scopes))
        self.weights.append(onnx.numpy_helper.from_array(array, x.name))
        return x

    def op(self, op_type, *operands, results=1, **attributes):
        """Adds a node. An operand may be a constant, where float64 stands for the float type of the other operands."""
        is_half = any(isinstance(x, Tensor) and x.dtype == HALF for x in operands)
        inputs = [self._operand_name(x, np.float16 if is_half else np.float32) for x in operands]
        outputs = [f"{op_type.lower()}{next(self._numbers)}" for _ in range(results)]
        self.nodes.append(onnx.helper.make_node(op_type, inputs, outputs, **attributes))
        for scope in self.scopes:
            Stepper().step(self.nodes[-1], scope)
        tensors = [self._offered(self.tensor(name)) for name in outputs]
        require(all(y.size <= self.largest_size for y in tensors))
        return tensors[0] if results == 1 else tensors

    def grow(self, x, accept=lambda y: True):
        """Applies a motif that suits x, and whose result is accepted. Gives x if there seems to be none."""
        for _ in range(_ATTEMPTS):
            parts = (self.nodes, self.inputs, self.weights, self.pool)
            lengths = list(map(len, parts))
            try:
                y = self.weighted(self.motifs)(self, x)
                require(_is_tame(y) and accept(y) and count(self.nodes) <= MOST_NODES)
                return y
            except Misfit:
                for part, length in zip(parts, lengths, strict=True):
                    del part[length:]
        return x

    def partner(self, x, fits):
        """A tensor of the pool, of x's dtype, for which fits(x's example, its example) holds in every run."""
        alike = [y for y in self.pool if y.dtype == x.dtype and all(map(fits, x.examples, y.examples))]
        return self.pick([y for y in alike if y.name != x.name] or alike)

    def width(self, x, axis):
        """A new size for one of x's axes, often just beside a multiple of the vectors' lanes."""
        require(-x.rank <= axis < x.rank)
        room = self.largest_size // max(example.size // example.shape[axis] for example in x.examples)
        return self.pick(size for size in (1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48) if size <= room)

    def _define(self, prefix, examples):
        name = f"{prefix}{next(self._numbers)}"
        for scope, example in zip(self.scopes, examples, strict=True):
            scope[name] = held(np.asarray(example))
        return self.tensor(name)

    def _operand_name(self, operand, float_type):
        if operand is None:
            return ""
        if isinstance(operand, Tensor):
            return operand.name
        array = np.asarray(operand)
        return self.constant(array.astype(float_type) if array.dtype == np.float64 else array).name

    def _offered(self, x):
        if _is_tame(x):
            self.pool.append(x)
        return x


def _is_tame(x):
    """Whether more can be built on it: it has one rank, and floats that neither vanish nor overflow."""
    has_one_rank = all(example.ndim == x.rank and example.size for example in x.examples)
    return has_one_rank and 1 <= x.rank <= 5 and is_float(x.examples[0]) and 1e-4 < x.peak <= _LARGEST_VALUE
