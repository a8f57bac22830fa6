"""Gathers and scatters. The indexes are checked first, by a kernel of their own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilec.torch._generator.builder import Builder, Unsupported, Value
from tilec.torch._generator.expression import (
    Access,
    Buffer,
    Expression,
    as_index,
    call,
    cost,
    identity,
    index_value,
    reduce,
    where,
    wide,
)
from tilec.torch._generator.index import (
    Index,
    Shape,
    counter,
    hint,
    only_variables,
    product,
    variables_of,
)
from tilec.torch._generator.lowerings.reductions import accumulator, reduced
from tilec.torch._generator.lowerings.registry import axis_of, fixed, lowers, number, with_axis
from tilec.torch._generator.steps import Store

OUT_OF_RANGE = "index out of range"
_FEW_ROWS, _LONG_QUEUE = 8, 64
_COMBINES = {"sum": "+", "mean": "+", "prod": "*", "amin": "minimum", "amax": "maximum"}


def checked(builder: Builder, index: Value, extent: Index, wraps: bool = False) -> Value:
    """The indexes, of which a negative one counts from the end if it `wraps`."""
    if index.dtype not in (torch.int32, torch.int64):
        raise Unsupported("it indexes with a mask")
    index, size = builder.shared(index).map(lambda i: i.to(torch.int64)), index_value(extent)
    called = builder.node.meta.get("original_aten", builder.node.target)
    if "_unsafe" not in builder.node.target.name() and "grid_sampler" not in str(called):
        first = index_value(-extent if wraps else 0)
        builder.check(index.map(lambda i: call(">=", i, first) & (i < size)), OUT_OF_RANGE)
    return index.map(lambda i: where(i < 0, i + size, i)) if wraps else index


def _gathered(builder: Builder, x: Value) -> Value:
    """The tensor to pick from. Work on it is left lazy only if less is picked than there is."""
    fewer = hint(product(builder.result.shape)) <= hint(product(x.shape))
    return x if fewer or not cost(x.element) else builder.shared(x)


def _with_an_axis(x: Value) -> Value:
    return x if x.rank else x.reshape([1])


@lowers("embedding")
def embedding(builder: Builder, table: Value, ids: Value, *_: Any) -> Value:
    rows, table = table.shape[0], _gathered(builder, table)
    ids = checked(builder, ids, rows)
    return Value.of(
        builder.result.shape, lambda at: table.at(as_index(ids.at(*at[:-1]), rows), at[-1])
    )


@lowers("index_select")
def index_select(builder: Builder, x: Value, dim: int, index: Value) -> Value:
    x, axis = _with_an_axis(_gathered(builder, x)), axis_of(x, dim)
    index, size = _with_an_axis(checked(builder, index, x.shape[axis])), x.shape[axis]
    picked = Value.of(
        with_axis(x.shape, axis, index.shape[0]),
        lambda at: x.at(*with_axis(at, axis, as_index(index.at(at[axis]), size))),
    )
    return picked.reshape(builder.result.shape)


@lowers("gather")
def gather(builder: Builder, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if 0 in index.shape:
        return Value(builder.result.shape, number(0, x.dtype))
    x, axis = _with_an_axis(_gathered(builder, x)), axis_of(x, dim)
    index, size = _with_an_axis(checked(builder, index, x.shape[axis])), x.shape[axis]
    picked = Value.of(
        index.shape, lambda at: x.at(*with_axis(at, axis, as_index(index.at(*at), size)))
    )
    return picked.reshape(builder.result.shape)


def _advanced(
    builder: Builder, shape: Shape, indexes: Sequence[Value | None]
) -> tuple[Shape, range, Callable[[Shape], Shape]]:
    """The shape of `x[indexes]`, which of its axes are the indexes', and each element's place in
    x."""
    given = {a: checked(builder, i, shape[a], True) for a, i in enumerate(indexes) if i is not None}
    rank = max(index.rank for index in given.values())
    padded = [(1,) * (rank - index.rank) + index.shape for index in given.values()]
    common = [max(sizes, key=lambda size: (hint(size) != 1, size != 1)) for sizes in zip(*padded)]
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [size for axis, size in enumerate(shape) if axis not in given]

    def place(at: Shape) -> Shape:
        chosen, rest = at[first : first + rank], iter(at[:first] + at[first + rank :])
        return tuple(
            as_index(given[axis].at(*chosen), size) if axis in given else next(rest)
            for axis, size in enumerate(shape)
        )

    return (*others[:first], *common, *others[first:]), range(first, first + rank), place


@lowers("index.Tensor _unsafe_index.Tensor")
def index_(builder: Builder, x: Value, indexes: Sequence[Value | None]) -> Value:
    x, (shape, _, place) = _gathered(builder, x), _advanced(builder, x.shape, indexes)
    return Value.of(shape, lambda at: x.at(*place(at)))


def scatter_into(
    builder: Builder,
    buffer: Buffer,
    shape: Shape,
    repeating: Sequence[int],
    write: Callable[[Shape], Store],
) -> Value:
    """Makes a store for each element of `shape`. Along the `repeating` axes two may name the same
    place, so a CPU takes those in order, and gives the same bits every time."""
    if not builder.on_cpu and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("its order would not be deterministic")
    serial = repeating if builder.on_cpu else ()
    at = tuple(counter(n, style="scalar" if a in serial else None) for a, n in enumerate(shape))
    store, inner = write(at), only_variables(at[axis] for axis in serial)
    # Along these, all name one place: its axis has length 1, or the index is a constant.
    moving = variables_of(*(store.place.at[a] for a in (*buffer.order, *store.place.padded)))
    still = [each for each in only_variables(at) if each not in moving and each not in inner]
    if store.combine and still:
        total = reduce(store.combine, still, store.value.to(accumulator(buffer.dtype)))
        store = store._replace(value=total.to(buffer.dtype))
    else:
        for variable in still:
            variable.style = "scalar"
        inner += tuple(still)
    builder.add("closed", (i for i in at if i not in (*inner, *still)), [store], inner)
    return Value.stored(buffer)


def _copy_of(builder: Builder, x: Value) -> Buffer:
    """A buffer to scatter into, laid out as the result."""
    if builder.may_overwrite and x.buffer:
        builder.overwritten = x.buffer
        return x.buffer
    strides = builder.result.strides or (1,)
    buffer = builder.buffer(
        x.shape, x.dtype, sorted(range(x.rank), key=lambda a: -hint(strides[a]))
    )
    builder.fill(buffer, x)
    return buffer


def _scatter(
    builder: Builder,
    x: Value,
    shape: Shape,
    repeating: Sequence[int],
    place: Callable[[Shape], Shape],
    value: Callable[[Shape], Expression],
    combine: str,
) -> Value:
    if not builder.on_cpu and (combine == "*" or (combine and x.dtype == torch.bool)):
        raise Unsupported("no atomic multiplies, or takes bools")
    buffer = _copy_of(builder, x)

    def write(at: Shape) -> Store:
        return Store(Access(buffer, place(at)), value(at).to(x.dtype), combine)

    return scatter_into(builder, buffer, shape, repeating, write).reshape(builder.result.shape)


@lowers("index_put _unsafe_index_put")
def index_put(
    builder: Builder, x: Value, indexes: Sequence[Any], values: Value, accumulate: bool = False
) -> Value:
    masks = [i for i in indexes if i is not None and i.dtype == torch.bool]
    if len(indexes) == len(masks) == 1 and product(values.shape) == 1:
        (mask,), new = masks, values.at(*[0] * values.rank).to(x.dtype)
        new = (x.element.widened() + new.widened()).to(x.dtype) if accumulate else new
        return Value.of(x.shape, lambda at: where(mask.at(*at[: mask.rank]), new, x.element))
    shape, chosen, place = _advanced(builder, x.shape, indexes)
    extra = [0] * values.rank
    if accumulate and len(indexes) == 1 and _is_contended(builder, x, shape):
        return _sums_by_row(builder, x, Value.of(shape, lambda at: values.at(*extra, *at)), place)
    combine = "+" if accumulate else ""
    return _scatter(builder, x, shape, chosen, place, lambda at: values.at(*extra, *at), combine)


def _is_contended(builder: Builder, x: Value, shape: Shape) -> bool:
    """Whether a GPU's atomics would queue for a few rows, as for an embedding of token types."""
    is_short = isinstance(x.shape[0], int) and 0 < x.shape[0] <= _FEW_ROWS
    is_busy = hint(product(shape)) > _LONG_QUEUE * hint(product(x.shape))
    return not builder.on_cpu and x.dtype.is_floating_point and is_short and is_busy


