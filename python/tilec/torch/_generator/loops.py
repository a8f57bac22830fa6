"""Shapes a fused nest for writing: merges its loops, chooses which are tiles, and finds the view of
each buffer in which its indexes are plain. Tile sizes are left to the compiler."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tilec.torch._generator.expression import Access, Buffer, Rewriter, loads, walk
from tilec.torch._generator.fusion import vector_variable
from tilec.torch._generator.index import (
    Index,
    Remainder,
    Shape,
    Style,
    Variable,
    coefficients,
    divisions,
    hint,
    product,
    ravel,
    slope,
    variables_of,
)
from tilec.torch._generator.steps import Nest

_LONGEST_ROW = 8192  # that is loaded whole; a longer one is read again for each pass
_SMALLEST_TILE = 64


class View(NamedTuple):
    """A buffer as a kernel takes it. Each axis is a run of the buffer's that are adjacent in
    memory, and the runs are in the order of memory. An axis of length 1 may be in none."""

    buffer: Buffer
    runs: tuple[tuple[int, ...], ...]

    @property
    def shape(self) -> Shape:
        return tuple(product(self.buffer.shape[axis] for axis in run) for run in self.runs)

    @property
    def strides(self) -> Shape:
        return tuple(self.buffer.strides[run[-1]] for run in self.runs)


def view_of(access: Access, apart_along: Collection[Variable] = ()) -> tuple[View, Shape]:
    """The view that needs the fewest divisions, but for those of the variables given, and the
    element's index in it."""
    buffer, order = access.buffer, access.buffer.order
    runs: list[tuple[int, ...]] = [
        (axis,) for axis in (*sorted(access.padded.difference(order)), *order)
    ]

    def index(run: tuple[int, ...]) -> Index:
        return ravel([access.at[a] for a in run], [buffer.shape[a] for a in run])

    def adjacent(outer: int, inner: int) -> bool:
        tight = buffer.strides[outer] == buffer.strides[inner] * buffer.shape[inner]
        return tight and access.padded.isdisjoint((outer, inner))

    for place in reversed(range(len(runs) - 1)):
        a, b = runs[place : place + 2]
        apart = len(divisions(index(a))) + len(divisions(index(b)))
        apart *= variables_of(index(a), index(b)).isdisjoint(apart_along)
        if apart and adjacent(a[-1], b[0]) and len(divisions(index(a + b))) < apart:
            runs[place : place + 2] = [a + b]
    return View(buffer, tuple(runs)), tuple(map(index, runs))


def pixel_spans(nest: Nest) -> frozenset[Variable]:
    """The spans that a GPU's product takes apart to load a factor, as a convolution does its rows.
    The copy engine can move their tiles only if every tensor is indexed by the same parts."""
    dots = [] if nest.on_cpu else [part for part in walk(*nest.roots) if part.kind == "dot"]
    indexes = (index for access in loads(*dots) for index in view_of(access)[1])
    divided = variables_of(*(atom for index in indexes for atom in divisions(index)))
    return frozenset(each for each in divided if each.style == "span" and each in nest.outer)


def _accesses(nest: Nest) -> list[Access]:
    return [*(store.place for store in nest.stores), *loads(*nest.roots)]


def _in_memory_order(variables: tuple[Variable, ...], nest: Nest) -> tuple[Variable, ...]:
    for access in sorted(_accesses(nest), key=lambda access: -hint(access.buffer.size)):
        position = access.offset
        steps = {variable: abs(hint(slope(position, variable) or 0)) for variable in variables}
        if all(steps.values()):
            return tuple(sorted(variables, key=lambda variable: -steps[variable]))
    return variables


def _can_merge(nest: Nest, a: Variable, b: Variable) -> bool:
    accesses = _accesses(nest)
    indexes = [access.offset for access in accesses]
    indexes += [access.at[axis] for access in accesses for axis in access.padded]
    indexes += [i for part in walk(*nest.roots) if part.kind != "load" for i in part.indexes]
    steps = ((slope(index, a), slope(index, b)) for index in indexes)
    return all(inner is not None and outer == inner * b.extent for outer, inner in steps)


