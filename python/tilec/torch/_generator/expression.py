"""One element of a tensor, as an expression of its indexes.

Expressions are interned, so equal ones are the same object and a kernel computes each once. Every
operation takes operands of one type: promotion is written out as casts.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from tilec.torch._generator.index import (
    Atom,
    Bounds,
    Index,
    Shape,
    Variable,
    atoms_of,
    hint,
    offset,
    product,
    proves_inside,
    proves_ordered,
    replace,
    variables_of,
)

Operand: TypeAlias = "Expression | float"

TYPE_NAMES = {
    torch.bool: "bool",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
_PREDICATES = {"<", "<=", ">", ">=", "==", "!=", "isnan", "isinf", "signbit"}
_CHEAP = {*_PREDICATES, *"+-*&|^~", "negative", "abs", "where", "minimum", "maximum", "cast"}
_FLOAT = torch.finfo(torch.float32)
_E4M3 = torch.finfo(torch.float8_e4m3fn)
# That type has no infinity. What is too large for it is NaN in PyTorch 2.11, and 448 in 2.16.
_E4M3_SATURATES = not torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isnan()
COSTLY = 10  # what any other function costs, in additions


@dataclass(eq=False)
class Buffer:
    """A tensor in memory."""

    name: str  # an identifier, and the only one of its program
    shape: Shape
    strides: Shape
    dtype: Any
    device: Any
    label: str = ""  # what a kernel may call it
    frozen: bool = False  # made of weights alone, so the same from call to call
    replaceable: bool = False  # a weight that may be copied for a small gain in speed

    @property
    def size(self) -> Index:
        return product(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes that reach other elements, from the outermost in memory."""
        axes = [a for a, size in enumerate(self.shape) if size != 1 and self.strides[a] != 0]
        return sorted(axes, key=lambda axis: -hint(self.strides[axis]))


class Access(NamedTuple):
    """An element of a buffer. On a padded axis the index may be outside: a load then gives 0, and a
    store does nothing."""

    buffer: Buffer
    at: Shape
    padded: frozenset[int] = frozenset()

    @property
    def offset(self) -> Index:
        return offset(self.at, self.buffer.strides)


class Expression:
    """`kind` is an operator, a function of the tile language, or one of these, with its `detail`:

    constant: the number       index: an Index       negative index: an Index, tested for `< 0`
    load: an Access            scalar: Python text   cast: nothing
    reduce, scan: the combining function             dot, attend, logsumexp: see their builders
    """

    __slots__ = (
        "__weakref__", "below", "bound", "children", "detail", "dtype", "free", "kind", "operands",
        "serial",
    )  # fmt: skip
    _serials = itertools.count()

    def __init__(
        self,
        kind: str,
        dtype: Any,
        operands: tuple[Expression, ...],
        detail: Any,
        bound: tuple[Variable, ...],
    ) -> None:
        self.kind, self.dtype, self.operands, self.detail = kind, dtype, operands, detail
        self.bound, self.serial = bound, next(self._serials)
        self.children: tuple[Expression, ...] = operands + computed_indexes(self.indexes)
        self.below: dict[Expression, None] = dict.fromkeys(walk(*self.children))
        free = variables_of(*self.indexes).union(*(operand.free for operand in operands))
        self.free: frozenset[Variable] = free.union(bound) if kind == "scan" else free - {*bound}

    @property
    def indexes(self) -> Shape:
        if self.kind == "load":
            return tuple(self.detail.at)
        return (self.detail,) if self.kind in ("index", "negative index") else ()

    def __add__(self, other: Operand) -> Expression:
        return call("+", self, other)

    def __radd__(self, other: Operand) -> Expression:
        return call("+", other, self)

    def __sub__(self, other: Operand) -> Expression:
        return call("-", self, other)

    def __rsub__(self, other: Operand) -> Expression:
        return call("-", other, self)

    def __mul__(self, other: Operand) -> Expression:
        return call("*", self, other)

    def __rmul__(self, other: Operand) -> Expression:
        return call("*", other, self)

    def __truediv__(self, other: Operand) -> Expression:
        return call("/", self, other)

    def __rtruediv__(self, other: Operand) -> Expression:
        return call("/", other, self)

    def __lt__(self, other: Operand) -> Expression:
        return call("<", self, other)

    def __gt__(self, other: Operand) -> Expression:
        return call(">", self, other)

    def __and__(self, other: Operand) -> Expression:
        return call("&", self, other)

    def __or__(self, other: Operand) -> Expression:
        return call("|", self, other)

    def __xor__(self, other: Operand) -> Expression:
        return call("^", self, other)

    def __invert__(self) -> Expression:
        return call("~", self)

    def to(self, dtype: Any) -> Expression:
        if self.dtype == dtype:
            return self
        if self.kind == "constant":
            narrowed = self.dtype == torch.float32
            return constant(_rounded(self.detail, _FLOAT) if narrowed else self.detail, dtype)
        if dtype == torch.bool:
            return call("!=", self, 0)
        if self.kind == "cast" and _holds(self.dtype, self.operands[0].dtype):
            return self.operands[0].to(dtype)
        if self.dtype.is_floating_point and not dtype.is_floating_point and dtype.itemsize < 4:
            return _make("cast", dtype, (self.to(torch.int32),))  # wraps, and does not saturate
        if dtype == torch.float8_e4m3fn and _E4M3_SATURATES:
            within = call("minimum", call("maximum", self.to(torch.float32), _E4M3.min), _E4M3.max)
            return _make("cast", dtype, (within,))
        return _make("cast", dtype, (self,))

    def widened(self) -> Expression:
        return self.to(wide(self.dtype))