def _sums_by_row(
    builder: Builder, x: Value, values: Value, place: Callable[[Shape], Shape]
) -> Value:
    """Each row of `x` gets the sum of the values that have their place in it."""

    def element(at: Shape) -> Expression:
        is_here = call("==", index_value(place(at[1:])[0]), index_value(at[0]))
        return where(is_here, values.at(*at[1:]).to(x.dtype).widened(), 0)

    terms = Value.of([x.shape[0], *values.shape], element)
    sums = reduced(builder, "+", terms, range(1, 2 + values.rank - x.rank)).reshape(x.shape)
    return Value(x.shape, (x.element.widened() + sums.element).to(x.dtype))


def _along_an_axis(
    builder: Builder, x: Value, dim: int, index: Value, source: Any, combine: str
) -> Value:
    if 0 in index.shape:
        return x
    x, axis = _with_an_axis(x), axis_of(x, dim)
    index = _with_an_axis(checked(builder, index, x.shape[axis]))

    def place(at: Shape) -> Shape:
        return with_axis(at, axis, as_index(index.at(*at), x.shape[axis]))

    def value(at: Shape) -> Expression:
        return source.at(*at) if isinstance(source, Value) else number(source, x.dtype)

    return _scatter(builder, x, index.shape, [axis], place, value, combine)


