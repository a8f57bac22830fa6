"""Replays a graph's launches as a CUDA graph, for `mode="reduce-overhead"`.

Recording is left to PyTorch's CUDA graph trees, as Inductor leaves it. So all graphs share one pool
of memory, and an output is valid until the next step, whichever back end made it.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._inductor import cudagraph_trees, cudagraph_utils
from torch._inductor.utils import count_tangents, get_first_incompatible_cudagraph_node

from tilec.torch._generator import Launch, Program
from tilec.torch._generator.expression import Buffer
from tilec.torch._generator.steps import Fallback

Run = Callable[[list[Any], Sequence[Any]], list[Any]]


def _devices(graph: Any) -> dict[Any, Any]:
    examples = ((node.meta.get("val"), node) for node in graph.graph.nodes)
    return {x.device: node for x, node in examples if isinstance(x, torch.Tensor)}


def _obstacle(graph: Any, program: Program) -> str:
    if len(_devices(graph)) > 1:
        return "its tensors are on several devices"
    left = {step.node for step in program.steps if isinstance(step, Fallback)}
    unsafe = left and get_first_incompatible_cudagraph_node(graph)
    return f"{unsafe.target} cannot be captured" if unsafe else ""


def _unread(program: Program) -> set[int]:
    """The places of the weights that reach the kernels only by way of folding."""
    read = {held for step in program.steps if not isinstance(step, Launch) for held in step.reads}
    read.update(held for held in program.outputs if isinstance(held, Buffer))
    weights = (x for x in enumerate(program.inputs) if isinstance(x[1], Buffer) and x[1].frozen)
    return {place for place, held in weights if held not in read}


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
        return _Replay(kind, graph, program, run, device, {*static})


def _ending_the_step(run: Run, device: int) -> Run:
    """The trees keep a forward graph's outputs until they hear of its backward graph."""

    def backward(arguments: list[Any], folded: Sequence[Any]) -> list[Any]:
        if manager := cudagraph_trees.get_manager(device, create_if_none_exists=False):
            manager.set_to_running_backward()
        return run(arguments, folded)

    return backward


class _Replay:
    """The trees copy each input to an address of their own, unless it is `static`. They get the
    folded tensors in place of the weights, whose marks they would clear."""

    def __init__(
        self, kind: str, graph: Any, program: Program, run: Run, device: int, static: set[int]
    ) -> None:
        unread, self._count = _unread(program), len(program.inputs)
        self._places = [place for place in range(self._count) if place not in unread]
        self._static = [new for new, place in enumerate(self._places) if place in static]
        self._run = run
        written = {buffer for step in program.steps for buffer in step.writes}
        mutated = (
            new for new, place in enumerate(self._places) if program.inputs[place] in written
        )
        placeholders = cudagraph_utils.get_placeholder_info(graph.graph)
        (output,) = graph.graph.find_nodes(op="output")
        self._description: dict[str, Any] = {
            "device_index": device,
            "is_backward": kind == "backward",
            "is_inference": kind == "inference",
            "stack_traces": [getattr(node, "stack_trace", None) for node in output.args[0]],
            "placeholders": [placeholders[place] for place in self._places],
            "mutated_input_idxs": tuple(mutated),
        }
        self._replay: Callable[[list[Any]], list[Any]] | None = None

    def _launch(self, inputs: list[Any]) -> list[Any]:
        arguments, folded = [None] * self._count, inputs[len(self._places) :]
        for new, place in enumerate(self._places):
            arguments[place] = inputs[new]
        inputs.clear()
        return self._run(arguments, folded)

    def __call__(self, arguments: list[Any], folded: Sequence[Any]) -> list[Any]:
        if torch.cuda.is_current_stream_capturing():  # by the caller
            return self._run(arguments, folded)
        inputs = [*map(arguments.__getitem__, self._places), *folded]
        arguments.clear()
        if not self._replay:
            static = [*self._static, *range(len(self._places), len(inputs))]
            folded_info = cudagraph_utils.PlaceholderInfo("folded", None, [], None)
            self._description["placeholders"] += [folded_info] * len(folded)
            self._replay = cudagraph_trees.cudagraphify_impl(
                self._launch, inputs, static, **self._description
            )
        return list(self._replay(inputs))
