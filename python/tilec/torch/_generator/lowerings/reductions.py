"""Reductions and scans. Each is stored; fusion then joins those that share their rows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilec.torch._generator.builder import Builder, Value
from tilec.torch._generator.expression import (
    Access,
    Expression,
    call,
    index_value,
    reduce,
    scan,
    where,
    wide,
)
from tilec.torch._generator.index import (
    Index,
    Variable,
    axes_of,
    counter,
    only_variables,
    product,
    ravel,
)
from tilec.torch._generator.lowerings.registry import axis_of, lowers, number, with_axis
from tilec.torch._generator.steps import Store

Axes = int | Sequence[int] | None
_LONGEST_SCAN = 4096  # that is taken whole


def _axes(x: Value, dim: Axes) -> list[int]:
    """No axes means all of them."""
    given = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted({axis_of(x, axis) for axis in given}) if x.rank else []


def _count(x: Value, axes: Sequence[int], dtype: Any) -> Expression:
    return number(product(x.shape[axis] for axis in axes), dtype)


def accumulator(dtype: Any) -> Any:
    return wide(dtype) if dtype.is_floating_point else torch.int64


def reduced(builder: Builder, combine: str, x: Value, axes: Sequence[int]) -> Value:
    """The reduced axes stay, with length 1."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    kept = axes_of(shape)
    index = [counter(size) if axis in axes else kept[axis] for axis, size in enumerate(x.shape)]
    inner = only_variables(index[axis] for axis in axes)
    total = reduce(combine, inner, x.at(*index))
    if total.kind != "reduce":
        return Value(shape, total)
    buffer = builder.buffer(shape, x.dtype, x.memory_order())
    builder.add("rows", kept, [Store(Access(buffer, kept), total)], inner, foldable=True)
    builder.origins = [builder.node]
    return Value.stored(buffer)


def _finished(builder: Builder, value: Value, which: int = 0) -> Value:
    shape, _, dtype = builder.results[which]
    return value.map(lambda element: element.to(dtype)).reshape(shape)


def _total(builder: Builder, combine: str, x: Value, axes: Sequence[int]) -> Value:
    dtype = builder.result.dtype
    return reduced(builder, combine, x.map(lambda e: e.to(dtype).to(accumulator(dtype))), axes)


@lowers("sum.dim_IntList sum prims::sum")
def sum_(builder: Builder, x: Value, dim: Axes = None, keepdim: bool = False, **_: Any) -> Value:
    return _finished(builder, _total(builder, "+", x, _axes(x, dim)))


@lowers("prod.dim_int prod")
def prod(builder: Builder, x: Value, dim: Axes = None, keepdim: bool = False, **_: Any) -> Value:
    return _finished(builder, _total(builder, "*", x, _axes(x, dim)))


@lowers("mean.dim mean")
def mean(builder: Builder, x: Value, dim: Axes = None, keepdim: bool = False, **_: Any) -> Value:
    axes = _axes(x, dim)
    total = _total(builder, "+", x, axes)
    return _finished(builder, total.map(lambda e: e / _count(x, axes, e.dtype)))


def mean_and_squares(
    builder: Builder, x: Value, axes: Sequence[int]
) -> tuple[Value, Value, Expression]:
    """The mean, the sum of the squared distances from it, and the number of elements."""
    count = _count(x, axes, x.dtype)
    middle = builder.store(reduced(builder, "+", x, axes).map(lambda total: total / count))
    distance = x.element - middle.at(*axes_of(x.shape))
    return middle, reduced(builder, "+", Value(x.shape, distance * distance), axes), count


@lowers("var_mean.correction")
def var_mean(
    builder: Builder, x: Value, dim: Axes = None, *, correction: Any = None, keepdim: bool = False
) -> list[Value]:
    axes, x = _axes(x, dim), builder.shared(x).map(Expression.widened)
    middle, squares, count = mean_and_squares(builder, x, axes)
    if correction != 0:
        count = call("maximum", count - number(1 if correction is None else correction, x.dtype), 0)
    results = squares.map(lambda total: total / count), middle
    return [_finished(builder, results[which], which) for which in range(len(builder.results))]


@lowers("var.correction")
def var(builder: Builder, x: Value, dim: Axes = None, **options: Any) -> Value:
    return var_mean(builder, x, dim, **options)[0]


@lowers("any.dims any.dim any")
def any_(builder: Builder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    axes = [] if dim == [] else _axes(x, dim)
    return _finished(builder, reduced(builder, "maximum", x.map(lambda e: e.to(torch.bool)), axes))


def is_best(element: Expression, best: Expression) -> Expression:
    """Whether an element is the extreme that was found, which is NaN if any is."""
    equal = call("==", element, best)
    return equal | call("isnan", element) if element.dtype.is_floating_point else equal


def _extreme_and_place(builder: Builder, combine: str, x: Value, dim: Axes) -> tuple[Value, Value]:
    axes, x, at = _axes(x, dim), builder.shared(x).map(Expression.widened), axes_of(x.shape)
    best = reduced(builder, combine, x, axes)
    sizes = [x.shape[axis] for axis in axes]
    place = index_value(ravel([at[axis] for axis in axes], sizes))
    candidates = where(is_best(x.element, best.at(*at)), place, index_value(product(sizes) - 1))
    return best, reduced(builder, "minimum", Value(x.shape, candidates), axes)


def _register_extremes(name: str, combine: str) -> None:
    @lowers(f"a{name} {name}")
    def extreme(builder: Builder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
        return _finished(
            builder, reduced(builder, combine, x.map(Expression.widened), _axes(x, dim))
        )

    @lowers(f"arg{name}")
    def place(builder: Builder, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
        return _finished(builder, _extreme_and_place(builder, combine, x, dim)[1])

    @lowers(f"{name}.dim")
    def both(builder: Builder, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
        results = _extreme_and_place(builder, combine, x, dim)
        return [_finished(builder, result, which) for which, result in enumerate(results)]


_register_extremes("max", "maximum")
_register_extremes("min", "minimum")


def _running(combine: str) -> Callable[..., Value]:
    def lowering(builder: Builder, x: Value, dim: int, **_: Any) -> Value:
        shape, _strides, dtype = builder.result
        x, axis = x.map(lambda element: element.to(dtype)), axis_of(x, dim)
        length: Index = shape[axis] if shape else 1
        if length == 1 or 0 in shape:
            return x
        short = isinstance(length, int) and length <= _LONGEST_SCAN
        along = Variable(length, "n", "whole" if short else "span")
        index = with_axis(axes_of(shape), axis, along)
        # On a CPU, PyTorch keeps the running total of floats in f64.
        exact = torch.float64 if dtype == torch.float32 and builder.on_cpu else accumulator(dtype)
        running = scan(combine, along, x.at(*index).to(exact)).to(dtype)
        buffer, others = builder.buffer(shape, dtype), with_axis(index, axis, 0)
        builder.add(
            "closed", others, [Store(Access(buffer, index), running)], [along], foldable=True
        )
        return Value.stored(buffer)

    return lowering


lowers("cumsum")(_running("+"))
lowers("cumprod")(_running("*"))
