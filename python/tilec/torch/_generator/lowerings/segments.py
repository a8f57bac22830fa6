"""Operators over runs of rows whose ends come from data: the bags of an embedding, and the groups
of tokens that go to each expert of a mixture."""

import functools
from typing import Any

import torch

from tilec.torch._generator.builder import Builder, Unsupported, Value
from tilec.torch._generator.expression import (
    TYPE_NAMES,
    Access,
    as_index,
    call,
    index_value,
    is_below,
    where,
    wide,
)
from tilec.torch._generator.index import Index, Shape
from tilec.torch._generator.lowerings.indexing import OUT_OF_RANGE, checked, scatter_into
from tilec.torch._generator.lowerings.registry import LOWERINGS_BY_NAME, fixed, lowers, number
from tilec.torch._generator.lowerings.sorting import places_among
from tilec.torch._generator.steps import Store

_SUM, _MEAN = 0, 1  # modes of a bag
_BLOCK = 128  # rows of a group that a GPU's program takes at a time

_BAGS = """\
    for b, d in parallel(B, tiles(D)):
        total, count = zeros((d,), {wide}), 0
        for n in range(max(Starts[b], 0), min(Starts[b + 1], N) if b + 1 < S else N):
            if {counts}:
                total, count = total + {term}, count + 1
        Y[b, d] = {result}"""

_SPLIT_ROWS = """\
    for e, part, n in parallel(E, {parts}, tiles(N)):
        start, stop = max(Ends[e - 1], 0), min(Ends[e], M)
        rows = cdiv(stop - start, {parts} * {block}) * {block}
        for m in tiles(range(start + part * rows, min(start + (part + 1) * rows, stop))):
            acc = f32(0.0)
            for k in tiles(K):
                acc += A[m, k] @ B[e, k, n]
            Y[m, n] = acc"""
_CLEAR_LAST_ROWS = """
    for n in parallel(tiles(N)):
        for m in tiles(range(max(Ends[-1], 0), M)):
            Y[m, n] = 0"""
_SPLIT_TERMS = """\
    for e, m, n in parallel(E, tiles(M), tiles(N)):
        acc = zeros((m, n), f32)
        for k in tiles(range(max(Ends[e - 1], 0), min(Ends[e], K))):
            acc += A[m, k] @ B[k, n]
        Y[e, m, n] = acc"""


def _bag_of_each(builder: Builder, ids: Value, starts: Value) -> Value:
    positions = Value.of(ids.shape, lambda at: index_value(at[0]))
    return places_among(builder, starts, positions, right=True).map(lambda after: after - 1)


def _bag_sizes(builder: Builder, ids: Value, starts: Value, bags: Index, padding: int) -> Value:
    if padding >= 0:
        bag, sizes = _bag_of_each(builder, ids, starts), builder.buffer([bags], torch.int64)
        builder.fill(sizes, Value((bags,), number(0, torch.int64)))

        def count(at: Shape) -> Store:
            counts = call("!=", ids.at(*at), padding).to(torch.int64)
            return Store(Access(sizes, (as_index(bag.at(*at), bags),)), counts, "+")

        return scatter_into(builder, sizes, ids.shape, [0], count)

    def size(at: Shape) -> Any:
        next_start = starts.at(at[0] + 1).to(torch.int64)
        end = where(is_below(at[0] + 1, starts.shape[0]), next_start, index_value(ids.shape[0]))
        return end - starts.at(*at).to(torch.int64)

    return Value.of([bags], size)


