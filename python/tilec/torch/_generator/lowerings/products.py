"""Matrix products, and the preparing of factors that convolutions and attention share."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from tilec.torch._generator.builder import Builder, Unsupported, Value
from tilec.torch._generator.expression import (
    Access,
    Expression,
    call,
    computed_indexes,
    cost,
    dot,
    loads,
    wide,
)
from tilec.torch._generator.index import (
    Index,
    Shape,
    Variable,
    axes_of,
    ceil_divide,
    counter,
    divisions,
    hint,
    only_variables,
    product,
    slope,
    variables_of,
)
from tilec.torch._generator.lowerings.registry import lowers, number
from tilec.torch._generator.steps import Store

_PANELS = 64, 48, 32  # columns of a weight that lie together: the wider, the faster
_MANY_PANELS = 8
_FEW_ROWS, _MANY_ROWS = 2, 2048
_SMALL_MATRIX = 2**15  # elements
_MANY_USES = 256
_LINE_BYTES = 128


def factor(builder: Builder, x: Value, tiled: Sequence[int]) -> Value:
    """The value as a product can read it, many times over and evenly along the `tiled` axes. A
    little work stays lazy, and becomes the product's prologue, except where tensor cores can then
    no longer be fed by copies."""
    x = builder.shared(x)
    if not builder.on_cpu and x.dtype.itemsize <= 2 and cost(x.element):
        return builder.store(x)
    variables = variables_of(*(axes_of(x.shape)[axis] for axis in tiled))
    for access in loads(x.element):
        uneven = variables_of(*divisions(access.offset))
        uneven = uneven.union(*(index.free for index in computed_indexes(access.at)))
        if uneven & variables:
            return builder.store(x)
    return x


def _with_aligned_rows(builder: Builder, x: Value, uses: Index) -> Value:
    """A GPU copies rows only if they start on 16 bytes, as those of a vocabulary's logits seldom
    do. Here they are aligned once for all products, and if possible by the kernel that makes them.
    Each element is used so many times."""
    order = x.memory_order()
    row = x.shape[order[-1]]
    if builder.on_cpu or x.rank != 2 or not isinstance(row, int) or hint(uses) < _MANY_USES:
        return x
    if row * x.dtype.itemsize % 16 == 0 or row * x.dtype.itemsize < _LINE_BYTES:
        return x
    return builder.store(
        x.permute(order), range(2), pad_to=_LINE_BYTES // x.dtype.itemsize
    ).permute(order)


def uses_tf32(builder: Builder, dtype: Any) -> bool:
    """As eager would."""
    is_convolution = "convolution" in builder.node.target.name()
    setting = torch.backends.cudnn.conv if is_convolution else torch.backends.cuda.matmul
    return not builder.on_cpu and dtype == torch.float32 and setting.fp32_precision == "tf32"


def contraction(
    builder: Builder, over: Sequence[Index], a: Expression, b: Expression
) -> Expression:
    variables = only_variables(over)
    if uses_tf32(builder, a.dtype) and dot(variables, a, b).kind == "dot":
        a, b = call("tf32", a), call("tf32", b)
    return dot(variables, a, b)


def _panel_for(width: int) -> int:
    """A last panel that is not full takes slower code, which shows where there are only a few."""
    ragged = _PANELS[0] if width > _MANY_PANELS * _PANELS[0] else _PANELS[-1]
    return next((panel for panel in _PANELS if width % panel == 0), ragged)


def laid_out(
    builder: Builder, weight: Value, column: Index, in_panels: bool = True
) -> Callable[..., Expression]:
    """Copies a factor whose last axis is the product's columns into the order in which it is read.
    Gives its element at the other indexes, and at `column`."""
    *outer, width = weight.shape
    panel = _panel_for(hint(width))
    if not (in_panels and builder.on_cpu and isinstance(column, Variable) and hint(width) > panel):
        order = [*range(weight.rank)]
        if uses_tf32(builder, weight.dtype):  # whose terms tensor cores want side by side
            order[-2:] = reversed(order[-2:])
        plain = builder.store(weight, order, "Weight")
        return lambda *at: plain.at(*at, column)
    # The columns after the last are never read.
    place = int(weight.rank > 2)  # a first axis is of separate products, each with its own panels
    shape = *outer[:place], ceil_divide(width, panel), *outer[place:], panel
    panels = Value.of(
        shape, lambda at: weight.at(*at[:place], *at[place + 1 : -1], at[place] * panel + at[-1])
    )
    panels = builder.store(panels, range(panels.rank), "Weight")
    column.tile_size = panel
    return lambda *at: panels.at(*at[:place], column // panel, *at[place:], column % panel)


def is_best_in_place(weight: Value, rows: Index) -> bool:
    """Whether a copy of a matrix would not pay: it is only streamed through once, or it has the
    layout of a `Linear`'s weight, which packs quickly, and the copy would double its memory. A
    small one under many rows is better without panels, which would write the result in strips."""
    if weight.element.kind != "load":
        return False
    terms, access = axes_of(weight.shape)[0], weight.element.detail
    along_terms = isinstance(terms, Variable) and slope(access.offset, terms) == 1
    is_small = hint(product(weight.shape)) <= _SMALL_MATRIX and hint(rows) >= _MANY_ROWS
    return (along_terms and (is_small or not access.buffer.replaceable)) or hint(rows) <= _FEW_ROWS


def product_result(
    builder: Builder,
    shape: Shape,
    index: Sequence[Index],
    outer: Sequence[Index],
    element: Expression,
    order: Sequence[int] | None = None,
) -> Value:
    """Stores a product. What is fused into it afterwards is its epilogue."""
    buffer = builder.buffer(shape, element.dtype, order)
    builder.add("product", outer, [Store(Access(buffer, tuple(index)), element)], foldable=True)
    builder.origins = [builder.node]
    return Value.stored(buffer)


def _without_repeats(x: Value) -> Value:
    """One matrix for a batch of equal ones, as a `Linear` makes for an input that is transposed."""
    first = Value.of(x.shape[-2:], lambda at: x.at(*[0] * (x.rank - 2), *at))
    return (
        replace(first, origins=x.origins)
        if x.rank > 2 and first.at(*axes_of(x.shape)) is x.element
        else x
    )


def _multiply(builder: Builder, a: Value, b: Value) -> Value:
    """In the type that sums are kept in."""
    if a.dtype != b.dtype or a.dtype == torch.bool:
        raise Unsupported("its factors have no common type of numbers")
    *batches, rows, terms = a.shape
    shape = (*batches, rows, b.shape[-1])
    batch = [counter(size, "b", "scalar") for size in batches]
    m, n, k = (
        counter(rows, "m", "span"),
        counter(shape[-1], "n", "span"),
        counter(terms, "k", "span"),
    )
    a, b = _with_aligned_rows(builder, a, shape[-1]), _with_aligned_rows(builder, b, rows)
    a = factor(builder, a, (-2, -1))
    b, uses = _without_repeats(b) if builder.on_cpu else b, product([*batches, rows])
    if b.frozen and builder.on_cpu and not (b.rank > 2 or a.frozen or is_best_in_place(b, uses)):
        right = laid_out(builder, b, n)(k)
    else:
        right = factor(builder, b, (-2, -1)).at(*batch, k, n)
    element = contraction(builder, [k], a.at(*batch, m, k), right)
    return product_result(builder, shape, (*batch, m, n), (*batch, m, n), element)


@lowers("mm bmm _int_mm")
def multiply(builder: Builder, a: Value, b: Value) -> Value:
    result = _multiply(builder, a, b).map(lambda element: element.to(builder.result.dtype))
    return builder.store(result)


@lowers("addmm baddbmm")
def multiply_add(
    builder: Builder, bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1
) -> Value:
    product = _multiply(builder, a, b)
    total = product.element * number(alpha, product.dtype)
    if beta != 0:
        added = builder.broadcast(bias, product.shape).at(*axes_of(product.shape))
        total += added.to(product.dtype) * number(beta, wide(product.dtype))
    return builder.store(Value(product.shape, total.to(builder.result.dtype)), range(product.rank))
