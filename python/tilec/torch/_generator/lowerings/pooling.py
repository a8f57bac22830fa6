"""Pooling, and its gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tilec.torch._generator.builder import Builder, Value
from tilec.torch._generator.expression import (
    Access,
    Expression,
    as_index,
    call,
    constant,
    identity,
    index_value,
    is_inside,
    reduce,
    where,
    wide,
)
from tilec.torch._generator.index import (
    Index,
    Shape,
    Style,
    Variable,
    ceil_divide,
    counter,
    hint,
    only_variables,
    product,
    proves_ordered,
    ravel,
    unravel,
)
from tilec.torch._generator.lowerings.indexing import scatter_into
from tilec.torch._generator.lowerings.products import product_result
from tilec.torch._generator.lowerings.reductions import is_best
from tilec.torch._generator.lowerings.registry import for_each_axis, lowers, number
from tilec.torch._generator.steps import Store

_MOST_TAPS = 32  # of a window that one lane goes through, if there are few windows


class _Window(NamedTuple):
    """The part of one axis that an output sees: `taps` pixels from `start`, as far as they are
    inside the image and below `stop`. An average divides by `pixels`."""

    start: Index
    taps: Index
    step: int
    stop: Index
    pixels: Expression


def _spatial_rank(builder: Builder) -> int:
    return 3 if "3d" in builder.node.target.name() else 2


def _sliding(
    pixel: Shape, image: Shape, sizes: Sequence[Any], counts_padding: bool = True
) -> list[_Window]:
    """`sizes` are the operator's window, stride, padding and dilation."""
    given = sizes[0], sizes[1] or sizes[0], *sizes[2:]
    lists = (for_each_axis([x] if isinstance(x, int) else x, len(image)) for x in given)
    windows = []
    for i, size, taps, stride, pad, step in zip(pixel, image, *lists):
        start = i * stride - pad
        low, high = (-pad, size + pad) if counts_padding else (0, size)
        first, last = index_value(start), index_value(start + taps)
        if not proves_ordered(low, start):
            first = call("maximum", first, low)
        if not proves_ordered(start + taps, high):
            last = call("minimum", last, index_value(high))
        windows.append(_Window(start, taps, step, size, last - first))
    return windows


def _adaptive(pixel: Shape, image: Shape, pooled: Shape) -> list[_Window]:
    windows = []
    for i, size, count in zip(pixel, image, pooled):
        start, stop = i * size // count, ceil_divide((i + 1) * size, count)
        taps = size // count if size % count == 0 else size // count + 2
        windows.append(_Window(start, taps, 1, stop, index_value(stop - start)))
    return windows


def _seen(windows: Sequence[_Window], taps: Sequence[Index]) -> tuple[list[Index], Expression]:
    """The pixel at these taps, and whether it counts."""
    pixel = [window.start + tap * window.step for window, tap in zip(windows, taps)]
    counts = constant(True, torch.bool)
    for i, window in zip(pixel, windows):
        counts &= is_inside(i, window.stop)
    return pixel, counts


class _Pool:
    """The loops of a pooling operator, in the order of its input's memory."""

    def __init__(self, builder: Builder, x: Value) -> None:
        self.builder, self.x = builder, builder.shared(x)
        self.shape, self.order = builder.result.shape, self.x.memory_order()
        self.index = tuple(counter(size) for size in self.shape)
        split = x.rank - _spatial_rank(builder)
        self.planes, self.pixel, self.image = (
            self.index[:split],
            self.index[split:],
            x.shape[split:],
        )

    def over(
        self, windows: Sequence[_Window], outside: Expression
    ) -> tuple[Sequence[Variable], Expression, Index, Expression]:
        """The loops over a window; and there the element, its place and whether it is inside."""
        size = hint(product(window.taps for window in windows))
        is_large = size > max(_MOST_TAPS, hint(product(self.shape[len(self.planes) :])))
        style: Style | None = None if is_large else "scalar"
        taps = [counter(window.taps, name, style) for window, name in zip(windows, "rst")]
        pixel, inside = _seen(windows, taps)
        element = where(inside, self.x.at(*self.planes, *pixel).to(outside.dtype), outside)
        return only_variables(taps), element, ravel(pixel, self.image), inside

    def result(self, taps: Sequence[Variable], element: Expression) -> Value:
        """A large window is reduced as a row is."""
        builder, outer = self.builder, [self.index[axis] for axis in self.order]
        if all(tap.style for tap in taps):
            return product_result(builder, self.shape, self.index, outer, element, self.order)
        buffer = builder.buffer(self.shape, element.dtype, self.order)
        builder.add("rows", outer, [Store(Access(buffer, self.index), element)], taps)
        builder.origins = [builder.node]
        return Value.stored(buffer)

    def maximum(self, windows: Sequence[_Window]) -> tuple[Value, Value]:
        """And its first place in the image."""
        lowest = identity("maximum", wide(self.x.dtype))
        taps, element, _, _ = self.over(windows, lowest)
        best = self.result(taps, reduce("maximum", taps, element).to(self.x.dtype))
        taps, element, place, inside = self.over(windows, lowest)
        chosen = inside & is_best(element, best.at(*self.index).widened())
        places = where(chosen, index_value(place), index_value(product(self.image) - 1))
        return best, self.result(taps, reduce("minimum", taps, places))

    def average(self, windows: Sequence[_Window], divisor: int | None = None) -> Value:
        dtype = self.x.dtype
        exact = wide(dtype) if dtype.is_floating_point else torch.int64
        taps, element, _, _ = self.over(windows, constant(0, exact))
        total, count = reduce("+", taps, element), _divisor(windows, divisor, exact)
        if dtype.is_floating_point:
            return self.result(taps, (total / count).to(dtype))
        return self.result(taps, call("//", total - call("fmod", total, count), count).to(dtype))


