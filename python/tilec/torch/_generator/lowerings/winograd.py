"""3 by 3 convolutions with frozen filters, by Winograd's minimal filtering.

A square of outputs follows from the values of two polynomials at a few points, which are sums of
the pixels and of the taps. So one kernel transforms each patch of the image, a matrix product for
each point sums over the channels, and one kernel transforms back. A square of 4 by 4 takes 36
products in place of 144, and one of 2 by 2 takes 16 in place of 36. The transforms would
spread an infinity or a NaN to outputs that do not depend on it, so such a square is computed again.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tilec.torch._generator.builder import Builder, Value
from tilec.torch._generator.expression import Expression, constant, dot, is_below, where
from tilec.torch._generator.index import (
    Index,
    Shape,
    ceil_divide,
    counter,
    hint,
    only_variables,
    product,
    unravel,
)
from tilec.torch._generator.lowerings.products import laid_out, product_result
from tilec.torch._generator.steps import Call


class _Scheme(NamedTuple):
    side: int  # of a square of outputs
    points: tuple[float, ...]  # and infinity
    inward: str  # along one axis: the pixels `d` at each point
    outward: str  # the outputs, from the products `m`

    @property
    def reach(self) -> int:
        return self.side + 2


_SMALL = _Scheme(
    2,
    (0, 1, -1),
    "(d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1])",
    "(m[0] + m[1] + m[2], m[1] - m[2] + m[3])",
)
# These points are exact in binary, and round several times less than the usual 1 and 2.
_LARGE = _Scheme(
    4,
    (0, 0.625, -0.625, 1.5, -1.5),
    """(
        0.87890625 * d[0] - 2.640625 * d[2] + d[4],
        d[4] - 2.25 * d[2] + 0.625 * (d[3] - 2.25 * d[1]),
        d[4] - 2.25 * d[2] - 0.625 * (d[3] - 2.25 * d[1]),
        d[4] - 0.390625 * d[2] + 1.5 * (d[3] - 0.390625 * d[1]),
        d[4] - 0.390625 * d[2] - 1.5 * (d[3] - 0.390625 * d[1]),
        0.87890625 * d[1] - 2.640625 * d[3] + d[5],
    )""",
    """(
        m[0] + (m[1] + m[2]) + (m[3] + m[4]),
        0.625 * (m[1] - m[2]) + 1.5 * (m[3] - m[4]),
        0.390625 * (m[1] + m[2]) + 2.25 * (m[3] + m[4]),
        0.244140625 * (m[1] - m[2]) + 3.375 * (m[3] - m[4]) + m[5],
    )""",
)
_INWARD = """\
    mix = lambda d: {scheme.inward}
    for b, p, q, c in parallel(N, P, Q, tiles(C, 16)):
        top, left = {side} * p - {pads[0]}, {side} * q - {pads[1]}
        rows = [mix([X[b, top + r, left + s, c] for s in range({reach})]) for r in range({reach})]
        for s in unroll({reach}):
            for r, value in enumerate(mix([row[s] for row in rows])):
                Y[{reach} * r + s, b, p, q, c] = value"""
_OUTWARD = """\
    mix = lambda m: {scheme.outward}
    Spoilt = scratch(1, i32)
    for b, p, q, c in parallel(N, P, Q, tiles(C, 16)):
        sums = [X[point, b, p, q, c] for point in range({reach} * {reach})]
        rows = [mix(sums[{reach} * r : {reach} * (r + 1)]) for r in range({reach})]
        for s in unroll({side}):
            for r, value in enumerate(mix([row[s] for row in rows])):
                Y[b, {side} * p + r, {side} * q + s, c] = value
        if not isfinite(sum(X[point, b, p, q, c] for point in {witnesses})).all():
            atomic_max(Spoilt[0], 1)  # every pixel reaches one of those points
    if Spoilt[0]:  # what is not finite has spread over its square, so sum those taps directly
        for b, h, w, f in parallel(N, H, W, C):
            if not isfinite(Y[b, h, w, f]):
                acc, top, left, term = 0, h - {pads[0]}, w - {pads[1]}, 0
                while term < 9 * D:  # as a `for`, it would take long to optimise, and is seldom run
                    d, r, s = term // 9, term // 3 % 3, term % 3
                    acc += Image[b, top + r, left + s, d] * Taps[f, d, r, s]
                    term += 1
                Y[b, h, w, f] = acc"""

# Costs, in the time of one multiply-add of a matrix product.
_READ_WEIGHT = 10
_TRANSFORM_ELEMENT = 16
_LEAST_GAIN = 0.8  # that pays for larger weights and more rounding


def _choose(shape: Shape, depth: Index) -> _Scheme | None:
    images, filters, height, width = map(hint, shape)
    pairs, channels = filters * hint(depth), filters + hint(depth)
    best, least = None, 9.0 * pairs * (images * height * width + _READ_WEIGHT)
    for scheme in (_SMALL, _LARGE):
        squares = images * math.ceil(height / scheme.side) * math.ceil(width / scheme.side)
        each = pairs * (squares + _READ_WEIGHT) + channels * squares * _TRANSFORM_ELEMENT
        if scheme.reach**2 * each < _LEAST_GAIN * least:
            best, least = scheme, scheme.reach**2 * each
    return best


def _share(scheme: _Scheme, place: Index, tap: int) -> Expression:
    """How much of a tap goes into the filter's value at the point in that place."""
    share = constant(tap == 2, torch.float32)
    for at, point in reversed(list(enumerate(scheme.points))):
        scale = math.prod(point - other for other in scheme.points if other != point)
        share = where(is_below(place, at + 1), point**tap / scale, share)
    return share


