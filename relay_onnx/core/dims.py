"""Dimensions: integers, or canonical polynomials over symbols with floor division, min and max.

`==` compares canonical forms, so it means "equal for every value of the symbols". Order is partial: ask `le`.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

from relay_onnx.signature import MAX_SIZE as MAX_SIZE

_PROOF_DEPTH = 6
_MOST_RIVALS = 6
"""How many others each operand of a long min or max is compared with."""

_HUGE_INTEGER = 50
"""The complexity of one past MAX_SIZE. Repeated halving or doubling would soon take it past int64 too."""

_REMEMBERED = 1 << 14
"""How many results a function keeps. A model's layers ask the same questions again and again."""

_serials = itertools.count()


class Atom:
    """A factor that polynomial arithmetic cannot look into. Atoms are interned, so they compare by identity."""

    complexity = 1

    def __init__(self, low: int, high: int) -> None:
        self.low = low
        self.high = high
        self.serial = next(_serials)


class Symbol(Atom):
    """A non-negative integer known only at run time. A loop index also knows the extent that it stays `below`."""

    def __init__(self, name: str, below: Dim | None = None) -> None:
        super().__init__(0, MAX_SIZE if below is None else max(bounds(below)[1] - 1, 0))
        self.name = name
        self.below = below

    @property
    def dim(self) -> Expr:
        return _of(self)

    def __repr__(self) -> str:
        return self.name