class Computed(Atom):
    """An index that comes from data. A check elsewhere sees to it that it is below `extent`."""

    hint, varies = 1, True

    def __init__(self, value: Expression, extent: Index) -> None:
        self.value, self.extent, self.variables = value, extent, value.free
        self.key = f"computed{value.serial:09}<{extent}>"

    def bounds(self) -> Bounds:
        return 0, self.extent - 1


def computed_indexes(indexes: Iterable[Index]) -> tuple[Expression, ...]:
    compound = (index for index in indexes if not isinstance(index, int | Variable))
    atoms = (atom for index in compound for atom in atoms_of(index))
    return tuple(atom.value for atom in atoms if isinstance(atom, Computed))


def as_index(value: Expression, extent: Index) -> Index:
    if value.kind in ("constant", "index") and proves_inside(value.detail, extent):
        index: Index = value.detail
        return index
    return Computed(value, extent)


def wide(dtype: Any) -> Any:
    """The type that PyTorch computes in."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _holds(outer: Any, inner: Any) -> bool:
    same_kind = outer.is_floating_point == inner.is_floating_point
    return bool(inner == torch.bool or (same_kind and outer.itemsize > inner.itemsize))


_interned: weakref.WeakValueDictionary[object, Expression] = weakref.WeakValueDictionary()


def _make(
    kind: str,
    dtype: Any,
    operands: tuple[Expression, ...] = (),
    detail: Any = None,
    bound: tuple[Variable, ...] = (),
) -> Expression:
    key = kind, dtype, operands, repr(detail) if kind == "constant" else detail, bound
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Expression(kind, dtype, operands, detail, bound)
    return found


def constant(number: float, dtype: Any) -> Expression:
    """A float keeps the digits that it was written with, unless its type is narrow."""
    if dtype == torch.bool:
        number = bool(number)
    elif not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        whole = int(number) if math.isfinite(number) else limits.min
        number = (whole - limits.min) % 2**limits.bits + limits.min
    elif dtype.itemsize < 4:
        number = _rounded(number, torch.finfo(dtype))
        if dtype == torch.float8_e4m3fn and math.isinf(number):
            number = math.copysign(_E4M3.max, number) if _E4M3_SATURATES else math.nan
    else:
        number = float(number)
    return _make("constant", dtype, detail=number)


def _rounded(number: float, limits: Any) -> float:
    if not math.isfinite(number):
        return number
    unit = 2.0 ** (math.frexp(max(abs(number), limits.smallest_normal))[1] - 1) * limits.eps
    size = round(abs(number) / unit) * unit
    return math.copysign(size if size <= limits.max else math.inf, number)


def index_value(index: Index) -> Expression:
    if isinstance(index, int):
        return constant(index, torch.int64)
    return _make("index", torch.int64, detail=index)


def scalar(formula: str, dtype: Any) -> Expression:
    """A number that Python computes for each launch."""
    return _make("scalar", dtype, detail=formula)


def is_below(index: Index, limit: Index) -> Expression:
    if proves_ordered(index + 1, limit) or proves_ordered(limit, index):
        return constant(proves_ordered(index + 1, limit), torch.bool)
    return _make("negative index", torch.bool, detail=index - limit)


def is_inside(index: Index, extent: Index) -> Expression:
    return is_below(-1, index) & is_below(index, extent)


def load(buffer: Buffer, index: Sequence[Index], padded: Iterable[int] = ()) -> Expression:
    ends = list(zip(index, buffer.shape))
    doubtful = (each for each in ends if not isinstance(each[0], Variable) or each[1] == 0)
    if any(proves_ordered(at, -1) or proves_ordered(size, at) for at, size in doubtful):
        return constant(0, buffer.dtype)
    padded = frozenset(axis for axis in padded if not proves_inside(*ends[axis]))
    kept = (
        i if stride != 0 or a in padded else 0
        for a, (i, stride) in enumerate(zip(index, buffer.strides))
    )
    return _make("load", buffer.dtype, detail=Access(buffer, tuple(kept), padded))


def call(kind: str, *given: Operand) -> Expression:
    """A plain number takes the type of the expression beside it."""
    dtype = next(each.dtype for each in given if isinstance(each, Expression))
    operands = tuple(x if isinstance(x, Expression) else constant(x, dtype) for x in given)
    assert all(operand.dtype == dtype for operand in operands), (kind, dtype)
    if dtype == torch.bool and kind in ("+", "*", "maximum", "minimum"):
        kind = "|" if kind in ("+", "maximum") else "&"
    simpler = _simplified(kind, *operands) if len(operands) == 2 else None
    return simpler or _make(kind, torch.bool if kind in _PREDICATES else dtype, operands)


def _simplified(kind: str, a: Expression, b: Expression) -> Expression | None:
    if a.dtype == torch.int64 and {a.kind, b.kind} <= {"constant", "index"}:
        x, y = a.detail, b.detail
        if kind in ("+", "-") or (kind == "*" and not (a.free and b.free)):
            return index_value(x + y if kind == "+" else x - y if kind == "-" else x * y)
        if kind in ("<", "<=", ">", ">=") and max(abs(hint(x)), abs(hint(y))) < 2**62:
            low, high = (x, y) if "<" in kind else (y, x)
            return is_below(low, high + ("=" in kind))
    for known, other in ((b, a), (a, b)):
        if known.kind != "constant":
            continue
        if a.dtype == torch.bool and kind in ("&", "|"):
            return other if known.detail == (kind == "&") else known
        if known.detail == 1 and (kind == "*" or (kind == "/" and known is b)):
            return other
    return None


def where(condition: Expression, a: Operand, b: Operand) -> Expression:
    dtype = next(each.dtype for each in (a, b) if isinstance(each, Expression))
    x, y = (each if isinstance(each, Expression) else constant(each, dtype) for each in (a, b))
    assert x.dtype == y.dtype and condition.dtype == torch.bool
    if condition.kind == "constant" or x is y:
        return x if x is y or condition.detail else y
    return _make("where", dtype, (condition, x, y))


def uniform(seed: Expression, position: Index, draw: Variable) -> Expression:
    """Random numbers in [0, 1): for each position, one for each value of `draw`."""
    return _make("random", torch.float32, (seed, index_value(position), index_value(draw)))


def identity(combine: str, dtype: Any) -> Expression:
    if combine in ("+", "*") or dtype == torch.bool:
        return constant(combine in ("*", "minimum"), dtype)
    if dtype.is_floating_point:
        return constant(math.inf if combine == "minimum" else -math.inf, dtype)
    limits = torch.iinfo(dtype)
    return constant(limits.max if combine == "minimum" else limits.min, dtype)


def reduce(combine: str, over: Sequence[Variable], value: Expression) -> Expression:
    """`combine` is "+", "*", "minimum" or "maximum"."""
    if any(variable.extent == 0 for variable in over):
        return identity(combine, value.dtype)
    return _make("reduce", value.dtype, (value,), combine, tuple(over)) if over else value


def scan(combine: str, along: Variable, value: Expression) -> Expression:
    """The running sum or product."""
    return _make("scan", value.dtype, (value,), combine, (along,))


def dot(over: Sequence[Variable], a: Expression, b: Expression) -> Expression:
    """The sum of `a * b`, written with `@` along the last variable unless that is a scalar."""
    dtype = (
        wide(a.dtype) if a.dtype.is_floating_point else torch.promote_types(a.dtype, torch.int32)
    )
    if over and over[-1].style != "scalar" and all(variable.extent != 0 for variable in over):
        return _make("dot", dtype, (a, b), None, tuple(over))
    return reduce("+", over, a.to(dtype) * b.to(dtype))


def attend(
    key: Variable, scores: Expression, values: Expression, visible: Expression, kept: Expression
) -> tuple[Expression, Expression]:
    """The sum of the values, weighted by the softmax of the scores where that is `kept`, and their
    log-sum-exp. No tile of keys counts in which none is `visible`."""
    weighted = _make("attend", scores.dtype, (scores, visible, values, kept), None, (key,))
    return weighted, _make("logsumexp", scores.dtype, (scores, visible), None, (key,))


def walk(*roots: Expression) -> list[Expression]:
    """Each part once, after its own parts."""
    parts: dict[Expression, None] = {}
    for root in roots:
        parts |= root.below
        parts[root] = None
    return [*parts]


def loads(*roots: Expression) -> list[Access]:
    return [part.detail for part in walk(*roots) if part.kind == "load"]


def cost(*roots: Expression) -> int:
    """About how many additions an element takes."""
    kinds = (part.kind for part in walk(*roots) if part.operands)
    return sum(1 if kind in _CHEAP else COSTLY for kind in kinds)


class Rewriter:
    """Replaces variables, all at once and where they are bound too, and then any loads for which
    `forward` has a value."""

    def __init__(
        self,
        mapping: Mapping[Variable, Index],
        forward: Callable[[Access], Expression | None] | None = None,
    ) -> None:
        self._mapping, self._forward = mapping, forward
        self._done: dict[Expression, Expression] = {}

    def _atom(self, atom: Atom) -> Index | None:
        if isinstance(atom, Computed):
            return as_index(self(atom.value), atom.extent)
        return self._mapping.get(atom) if isinstance(atom, Variable) else None

    def index(self, index: Index) -> Index:
        return replace(index, self._atom)

    def access(self, access: Access) -> Access:
        return access._replace(at=tuple(map(self.index, access.at)))

    def __call__(self, old: Expression) -> Expression:
        if old not in self._done:
            self._done[old] = self._rebuild(old)
        return self._done[old]

    def _rebuild(self, old: Expression) -> Expression:
        if old.kind == "load":
            new = load(*self.access(old.detail))
            return (new.kind == "load" and self._forward and self._forward(new.detail)) or new
        if old.kind == "index":
            return index_value(self.index(old.detail))
        if old.kind == "negative index":
            return is_below(self.index(old.detail), 0)
        operands = tuple(map(self, old.operands))
        images = (sorted(variables_of(self.index(each)), key=repr) for each in old.bound)
        bound = tuple(dict.fromkeys(itertools.chain.from_iterable(images)))
        if operands == old.operands and bound == old.bound:
            return old
        if old.kind == "cast":
            return operands[0].to(old.dtype)
        if old.kind == "where":
            return where(*operands)
        if bound:
            return _make(old.kind, old.dtype, operands, old.detail, bound)
        return call(old.kind, *operands)
