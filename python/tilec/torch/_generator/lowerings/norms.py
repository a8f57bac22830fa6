"""The two commonest normalisations. PyTorch could decompose them, but tracing their parts would be
much of a model's time to compile."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tilec.torch._generator.builder import Builder, Value
from tilec.torch._generator.expression import Expression, call, wide
from tilec.torch._generator.index import Index, axes_of
from tilec.torch._generator.lowerings.reductions import mean_and_squares
from tilec.torch._generator.lowerings.registry import lowers, number


def _as_results(builder: Builder, *elements: Expression) -> list[Value]:
    """An element is not needed for a result that has none."""
    values = []
    for (shape, _, dtype), element in zip(builder.results, (*elements, number(0, torch.uint8))):
        value = Value(shape, (number(0, dtype) if 0 in shape else element).to(dtype))
        values.append(replace(value, origins=tuple(builder.origins)))
    return values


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
    for symbol, given in (("*", weight), ("+", bias)):
        if given:
            normalised = call(symbol, normalised, builder.shared(given).at(*at).to(x.dtype))
    return _as_results(builder, normalised, mean.element, inverse.element)
