"""From a graph to kernels, and the order in which to launch them."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils._pytree import tree_leaves

from tilec.torch._generator.builder import is_frozen
from tilec.torch._generator.expression import Buffer
from tilec.torch._generator.fusion import fuse, prune
from tilec.torch._generator.graph import GraphLowering
from tilec.torch._generator.in_place import update_in_place
from tilec.torch._generator.index import Index
from tilec.torch._generator.loops import View, arrange_loops
from tilec.torch._generator.source import definition, write
from tilec.torch._generator.steps import (
    Alias,
    Binding,
    Call,
    Fallback,
    Nest,
    Opaque,
    Seed,
    Step,
    Trap,
)
from tilec.torch._generator.tiles import Names

_NAMED_OPERATORS = 3  # in a kernel's name
_MOVES = ("to_copy", "clone", "unsafe_view")
_PRODUCT = re.compile("mm|convolution|attention")
_NOISE = re.compile(r"native_|foreach_|scaled_dot_product_[a-z]+_|_for_cpu|_legit.*|_with_indices")


@dataclass(eq=False)
class Launch:
    """A call of one of the program's kernels: the tensors in order, and the rest by name."""

    kernel: str
    tensors: list[View]
    sizes: Mapping[str, Index]
    scalars: dict[str, str]  # Python's text for each
    reads: list[Buffer]
    writes: list[Buffer]
    origins: list[Any]  # the graph's nodes, whose `meta` has their modules
    messages: list[str]  # of its asserts


Action = Launch | Alias | Seed | Fallback | Trap


@dataclass
class Program:
    """A buffer that is neither an input nor a constant has to be allocated before the first launch
    that writes it. It need not be cleared. One with no elements may never be written."""

    inputs: list[Buffer | Opaque]  # one for each placeholder
    constants: dict[Buffer | Opaque, Any]  # the graph's attributes
    bindings: list[Binding]  # where the inputs show each symbolic size
    kernels: dict[str, str]  # the text of each
    folding: list[Launch]  # these read and write only frozen buffers, so they can run once
    steps: list[Action]
    outputs: list[Any]  # buffers, indexes, formulas and constants
    saved_orders: dict[str, list[int]]  # in memory, of the axes of what is saved, by node

    @property
    def launches(self) -> list[Launch]:
        return [*self.folding, *(step for step in self.steps if isinstance(step, Launch))]

    @property
    def source(self) -> str:
        return "\n\n".join(self.kernels.values())


def generate(
    module: Any,
    frozen: Collection[Any] = (),
    names: Mapping[Any, str] | None = None,
    refused: Mapping[Any, str] | None = None,
    updated: Mapping[Any, Any] | None = None,
    traps: bool = False,
    saved_orders: Mapping[str, Sequence[int]] | None = None,
) -> Program:
    """`module` is a GraphModule without mutation, decomposed by `decompositions()`, whose nodes
    have example values. The placeholders in `frozen` are weights. `names` has better names for
    placeholders, and `refused` a reason for each node that is to be left to PyTorch. `updated` has
    the output that is to replace each of some placeholders, which may then be written in place.
    With `traps`, bad data on a GPU ends in a device-side assert, and not in a kernel's own. A
    backward graph takes its forward graph's `saved_orders`."""
    graph = GraphLowering(
        module, frozen, names or {}, refused or {}, updated or {}, traps, saved_orders or {}
    )
    returned = [x for x in tree_leaves(graph.outputs) if isinstance(x, Buffer | Opaque)]
    steps = prune(graph.builder.steps, returned)
    folding: list[Step] = [step for step in steps if _can_fold(step)]
    folded = set(folding)
    steps = [step for step in steps if step not in folded]
    for last_round in (False, True):  # what the first joins may be an epilogue as a whole
        steps = prune(fuse(steps, last_round), returned)
    folding = prune(fuse(folding), [buffer for step in steps for buffer in step.reads])
    outputs = update_in_place(steps, graph.updates, graph.outputs)
    kernels = _Kernels()
    actions = [kernels.action(step) for step in steps]
    actions += graph.builder.traps.values()
    launches = [kernels.launch(step, "fold") for step in folding if isinstance(step, Nest)]
    return Program(
        graph.inputs,
        graph.constants,
        graph.bindings,
        kernels.texts,
        launches,
        actions,
        outputs,
        {node.name: _all_axes(buffer) for node, buffer in graph.saved.items()},
    )


def _all_axes(buffer: Buffer) -> list[int]:
    """From the outermost in memory."""
    return [*(axis for axis in range(len(buffer.shape)) if axis not in buffer.order), *buffer.order]


def _can_fold(step: Step) -> bool:
    if not isinstance(step, Nest):
        return False
    if step.checks:
        return is_frozen(step.roots, [variable.extent for variable in step.outer])
    return all(buffer.frozen for buffer in step.writes)


class _Kernels:
    """Gives equal nests one kernel."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self._by_text: dict[object, str] = {}
        self._names = Names(())

    def action(self, step: Step) -> Action:
        if not isinstance(step, Call):
            return self.launch(step) if isinstance(step, Nest) else step
        name = self._define(step.title, step.parameters, step.body)
        views = [View(buffer, tuple((a,) for a in order)) for buffer, order in step.tensors]
        return Launch(name, views, step.sizes, {}, step.reads, step.writes, step.origins, [])

    def _define(self, title: str, parameters: tuple[str, ...], body: str) -> str:
        if (parameters, body) not in self._by_text:
            name = self._by_text[parameters, body] = self._names.new(f"{title}_{len(self.texts)}")
            self.texts[name] = definition(name, parameters, body)
        return self._by_text[parameters, body]

    def launch(self, nest: Nest, title: str = "") -> Launch:
        arrange_loops(nest)
        reads, writes = list(dict.fromkeys(nest.reads)), list(dict.fromkeys(nest.writes))
        source = write(nest)
        name = self._define(title or _title(nest), source.parameters, source.body)
        messages = [check.message for check in nest.checks]
        return Launch(name, *source[2:], reads, writes, nest.origins, messages)


def _title(nest: Nest) -> str:
    """After the operators that the model called, before they were decomposed."""
    if nest.checks:
        return "check"
    operators = (node.meta.get("original_aten", node.target) for node in nest.origins)
    working = (each for each in operators if not getattr(each, "is_view", True))
    words = (_NOISE.sub("", each.__name__.partition(".")[0].strip("_")) for each in working)
    telling = [word for word in dict.fromkeys(words) if word not in _MOVES]
    telling.sort(key=lambda word: not _PRODUCT.search(word))
    return "_".join(telling[:_NAMED_OPERATORS]) or "copy"
