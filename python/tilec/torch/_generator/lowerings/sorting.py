"""Sorting, selecting and searching, by the tile language's functions for them."""

from typing import Any

import torch

from tilec.torch._generator.builder import Builder, Unsupported, Value
from tilec.torch._generator.expression import TYPE_NAMES
from tilec.torch._generator.index import Index, product
from tilec.torch._generator.lowerings.registry import axis_of, fixed, lowers, number

_LONGEST_SORT = 8192  # one program sorts a row
_MOST_SELECTED = 64  # from a row of any length

_SORT = """\
    for m in parallel(M):
        places = argsort(X[m, :], descending={largest})[:{count}]
        Y[m, :], Places[m, :] = X[m, places], places"""
_SELECT = """\
    for m in parallel(tiles(M)):
        Y[m, :], Places[m, :] = topk(X[m, :], {count}, largest={largest})"""
_SEARCH = """\
    for n in parallel(tiles(N)):
        Places[n] = searchsorted(Sorted, X[n], side="{side}")"""


def _first(builder: Builder, x: Value, dim: int, largest: bool) -> list[Value]:
    """As many of each row as the result has, in a stable order, and their places."""
    shape = builder.result.shape
    if 0 in shape or not x.rank or x.shape[dim] == 1:
        return [Value(shape, x.element), Value(shape, number(0, torch.int64))]
    axis = axis_of(x, dim)
    order = [*(each for each in range(x.rank) if each != axis), axis]
    length, count = fixed([x.shape[axis], shape[axis]])
    selects = count < length and count <= _MOST_SELECTED
    if length > _LONGEST_SORT and not selects:
        raise Unsupported(f"it sorts rows of more than {_LONGEST_SORT} elements")
    rows, name = product(x.shape[each] for each in order[:-1]), TYPE_NAMES[x.dtype]
    results = builder.call(
        "topk" if selects else "sort",
        (_SELECT if selects else _SORT).format(count=count, largest=bool(largest)),
        {f"X: {name}[M, {length}]": x.permute(order).reshape([rows, length])},
        {
            f"Y: {name}[M, {count}]": builder.buffer([rows, count], x.dtype),
            f"Places: i64[M, {count}]": builder.buffer([rows, count], torch.int64),
        },
    )
    back = [order.index(each) for each in range(x.rank)]
    return [y.reshape([shape[each] for each in order]).permute(back) for y in results]


@lowers("sort sort.stable")
def sort(
    builder: Builder, x: Value, dim: int = -1, descending: bool = False, *, stable: Any = None
) -> list[Value]:
    return _first(builder, x, dim, descending)


@lowers("topk")
def topk(
    builder: Builder, x: Value, k: Index, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Value]:
    if x.dtype not in (torch.float32, torch.float64):
        raise Unsupported("its type makes ties likely, which PyTorch breaks in an order of its own")
    return _first(builder, x, dim, largest)


def places_among(builder: Builder, ordered: Value, x: Value, right: bool) -> Value:
    """How many of the `ordered` come before each element, with its equals if `right`."""
    if 0 in (*x.shape, *ordered.shape):
        return Value(x.shape, number(0, torch.int64))
    dtype, count = torch.promote_types(ordered.dtype, x.dtype), product(x.shape)
    ordered, flat = (each.map(lambda e: e.to(dtype)) for each in (ordered, x.reshape([count])))
    (places,) = builder.call(
        "searchsorted",
        _SEARCH.format(side="right" if right else "left"),
        {f"Sorted: {TYPE_NAMES[dtype]}[M]": ordered, f"X: {TYPE_NAMES[dtype]}[N]": flat},
        {"Places: i64[N]": builder.buffer([count], torch.int64)},
    )
    return places.reshape(x.shape)


@lowers("searchsorted.Tensor")
def searchsorted(
    builder: Builder,
    ordered: Value,
    x: Value,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    if ordered.rank != 1 or sorter or not x.rank:
        raise Unsupported("it has several sequences, a sorter, or a single value")
    places = places_among(builder, ordered, x, right or side == "right")
    return places.map(lambda place: place.to(builder.result.dtype))


@lowers("bucketize.Tensor")
def bucketize(builder: Builder, x: Value, boundaries: Value, **options: Any) -> Value:
    return searchsorted(builder, boundaries, x, **options)
