"""What a graph is lowered to: a list of steps that read and write buffers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tilec.torch._generator.expression import Access, Buffer, Expression, computed_indexes, loads
from tilec.torch._generator.index import Index, Symbol, Variable


class Store(NamedTuple):
    place: Access
    value: Expression
    combine: str = ""  # with what is there: "+", "*", "minimum" or "maximum"


class Check(NamedTuple):
    holds: Expression
    message: str
    flag: Buffer | None = None  # a failure clears this, if given, and is then no assert


@dataclass(eq=False)
class Nest:
    """A loop nest, which becomes one kernel. There is a program for each value of `outer`.

    kind       `inner`                                     what can be fused into it
    map        is empty                                    anything on the same elements
    rows       is reduced, and may be stored along         the same, and reductions of its rows
    product    is empty; its values have their own loops   elementwise work on its results
    closed     is run through in order                     nothing
    """

    kind: Literal["map", "rows", "product", "closed"]
    outer: tuple[Variable, ...]
    inner: tuple[Variable, ...]
    stores: list[Store]
    origins: list[Any]  # the graph's nodes
    checks: list[Check] = field(default_factory=list)
    overwrites: bool = False  # elements that it loads, so that no store may come before a load

    @property
    def roots(self) -> list[Expression]:
        places = (index for store in self.stores for index in store.place.at)
        values = [store.value for store in self.stores]
        return [*(check.holds for check in self.checks), *values, *computed_indexes(places)]

    @property
    def reads(self) -> list[Buffer]:
        return [access.buffer for access in loads(*self.roots)]

    @property
    def writes(self) -> list[Buffer]:
        flags = (check.flag for check in self.checks if check.flag)
        return [*(store.place.buffer for store in self.stores), *flags]

    @property
    def on_cpu(self) -> bool:
        return all(buffer.device.type == "cpu" for buffer in self.writes or self.reads)


@dataclass(eq=False)
class Call:
    """A kernel that is written out, which nothing is fused with. It takes each tensor with its axes
    in the order given, and writes the last few."""

    title: str
    parameters: tuple[str, ...]
    body: str
    tensors: Sequence[tuple[Buffer, Sequence[int]]]
    sizes: dict[str, Index]  # the dimensions that only its outputs have
    origins: list[Any]
    outputs: int = 1

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for buffer, _ in self.tensors[: -self.outputs]]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for buffer, _ in self.tensors[-self.outputs :]]


@dataclass(eq=False)
class Alias:
    """`buffer` is a view of `base`, and starts `offset` elements after it."""

    buffer: Buffer
    base: Buffer
    offset: Index

    @property
    def reads(self) -> list[Buffer]:
        return [self.base]

    @property
    def writes(self) -> list[Buffer]:
        return [self.buffer]


@dataclass(eq=False)
class Seed:
    """`buffer` gets an `i64` from PyTorch's generator."""

    buffer: Buffer

    @property
    def reads(self) -> list[Buffer]:
        return []

    @property
    def writes(self) -> list[Buffer]:
        return [self.buffer]


@dataclass(eq=False)
class Trap:
    """A device-side assert, as PyTorch's own operators make, that no check has cleared `flag`."""

    flag: Buffer
    message: str

    @property
    def reads(self) -> list[Buffer]:
        return [self.flag]

    @property
    def writes(self) -> list[Buffer]:
        return []


@dataclass(eq=False)
class Opaque:
    """A Python value that no kernel can take, such as a list or a complex tensor."""

    name: str


class Formula(NamedTuple):
    """A float or a truth value that Python computes from sizes."""

    text: str
    dtype: Any


class Binding(NamedTuple):
    """A symbol gets its value from `source`, followed by Python text such as ".size(0)"."""

    symbol: Symbol
    source: Buffer | Opaque
    path: str


@dataclass(eq=False)
class Fallback:
    """A node that runs in PyTorch. `reason` is empty if it only handles Python values, or draws
    seeds."""

    node: Any
    function: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Buffer | Opaque
    reads: list[Buffer | Opaque]
    reason: str
    bindings: list[Binding] = field(default_factory=list)

    @property
    def writes(self) -> list[Buffer | Opaque]:
        return [self.result]


Step = Nest | Call | Alias | Seed | Fallback
