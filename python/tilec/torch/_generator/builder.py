"""Lazy tensors, and the builder that stores one when it has to be in memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from tilec.torch._generator.expression import (
    Access,
    Buffer,
    Expression,
    Rewriter,
    constant,
    cost,
    load,
    loads,
    scalar,
    walk,
    wide,
)
from tilec.torch._generator.index import (
    Index,
    Shape,
    Symbol,
    Variable,
    atoms_of,
    axes_of,
    ceil_divide,
    dense_strides,
    divisions,
    hint,
    largest_step,
    only_variables,
    product,
    ravel,
    slope,
    unravel,
    variables_of,
)
from tilec.torch._generator.steps import Call, Check, Nest, Seed, Step, Store, Trap

_RECOMPUTED = 2  # the most that an element may cost if it is to be computed more than once
_RECOMPUTED_FROM_INDEXES = 8  # the same where it loads nothing, as for a causal mask
_RECOMPUTED_FROM_NARROW = 6  # or where it loads fewer bytes than it has, as a normalised `bf16` row


class Unsupported(Exception):
    """Raised by a lowering. The node then runs in PyTorch, and the report gives the message."""


class Layout(NamedTuple):
    """What eager PyTorch's result would be."""

    shape: Shape
    strides: Shape
    dtype: Any


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, as its element at `axes_of(shape)`."""

    shape: Shape
    element: Expression
    origins: tuple[Any, ...] = ()  # the nodes whose work it holds
    unreshaped: Value | None = None  # the same elements in the same order, easier to index

    @staticmethod
    def of(shape: Iterable[Index], element: Callable[[Shape], Expression]) -> Value:
        shape = tuple(shape)
        found = element(axes_of(shape))
        return Value(shape, constant(0, found.dtype) if 0 in shape else found)

    @staticmethod
    def stored(buffer: Buffer) -> Value:
        return Value.of(buffer.shape, lambda at: load(buffer, at))

    @property
    def dtype(self) -> Any:
        return self.element.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def buffer(self) -> Buffer | None:
        """The buffer that is exactly this tensor, if there is one."""
        if self.element.kind != "load":
            return None
        buffer: Buffer = self.element.detail.buffer
        same = buffer.shape == self.shape and Value.stored(buffer).element is self.element
        return buffer if same else None

    @property
    def frozen(self) -> bool:
        return is_frozen([self.element], self.shape)

    def at(self, *index: Index) -> Expression:
        """Broadcasts: there may be more indexes than axes."""
        pairs = zip(axes_of(self.shape), index[len(index) - self.rank :], strict=True)
        mapping = {old: new for old, new in pairs if isinstance(old, Variable) and old != new}
        for old in mapping:
            if hint(old.extent) == 1:  # a formula such as `n // 2`, which may be broadcast
                mapping[old] %= old.extent
        return Rewriter(mapping)(self.element) if mapping else self.element

    def map(self, function: Callable[[Expression], Expression]) -> Value:
        return Value(self.shape, function(self.element), self.origins)

    def permute(self, order: Sequence[int]) -> Value:
        places = [list(order).index(axis) for axis in range(self.rank)]
        shape = [self.shape[axis] for axis in order]
        moved = Value.of(shape, lambda at: self.at(*(at[place] for place in places)))
        return replace(moved, origins=self.origins)

    def reshape(self, shape: Sequence[Index]) -> Value:
        source, shape = self.unreshaped or self, tuple(shape)
        if shape == source.shape:
            return replace(source, origins=self.origins)
        if 0 in shape:
            return Value(shape, constant(0, self.dtype))
        element = source.at(*_regrouped(axes_of(shape), shape, source.shape))
        return Value(shape, element, self.origins, source)

    def memory_order(self) -> list[int]:
        """The order of the axes in the first load that runs along all of them, if possible
        evenly."""
        variables = axes_of(self.shape)
        positions = [access.offset for access in loads(self.element)]
        for step in (slope, largest_step):
            for position in positions:
                steps = [step(position, v) if isinstance(v, Variable) else 1 for v in variables]
                sizes = [abs(hint(each)) for each in steps if each is not None and each != 0]
                if len(sizes) == self.rank:
                    return sorted(range(self.rank), key=lambda axis: -sizes[axis])
        return list(range(self.rank))


def _regrouped(index: Shape, shape: Shape, into: Shape) -> list[Index]:
    """The index in a reshaped tensor. Each run of axes with the same size in both is done alone."""
    result: list[Index] = []
    start = 0
    for stop in range(1, len(shape) + 1):
        size, first = product(shape[start:stop]), len(result)
        ends = [end for end in range(first, len(into) + 1) if product(into[first:end]) == size]
        if ends or stop == len(shape):
            end = len(into) if stop == len(shape) else ends[0]
            result += unravel(ravel(index[start:stop], shape[start:stop]), into[first:end])
            start = stop
    return result + [0] * (len(into) - len(result))


def _is_widened(cast: Expression) -> bool:
    narrow = cast.operands[0].dtype
    return bool(narrow.is_floating_point and wide(narrow) == cast.dtype)


def _divisions(store: Store) -> int:
    return sum(len(divisions(access.offset)) for access in (store.place, *loads(store.value)))


def is_frozen(roots: Sequence[Expression], extents: Iterable[Index]) -> bool:
    """Whether it is made of weights, and of nothing that can differ between calls."""
    parts = walk(*roots)
    buffers = [part.detail.buffer for part in parts if part.kind == "load"]
    if not buffers or not all(buffer.frozen for buffer in buffers):
        return False
    extents = [*extents, *(variable.extent for part in parts for variable in part.bound)]
    indexes = [*extents, *(index for part in parts for index in part.indexes)]
    sized = any(isinstance(atom, Symbol) for index in indexes for atom in atoms_of(index))
    return not sized and all(part.kind != "scalar" for part in parts)


class Builder:
    """Collects the steps of a graph. Its attributes describe the node that is being lowered."""

    node: Any
    device: Any
    results: list[Layout]
    origins: list[Any]
    may_overwrite = False  # its first argument
    overwritten: Buffer | None = None

    def __init__(self, traps: bool) -> None:
        self.steps: list[Step] = []
        self.traps: dict[tuple[str, Any], Trap] = {}  # by message and device
        self._may_trap = traps
        self._seeds: dict[Any, Buffer] = {}  # by device
        self._draws = 0
        self._names: set[str] = set()
        self._stored: dict[object, Buffer] = {}

    @property
    def result(self) -> Layout:
        return self.results[0]

    @property
    def on_cpu(self) -> bool:
        return bool(self.device.type == "cpu")

    @property
    def is_exporting(self) -> bool:
        """Whether there is no PyTorch to leave the node to."""
        return bool(self.node.meta.get("exported"))

    def name(self, wanted: str) -> str:
        name = stem = re.sub(r"\W", "_", wanted, flags=re.ASCII)
        count = 1
        while name in self._names:
            count += 1
            name = f"{stem}_{count}"
        self._names.add(name)
        return name

    def buffer(
        self, shape: Iterable[Index], dtype: Any, order: Sequence[int] | None = None
    ) -> Buffer:
        shape = tuple(shape)
        name = self.name(self.node.name)
        return Buffer(name, shape, dense_strides(shape, order), dtype, self.device)

    def add(
        self,
        kind: Literal["map", "rows", "product", "closed"],
        outer: Iterable[Index],
        stores: Sequence[Store],
        inner: Iterable[Index] = (),
        foldable: bool = False,
    ) -> None:
        """Adds a nest. Only one that writes its buffers whole is `foldable`."""
        nest = Nest(kind, only_variables(outer), only_variables(inner), [*stores], [*self.origins])
        extents = [variable.extent for variable in nest.outer]
        if 0 in extents or (kind == "closed" and any(each.extent == 0 for each in nest.inner)):
            return
        if foldable and is_frozen(nest.roots, extents):
            for buffer in nest.writes:
                buffer.frozen = True
        self.steps.append(nest)

    def fill(self, buffer: Buffer, value: Value, start: Sequence[Index] | None = None) -> None:
        """Stores the value into the buffer, or from `start` on into a part of it."""
        firsts, stores = start or [0] * value.rank, {}
        for source in filter(None, (value, value.unreshaped)):
            axes = axes_of(source.shape)
            index = axes if source is value else _regrouped(axes, source.shape, value.shape)
            place = Access(buffer, tuple(i + first for i, first in zip(index, firsts)))
            stores[axes] = Store(place, source.element)
        axes = min(stores, key=lambda axes: _divisions(stores[axes]))
        current, self.origins = self.origins, [*value.origins] or self.origins
        self.add("map", axes, [stores[axes]])
        self.origins = [node for node in current if node not in value.origins or node is self.node]

    def store(
        self, value: Value, order: Sequence[int] | None = None, label: str = "", pad_to: int = 1
    ) -> Value:
        """The value in a buffer of its own, with its axes in this order or in its inputs'. Its rows
        lie a multiple of `pad_to` elements apart."""
        if order is None and value.unreshaped:
            source = replace(value.unreshaped, origins=value.origins)
            return self.store(source, range(source.rank), label).reshape(value.shape)
        order = value.memory_order() if order is None else order
        padded = [*value.shape]
        for axis in order[-1:]:
            padded[axis] = ceil_divide(padded[axis], pad_to) * pad_to
        strides = dense_strides(padded, order)
        if value.buffer and same_strides(value.buffer, strides):
            return value
        key = value.element, value.shape, strides, self.device
        if key not in self._stored:
            buffer = self._stored[key] = self.buffer(value.shape, value.dtype, order)
            buffer.strides, buffer.label, buffer.frozen = strides, label, value.frozen
            if buffer.frozen:
                source_buffer = loads(value.element)[0].buffer
                self._names.discard(buffer.name)
                buffer.name = self.name(f"{source_buffer.name}_folded")
                buffer.label = label or source_buffer.label
            self.fill(buffer, value)
        return Value.stored(self._stored[key])

    def call(
        self,
        title: str,
        body: str,
        inputs: Mapping[str, Value],
        outputs: Mapping[str, Buffer],
        **sizes: Index,
    ) -> list[Value]:
        """Adds a kernel that is written out, with the text of each parameter as its key. Gives its
        outputs."""
        tensors = [*map(self._as_tensor, inputs.values())]
        tensors += [(buffer, range(len(buffer.shape))) for buffer in outputs.values()]
        step = Call(title, (*inputs, *outputs), body, tensors, sizes, [self.node], len(outputs))
        self.steps.append(step)
        return [*map(Value.stored, outputs.values())]

    def _as_tensor(self, value: Value) -> tuple[Buffer, Sequence[int]]:
        """A buffer, and the order of its axes that gives the value. A transposed tensor is not
        copied, but for an export, whose scratch tensors are row-major."""
        order = [*range(value.rank)] if self.is_exporting else value.memory_order()
        buffer = self.store(value.permute(order), range(value.rank)).buffer
        assert buffer
        return buffer, [order.index(axis) for axis in range(value.rank)]

    def shared(self, value: Value) -> Value:
        """The value for a reader that takes each element several times."""
        work, sources = cost(value.element), loads(value.element)
        if not sources:
            return value if work <= _RECOMPUTED_FROM_INDEXES else self.store(value)
        cheap = work <= _RECOMPUTED and len(sources) == 1 and not value.frozen
        if work == 0 or cheap:
            return value
        if value.element.kind == "cast" and _is_widened(value.element):
            narrow = value.map(lambda element: element.operands[0])
            return self.shared(narrow).map(lambda element: element.to(value.dtype))
        return self.store(value)

    def reused(self, value: Value) -> Value:
        """The value for several readers, each of which may take each element once. One that is
        wider than what it is made of is cheaper to make again than to load."""
        variables = variables_of(*axes_of(value.shape))
        streams = (x for x in loads(value.element) if variables <= variables_of(*x.at))
        is_wider = 0 < sum(x.buffer.dtype.itemsize for x in streams) < value.dtype.itemsize
        if is_wider and cost(value.element) <= _RECOMPUTED_FROM_NARROW and not value.frozen:
            return value
        return self.shared(value)

    def broadcast(self, value: Value, shape: Shape) -> Value:
        """The value for a reader of this shape."""
        return value if product(value.shape) == product(shape) else self.shared(value)

    def check(self, value: Value, message: str) -> None:
        """The call raises an error unless every element is true."""
        if 0 not in value.shape and value.element is not constant(True, torch.bool):
            flag = self._flag(message) if self._may_trap and not self.on_cpu else None
            outer, check = only_variables(axes_of(value.shape)), Check(value.element, message, flag)
            self.steps.append(Nest("closed", outer, (), [], [self.node], [check]))

    def _flag(self, message: str) -> Buffer:
        if (message, self.device) not in self.traps:
            flag = Buffer(self.name("holds"), (), (), torch.int32, self.device, "Holds")
            self.traps[message, self.device] = Trap(flag, message)
        return self.traps[message, self.device].flag

    def seed(self) -> Expression:
        """Another one each time. They count up from one that PyTorch's generator gives."""
        if self.device not in self._seeds:
            buffer = self._seeds[self.device] = self.buffer((), torch.int64)
            buffer.label = "Seed"
            self.steps.append(Seed(buffer))
        self._draws += 1
        return load(self._seeds[self.device], ()) + scalar(str(self._draws), torch.int64)


def same_strides(buffer: Buffer, strides: Shape) -> bool:
    return all(a == b or size == 1 for a, b, size in zip(buffer.strides, strides, buffer.shape))
