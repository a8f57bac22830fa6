"""The table of lowerings, and the reading of arguments that they share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from tilec.torch._generator.builder import Unsupported, Value
from tilec.torch._generator.expression import Expression, constant, index_value, scalar
from tilec.torch._generator.index import Index, Term
from tilec.torch._generator.steps import Formula

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

LOWERINGS: dict[Any, Callable[..., Any]] = {}
# For the operators of other packages, which may not be imported yet.
LOWERINGS_BY_NAME: dict[str, Callable[..., Any]] = {}


def lowering_of(operator: Any) -> Callable[..., Any] | None:
    return LOWERINGS.get(operator) or LOWERINGS_BY_NAME.get(str(operator))


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    """Each name is an overload, as "add.Tensor" or "prims::iota"; without a dot, the default
    one."""

    def register(lowering: Lowering) -> Lowering:
        for name in names.split():
            library, _, name = name.rpartition("::")
            name, _, overload = name.partition(".")
            packet = getattr(getattr(torch.ops, library or "aten"), name)
            LOWERINGS[getattr(packet, overload or "default")] = lowering
        return lowering

    return register


def number(given: Any, dtype: Any) -> Expression:
    if isinstance(given, Term):
        return index_value(given).to(dtype)
    if isinstance(given, Formula):
        return scalar(*given).to(dtype)
    if not isinstance(given, bool | int | float):
        raise Unsupported(f"an argument is a {type(given).__name__}")
    return constant(given, dtype)


def fixed(given: Any) -> Any:
    """An argument, or a list of them, that must be known when the graph is compiled."""
    if any(isinstance(x, Term | Formula) for x in (given if isinstance(given, list) else [given])):
        raise Unsupported("an argument that shapes its loops is symbolic")
    return given


def axis_of(value: Value, axis: int) -> int:
    return int(fixed(axis) % max(value.rank, 1))


def with_axis(index: Sequence[Index], axis: int, new: Index) -> tuple[Index, ...]:
    return (*index[:axis], new, *index[axis + 1 :])


def for_each_axis(given: Sequence[int], count: int) -> list[int]:
    """A stride, a padding or the like, of which one may be given for all axes."""
    return list(fixed(list(given))) * (count if len(given) == 1 else 1)
