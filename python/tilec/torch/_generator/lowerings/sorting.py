"""Sorting, selecting and searching, by the tile language's functions for them."""

from typing import Any

import torch

from tilec.torch._generator.builder import Builder, Unsupported, Value
from tilec.torch._generator.expression import TYPE_NAMES
from tilec.torch._generator.index import Index, hint, product
from tilec.torch._generator.lowerings.registry import axis_of, lowers, number

_LONGEST_SORT = 8192  # one program sorts a row
_MOST_SELECTED = 64  # from a row of any length
_FIRST_RUN = 256  # of a merge sort

_SORT = """\
    for m in parallel(M):
        places = argsort(X[m, :], descending={largest})[:{count}]
        Y[m, :], Places[m, :] = X[m, places], places"""
# Each element's new place is its old one, plus the number before it in the run that it merges with.
_MERGE_SORT = """\
    Keys, Order = scratch((2, M, N), X.dtype), scratch((2, M, N), i64)
    for m, n in parallel(M, tiles(N, {run})):
        places = n.start + argsort(X[m, n], descending={largest})
        Keys[0, m, n], Order[0, m, n] = X[m, places], places
    precedes = lambda {operands}: (a < b) | ((a == a) & (b != b))
    run, old = {run}, 0
    while run < N:
        for m, n in parallel(M, tiles(N, {run})):
            keys, is_second = Keys[old, m, n], n.start // run % 2
            other = (n.start // run + 1 - 2 * is_second) * run
            before, step = zeros((n,), i64), run
            while step > 0:  # a binary search
                rivals = Keys[old, m, other + before + step - 1]
                ahead = ~precedes(keys, rivals) if is_second else precedes(rivals, keys)
                before += where(ahead & (before + step <= min(run, N - other)), step, 0)
                step //= 2
            to = n.index - is_second * run + before
            Keys[1 - old, m, to], Order[1 - old, m, to] = keys, Order[old, m, n]
        run, old = 2 * run, 1 - old
    for m, n in parallel(M, tiles(L)):
        Y[m, n], Places[m, n] = Keys[old, m, n], Order[old, m, n]"""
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
    length, count = x.shape[axis], shape[axis]
    rows, name = product(x.shape[each] for each in order[:-1]), TYPE_NAMES[x.dtype]
    is_fixed = isinstance(length, int) and isinstance(count, int)
    selects = is_fixed and hint(count) < hint(length) and hint(count) <= _MOST_SELECTED
    is_long = hint(length) > _LONGEST_SORT
    if is_long and not selects and not builder.is_exporting:  # PyTorch is faster
        raise Unsupported(f"it sorts rows of more than {_LONGEST_SORT} elements")
    if selects or (is_fixed and not is_long):
        body = (_SELECT if selects else _SORT).format(count=count, largest=bool(largest))
        whole, kept, sizes = str(length), str(count), {}
    else:
        operands = "b, a" if largest else "a, b"
        body = _MERGE_SORT.format(run=_FIRST_RUN, largest=bool(largest), operands=operands)
        whole, kept, sizes = "N", "L", {"L": count}
    results = builder.call(
        "topk" if selects else "sort",
        body,
        {f"X: {name}[M, {whole}]": x.permute(order).reshape([rows, length])},
        {
            f"Y: {name}[M, {kept}]": builder.buffer([rows, count], x.dtype),
            f"Places: i64[M, {kept}]": builder.buffer([rows, count], torch.int64),
        },
        **sizes,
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
    if x.dtype not in (torch.float32, torch.float64) and not builder.is_exporting:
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
