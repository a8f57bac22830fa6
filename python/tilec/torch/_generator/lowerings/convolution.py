"""Convolutions and their gradients, as implicit matrix products whose rows are pixels. Images are
kept with their channels last."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilec.torch._generator.builder import Builder, Unsupported, Value
from tilec.torch._generator.expression import Access, Expression, load
from tilec.torch._generator.index import (
    Index,
    Shape,
    axes_of,
    ceil_divide,
    counter,
    divisions,
    hint,
    product,
    unravel,
)
from tilec.torch._generator.lowerings import winograd
from tilec.torch._generator.lowerings.products import (
    contraction,
    factor,
    is_best_in_place,
    laid_out,
    product_result,
)
from tilec.torch._generator.lowerings.reductions import reduced
from tilec.torch._generator.lowerings.registry import fixed, for_each_axis, lowers
from tilec.torch._generator.steps import Store

_FEW_CHANNELS = 4  # as of a photograph; the compiler contracts so few together with the taps


class _Geometry(NamedTuple):
    strides: list[int]
    padding: list[int]
    dilations: list[int]
    groups: int

    def source(self, pixel: Sequence[Index], taps: Sequence[Index]) -> list[Index]:
        """The pixel of the larger image that a tap joins to one of the smaller."""
        axes = zip(pixel, taps, self.strides, self.padding, self.dilations)
        return [i * stride + tap * dilation - pad for i, tap, stride, pad, dilation in axes]


def _geometry(rank: int, *lists: Sequence[int], groups: int) -> _Geometry:
    strides, padding, dilations = (for_each_axis(each, rank - 2) for each in lists)
    return _Geometry(strides, padding, dilations, fixed(groups))


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _image(builder: Builder, x: Value) -> Callable[..., Expression]:
    """The element at an image, a channel and a pixel, which is 0 outside. A CPU reads a few
    channels as well in planes, and would be slow to interleave them."""
    is_photograph = builder.on_cpu and hint(x.shape[1]) <= _FEW_CHANNELS
    buffer = (is_photograph and x.buffer) or builder.store(x, channels_last(x.rank)).buffer
    if buffer is None:  # it has no elements
        return x.at
    return lambda *at: load(buffer, at, range(2, x.rank))


def _tap_counters(sizes: Sequence[Index]) -> list[Index]:
    return [counter(size, name, "scalar") for size, name in zip(sizes, "rst")]


def _pixel_counters(sizes: Sequence[Index], as_rows: bool) -> tuple[list[Index], Shape]:
    """The loops over a batch of images, and the image and the pixel that they reach."""
    if as_rows:
        m = counter(product(sizes), "m", "span")
        return [m], unravel(m, sizes)
    names = "b" + "opq"[4 - len(sizes) :]
    loops = [counter(size, name, "scalar") for size, name in zip(sizes[:-1], names)]
    loops.append(counter(sizes[-1], "q", "span"))
    return loops, tuple(loops)


class _Channels:
    """The loops over groups, over the channels that are made and over those that are summed. With
    one of each to a group there is no product, and the vectors run across the groups."""

    def __init__(self, groups: int, made: Index, summed: Index) -> None:
        self.depthwise = groups > 1 and made == 1 and summed == 1
        self.group = (
            counter(groups, "c", "span") if self.depthwise else counter(groups, "g", "scalar")
        )
        self.made, self.summed = counter(made, "f", "span"), counter(summed, "c", "span")
        self.output, self.input = self.group * made + self.made, self.group * summed + self.summed

    def loops(self, pixels: Sequence[Index]) -> list[Index]:
        return [*pixels, self.group] if self.depthwise else [self.group, *pixels, self.made]

    def filter(self, builder: Builder, weight: Value) -> Callable[..., Expression]:
        """`weight` has the axes: group, taps, summed, made. Gives its element at the taps."""
        if self.depthwise:
            order = [*range(1, weight.rank), 0]
            across = builder.store(weight, order, "Weight")
            return lambda *taps: across.at(self.group, *taps, 0, 0)
        if not builder.on_cpu or hint(weight.shape[-2]) <= _FEW_CHANNELS:
            plain = laid_out(builder, weight, self.made, in_panels=False)
            return lambda *taps: plain(self.group, *taps, self.summed)
        last = weight.rank - 1  # a CPU goes through the taps for each channel
        panels = laid_out(
            builder, weight.permute([0, last - 1, *range(1, last - 1), last]), self.made
        )
        return lambda *taps: panels(self.group, self.summed, *taps)


def _convolve_patches(
    builder: Builder, x: Value, weight: Value, shape: Shape, geometry: _Geometry
) -> Value:
    """Where the windows do not overlap, as with one tap, they are the rows of a plain product."""
    (filters, _, *window), pixels = weight.shape, [shape[0], *shape[2:]]
    order = channels_last(x.rank) if x.memory_order()[-1] == 1 else range(x.rank)

    def patch(at: Shape) -> Expression:
        (image, *pixel), inside = at[: len(pixels)], at[len(pixels) :]
        channel, *taps = (inside[list(order).index(axis) - 1] for axis in range(1, x.rank))
        return x.at(image, channel, *geometry.source(pixel, taps))

    if product(window) == 1 and max(geometry.strides) == 1:
        x = builder.store(x, channels_last(x.rank))
    weight = weight.permute(order)
    rows, terms = product(pixels), product(weight.shape[1:])
    patches = replace(Value.of([*pixels, *weight.shape[1:]], patch), origins=x.origins)
    patches = factor(builder, patches.reshape([rows, terms]), (0, 1))
    matrix = weight.reshape([filters, terms]).permute([1, 0])
    m, f, k = counter(rows, "m", "span"), counter(filters, "f", "span"), counter(terms, "c", "span")
    if is_best_in_place(matrix, rows) and not divisions(matrix.element.detail.offset):
        right = matrix.at(k, f)
    else:
        right = laid_out(builder, matrix, f)(k)
    image, *pixel = unravel(m, pixels)
    total = contraction(builder, [k], patches.at(m, k), right)
    return product_result(builder, shape, (image, f, *pixel), (m, f), total, channels_last(x.rank))


def _convolve(
    builder: Builder, x: Value, weight: Value, shape: Shape, geometry: _Geometry
) -> Value:
    groups, (filters, depth, *window) = geometry.groups, weight.shape
    axes = zip(window, geometry.strides, geometry.dilations)
    apart = all(size == 1 or (size == stride and dilation == 1) for size, stride, dilation in axes)
    skips_pixels = max(geometry.strides) > 1 and product(window) == 1
    if apart and groups == 1 and not any(geometry.padding) and (builder.on_cpu or not skips_pixels):
        return _convolve_patches(builder, x, weight, shape, geometry)
    dense = groups == 1 and max(geometry.strides + geometry.dilations) == 1
    if dense and (result := winograd.convolve(builder, x, weight, shape, geometry.padding)):
        return result
    channels, taps = _Channels(groups, filters // groups, depth), _tap_counters(window)
    grouped = weight.reshape([groups, filters // groups, depth, *window])
    filter_ = channels.filter(builder, grouped.permute([0, *range(3, grouped.rank), 2, 1]))
    loops, (image, *pixel) = _pixel_counters(
        [shape[0], *shape[2:]], not builder.on_cpu and depth != 1
    )
    seen = _image(builder, x)(image, channels.input, *geometry.source(pixel, taps))
    total = contraction(builder, [*taps, channels.summed], seen, filter_(*taps))
    index, order = (image, channels.output, *pixel), channels_last(x.rank)
    return product_result(builder, shape, index, channels.loops(loops), total, order)


def _transposed(
    builder: Builder, x: Value, weight: Value, shape: Shape, geometry: _Geometry
) -> Value:
    """With a stride, only every so many taps reach a pixel. Which ones is its *phase*, and the
    pixels of each phase are a convolution of their own."""
    strides, padding, dilations, groups = geometry
    if any(stride > 1 and dilation > 1 for stride, dilation in zip(strides, dilations)):
        raise Unsupported("it is transposed, with both a stride and a dilation")
    depth, filters, *window = weight.shape
    reach = [ceil_divide(size, stride) for size, stride in zip(window, strides)]
    channels, taps = _Channels(groups, filters, depth // groups), _tap_counters(reach)
    phases = [counter(stride, "phase", "scalar") for stride in strides]
    stored = builder.store(weight).buffer
    count = len(window)

    def spread(at: Shape) -> Expression:
        group, *places, summed, made = at
        tap = (p + t * stride for p, t, stride in zip(places[:count], places[count:], strides))
        index = group * (depth // groups) + summed, made, *tap
        return load(stored, index, range(2, weight.rank)) if stored else weight.element

    filter_ = channels.filter(
        builder, Value.of([groups, *strides, *reach, depth // groups, filters], spread)
    )
    skipped = [pad if stride == 1 else pad // stride for pad, stride in zip(padding, strides)]
    sizes = [
        ceil_divide(n + pad, s) - k for n, pad, s, k in zip(shape[2:], padding, strides, skipped)
    ]
    loops, (image, *cell) = _pixel_counters(
        [shape[0], *sizes], depth != groups and (not builder.on_cpu or product(window) == 1)
    )
    cell = [i + first for i, first in zip(cell, skipped)]
    source = (i - tap * dilation for i, tap, dilation in zip(cell, taps, dilations))
    seen = _image(builder, x)(image, channels.input, *source)
    total = contraction(builder, [*taps, channels.summed], seen, filter_(*phases, *taps))
    pixel = (i * s + phase - pad for i, s, phase, pad in zip(cell, strides, phases, padding))
    index, outer = (image, channels.output, *pixel), [*phases, *channels.loops(loops)]
    if max(strides) == 1:
        return product_result(builder, shape, index, outer, total, channels_last(x.rank))
    buffer = builder.buffer(shape, total.dtype, channels_last(x.rank))
    builder.add("closed", outer, [Store(Access(buffer, index, frozenset(range(2, x.rank))), total)])
    return Value.stored(buffer)


def _filter_gradient(
    builder: Builder, small: Value, large: Value, shape: Shape, geometry: _Geometry
) -> Value:
    filters, depth, *window = shape
    channels, taps = (
        _Channels(geometry.groups, depth, filters // geometry.groups),
        _tap_counters(window),
    )
    sizes = [small.shape[0], *small.shape[2:]]
    loops, (image, *pixel) = _pixel_counters(sizes, True)
    if channels.depthwise:
        loops = [counter(size, style="scalar") for size in sizes]
        image, *pixel = loops
    left = _image(builder, small)(image, channels.input, *pixel)
    right = _image(builder, large)(image, channels.output, *geometry.source(pixel, taps))
    total = contraction(builder, loops, left, right)
    outer = [*taps, *channels.loops([channels.summed])]
    index, order = (channels.input, channels.made, *taps), [*range(2, len(shape)), 0, 1]
    return product_result(builder, shape, index, outer, total, order)


@lowers("convolution")
def convolution(
    builder: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    shape, _, dtype = builder.result
    if x.rank != weight.rank or x.dtype != weight.dtype or 0 in x.shape:
        raise Unsupported(
            "its input is empty, has no batch axis, or has another type than its filter"
        )
    geometry = _geometry(x.rank, stride, padding, dilation, groups=groups)
    total = (_transposed if transposed else _convolve)(builder, x, weight, shape, geometry).element
    if bias is not None:
        total += builder.shared(bias).at(axes_of(shape)[1]).to(total.dtype)
    return builder.store(Value(shape, total.to(dtype)), channels_last(x.rank))


@lowers("convolution_backward")
def convolution_backward(
    builder: Builder,
    gradient: Value,
    x: Value,
    weight: Value,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> list[Value | None]:
    if 0 in x.shape or 0 in gradient.shape:
        raise Unsupported("its input is empty")
    geometry = _geometry(x.rank, stride, padding, dilation, groups=groups)
    small, large = (x, gradient) if transposed else (gradient, x)
    gradient = builder.store(gradient, channels_last(x.rank))
    results: list[Value | None] = [None, None, None]
    if wanted[0]:
        results[0] = (_convolve if transposed else _transposed)(
            builder, gradient, weight, x.shape, geometry
        )
    if wanted[1]:
        results[1] = _filter_gradient(builder, small, large, weight.shape, geometry)
    if wanted[2]:
        total = reduced(builder, "+", gradient.map(Expression.widened), [0, *range(2, x.rank)])
        results[2] = total.reshape(gradient.shape[1:2])
    return [result and result.map(lambda element: element.to(x.dtype)) for result in results]
