"""Turns one of Dynamo's graphs into ATen operators, in a single pass.

AOTAutograd runs a graph twice, under two layers of wrappers, to learn about gradients, aliases and
symbolic sizes. That is a third of a model's first call, and plain inference has none of them: its
shapes are fixed, and it overwrites only whole tensors of its own. Any other graph is declined.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._ops import HigherOrderOperator
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from tilec.torch._generator import decompositions
from tilec.torch._generator.sizes import SYMBOLIC

aten = torch.ops.aten


def trace(captured: Any, examples: Sequence[Any]) -> Any:
    """A functional graph with the same inputs and outputs, or None if it is declined."""
    placeholders = captured.graph.find_nodes(op="placeholder")
    inputs = [node.meta.get("example_value") for node in placeholders]
    is_plain = all(map(_is_plain_node, captured.graph.nodes))
    if not (inputs and is_plain and all(map(_is_plain_input, examples, inputs))):
        return None
    recorder, state = _Recorder(inputs), torch._C._dynamo.guards.GlobalStateGuard()
    gradients, caches_casts = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
        enable_python_dispatcher(),
        inputs[0].fake_mode,
        recorder,
    ):
        torch.set_autocast_cache_enabled(False)
        try:
            outputs = _Interpreter(captured, recorder).run(*inputs)
        finally:
            torch.set_autocast_cache_enabled(caches_casts)
        keeps_state = state.check()
    recorder.graph.output(recorder.nodes_of(outputs))
    tensors = (y for y in outputs if isinstance(y, torch.Tensor))
    if recorder.declines or not keeps_state or not all(map(recorder.is_fresh, tensors)):
        return None
    recorder.graph.eliminate_dead_code()
    return _LazyGraphModule(recorder.constants, recorder.graph)


def _is_plain_node(node: Node) -> bool:
    if node.op in ("get_attr", "call_module") or isinstance(node.target, HigherOrderOperator):
        return False
    example = node.meta.get("example_value")
    return not any(map(_is_symbolic, example if isinstance(example, list | tuple) else [example]))


def _is_plain_input(real: Any, fake: Any) -> bool:
    """Dynamo's fake is as the graph left it, which may have changed its layout in place."""
    if type(real) not in (torch.Tensor, torch.nn.Parameter) or not _is_plain_fake(fake):
        return False
    if torch._C._are_functorch_transforms_active() or (
        real.requires_grad and torch.is_grad_enabled()
    ):
        return False
    return (real.dtype, real.shape, real.stride()) == (fake.dtype, fake.shape, fake.stride())


def _is_plain_fake(value: Any) -> bool:
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return bool(value._has_symbolic_sizes_strides)
    return isinstance(value, SYMBOLIC)


def _memory(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _functional_twin(writer: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`."""
    if writer.namespace != "aten" or torch.Tag.inplace_view in writer.tags:
        return None
    packet = getattr(aten, writer.overloadpacket.__name__.removesuffix("_"), None)
    twin = getattr(packet, writer._overloadname, None)
    if twin is None or twin._schema.is_mutable:
        return None
    ours, theirs = ([(x.name, x.type) for x in each._schema.arguments] for each in (writer, twin))
    return twin if ours == theirs else None


class _Interpreter(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, captured: Any, recorder: "_Recorder") -> None:
        super().__init__(captured)
        self._recorder = recorder

    def run_node(self, node: Node) -> Any:
        self._recorder.modules = node.meta.get("nn_module_stack", {})
        return getattr(self, node.op)(node.target, *self.fetch_args_kwargs_from_env(node))


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Once it declines, it only lets the graph run to its end, which leaves any contexts that it
    has entered."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.declines = Graph(), False
        self.constants: dict[str, Any] = {}
        self.modules: Any = {}  # those that are being called
        self._original: Any = None  # the operator that is being decomposed
        self._nodes: dict[
            int, dict[int, Node | None]
        ] = {}  # by memory, and then by the tensor's id
        self._inputs = set(map(_memory, inputs))
        for place, tensor in enumerate(inputs):
            node = self.graph.placeholder(f"arg{place}")
            node.meta["desc"] = PlainAOTInput(place)
            self._define(node, tensor)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def nodes_of(self, values: Any) -> Any:
        return map_aggregate(values, lambda x: self._node(x) if isinstance(x, torch.Tensor) else x)

    def is_fresh(self, tensor: Any) -> bool:
        """Whether it has neither a gradient to come nor an input's memory."""
        return not tensor.requires_grad and _memory(tensor) not in self._inputs

    def _node(self, tensor: Any) -> Node | None:
        is_plain = _is_plain_fake(tensor)
        node = self._nodes.get(_memory(tensor), {}).get(id(tensor)) if is_plain else None
        self.declines |= node is None
        return node

    def _define(self, node: Node, value: Any) -> None:
        node.meta |= {"val": value, "nn_module_stack": self.modules}
        if isinstance(value, list | tuple):
            for place, part in enumerate(value):
                self._define(self.graph.call_function(operator.getitem, (node, place)), part)
        elif _is_plain_fake(value):
            self._nodes.setdefault(_memory(value), {})[id(value)] = node
        elif value is not None:
            self.declines = True

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.declines or function is torch.ops.prim.device.default:
            return function(*args, **kwargs)
        outer, self._original = self._original, self._original or function
        try:
            return self._record(function, args, kwargs)
        finally:
            self._original = outer

    def _record(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function._schema.is_mutable:
            return self._overwrite(function, args, kwargs)
        if function is aten.lift_fresh.default:
            return self._constant(args[0])
        with self:
            result = decompositions().get(function, function.decompose)(*args, **kwargs)
        return self._call(function, args, kwargs) if result is NotImplemented else result

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        self.declines |= result is None and function is not aten._assert_async.msg
        self.declines |= torch.Tag.maybe_aliasing_or_mutating in function.tags
        node = self.graph.call_function(function, *self.nodes_of((args, kwargs)))
        node.meta["original_aten"] = self._original
        self._define(node, result)
        return result

    def _constant(self, tensor: Any) -> Any:
        name, result = f"constant{len(self.constants)}", aten.lift_fresh.default(tensor)
        self.constants[name] = tensor
        given = self.graph.get_attr(name)
        given.meta["val"] = result
        self._define(self.graph.call_function(aten.lift_fresh_copy.default, (given,)), result)
        return result

    def _overwrite(self, function: Any, args: Any, kwargs: Any) -> Any:
        """The tensor stands for a new node from here on. Its other views are out of date, and any
        use of one declines."""
        twin = _functional_twin(function)
        self.declines |= not (twin and isinstance(args[0], torch.Tensor) and self._owns(args[0]))
        if not self.declines:
            self._original = twin if self._original is function else self._original
            target, new = args[0], self._record(twin, args, kwargs)
            is_given = any(new is x for x in args)
            if is_given or (new.dtype, new.stride()) != (target.dtype, target.stride()):
                new = self._call(aten.copy.default, (target, new), {})
            self._nodes[_memory(target)] = {id(target): self._node(new)}
        return function(*args, **kwargs)

    def _owns(self, tensor: Any) -> bool:
        """Whether it is all of some memory that the graph has made."""
        if not self._node(tensor) or not self.is_fresh(tensor):
            return False
        is_dense = torch._prims_common.is_non_overlapping_and_dense_or_false(tensor)
        return bool(is_dense and tensor.nbytes == tensor.untyped_storage().nbytes())
