"""Replays a graph's launches as a CUDA graph, for `mode="reduce-overhead"`.

Recording is left to PyTorch's CUDA graph trees, as Inductor leaves it. So all graphs share one pool
of memory, and an output is valid until the next step, whichever back end made it.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch._inductor import cudagraph_trees, cudagraph_utils
from torch._inductor.utils import count_tangents, get_first_incompatible_cudagraph_node

from tilec.torch._generator import Program
from tilec.torch._generator.steps import Fallback

Run = Callable[[list[Any]], list[Any]]


def _devices(graph: Any) -> dict[Any, Any]:
    examples = ((node.meta.get("val"), node) for node in graph.graph.nodes)
    return {x.device: node for x, node in examples if isinstance(x, torch.Tensor)}


def _obstacle(graph: Any, program: Program) -> str:
    if len(_devices(graph)) > 1:
        return "its tensors are on several devices"
    left = {step.node for step in program.steps if isinstance(step, Fallback)}
    unsafe = left and get_first_incompatible_cudagraph_node(graph)
    return f"{unsafe.target} cannot be captured" if unsafe else ""


class Recorder:
    """Serves the graphs that are made of one of Dynamo's, whose inputs at the `static` places keep
    their addresses."""

    def __init__(self, static: Collection[int]) -> None:
        self._static = static
        self._forward_device: int | None = None  # if the forward graph is recorded

    def replaying(self, kind: str, graph: Any, program: Program, run: Run) -> Run:
        """Gives `run` itself if it cannot be recorded."""
        device = next((each.index for each in _devices(graph) if each.type == "cuda"), None)
        if device is None or (kind == "backward" and self._forward_device is None):
            return run
        if reason := _obstacle(graph, program):
            cudagraph_utils.log_cudagraph_skip_and_bump_counter(f"skipping cudagraphs: {reason}")
            return _ending_the_step(run, device) if kind == "backward" else run
        if kind == "backward":
            static: Collection[int] = range(count_tangents(graph))
        else:
            self._forward_device = device
            renumbered = torch._guards.TracingContext.get().fw_metadata  # by AOTAutograd
            static = renumbered.static_input_indices if renumbered else self._static
        return _replayed(kind, graph, program, run, device, [*static])


def _ending_the_step(run: Run, device: int) -> Run:
    """The trees keep a forward graph's outputs until they hear of its backward graph."""

    def backward(arguments: list[Any]) -> list[Any]:
        if manager := cudagraph_trees.get_manager(device, create_if_none_exists=False):
            manager.set_to_running_backward()
        return run(arguments)

    return backward


def _replayed(
    kind: str, graph: Any, program: Program, run: Run, device: int, static: list[int]
) -> Run:
    """The trees copy each input to an address of their own, unless it is `static`."""
    written = {buffer for step in program.steps for buffer in step.writes}
    (output,) = graph.graph.find_nodes(op="output")
    description: dict[str, Any] = {
        "device_index": device,
        "is_backward": kind == "backward",
        "is_inference": kind == "inference",
        "stack_traces": [getattr(node, "stack_trace", None) for node in output.args[0]],
        "placeholders": cudagraph_utils.get_placeholder_info(graph.graph),
        "mutated_input_idxs": tuple(at for at, x in enumerate(program.inputs) if x in written),
    }
    recorded: Run | None = None

    def replay(arguments: list[Any]) -> list[Any]:
        nonlocal recorded
        if torch.cuda.is_current_stream_capturing():  # by the caller
            return run(arguments)
        recorded = recorded or cudagraph_trees.cudagraphify_impl(
            run, arguments, static, **description
        )
        return list(recorded(arguments))

    return replay