@lowers("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    builder: Builder,
    table: Value,
    ids: Value,
    starts: Value,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Value]:
    shape, name, exact = (
        builder.result.shape,
        TYPE_NAMES[table.dtype],
        TYPE_NAMES[wide(table.dtype)],
    )
    if mode not in (_SUM, _MEAN) or ids.rank != 1 or 0 in (*shape, *ids.shape):
        raise Unsupported("it takes maxima, or is empty")
    checked(builder, ids, table.shape[0])
    checked(builder, starts, ids.shape[0] + 1)
    builder.check(Value((), call("==", starts.at(0), 0)), OUT_OF_RANGE)
    inputs = {
        f"Table: {name}[V, D]": table,
        f"Ids: {TYPE_NAMES[ids.dtype]}[N]": ids,
        f"Starts: {TYPE_NAMES[starts.dtype]}[S]": starts,
    }
    term = f"{exact}(Table[Ids[n], d])"
    if per_sample_weights:
        inputs[f"Scales: {name}[N]"], term = per_sample_weights, f"{term} * Scales[n]"
    body = _BAGS.format(
        wide=exact,
        counts=f"Ids[n] != {padding_idx}" if fixed(padding_idx) >= 0 else True,
        term=term,
        result="total / max(count, 1)" if mode == _MEAN else "total",
    )
    outputs = {f"Y: {name}[B, D]": builder.buffer(shape, table.dtype)}
    (sums,) = builder.call("embedding_bag", body, inputs, outputs, B=shape[0])
    sizes = _bag_sizes(builder, ids, starts, builder.results[2].shape[0], padding_idx)
    others = _bag_of_each(builder, ids, starts), sizes, Value((), number(0, torch.int64))
    return (
        [sums]
        + [
            Value.of(layout.shape, lambda at, x=x, to=layout.dtype: x.at(*at).to(to))  # type: ignore[misc]
            for x, layout in zip(others, builder.results[1:])
        ]
    )


@lowers("_embedding_bag_backward")
def embedding_bag_backward(
    builder: Builder,
    gradient: Value,
    ids: Value,
    starts: Value,
    _bags: Value,  # which a CPU may leave empty
    sizes: Value,
    _maxima: Value,
    rows: Index,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Value | None,
    padding_idx: int = -1,
) -> Value:
    if mode not in (_SUM, _MEAN) or scale_grad_by_freq or sparse or ids.rank != 1:
        raise Unsupported("it takes maxima, scales by frequency, or is sparse")
    bag_of, gradient = _bag_of_each(builder, ids, starts), builder.shared(gradient)
    buffer = builder.buffer(builder.result.shape, wide(gradient.dtype))
    builder.fill(buffer, Value(buffer.shape, number(0, buffer.dtype)))

    def write(at: Shape) -> Store:
        (n, column), bags = at, gradient.shape[0]
        bag = as_index(bag_of.at(n), bags)
        share = gradient.at(bag, column).widened()
        if mode == _MEAN:
            share /= sizes.at(bag).to(share.dtype)
        if per_sample_weights:
            share *= per_sample_weights.at(n).widened()
        counts = call("!=", ids.at(n), fixed(padding_idx)) & (bag_of.at(n) < index_value(bags))
        place = Access(buffer, (as_index(ids.at(n).to(torch.int64), rows), column))
        return Store(place, where(counts, share, 0), "+")

    total = scatter_into(builder, buffer, (ids.shape[0], gradient.shape[1]), [0], write)
    return total.map(lambda element: element.to(gradient.dtype))


@lowers("_grouped_mm")
def grouped_product(
    builder: Builder,
    a: Value,
    b: Value,
    offs: Value | None = None,
    bias: Value | None = None,
    out_dtype: Any = None,
    clears_rest: bool = False,
) -> Value:
    """Each run of rows has a matrix of its own; or for that matrix's gradient, each run of terms
    has a result of its own."""
    shape, _, dtype = builder.result
    if a.rank != 2 or not offs or bias or 0 in (*shape, *a.shape):
        raise Unsupported("its groups are not runs of rows or of terms, or it has a bias")
    name, by_rows = TYPE_NAMES[a.dtype], b.rank == 3
    inputs = {
        f"A: {name}[M, K]": a,
        f"B: {name}[{'E, ' * by_rows}K, N]": b,
        f"Ends: {TYPE_NAMES[offs.dtype]}[E]": offs,
    }
    outputs = {f"Y: {TYPE_NAMES[dtype]}[{'E, ' * (not by_rows)}M, N]": builder.buffer(shape, dtype)}
    parts = 1 if builder.on_cpu else f"(M // (E * {_BLOCK}) + 1)"
    body = _SPLIT_ROWS.format(parts=parts, block=_BLOCK) if by_rows else _SPLIT_TERMS
    return builder.call("grouped_mm", body + _CLEAR_LAST_ROWS * clears_rest, inputs, outputs)[0]


# What `transformers` calls in its place, for the types that PyTorch cannot trace it in.
LOWERINGS_BY_NAME["transformers.grouped_mm_fallback.default"] = functools.partial(
    grouped_product, clears_rest=True
)