def _replace_loops(nest: Nest, old: Mapping[Variable, Index], new: Sequence[Variable]) -> None:
    """The new variables take the place of the last of the old ones."""
    rewrite, last = Rewriter(old), [*old][-1]

    def replaced(variables: tuple[Variable, ...]) -> tuple[Variable, ...]:
        runs = (new if each == last else () if each in old else (each,) for each in variables)
        return tuple(itertools.chain.from_iterable(runs))

    nest.outer, nest.inner = replaced(nest.outer), replaced(nest.inner)
    nest.checks = [check._replace(holds=rewrite(check.holds)) for check in nest.checks]
    nest.stores = [
        store._replace(place=rewrite.access(store.place), value=rewrite(store.value))
        for store in nest.stores
    ]


def _hidden_run(nest: Nest) -> tuple[Variable, Index] | None:
    """A variable and a divisor, if one of the largest tensors is contiguous along their remainder.
    So it is with the channels of an instance norm, which counts images and channels as one."""
    sizes = {access: hint(access.buffer.size) for access in _accesses(nest)}
    for access in (each for each, size in sizes.items() if size == max(sizes.values())):
        for atoms, step in coefficients(access.offset).items():
            atom = atoms[0] if step == 1 and len(atoms) == 1 else None
            if isinstance(atom, Remainder) and isinstance(whole := atom.left, Variable):
                return (whole, atom.right) if whole.extent % atom.right == 0 else None
    return None


def arrange_loops(nest: Nest) -> None:
    """Puts the loops in the order of memory, and makes one of two that every tensor runs through
    as one."""
    if nest.kind == "product" or any(each.style for each in (*nest.outer, *nest.inner)):
        return
    if hidden := _hidden_run(nest):
        whole, run = hidden
        high, low = Variable(whole.extent // run), Variable(run)
        _replace_loops(nest, {whole: high * run + low}, [high, low])
    nest.outer, nest.inner = _in_memory_order(nest.outer, nest), _in_memory_order(nest.inner, nest)
    while True:
        pairs = (*itertools.pairwise(nest.outer), *itertools.pairwise(nest.inner))
        a, b = next((pair for pair in pairs if _can_merge(nest, *pair)), (None, None))
        if a is None or b is None:
            return
        both = Variable(a.extent * b.extent)
        _replace_loops(nest, {a: both // b.extent, b: both % b.extent}, [both])


def choose_styles(nest: Nest) -> dict[Variable, Style]:
    """A style for each of the nest's variables, from the outermost."""
    along = vector_variable(nest)
    positions = [access.offset for access in _accesses(nest)]
    row = product(variable.extent for variable in nest.inner)
    is_row = along in nest.inner or along is None
    whole = is_row and isinstance(row, int) and row <= _LONGEST_ROW

    def tiled(variables: tuple[Variable, ...], least: int) -> set[Variable]:
        """The last few, and those that run along some tensor's memory."""
        count = least
        while count < 3 and hint(product(v.extent for v in variables[-count:])) < _SMALLEST_TILE:
            count += 1
        along_memory = (v for v in variables if any(slope(at, v) == 1 for at in positions))
        return {*variables[-count:], *itertools.islice(along_memory, 2)}

    spans = {*nest.outer[-1:]} if nest.inner and is_row else tiled(nest.outer, 2 - bool(nest.inner))
    spans |= {along} if along in nest.inner else set(nest.inner[-1:])
    styles: dict[Variable, Style] = {}
    for variable in (*nest.outer, *nest.inner):
        chosen: Style = "span" if variable in spans else "scalar"
        styles[variable] = variable.style or (
            "whole" if whole and variable in nest.inner else chosen
        )
    for part in reversed(walk(*nest.roots)):
        for variable in part.bound:
            styles.setdefault(variable, variable.style or "span")
    return styles
