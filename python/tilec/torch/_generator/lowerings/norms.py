"""The commonest normalisations. PyTorch could decompose them, but tracing their parts would be
much of a model's time to compile."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tilec.torch._generator.builder import Builder, Value
from tilec.torch._generator.expression import Expression, call, wide
from tilec.torch._generator.index import Index, axes_of
from tilec.torch._generator.lowerings.reductions import mean_and_squares, reduced
from tilec.torch._generator.lowerings.registry import fixed, lowers, number


def _as_results(builder: Builder, *elements: Expression) -> list[Value]:
    """An element is not needed for a result that has none."""
    values = []
    for (shape, _, dtype), element in zip(builder.results, (*elements, number(0, torch.uint8))):
        value = Value(shape, (number(0, dtype) if 0 in shape else element).to(dtype))
        values.append(replace(value, origins=tuple(builder.origins)))
    return values


def _affine(
    builder: Builder, x: Expression, weight: Value | None, bias: Value | None, at: Sequence[Index]
) -> Expression:
    for symbol, given in (("*", weight), ("+", bias)):
        if given:
            x = call(symbol, x, builder.shared(given).at(*at).to(x.dtype))
    return x


@lowers("_native_batch_norm_legit_no_training _batch_norm_no_update")
def with_running_statistics(
    builder: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: Any,
    eps: Any,
) -> list[Value]:
    """A scale and a shift, as in eager. Both fold if they are frozen."""
    dtype, at = wide(x.dtype), axes_of(x.shape)
    middle = mean.element.to(dtype)
    inverse = call("rsqrt", variance.element.to(dtype) + number(eps, dtype))
    factor = weight.element.to(dtype) * inverse if weight else inverse
    origins = builder.origins
    builder.origins = [builder.node]
    scale = builder.store(Value(mean.shape, factor))
    moved = middle * scale.element
    added = bias.element.to(dtype) - moved if bias else call("negative", moved)
    shift = builder.store(Value(mean.shape, added))
    builder.origins = origins
    normalised = x.element.to(dtype) * scale.at(at[1]) + shift.at(at[1])
    return _as_results(builder, normalised, middle, inverse)


@lowers("native_layer_norm")
def layer_norm(
    builder: Builder,
    x: Value,
    row: Sequence[Index],
    weight: Value | None,
    bias: Value | None,
    eps: Any,
) -> list[Value]:
    x, at = builder.shared(x).map(Expression.widened), axes_of(x.shape)
    mean, squares, count = mean_and_squares(builder, x, range(x.rank - len(row), x.rank))
    inverse = builder.store(squares.map(lambda e: call("rsqrt", e / count + number(eps, x.dtype))))
    normalised = (x.element - mean.at(*at)) * inverse.at(*at)
    normalised = _affine(builder, normalised, weight, bias, at)
    return _as_results(builder, normalised, mean.element, inverse.element)


@lowers("native_group_norm")
def group_norm(
    builder: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Index,
    channels: Index,
    pixels: Index,
    groups: int,
    eps: Any,
) -> list[Value]:
    """A group is a strip of each pixel where channels are last. Then each channel gets its own
    mean and squares first, so that whole pixels are read."""
    x, at = builder.shared(x).map(Expression.widened), axes_of(x.shape)
    members = channels // fixed(groups)
    by_group = batch, groups, members
    has_channels_last = x.rank > 2 and x.memory_order()[-1] == 1
    if has_channels_last:
        means, squares, _ = mean_and_squares(builder, x, range(2, x.rank))
        mean, between, _ = mean_and_squares(builder, means.reshape(by_group), [2])
        within = reduced(builder, "+", squares.reshape(by_group), [2])
        total = within.element + between.element * number(pixels, x.dtype)
    else:
        grouped = x.reshape([*by_group, *x.shape[2:]])
        mean, squares, _ = mean_and_squares(builder, grouped, range(2, grouped.rank))
        total = squares.element
    variance = total / number(members * pixels, x.dtype)
    inverse = builder.store(Value(mean.shape, call("rsqrt", variance + number(eps, x.dtype))))
    mean, inverse = (each.reshape([batch, groups]) for each in (mean, inverse))
    middle, scale = (
        Value.of([batch, channels], lambda at, x=each: x.at(at[0], at[1] // members))  # type: ignore[misc]
        for each in (mean, inverse)
    )
    if has_channels_last:  # so that no vector divides its indexes
        middle, scale = builder.store(middle, range(2)), builder.store(scale, range(2))
    normalised = (x.element - middle.at(*at[:2])) * scale.at(*at[:2])
    normalised = _affine(builder, normalised, weight, bias, at[1:2])
    return _as_results(builder, normalised, mean.element, inverse.element)
