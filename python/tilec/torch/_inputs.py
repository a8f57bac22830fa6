"""What a graph's inputs are to the user's program: their names, which of them are weights, and
which it writes."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTInput

from tilec.torch._weights import is_worth_folding

_LEAST_COPIED_BYTES, _MOST_COPIED_BYTES = 2**18, 2**31  # of one weight, and of all


class Sources:
    """What in the user's program each placeholder of AOTAutograd's graphs stands for."""

    def __init__(self, captured: Any, examples: Sequence[Any]) -> None:
        names = (node.name for node in captured.graph.find_nodes(op="placeholder"))
        # The backward graph is compiled late, and till then must not keep the examples alive.
        self._inputs = [(name, _is_weight(x)) for name, x in zip(names, examples)]
        attributes = (*captured.named_parameters(), *captured.named_buffers())
        self._attributes = {name: (name, _is_weight(x, attribute=True)) for name, x in attributes}

    def _source(self, node: Any) -> tuple[str, bool]:
        origin = node.meta.get("desc")
        if isinstance(origin, PlainAOTInput):
            return self._inputs[int(origin.idx)]
        return self._attributes.get(getattr(origin, "target", ""), (node.name, False))

    def names(self, graph: Any) -> dict[Any, str]:
        return {node: self._source(node)[0] for node in graph.graph.find_nodes(op="placeholder")}

    def weights(self, graph: Any) -> list[Any]:
        """Those of fixed shape."""
        nodes = (node for node in graph.graph.find_nodes(op="placeholder") if self._source(node)[1])
        layouts = {node: (*node.meta["val"].shape, *node.meta["val"].stride()) for node in nodes}
        return [node for node, sizes in layouts.items() if all(isinstance(n, int) for n in sizes)]


def updated_inputs(graph: Any) -> dict[Any, Any]:
    """The output that AOTAutograd will copy into each input that the model writes in place."""
    inputs = {node.meta.get("desc"): node for node in graph.graph.find_nodes(op="placeholder")}
    (output,) = graph.graph.find_nodes(op="output")
    return {
        inputs[role.mutated_input]: node
        for role, node in zip(output.meta.get("desc", ()), output.args[0])
        if hasattr(role, "mutated_input") and role.mutated_input in inputs
    }


def allow_copies(weights: Collection[Any]) -> None:
    """A CPU reads even a `Linear`'s weight faster from panels, which is worth its memory again
    unless the weight stays in a cache or the model is large."""
    examples = {node: node.meta["val"] for node in weights}
    if sum(x.nbytes for x in examples.values()) <= _MOST_COPIED_BYTES:
        for node, x in examples.items():
            is_large = x.nbytes >= _LEAST_COPIED_BYTES
            node.meta["replaceable"] = is_large and x.is_cpu and x.dtype == torch.float32


def is_static(given: Any) -> bool:
    return isinstance(given, torch.nn.Parameter) or hasattr(given, "_dynamo_static_input_type")


def _is_weight(given: Any, attribute: bool = False) -> bool:
    """Whether it is a module's parameter or buffer, that may be folded."""
    is_own = type(given) in (torch.Tensor, torch.nn.Parameter) and (attribute or is_static(given))
    return is_own and given.layout == torch.strided and is_worth_folding(given)
