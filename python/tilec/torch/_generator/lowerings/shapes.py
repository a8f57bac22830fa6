"""Views, and the operators that only move elements. Nearly all are just another index."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from tilec.torch._generator.builder import Builder, Unsupported, Value
from tilec.torch._generator.expression import Expression, is_below, is_inside, where
from tilec.torch._generator.index import (
    Index,
    Shape,
    ceil_divide,
    hint,
    larger,
    product,
    proves_ordered,
    smaller,
)
from tilec.torch._generator.lowerings.registry import axis_of, fixed, lowers, number, with_axis


@lowers("alias")
def alias(_: Builder, x: Value) -> Value:
    return x


@lowers("view unsqueeze squeeze.dims squeeze.dim squeeze")
def view(builder: Builder, x: Value, *_: Any) -> Value:
    return x.reshape(builder.result.shape)


@lowers("permute")
def permute(_: Builder, x: Value, order: Sequence[int]) -> Value:
    return x.permute([axis_of(x, axis) for axis in order])


@lowers("transpose.int t")
def transpose(_: Builder, x: Value, first: int = 0, second: int = -1) -> Value:
    a, b = axis_of(x, first), axis_of(x, second)
    return x.permute([{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


@lowers("expand")
def expand(builder: Builder, x: Value, *_: Any, implicit: bool = False) -> Value:
    shape = builder.result.shape
    if product(shape) == product(x.shape):
        return x.reshape(shape)
    x = builder.shared(x)
    return Value.of(shape, lambda at: x.at(*at))


def _from_start(position: Index, extent: Index) -> Index:
    """A position that may count from the end."""
    if proves_ordered(0, position):
        return position
    if proves_ordered(position, -1):
        return position + extent
    return position + extent * -larger(smaller(position, 0), -1)


def _slice_bound(position: Index | None, extent: Index, default: Index) -> Index:
    if position is None:
        return default
    if isinstance(position, int) and position >= 2**62:
        return extent
    return smaller(larger(_from_start(position, extent), 0), extent)


def _sliced(x: Value, shape: Shape, axis: int, start: Index, step: Index = 1) -> Value:
    return Value.of(shape, lambda at: x.at(*with_axis(at, axis, start + at[axis] * step)))


@lowers("slice.Tensor")
def slice_(
    builder: Builder, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Index = 1
) -> Value:
    axis = axis_of(x, dim)
    return _sliced(x, builder.result.shape, axis, _slice_bound(start, x.shape[axis], 0), step)


@lowers("select.int")
def select(builder: Builder, x: Value, dim: int, index: Index) -> Value:
    axis = axis_of(x, dim)
    position = _from_start(index, x.shape[axis])
    return Value.of(builder.result.shape, lambda at: x.at(*at[:axis], position, *at[axis:]))


@lowers("split_with_sizes")
def split(builder: Builder, x: Value, sizes: Sequence[Index], dim: int = 0) -> list[Value]:
    axis, starts = axis_of(x, dim), itertools.accumulate([0, *sizes])
    return [_sliced(x, part.shape, axis, start) for part, start in zip(builder.results, starts)]


@lowers("diagonal")
def diagonal(builder: Builder, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    starts = {axis_of(x, dim1): max(-fixed(offset), 0), axis_of(x, dim2): max(offset, 0)}

    def element(at: Shape) -> Expression:
        others = iter(at)
        return x.at(*(at[-1] + starts[a] if a in starts else next(others) for a in range(x.rank)))

    return Value.of(builder.result.shape, element)


@lowers("diagonal_scatter")
def diagonal_scatter(
    _: Builder, x: Value, source: Value, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    row, column = axis_of(x, dim1), axis_of(x, dim2)

    def element(at: Shape) -> Expression:
        others = (i for axis, i in enumerate(at) if axis not in (row, column))
        new = source.at(*others, at[row if fixed(offset) >= 0 else column]).to(x.dtype)
        return where(is_inside(at[column] - at[row] - offset, 1), new, x.element)

    return Value.of(x.shape, element)


@lowers("unfold")
def unfold(builder: Builder, x: Value, dim: int, size: Index, step: Index) -> Value:
    axis, x = axis_of(x, dim), builder.shared(x)
    return Value.of(
        builder.result.shape, lambda at: x.at(*with_axis(at[:-1], axis, at[axis] * step + at[-1]))
    )


@lowers("flip prims::rev")
def flip(_: Builder, x: Value, dims: Sequence[int]) -> Value:
    axes = {axis_of(x, dim) for dim in dims}
    return Value.of(
        x.shape,
        lambda at: x.at(*(x.shape[a] - 1 - i if a in axes else i for a, i in enumerate(at))),
    )


@lowers("repeat")
def repeat(builder: Builder, x: Value, _: Sequence[Index]) -> Value:
    shape = builder.result.shape
    x = builder.broadcast(x, shape)
    return Value.of(
        shape, lambda at: x.at(*(i % size for i, size in zip(at[len(at) - x.rank :], x.shape)))
    )


@lowers("constant_pad_nd")
def pad(builder: Builder, x: Value, widths: Sequence[Index], value: Any = 0) -> Value:
    before = [*[0] * (x.rank - len(widths) // 2), *reversed(widths[::2])]
    fill = number(value, x.dtype)

    def element(at: Shape) -> Expression:
        index = [i - width for i, width in zip(at, before)]
        inside = number(True, torch.bool)
        for i, size in zip(index, x.shape):
            inside &= is_inside(i, size)
        return where(inside, x.at(*index), fill)

    return Value.of(builder.result.shape, element)


@lowers("slice_scatter")
def slice_scatter(
    builder: Builder,
    x: Value,
    source: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Index = 1,
) -> Value:
    axis = axis_of(x, dim)
    first, last = (
        _slice_bound(start, x.shape[axis], 0),
        _slice_bound(end, x.shape[axis], x.shape[axis]),
    )
    if source.rank != x.rank:
        raise Unsupported("its source has to be broadcast")
    return _with_slice(builder, x, source, axis, first, ceil_divide(last - first, step), step)


@lowers("select_scatter")
def select_scatter(builder: Builder, x: Value, source: Value, dim: int, index: Index) -> Value:
    axis = axis_of(x, dim)
    source = source.reshape(with_axis(x.shape, axis, 1))
    return _with_slice(builder, x, source, axis, _from_start(index, x.shape[axis]), 1, 1)


def _with_slice(
    builder: Builder, x: Value, source: Value, axis: int, first: Index, count: Index, step: Index
) -> Value:
    if builder.may_overwrite and x.buffer and step == 1:
        start = with_axis([0] * x.rank, axis, first)
        builder.fill(x.buffer, source.map(lambda element: element.to(x.dtype)), start)
        builder.overwritten = x.buffer
        return x

    def element(at: Shape) -> Expression:
        place = at[axis] - first
        chosen = is_inside(place, count * step) & is_below(place % step, 1)
        return where(chosen, source.at(*with_axis(at, axis, place // step)).to(x.dtype), x.at(*at))

    return Value.of(x.shape, element)


@lowers("cat")
def concatenate(builder: Builder, tensors: Sequence[Value], dim: int = 0) -> Value:
    shape, _, dtype = builder.result
    parts = [x.map(lambda element: element.to(dtype)) for x in tensors if 0 not in x.shape]
    if len(parts) <= 1:
        return parts[0] if parts else Value(shape, number(0, dtype))
    axis = axis_of(parts[0], dim)
    order = max(parts, key=lambda part: hint(product(part.shape))).memory_order()
    order.sort(key=lambda a: parts[0].shape[a] != 1 or a == axis)
    if len(parts) == 2 and axis == order[-1] == len(shape) - 1:  # as a rotary embedding does
        first, second = parts

        def element(at: Shape) -> Expression:
            later = second.at(*with_axis(at, axis, at[axis] - first.shape[axis]))
            return where(is_below(at[axis], first.shape[axis]), first.at(*at), later)

        return Value.of(shape, element)
    if any(part.shape[axis] == 1 for part in parts):
        order = sorted(range(len(shape)), key=lambda a: -hint(builder.result.strides[a]))
    buffer = builder.buffer(shape, dtype, order)
    buffer.frozen = all(part.frozen for part in parts)
    for part, start in zip(parts, itertools.accumulate([0, *(x.shape[axis] for x in parts)])):
        builder.fill(buffer, part, with_axis([0] * len(shape), axis, start))
    return Value.stored(buffer)
