"""Lowers a functional graph of ATen operators, node by node, to steps.

Inside the graph a tensor is a lazy `Value`, and a buffer may have any layout. A tensor that PyTorch
gets to see, as an output or as the argument of a fallback, is *exposed*: it has eager's strides,
and shares memory with exactly the tensors that it would in eager. One that is only saved for the
backward graph need not be, and keeps the layout that suits the kernels.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from tilec.torch._generator.attention_operators import draws_salts
from tilec.torch._generator.builder import Builder, Layout, Unsupported, Value, same_strides
from tilec.torch._generator.expression import TYPE_NAMES, Buffer, constant, cost, loads, scalar
from tilec.torch._generator.index import (
    Index,
    Symbol,
    dense_strides,
    hint,
    offset,
    product,
    proves_ordered,
)
from tilec.torch._generator.lowerings import LOWERINGS, lowering_of
from tilec.torch._generator.sizes import SYMBOLIC, Sizes
from tilec.torch._generator.steps import Alias, Binding, Fallback, Opaque

aten = torch.ops.aten
_LONGEST = 64  # the cost at which a lazy value is stored anyway
_FREE_VIEWS = (aten.as_strided.default,)  # views that only memory can give


def _example(node: Node) -> Any:
    return node.meta.get("val")


def _tensors(*nodes: Node) -> list[Any]:
    examples = (_example(node) for node in nodes)
    parts = (x if isinstance(x, list | tuple) else [x] for x in examples)
    return [x for x in itertools.chain.from_iterable(parts) if isinstance(x, torch.Tensor)]


def _obstacle(tensor: Any) -> str:
    """Why no kernel can take this tensor, if none can."""
    if tensor.dtype not in TYPE_NAMES:
        return f"a tensor of {tensor.dtype}"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"a tensor on {tensor.device.type}"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        return "a tensor that is sparse, nested or lazily negated"
    return ""


def _label(name: str) -> str:
    last = name.rstrip("_").rpartition("_")[2]
    return last.capitalize() if last in ("weight", "bias", "mean", "var", "mask", "ids") else ""


class GraphLowering:
    def __init__(
        self,
        module: Any,
        frozen: Collection[Node],
        names: Mapping[Node, str],
        refused: Mapping[Node, str],
        updated: Mapping[Node, Node],
        traps: bool,
        saved_orders: Mapping[str, Sequence[int]],
    ) -> None:
        self.builder, self.sizes = Builder(traps), Sizes()
        self.inputs: list[Buffer | Opaque] = []
        self.constants: dict[Buffer | Opaque, Any] = {}
        self.bindings: list[Binding] = []
        self.outputs: list[Any] = []
        self._module, self._frozen, self._names, self._refused = module, frozen, names, refused
        self._values: dict[Node, Any] = {}
        self._saved_orders = saved_orders
        self.saved: dict[Node, Buffer] = {}
        self._numbers: dict[Node, Value] = {}  # the CPU's scalar tensors, as a GPU gets them
        self._exposed: dict[Node, Buffer | Opaque] = {}
        self._taken: set[Buffer | Opaque] = set()
        nodes = list(module.graph.nodes)
        schemas = (getattr(node.target, "_schema", None) for node in nodes)
        self._mutates = any(schema and schema.is_mutable for schema in schemas)
        self._reads_storage = any("as_strided" in str(node.target) for node in nodes)
        outputs = nodes[-1].args[0]
        self._returned = Counter(self._base(node) for node in outputs if isinstance(node, Node))
        roles = (type(role).__name__ for role in nodes[-1].meta.get("desc", ()))
        saved = (node for node, role in zip(outputs, roles) if role.startswith("SavedForBackwards"))
        self._only_saved = {node for node in saved if self._returned[node] == 1}
        # Where nothing else sees an input's old value, a scatter into it need not copy it.
        self._in_place = {
            new: old
            for old, new in updated.items()
            if [user for user in old.users if not _is_only_overwritten(user)] == [new]
            if new.args[0] is old and self._returned[new] == 1
            if tree_leaves(new.args).count(old) == 1
        }
        for node in nodes:
            self._visit(node)
        pairs = ((self._exposed.get(old), self._exposed.get(new)) for old, new in updated.items())
        self.updates = {
            old: new for old, new in pairs if isinstance(old, Buffer) and isinstance(new, Buffer)
        }
        with torch.inference_mode(False):
            for flag in (trap.flag for trap in self.builder.traps.values()):
                self.constants[flag] = torch.ones((), dtype=flag.dtype, device=flag.device)

    def _visit(self, node: Node) -> None:
        if node.op == "placeholder":
            name = self._names.get(node, node.name)
            self.inputs.append(self._hold(node, name, _example(node), node in self._frozen))
            self.bindings += self.sizes.bind(_example(node), self.inputs[-1])
        elif node.op == "get_attr":
            self._constant(node, operator.attrgetter(node.target)(self._module))
        elif node.op == "output":
            outputs = map_arg(node.args[0], lambda x: self.saved.get(x) or self._expose(x))
            self.outputs = list(outputs)
        elif node.target is operator.getitem and isinstance(self._values[node.args[0]], list):
            self._define(node, self._values[node.args[0]][node.args[1]])
        elif isinstance(_example(node), SYMBOLIC) and self.sizes.are_known(_example(node)):
            self._values[node] = self.sizes.number(_example(node))
        else:
            try:
                self._lower(node)
            except Unsupported as reason:
                self._fall_back(node, str(reason))

    def _hold(self, node: Node, name: str, example: Any, frozen: bool = False) -> Buffer | Opaque:
        """Gives a name to something that PyTorch made."""
        held: Buffer | Opaque
        name = self.builder.name(name)
        if isinstance(example, torch.Tensor) and not _obstacle(example):
            held = Buffer(name, *self._layout(example), example.device, _label(name), frozen)
            held.replaceable = node.meta.get("replaceable", False)
            self._values[node] = Value.stored(held)
        else:
            held = Opaque(name)
            known = isinstance(example, SYMBOLIC)
            self._values[node] = self.sizes.number(example) if known else held
        if (
            isinstance(held, Buffer)
            and node.op == "placeholder"
            and node.name in self._saved_orders
        ):
            held.strides = dense_strides(held.shape, self._saved_orders[node.name])
        else:
            self._exposed[node] = held
        self._taken.add(held)
        return held

    def _constant(self, node: Node, value: Any) -> None:
        held = self._hold(node, node.name, value, frozen=bool(self._frozen))
        self.constants[held] = value
        if isinstance(held, Buffer) and not held.shape:
            with torch.utils._python_dispatch._disable_current_modes():
                self._values[node] = Value((), constant(value.item(), value.dtype))

    def _layout(self, tensor: Any) -> Layout:
        return Layout(
            self.sizes.shape(tensor.shape), self.sizes.shape(tensor.stride()), tensor.dtype
        )

    def _why_not(self, node: Node) -> str:
        """What keeps the node from being lowered, whatever its lowering says."""
        if not lowering_of(node.target) and node.target not in _FREE_VIEWS:
            return "tilec has no lowering for it"
        if self._mutates:
            return "an operator of its graph writes in place"
        results, tensors = _tensors(node), _tensors(node, *node.all_input_nodes)
        for reason in (self._refused.get(node), *map(_obstacle, tensors)):
            if reason:
                return reason
        if any(isinstance(self._values[each], Opaque) for each in node.all_input_nodes):
            return "an argument is a Python object"
        staying = _tensors(node, *(x for x in node.all_input_nodes if not self._travels(x, node)))
        if len({tensor.device for tensor in staying}) > 1:
            return "its tensors are on several devices"
        if not all(map(self.sizes.are_known, tensors)):
            return "a size depends on data"
        if self._reads_storage and not _is_view(node) and not all(map(self._is_dense, results)):
            return "its result has gaps in memory, which as_strided might read"
        if node.target in _FREE_VIEWS and len(node.args) > 3 and node.args[3] is not None:
            return "its offset counts from the start of the storage"
        return ""

    def _travels(self, argument: Node, node: Node) -> bool:
        """Whether it is on the CPU, and yet a GPU's kernel can have it: as a number, or because it
        is computed from indexes alone."""
        value = self._values[argument]
        if not isinstance(value, Value) or not _example(argument).is_cpu:
            return False
        is_on_gpu = any(result.is_cuda for result in _tensors(node))
        return is_on_gpu and not (value.rank and loads(value.element))

    def _argument(self, node: Node, argument: Node) -> Any:
        value = self._values[argument]
        if not self._travels(argument, node) or not loads(value.element):
            return value
        if argument not in self._numbers:
            tensor, name = self._expose(argument), self.builder.name(f"{argument.name}_item")
            result = Opaque(name)
            binding = Binding(Symbol(f"number_{name}", 1, None), result, "")
            step = Fallback(argument, torch.Tensor.item, (tensor,), {}, result, [tensor], "")
            step.bindings = [binding]
            self.builder.steps.append(step)
            self._numbers[argument] = Value((), scalar(binding.symbol.formula, value.dtype))
        return self._numbers[argument]

    def _is_dense(self, tensor: Any) -> bool:
        shape, strides, _ = self._layout(tensor)
        order = sorted(range(len(shape)), key=lambda axis: -hint(strides[axis]))
        pairs = zip(strides, dense_strides(shape, order), shape)
        tight = all(hint(a) == hint(b) or size == 1 for a, b, size in pairs)
        return (tight or 0 in shape) and self.sizes.index(tensor.storage_offset()) == 0

    def _lower(self, node: Node) -> None:
        if reason := self._why_not(node):
            raise Unsupported(reason)
        if node.target in _FREE_VIEWS:
            self._values[node] = self._restrided(node) or Value.stored(self._alias(node))
            return
        builder = self.builder
        arguments, keywords = map_arg((node.args, node.kwargs), lambda x: self._argument(node, x))
        given = [self._values[each] for each in node.all_input_nodes]
        earlier = (
            origin for value in given if isinstance(value, Value) for origin in value.origins
        )
        self._describe(node, [*dict.fromkeys(earlier), node])
        builder.may_overwrite = node in self._in_place
        lowering = lowering_of(node.target)
        assert lowering
        result = lowering(builder, *arguments, **keywords)
        if builder.overwritten:
            self._exposed[node], builder.overwritten = builder.overwritten, None
        self._define(node, result)

    def _restrided(self, node: Node) -> Value | None:
        """An `as_strided` as a lazy value, if it keeps to the elements of a dense tensor."""
        value, example = self._values[node.args[0]], _example(node.args[0])
        old, new = self._layout(example), self._layout(_example(node))
        last = offset([size - 1 for size in new.shape], new.strides)
        if not self._is_dense(example) or not proves_ordered(last + 1, product(old.shape)):
            return None
        before, after = (
            sorted(range(len(each.shape)), key=lambda axis: -hint(each.strides[axis]))
            for each in (old, new)
        )
        ordered: Value = value.permute(before)
        if product(new.shape) == product(old.shape) and self._is_dense(_example(node)):
            ordered = ordered.reshape([new.shape[axis] for axis in after])
            return ordered.permute([after.index(axis) for axis in range(len(after))])
        flat = ordered.reshape([product(old.shape)])
        spread = Value.of(new.shape, lambda at: flat.at(offset(at, new.strides)))
        return replace(spread, origins=value.origins)

    def _describe(self, node: Node, origins: list[Node]) -> None:
        tensors = _tensors(node) or _tensors(*node.all_input_nodes)
        self.builder.node, self.builder.origins = node, origins
        self.builder.device = tensors[0].device if tensors else None
        self.builder.results = [self._layout(tensor) for tensor in _tensors(node)]

    def _define(self, node: Node, result: Any) -> None:
        if isinstance(result, Value):
            origins = self.builder.origins if self.builder.node is node else [*result.origins]
            self._describe(node, origins)
            shape, _, dtype = self.builder.result
            assert result.dtype == dtype and result.rank == len(shape), node.format_node()
            if result.shape != shape:  # the same sizes, by other formulas
                result = Value.of(shape, lambda at, value=result: value.at(*at))  # type: ignore[misc]
            work = cost(result.element)
            result = replace(result, origins=tuple(origins) if work else ())
            if node in self._returned:
                self._values[node] = result
                if not self._save(node, result):
                    self._expose(node)
                return
            if work > _LONGEST:
                result = self.builder.store(result)
            elif len(node.users) > 1:
                result = self.builder.reused(result)
        self._values[node] = list(result) if isinstance(result, tuple) else result

    def _save(self, node: Node, value: Value) -> bool:
        """Stores it in its own layout, if only the backward graph will see it."""
        if node not in self._only_saved or not self._is_dense(_example(node)) or 0 in value.shape:
            return False
        stored = self.builder.store(value, value.memory_order())
        if not stored.buffer or stored.buffer in self._taken:
            return False
        self._values[node], self.saved[node] = stored, stored.buffer
        self._taken.add(stored.buffer)
        return True

    def _fall_back(self, node: Node, reason: str) -> None:
        arguments, keywords = map_arg((node.args, node.kwargs), self._expose)
        reads = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, Buffer | Opaque)]
        is_operator = isinstance(node.target, torch._ops.OperatorBase)
        if not is_operator or not _tensors(node, *node.all_input_nodes) or draws_salts(node):
            reason = ""
        result = self._hold(node, node.name, _example(node))
        step = Fallback(node, node.target, arguments, dict(keywords), result, reads, reason)
        step.bindings = self.sizes.bind(_example(node), result)
        self.builder.steps.append(step)

    def _base(self, node: Node) -> Node:
        """The node whose memory this one shares, as far as views have been lowered."""
        while _is_view(node) and node not in self._exposed:
            node = node.args[0]
        return node

    def _alias(self, node: Node) -> Buffer:
        origin = self._base(node)
        base, example = self._expose(origin), _example(node)
        start: Index = self.sizes.index(example.storage_offset())
        start -= self.sizes.index(_example(origin).storage_offset())
        view = Buffer(self.builder.name(node.name), *self._layout(example), example.device)
        self.builder.steps.append(Alias(view, base, start))
        self._exposed[node] = view
        self._taken.add(view)
        return view

    def _expose(self, node: Node) -> Any:
        value = self._values[node]
        if node in self._exposed or not isinstance(value, Value):
            return self._exposed.get(node, value)
        if _is_view(node):
            return self._alias(node)
        self._describe(node, [node])
        buffer, (shape, strides, dtype) = value.buffer, self.builder.result
        if (
            not buffer
            or buffer.frozen
            or buffer in self._taken
            or not same_strides(buffer, strides)
        ):
            buffer = self.builder.buffer(shape, dtype)
            self.builder.fill(buffer, value)
        buffer.strides = strides
        self._values[node], self._exposed[node] = Value.stored(buffer), buffer
        self._taken.add(buffer)
        return buffer


def _is_only_overwritten(node: Node) -> bool:
    """Whether it is the part of a tensor that an assignment replaces, whose values nothing
    reads."""
    return _is_view(node) and all(
        user.target is aten.copy.default and user.args[1] is not node for user in node.users
    )


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    known = node.target in LOWERINGS or node.target in _FREE_VIEWS
    return known and bool(node.target.is_view)