def _divisor(windows: Sequence[_Window], given: int | None, dtype: Any) -> Expression:
    count = windows[0].pixels
    for window in windows[1:]:
        count *= window.pixels
    return number(given, dtype) if given else count.to(dtype)


@lowers("max_pool2d_with_indices max_pool3d_with_indices")
def max_pool(
    builder: Builder,
    x: Value,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Value, Value]:
    pool = _Pool(builder, x)
    return pool.maximum(_sliding(pool.pixel, pool.image, (size, stride, padding, dilation)))


@lowers("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(builder: Builder, x: Value, size: Sequence[Index]) -> tuple[Value, Value]:
    pool = _Pool(builder, x)
    return pool.maximum(_adaptive(pool.pixel, pool.image, tuple(size)))


@lowers("avg_pool2d avg_pool3d")
def average_pool(
    builder: Builder,
    x: Value,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    pool = _Pool(builder, x)
    windows = _sliding(pool.pixel, pool.image, (size, stride, padding, 1), count_include_pad)
    return pool.average(windows, divisor_override)


@lowers("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_average_pool(builder: Builder, x: Value, size: Sequence[Index]) -> Value:
    pool = _Pool(builder, x)
    return pool.average(_adaptive(pool.pixel, pool.image, tuple(size)))


def _zeros(builder: Builder, gradient: Value) -> Any:
    shape = builder.result.shape
    buffer = builder.buffer(shape, wide(gradient.dtype), gradient.memory_order())
    builder.fill(buffer, Value(shape, constant(0, buffer.dtype)))
    return buffer


@lowers(
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward"
    " adaptive_max_pool2d_backward adaptive_max_pool3d_backward"
)
def max_pool_backward(builder: Builder, gradient: Value, x: Value, *arguments: Any) -> Value:
    places, buffer = arguments[-1], _zeros(builder, gradient)
    split = x.rank - _spatial_rank(builder)

    def write(at: Shape) -> Store:
        pixel = unravel(as_index(places.at(*at), product(x.shape[split:])), x.shape[split:])
        return Store(Access(buffer, (*at[:split], *pixel)), gradient.at(*at).widened(), "+")

    total = scatter_into(builder, buffer, gradient.shape, range(split, x.rank), write)
    return total.map(lambda element: element.to(x.dtype))


@lowers(
    "avg_pool2d_backward avg_pool3d_backward"
    " _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward"
)
def average_pool_backward(builder: Builder, gradient: Value, x: Value, *arguments: Any) -> Value:
    buffer, split = _zeros(builder, gradient), x.rank - _spatial_rank(builder)
    image, divisor = x.shape[split:], arguments[-1] if arguments else None

    def windows_at(pixel: Shape) -> list[_Window]:
        if not arguments:
            return _adaptive(pixel, image, gradient.shape[split:])
        return _sliding(pixel, image, (*arguments[:3], 1), arguments[4])

    def write(at: Shape) -> Store:
        windows = windows_at(at[split : x.rank])
        pixel, inside = _seen(windows, at[x.rank :])
        share = gradient.at(*at[: x.rank]).widened() / _divisor(windows, divisor, buffer.dtype)
        place = Access(buffer, (*at[:split], *pixel), frozenset(range(split, x.rank)))
        return Store(place, where(inside, share, 0), "+")

    shape = (*gradient.shape, *(window.taps for window in windows_at((0,) * len(image))))
    total = scatter_into(builder, buffer, shape, range(split, len(shape)), write)
    return total.map(lambda element: element.to(x.dtype))
