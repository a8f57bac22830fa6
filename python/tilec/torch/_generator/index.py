"""Integer arithmetic on sizes and loop variables, simplified as it is built.

An `Index` is an `int`, or a polynomial whose atoms are symbolic sizes, loop variables, quotients
and remainders. A reshape makes quotients and remainders; the ranges of the variables remove most of
them again, which is what keeps the loads of a generated kernel plain. Equal text means equal value.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

Monomial: TypeAlias = "tuple[Atom, ...]"
# How a variable is written: one value at a time, as a `tiles` loop, or as a whole axis of a tile.
Style: TypeAlias = Literal["scalar", "span", "whole"]

_serials = itertools.count()
_remembered = functools.lru_cache(maxsize=4096)  # a nest asks the same questions many times


class Term:
    """An index that is not a constant."""

    key: str
    variables: frozenset[Variable] = frozenset()
    varies = False  # within a launch; a size does not

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self.key == other.key

    def __repr__(self) -> str:
        return self.key

    def __add__(self, other: Index) -> Index:
        return self if other == 0 else _collect([*terms(self).items(), *terms(other).items()])

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, int):
            return self if other == 1 else _collect((a, x * other) for a, x in terms(self).items())
        pairs = itertools.product(terms(self).items(), terms(other).items())
        return _collect((tuple(sorted(a + b, key=repr)), x * y) for (a, x), (b, y) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Index) -> Index:
        return _divide(other, self)[0]

    def __mod__(self, other: Index) -> Index:
        return _divide(self, other)[1]

    def __rmod__(self, other: Index) -> Index:
        return _divide(other, self)[1]


Index: TypeAlias = int | Term
Shape: TypeAlias = tuple[Index, ...]
Bounds: TypeAlias = tuple[Index, Index] | None


class Atom(Term):
    operands: tuple[Index, ...] = ()
    hint: int  # a likely value of a size, and for anything that varies a small one
    floor: int | None = None  # no size is below it

    def bounds(self) -> Bounds:
        """The least and the greatest value of an atom that varies, as sizes."""
        return None

    def rebuilt(self, *operands: Index) -> Index:
        return self


class Symbol(Atom):
    """A size that is known when the graph runs. `formula` computes it, in Python."""

    def __init__(self, formula: str, hint: int, floor: int | None) -> None:
        self.formula, self.hint, self.floor = formula, hint, floor
        self.key = f"size({formula}, {hint}, {floor})"  # graphs reuse names for other sizes


class Variable(Atom):
    """Counts from 0 to below `extent`. Without a style, the nest that has it chooses one."""

    hint, varies = 1, True

    def __init__(
        self, extent: Index, name: str = "", style: Style | None = None, *, key: str = ""
    ) -> None:
        self.extent, self.name, self.style = extent, name, style
        self.key = key or f"v{next(_serials):09}"
        self.variables = frozenset([self])
        self.tile_size: int | None = None  # of a span, where the compiler is not to choose
        # An inner span may leave out what lies before or after an outer span's tile.
        self.starts_with: Variable | None = None
        self.stops_with: Variable | None = None

    def bounds(self) -> Bounds:
        return 0, self.extent - 1


class _Binary(Atom):
    def __init__(self, name: str, left: Index, right: Index) -> None:
        self.name, self.left, self.right = name, left, right
        self.operands, self.key = (left, right), f"{name}({left}, {right})"
        self.variables = variables_of(left) | variables_of(right)
        self.varies = varies(left) or varies(right)


class Quotient(_Binary):
    def __init__(self, left: Index, right: Index) -> None:
        super().__init__("//", left, right)
        self.hint = 1 if self.varies else hint(left) // (hint(right) or 1)
        least = None if self.varies else _floor(left)
        if least is not None and isinstance(right, int) and right > 0:
            self.floor = least // right
        elif least is not None and least >= 0 and proves_ordered(0, right):
            self.floor = 0

    def bounds(self) -> Bounds:
        inner = bounds(self.left) if proves_ordered(0, self.right) else None
        return inner and (inner[0] // self.right, inner[1] // self.right)

    def rebuilt(self, *operands: Index) -> Index:
        return operands[0] // operands[1]


class Remainder(_Binary):
    def __init__(self, left: Index, right: Index) -> None:
        super().__init__("%", left, right)
        self.hint = 1 if self.varies else hint(left) % (hint(right) or 1)
        self.floor = 0 if proves_ordered(0, right) else None

    def bounds(self) -> Bounds:
        return None if self.floor is None else (0, self.right - 1)

    def rebuilt(self, *operands: Index) -> Index:
        return operands[0] % operands[1]


class Extreme(_Binary):
    """`min` or `max` of two sizes."""

    def __init__(self, name: str, left: Index, right: Index) -> None:
        super().__init__(name, left, right)
        choose = min if name == "min" else max
        self.hint = choose(hint(left), hint(right))
        floors = [floor for floor in map(_floor, self.operands) if floor is not None]
        if len(floors) == 2 or (floors and name == "max"):
            self.floor = choose(floors)

    def rebuilt(self, *operands: Index) -> Index:
        return (smaller if self.name == "min" else larger)(*operands)


class Sum(Term):
    def __init__(self, parts: dict[Monomial, int]) -> None:
        self.parts = parts
        self.key = " + ".join(sorted(f"{factor}*{atoms}" for atoms, factor in parts.items()))
        self.variables = frozenset().union(*(a.variables for atoms in parts for a in atoms))
        self.varies = any(atom.varies for atoms in parts for atom in atoms)


def terms(index: Index) -> Mapping[Monomial, int]:
    if isinstance(index, Sum):
        return index.parts
    if isinstance(index, Atom):
        return {(index,): 1}
    assert isinstance(index, int), index
    return {(): index} if index else {}


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Index:
    total: dict[Monomial, int] = {}
    for atoms, factor in parts:
        total[atoms] = total.get(atoms, 0) + factor
    total = {atoms: factor for atoms, factor in total.items() if factor}
    if len(total) > 1:
        return Sum(total)
    atoms, factor = next(iter(total.items()), ((), 0))
    if not atoms:
        return factor
    return atoms[0] if len(atoms) == 1 and factor == 1 else Sum(total)


def variables_of(*indexes: Index) -> frozenset[Variable]:
    return frozenset().union(*(index.variables for index in indexes if isinstance(index, Term)))


def varies(index: Index) -> bool:
    return isinstance(index, Term) and index.varies


def hint(index: Index) -> int:
    if isinstance(index, int):
        return index
    parts = terms(index).items()
    return sum(factor * math.prod(atom.hint for atom in atoms) for atoms, factor in parts)


def product(factors: Iterable[Index]) -> Index:
    result: Index = 1
    for factor in factors:
        result = result * factor
    return result


def atoms_of(index: Index) -> Iterator[Atom]:
    """Those inside others too."""
    for atom in itertools.chain.from_iterable(terms(index)):
        yield atom
        for operand in atom.operands:
            yield from atoms_of(operand)


def divisions(index: Index) -> list[Atom]:
    """The quotients and remainders that a kernel would have to compute for each element."""
    return [a for a in atoms_of(index) if isinstance(a, Quotient | Remainder) and a.varies]


def coefficients(index: Index) -> dict[Monomial, Index]:
    """The size by which each product of varying atoms is multiplied."""
    found: dict[Monomial, Index] = {}
    for atoms, factor in terms(index).items():
        varying = tuple(atom for atom in atoms if atom.varies)
        fixed = tuple(atom for atom in atoms if not atom.varies) if varying != atoms else ()
        size = _collect([(fixed, factor)]) if fixed else factor
        found[varying] = found.get(varying, 0) + size
    return found


@_remembered
def slope(index: Index, variable: Variable) -> Index | None:
    """How much the index grows with each step of the variable, if that is always the same."""
    parts = coefficients(index)
    step = parts.pop((variable,), 0)
    return None if any(variable in variables_of(*atoms) for atoms in parts) else step


def largest_step(index: Index, variable: Variable) -> Index:
    """The greatest factor of any part that depends on the variable: 8 for `v // 2 * 8 + v % 2`."""
    steps = (x for atoms, x in coefficients(index).items() if variable in variables_of(*atoms))
    return max(steps, key=lambda step: abs(hint(step)), default=0)


def replace(index: Index, change: Callable[[Atom], Index | None]) -> Index:
    """`change` gives what an atom becomes, or None to look inside it."""
    if isinstance(index, int):
        return index

    def changed(atom: Atom) -> Index:
        result = change(atom) if atom.varies else atom
        if result is None:
            return atom.rebuilt(*(replace(operand, change) for operand in atom.operands))
        return result

    if isinstance(index, Atom):
        return recombine(changed(index))
    parts = terms(index).items()
    return recombine(sum(product(map(changed, atoms)) * factor for atoms, factor in parts))


def _floor(size: Index) -> int | None:
    """A constant that the size is never below."""
    if isinstance(size, int):
        return size
    shifted: Index = 0  # in atoms that start from 0
    for atoms, factor in terms(size).items():
        floors = [atom.floor for atom in atoms if atom.floor is not None]
        if len(floors) < len(atoms):
            return None
        shifted += product(atom + floor for atom, floor in zip(atoms, floors)) * factor
    parts = terms(shifted)
    return parts.get((), 0) if all(parts[atoms] > 0 for atoms in parts if atoms) else None


def bounds(index: Index) -> Bounds:
    least: Index = 0
    greatest: Index = 0
    for atoms, size in coefficients(index).items():
        ends = (1, 1) if not atoms else atoms[0].bounds() if len(atoms) == 1 else None
        if ends is None:
            return None
        if atoms and not proves_ordered(0, size):
            if not proves_ordered(size, 0):
                return None
            ends = ends[1], ends[0]
        least, greatest = least + size * ends[0], greatest + size * ends[1]
    return least, greatest


@_remembered
def proves_ordered(low: Index, high: Index) -> bool:
    """Whether `low <= high` is certain."""
    gap = high - low
    if varies(gap):
        ends = bounds(gap)
        return ends is not None and proves_ordered(0, ends[0])
    floor = _floor(gap)
    return floor is not None and floor >= 0


def proves_inside(index: Index, extent: Index) -> bool:
    return proves_ordered(0, index) and proves_ordered(index, extent - 1)


def smaller(a: Index, b: Index) -> Index:
    return a if proves_ordered(a, b) else b if proves_ordered(b, a) else Extreme("min", a, b)


def larger(a: Index, b: Index) -> Index:
    return b if proves_ordered(a, b) else a if proves_ordered(b, a) else Extreme("max", a, b)


def ceil_divide(size: Index, divisor: Index) -> Index:
    return (size + divisor - 1) // divisor


def _exact_quotient(size: Index, divisor: Index) -> Index | None:
    """Long division of polynomials; None if something is left."""

    def leading(index: Index) -> tuple[Monomial, int]:
        return max(terms(index).items(), key=lambda part: (len(part[0]), [*map(repr, part[0])]))

    if divisor == 0:
        return None
    result: Index = 0
    lower, lower_factor = leading(divisor)
    while size != 0:
        upper, factor = leading(size)
        left = list(upper)
        for atom in lower:
            if atom not in left:
                return None
            left.remove(atom)
        if factor % lower_factor:
            return None
        step = product(left) * (factor // lower_factor)
        result, size = result + step, size - step * divisor
    return result


def _split(index: Index, divisor: Index) -> tuple[Index, Index]:
    """`whole` and `rest`, with `index == whole * divisor + rest`."""
    whole: Index = 0
    for atoms, size in coefficients(index).items():
        times = _exact_quotient(size, divisor)
        if times is None:
            parts = (_exact_quotient(_collect([part]), divisor) for part in terms(size).items())
            times = sum(part for part in parts if part is not None)
        whole += product(atoms) * times
    return whole, index - whole * divisor


@_remembered
def _divide(index: Index, divisor: Index) -> tuple[Index, Index]:
    if divisor == 0:  # only a tensor with no elements has such an index
        return 0, 0
    if isinstance(index, int) and isinstance(divisor, int):
        return divmod(index, divisor)
    if varies(divisor) or not proves_ordered(0, divisor):
        return Quotient(index, divisor), Remainder(index, divisor)
    whole, rest = _split(index, divisor)
    ends = bounds(rest)
    if ends and isinstance(ends[0], int):
        times = ends[0] // divisor if isinstance(divisor, int) else -(ends[0] < 0)
        if proves_inside(rest - times * divisor, divisor):
            return whole + times, rest - times * divisor
    if rest == 0:
        return whole, 0
    # (64 * h + i) // 128 is h // 2 if i is below 64.
    for atoms, unit in coefficients(rest).items():
        ratio = _exact_quotient(divisor, unit) if atoms and unit not in (1, -1, divisor) else None
        if ratio is not None:
            units, small = _split(rest, unit)
            if proves_inside(small, unit):
                return whole + units // ratio, units % ratio * unit + small
    if isinstance(rest, Quotient) and proves_ordered(0, rest.right):
        return whole + rest.left // (rest.right * divisor), Remainder(rest, divisor)
    if isinstance(rest, Remainder) and (ratio := _exact_quotient(rest.right, divisor)) is not None:
        return whole + rest.left // divisor % ratio, rest.left % divisor
    return whole + Quotient(rest, divisor), Remainder(rest, divisor)


@_remembered
def recombine(index: Index) -> Index:
    """Undoes divisions: `x // d * d + x % d` is `x`."""
    if not isinstance(index, Sum):
        return index
    parts = coefficients(index)
    for atoms, size in parts.items():
        if len(atoms) != 1 or not isinstance(low := atoms[0], Remainder):
            continue
        above = low.left // low.right
        for others, other_size in parts.items():
            if len(others) != 1 or other_size != size * low.right:
                continue
            high, joined = others[0], None
            if high == above:
                joined = low.left
            elif isinstance(high, Remainder) and high.left == above:
                joined = low.left % (low.right * high.right)
            if joined is not None:
                return recombine(index + (joined - low - high * low.right) * size)
    return index


def offset(indexes: Sequence[Index], strides: Sequence[Index]) -> Index:
    return _offset(tuple(indexes), tuple(strides))


@_remembered
def _offset(indexes: Shape, strides: Shape) -> Index:
    parts = (terms(index * stride).items() for index, stride in zip(indexes, strides))
    return recombine(_collect(itertools.chain.from_iterable(parts)))


def dense_strides(shape: Sequence[Index], order: Sequence[int] | None = None) -> Shape:
    """`order` lists the axes from the outermost in memory; without it they are in row-major
    order."""
    strides: list[Index] = [1] * len(shape)
    stride: Index = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def ravel(indexes: Sequence[Index], shape: Sequence[Index]) -> Index:
    return offset(indexes, dense_strides(shape))


def unravel(position: Index, shape: Sequence[Index]) -> Shape:
    indexes = [position // stride for stride in dense_strides(shape)]
    first = next((axis for axis, size in enumerate(shape) if size != 1), len(shape))
    return tuple(i if axis == first else i % shape[axis] for axis, i in enumerate(indexes))


def counter(extent: Index, name: str = "", style: Style | None = None) -> Index:
    """A new variable, or 0 where that is its only value."""
    return 0 if extent == 1 else Variable(extent, name, style)


@functools.lru_cache(maxsize=1024)
def axes_of(shape: Shape) -> Shape:
    """The variables in which every tensor of this shape is written, so that equal ones look
    equal."""
    return tuple(
        0 if size == 1 else Variable(size, key=f"axis{axis:02}<{size}>")
        for axis, size in enumerate(shape)
    )


def only_variables(indexes: Iterable[Index]) -> tuple[Variable, ...]:
    return tuple(index for index in indexes if isinstance(index, Variable))


def index_text(index: Index, atom_text: Callable[[Atom], str | None]) -> str:
    """In Python's syntax, which is the tile language's too. `atom_text` names what it can."""

    def operand(part: Index) -> str:
        text = index_text(part, atom_text)
        simple = isinstance(part, int) or (isinstance(part, Atom) and not is_division(part))
        return text if simple else f"({text})"

    def is_division(atom: Atom) -> bool:
        return isinstance(atom, Quotient | Remainder) and atom_text(atom) is None

    def factor_text(atom: Atom, first: bool) -> str:
        if (named := atom_text(atom)) is not None:
            return named
        assert isinstance(atom, _Binary), atom
        left = index_text(atom.left, atom_text)
        if isinstance(atom, Extreme):
            return f"{atom.name}({left}, {index_text(atom.right, atom_text)})"
        left = f"({left})" if isinstance(atom.left, Sum) else left
        text = f"{left} {atom.name} {operand(atom.right)}"
        return text if first else f"({text})"

    def importance(part: tuple[Monomial, int]) -> tuple[bool, bool, int]:
        atoms, factor = part
        return factor < 0, not atoms, -abs(factor * math.prod(atom.hint for atom in atoms))

    text = ""
    for atoms, factor in sorted(terms(index).items(), key=importance):
        ordered = sorted(atoms, key=lambda atom: not atom.varies)
        negated = not text and factor < 0
        factors = [factor_text(a, not place and not negated) for place, a in enumerate(ordered)]
        factors += [str(abs(factor))] if abs(factor) != 1 or not atoms else []
        text += "-" if negated else "" if not text else " - " if factor < 0 else " + "
        text += " * ".join(factors)
    return text or "0"