@lowers("scatter.src scatter.value")
def scatter(builder: Builder, x: Value, dim: int, index: Value, source: Any) -> Value:
    return _along_an_axis(builder, x, dim, index, source, "")


@lowers("scatter_add")
def scatter_add(builder: Builder, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _along_an_axis(builder, x, dim, index, source, "+")


@lowers("scatter_reduce.two")
def scatter_reduce(
    builder: Builder,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str,
    include_self: bool = True,
) -> Value:
    combine, builder.may_overwrite = _COMBINES[reduce], False
    if not include_self:
        x = _along_an_axis(builder, x, dim, index, identity(combine, x.dtype).detail, "")
    total = _along_an_axis(builder, x, dim, index, source, combine)
    if reduce != "mean":
        return total
    counts = Value(x.shape, number(include_self, torch.int32))
    count = call("maximum", _along_an_axis(builder, counts, dim, index, 1, "+").element, 1)
    divide = "/" if x.dtype.is_floating_point else "//"
    return total.map(lambda e: call(divide, e.widened(), count.to(wide(e.dtype))).to(e.dtype))


@lowers("histc")
def histogram(builder: Builder, x: Value, bins: int = 100, min: Any = 0, max: Any = 0) -> Value:
    if fixed(min) == fixed(max):
        raise Unsupported("its range comes from data")
    exact = wide(x.dtype) if x.dtype.is_floating_point else torch.int64
    x, counts = x.reshape([product(x.shape)]), builder.buffer([fixed(bins)], torch.int32)
    builder.fill(counts, Value(counts.shape, number(0, counts.dtype)))

    def count(at: Shape) -> Store:
        element = x.at(*at).to(exact)
        place = call("/" if exact.is_floating_point else "//", (element - min) * bins, max - min)
        place = call("minimum", place.to(torch.int64), bins - 1)
        is_inside = call(">=", element, min) & call("<=", element, max)
        return Store(Access(counts, (as_index(place, bins),)), is_inside.to(counts.dtype), "+")

    total = scatter_into(builder, counts, x.shape, [0], count)
    return total.map(lambda element: element.to(builder.result.dtype))


def _whole_slices(
    builder: Builder, x: Value, dim: int, index: Value, source: Value, combine: str
) -> Value:
    x, source, axis = _with_an_axis(x), _with_an_axis(source), axis_of(x, dim)
    index = _with_an_axis(checked(builder, index, x.shape[axis]))

    def place(at: Shape) -> Shape:
        return with_axis(at, axis, as_index(index.at(at[axis]), x.shape[axis]))

    return _scatter(builder, x, source.shape, [axis], place, lambda at: source.at(*at), combine)


@lowers("index_copy")
def index_copy(builder: Builder, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _whole_slices(builder, x, dim, index, source, "")


@lowers("index_add")
def index_add(
    builder: Builder, x: Value, dim: int, index: Value, source: Value, alpha: Any = 1
) -> Value:
    scaled = source.map(lambda e: (e.widened() * number(alpha, e.widened().dtype)).to(e.dtype))
    return _whole_slices(builder, x, dim, index, scaled, "+")