def _transformed_filter(builder: Builder, scheme: _Scheme, weight: Value) -> Value:
    """Its axes are the points, the channels that are summed, and those that are made."""

    def element(at: Shape) -> Expression:
        (row, column), (_, summed, made) = unravel(at[0], [scheme.reach] * 2), at
        rows = []
        for r in range(3):
            a, b, c = (weight.at(made, summed, r, s) * _share(scheme, column, s) for s in range(3))
            rows.append((a + b + c) * _share(scheme, row, r))
        return rows[0] + rows[1] + rows[2]

    return Value.of([scheme.reach**2, weight.shape[1], weight.shape[0]], element)


def convolve(
    builder: Builder, x: Value, weight: Value, shape: Shape, padding: Sequence[int]
) -> Value | None:
    """For a stride and a dilation of 1, and one group. None where it does not apply, or not pay."""
    applies = builder.on_cpu and weight.shape[2:] == (3, 3) and x.dtype == torch.float32
    if not applies or not weight.frozen or x.frozen or 1 in weight.shape:
        return None
    scheme, channels_last = _choose(shape, x.shape[1]), (0, 2, 3, 1)
    image = builder.store(x, channels_last).buffer if scheme else None
    if not scheme or not image:
        return None
    (images, filters, *pixels), depth, points = shape, x.shape[1], scheme.reach**2
    squares = [images, *(ceil_divide(size, scheme.side) for size in pixels)]
    words = {"scheme": scheme, "side": scheme.side, "reach": scheme.reach, "pads": padding}
    as_pixels, as_points = "f32[N, H, W, C]", f"f32[{points}, N, P, Q, C]"

    patches = builder.buffer([points, *squares, depth], x.dtype)
    tensors = [(image, channels_last), (patches, range(5))]
    inward = f"X: {as_pixels}", f"Y: {as_points}"
    body, sizes = _INWARD.format(**words), dict(zip("PQ", squares[1:]))
    builder.steps.append(Call("winograd_in", inward, body, tensors, sizes, [builder.node]))

    point, m = counter(points, "point", "scalar"), counter(product(squares), "m", "span")
    f, c = counter(filters, "f", "span"), counter(depth, "c", "span")
    right = laid_out(builder, _transformed_filter(builder, scheme, weight), f)(point, c)
    place = point, *unravel(m, squares)
    total = dot(only_variables([c]), Value.stored(patches).at(*place, c), right)
    sums = product_result(builder, (points, *squares, filters), (*place, f), (point, m, f), total)

    result = builder.buffer(shape, x.dtype, channels_last)
    taps = builder.store(weight, range(4), "Taps").buffer
    assert sums.buffer and taps
    tensors = [(sums.buffer, range(5)), (image, channels_last), (taps, range(4))]
    tensors.append((result, channels_last))
    outward = (
        f"X: {as_points}",
        "Image: f32[N, U, V, D]",
        "Taps: f32[C, D, 3, 3]",
        f"Y: {as_pixels}",
    )
    ends = 0, 1, scheme.reach - 1  # the point 1 takes every pixel but the first and the last
    words["witnesses"] = tuple(scheme.reach * r + s for r in ends for s in ends)
    body, sizes = _OUTWARD.format(**words), dict(zip("HW", pixels))
    builder.steps.append(Call("winograd_out", outward, body, tensors, sizes, [builder.node]))
    return Value.stored(result)