class Apply(Atom):
    """`floordiv`, `min`, `max`, `broadcast` or `equal` of dims that cannot be reduced further."""

    def __init__(self, op: str, args: tuple[Dim, ...], low: int, high: int) -> None:
        super().__init__(low, high)
        self.op = op
        self.args = args
        self.complexity = 1 + sum(map(complexity, args))

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(str, self.args))})"


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A dim that is not a plain integer."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _collect(itertools.chain(self.terms.items(), terms(other).items()))

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _collect(
            (tuple(sorted(m + n, key=_serial)), c * d) for m, c in self.terms.items() for n, d in terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * floordiv(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * floordiv(other, self)

    def __bool__(self) -> bool:
        raise TypeError(f"the symbolic dim {self} has no truth value")

    def __repr__(self) -> str:
        parts = []
        for monomial, coefficient in ordered_terms(self):
            factors = monomial if abs(coefficient) == 1 and monomial else (abs(coefficient), *monomial)
            parts += ["-" if coefficient < 0 else "+", "*".join(map(repr, factors))]
        return " ".join(parts).removeprefix("+ ")


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def _serial(atom: Atom) -> int:
    return atom.serial


def _of(atom: Atom) -> Expr:
    return Expr({(atom,): 1})


def _collect(items: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in items:
        total[monomial] = total.get(monomial, 0) + coefficient
    total = {m: c for m, c in total.items() if c}
    return Expr(total) if any(total) else total.get((), 0)


def terms(dim: Dim) -> Mapping[Monomial, int]:
    return dim.terms if isinstance(dim, Expr) else {(): dim}


def complexity(dim: Dim) -> int:
    """About how long the dim is when written out: 0 for an integer, and 1 for a symbol."""
    if not isinstance(dim, Expr):
        return 0 if abs(dim) <= MAX_SIZE else _HUGE_INTEGER
    factors = sum(atom.complexity for monomial in dim.terms for atom in monomial)
    return factors + sum(complexity(scale) + (scale != 1 or not monomial) for monomial, scale in dim.terms.items())


def ordered_terms(dim: Dim) -> list[tuple[Monomial, int]]:
    """Highest degree first, in an order that is the same from run to run."""
    return sorted(terms(dim).items(), key=lambda term: (-len(term[0]), [atom.serial for atom in term[0]]))


def as_atom(dim: Dim) -> Atom | None:
    match list(terms(dim).items()):
        case [((atom,), 1)]:
            return atom
    return None


def as_symbol(dim: Dim) -> Symbol | None:
    atom = as_atom(dim)
    return atom if isinstance(atom, Symbol) else None


def _atoms(dim: Dim) -> list[Atom]:
    return sorted({atom for monomial in terms(dim) for atom in monomial}, key=_serial)


def symbols(*dims: Dim) -> list[Symbol]:
    """The symbols that occur in the dims, oldest first."""
    seen: set[Atom] = set()
    pending = list(dims)
    while pending:
        for atom in set(_atoms(pending.pop())) - seen:
            seen.add(atom)
            pending += atom.args if isinstance(atom, Apply) else ()
    return sorted((atom for atom in seen if isinstance(atom, Symbol)), key=_serial)


def within(nested: object) -> list[Expr]:
    """The symbolic dims in a value or in nested tuples of values, such as a node's parameters."""
    if isinstance(nested, tuple):
        return [dim for item in nested for dim in within(item)]
    return [nested] if isinstance(nested, Expr) else []


def is_static(dims: Iterable[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in dims)


def product(dims: Iterable[Dim]) -> Dim:
    return _product(*dims)


@functools.lru_cache(maxsize=_REMEMBERED, typed=True)
def _product(*dims: Dim) -> Dim:
    total: Dim = 1
    for dim in dims:
        total *= dim
    return total


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    if not isinstance(dim, Expr):
        return dim
    if symbol := as_symbol(dim):
        return values.get(symbol, dim)
    return _substituted(dim, tuple((symbol, values[symbol]) for symbol in _symbols_of(dim) if symbol in values))


@functools.lru_cache(maxsize=_REMEMBERED)
def _symbols_of(dim: Expr) -> tuple[Symbol, ...]:
    return tuple(symbols(dim))


@functools.lru_cache(maxsize=_REMEMBERED)
def _substituted(dim: Expr, pairs: tuple[tuple[Symbol, Dim], ...]) -> Dim:
    values = dict(pairs)

    @functools.cache
    def replace(atom: Atom) -> Dim:
        if isinstance(atom, Apply):
            return BUILDERS[atom.op](*map(visit, atom.args))
        assert isinstance(atom, Symbol)
        return values.get(atom, _of(atom))

    def visit(dim: Dim) -> Dim:
        return sum(c * product(map(replace, m)) for m, c in terms(dim).items())

    return visit(dim)


def bounds(dim: Dim) -> tuple[int, int]:
    """An interval that holds the dim. It ignores that terms may be correlated; `le` is sharper."""
    low = high = 0
    for monomial, coefficient in terms(dim).items():
        least = most = coefficient
        for atom in monomial:
            corners = (least * atom.low, least * atom.high, most * atom.low, most * atom.high)
            least = min(corners)
            most = max(corners)
        low = low + least
        high = high + most
    return low, high


def le(a: Dim, b: Dim) -> bool:
    """Whether a <= b is proven. False means "no, or not always, or not known"."""
    return _nonnegative(b - a, _PROOF_DEPTH)


def differ(a: Dim, b: Dim) -> bool:
    """Whether a != b is proven."""
    difference = terms(a - b)
    step = math.gcd(*(scale for monomial, scale in difference.items() if monomial))
    return (step > 1 and difference.get((), 0) % step != 0) or le(a + 1, b) or le(b + 1, a)


@functools.lru_cache(maxsize=_REMEMBERED)
def _nonnegative(dim: Dim, depth: int) -> bool:
    """Eliminate the newest atom that can be bounded by older ones, and try again."""
    low, high = bounds(dim)
    if low >= 0 or high < 0 or depth == 0:
        return low >= 0
    for atom in reversed(_atoms(dim)):
        if isinstance(atom, Symbol) and atom.below is None:
            continue
        slope = _collect((tuple(a for a in m if a is not atom), c) for m, c in terms(dim).items() if atom in m)
        least, most = bounds(slope)
        if least < 0 < most or any(monomial.count(atom) > 1 for monomial in terms(dim)):
            continue
        rest = dim - slope * _of(atom)
        cases = _worst_cases(atom, slope, rest, rising=least >= 0)
        return any(all(_nonnegative(case, depth - 1) for case in group) for group in cases)
    return False


def _worst_cases(atom: Atom, slope: Dim, rest: Dim, rising: bool) -> Iterator[list[Dim]]:
    """Groups of dims, any one of which proves `slope * atom + rest >= 0` if all its members are non-negative."""
    if isinstance(atom, Symbol):
        assert atom.below is not None
        yield [rest if rising else slope * (atom.below - 1) + rest]
        return
    assert isinstance(atom, Apply)
    if atom.op == "floordiv":
        a, b = atom.args
        if le(1, b):
            # The left side times b is a multiple of b, so staying above -b is enough.
            yield [slope * (a - b + 1 if rising else a) + rest * b + b - 1]
    elif atom.op in ("broadcast", "min" if rising else "max"):
        yield [slope * arg + rest for arg in atom.args]
    elif atom.op != "equal":
        yield from ([slope * arg + rest] for arg in atom.args)
    yield [slope * (atom.low if rising else atom.high) + rest]


_interned: weakref.WeakValueDictionary[object, Apply] = weakref.WeakValueDictionary()


def _apply(op: str, args: Iterable[Dim], low: int, high: int) -> Dim:
    if low == high:
        return low
    args = tuple(args)
    key = (op, args if op == "floordiv" else frozenset(args))
    return _of(_interned.get(key) or _interned.setdefault(key, Apply(op, args, low, high)))


def floordiv(a: Dim, b: Dim) -> Dim:
    """A symbolic divisor must not be negative. Where it is zero the result is arbitrary, but nothing traps."""
    if isinstance(b, int):
        if isinstance(a, int):
            return a // b
        return _divide_by_int(a, b) if b >= 0 else _divide_by_int(-a, -b)
    quotient, remainder = _divide_polynomials(a, b)
    if remainder == 0 or (le(0, remainder) and le(remainder + 1, b)):
        return quotient
    low, high = bounds(remainder)
    return quotient + _apply("floordiv", (remainder, b), min(low, 0), max(high, 0))


def ceildiv(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def _split(dim: Dim, factor: int) -> tuple[Dim, Dim]:
    """`dim` as `factor * whole + rest`."""
    whole = _collect((m, c // factor) for m, c in terms(dim).items() if not m or c % factor == 0)
    return whole, dim - factor * whole


def _divide_by_int(a: Dim, b: int) -> Dim:
    whole, rest = _split(a, b)
    if le(0, rest) and le(rest, b - 1):
        return whole
    for factor in sorted({math.gcd(b, c) for m, c in terms(rest).items() if m} - {1}, reverse=True):
        coarse, fine = _split(rest, factor)
        if le(0, fine) and le(fine, factor - 1):
            return whole + coarse // (b // factor)
    offset = terms(rest).get((), 0)
    inner = as_atom(rest - offset)
    if isinstance(inner, Apply) and inner.op == "floordiv" and isinstance(inner.args[1], int):
        return whole + (inner.args[0] + offset * inner.args[1]) // (inner.args[1] * b)
    low, high = bounds(rest)
    return whole + _apply("floordiv", (rest, b), low // b, high // b)


def _divide_polynomials(a: Dim, b: Expr) -> tuple[Dim, Dim]:
    leading, scale = ordered_terms(b)[0]
    quotient: Dim = 0
    while True:
        for monomial, coefficient in ordered_terms(a):
            if coefficient % scale == 0 and all(monomial.count(atom) >= leading.count(atom) for atom in leading):
                factors = list(monomial)
                for atom in leading:
                    factors.remove(atom)
                step = _collect([(tuple(factors), coefficient // scale)])
                quotient = quotient + step
                a = a - step * b
                break
        else:
            return quotient, a


def _flatten(op: str, dims: Iterable[Dim]) -> list[Dim]:
    """The operands of nested uses of `op`, seen through added constants where that is valid."""
    found: list[Dim] = []
    for dim in dims:
        offset = 0 if op == "broadcast" else terms(dim).get((), 0)
        atom = as_atom(dim - offset)
        found += [arg + offset for arg in atom.args] if isinstance(atom, Apply) and atom.op == op else [dim]
    return list(dict.fromkeys(found))


def _undominated(candidates: list[Dim], wins: Callable[[Dim, Dim], bool]) -> list[Dim]:
    kept: list[Dim] = []
    for dim in candidates:
        rivals = kept[-_MOST_RIVALS:]
        if not any(wins(other, dim) for other in rivals):
            kept[-_MOST_RIVALS:] = [*(other for other in rivals if not wins(dim, other)), dim]
    return kept


def _extreme(op: str, dims: Iterable[Dim], wins: Callable[[Dim, Dim], bool]) -> Dim:
    kept = _undominated(_flatten(op, _undominated(list(dims), wins)), wins)
    if len(kept) == 1:
        return kept[0]
    pick = min if op == "min" else max
    lows, highs = zip(*map(bounds, kept), strict=True)
    return _apply(op, kept, pick(lows), pick(highs))


@functools.lru_cache(maxsize=_REMEMBERED, typed=True)
def minimum(*dims: Dim) -> Dim:
    return _extreme("min", dims, le)


@functools.lru_cache(maxsize=_REMEMBERED, typed=True)
def maximum(*dims: Dim) -> Dim:
    return _extreme("max", dims, lambda a, b: le(b, a))


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


@functools.lru_cache(maxsize=_REMEMBERED, typed=True)
def broadcast(*dims: Dim) -> Dim:
    """The size that dims broadcast to, given that they are compatible: any of them that is not 1."""

    def decides(a: Dim, b: Dim) -> bool:
        symbol = as_symbol(a)
        return b == 1 or differ(a, 1) or (symbol is not None and substitute(b, {symbol: 1}) == 1)

    kept = _undominated(sorted(_flatten("broadcast", dims), key=lambda dim: isinstance(dim, Expr)), decides)
    if len(kept) <= 1:
        return kept[0] if kept else 1
    lows, highs = zip(*map(bounds, kept), strict=True)
    return _apply("broadcast", kept, min(lows), max(highs))


def less(a: Dim, b: Dim) -> Dim:
    """a < b as a dim that is 0 or 1. Truth values combine by `minimum`, `maximum` and `1 - x`."""
    return clamp(b - a, 0, 1)


@functools.lru_cache(maxsize=_REMEMBERED, typed=True)
def equal(a: Dim, b: Dim) -> Dim:
    """a == b as a dim that is 0 or 1."""
    if differ(a, b):
        return 0
    if le(a, b) or le(b, a):
        return 1 - maximum(less(a, b), less(b, a))
    gap = a - b
    return _apply("equal", (gap if ordered_terms(gap)[0][1] > 0 else -gap, 0), 0, 1)


BUILDERS: dict[str, Callable[..., Dim]] = {
    "floordiv": lambda a, b: floordiv(a, 1 if b == 0 else b),  # as compiled code does
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
    "equal": equal,
}
