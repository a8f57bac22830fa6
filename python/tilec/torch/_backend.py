"""The back end of `torch.compile(model, backend="tilec")`.

Dynamo captures a graph, and AOTAutograd makes functional graphs of it for inference or for the two
passes of training. It also replays what the model did to its inputs in place. For plain inference,
`_tracer.py` is quicker. Each graph is given to the generator, and runs as a Python function that
launches the kernels.
"""

import functools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd

from tilec._core import Error
from tilec._kernel import Kernel
from tilec.torch._generator import Launch, Program, decompositions, generate
from tilec.torch._generator.decompositions import redirect
from tilec.torch._generator.expression import Buffer
from tilec.torch._generator.index import hint
from tilec.torch._generator.lowerings.indexing import OUT_OF_RANGE
from tilec.torch._generator.steps import Fallback
from tilec.torch._inputs import Sources, allow_copies, is_static, updated_inputs
from tilec.torch._precompile import load_compilers, precompile
from tilec.torch._report import GraphReport, Left, note_run
from tilec.torch._runner import Runner, load_kernel
from tilec.torch._tracer import trace
from tilec.torch._weights import FoldedWeights, fold_on_gpu

Options = tuple[tuple[str, Any], ...]
_SMALLEST = "@kernel\ndef smallest(Y: f32[1]):\n    for i in parallel(1):\n        Y[i] = 0"


class OutOfRange(IndexError, RuntimeError):
    """Some of PyTorch's operators raise the one for a bad index, and some the other."""


def backend(
    module: Any,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """`options` may have `freeze=False`, `cuda_graphs=True`, and any of a kernel's options. Of
    Inductor's modes, all that counts is whether they use CUDA graphs."""
    chosen = dict(options or {})
    freeze = chosen.pop("freeze", True)
    recorder = None
    if chosen.pop("cuda_graphs", mode in ("reduce-overhead", "max-autotune")):
        from tilec.torch._cuda_graphs import Recorder  # which imports much of Inductor

        recorder = Recorder([place for place, x in enumerate(examples) if is_static(x)])
    kernel_options = tuple(sorted(chosen.items()))
    smallest = load_kernel(_SMALLEST, kernel_options)  # which checks the options
    has_target = chosen.keys() & {"target", "arch"}
    gpus = [x.device for x in examples if isinstance(x, torch.Tensor) and x.is_cuda]
    if gpus and not has_target:
        load_compilers(smallest, gpus[0])

    sources = Sources(module, examples)
    saved_orders: dict[str, list[int]] = {}  # from the forward graph to the backward one

    def compile_graph(kind: str, graph: Any, _: Any = None) -> CompiledGraph:
        names = sources.names(graph) if kind != "backward" else {}
        updated = updated_inputs(graph) if kind == "inference" else {}
        weights = sources.weights(graph) if kind == "inference" and freeze else []
        frozen = {node for node in weights if node not in updated}
        allow_copies(frozen)
        make = functools.partial(
            generate, graph, frozen, names, updated=updated, traps=True, saved_orders=saved_orders
        )
        with torch.utils._python_dispatch._disable_current_modes():
            program, kernels = _accepted_program(make, kernel_options)
            finish_compiling = None if has_target else precompile(program.launches, kernels)
            compiled = CompiledGraph(kind, program, kernels, finish_compiling)
        saved_orders.update(program.saved_orders)
        if recorder:
            compiled.run = recorder.replaying(kind, graph, program, compiled.run)
        return compiled

    redirect(module)
    if traced := trace(module, examples):
        return _unboxed(compile_graph("inference", traced))
    return aot_autograd(
        inference_compiler=functools.partial(compile_graph, "inference"),
        fw_compiler=functools.partial(compile_graph, "forward"),
        bw_compiler=functools.partial(compile_graph, "backward"),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(),
    )(module, examples)


def _unboxed(compiled: "CompiledGraph") -> Callable[..., list[Any]]:
    """Autocast's casts are in the graph already."""

    def run(*arguments: Any) -> list[Any]:
        with torch._C._DisableAutocast():
            return compiled([*arguments])

    return run


def _forget_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


vars(backend)["reset"] = _forget_cuda_graphs  # which torch.compiler.reset() calls


def _accepted_program(
    make: Callable[..., Program], options: Options
) -> tuple[Program, dict[str, Kernel]]:
    """Where the compiler refuses a kernel, as for passing a limit, its nodes are left to
    PyTorch."""
    refused: dict[Any, str] = {}
    while True:
        program = make(refused=refused)
        launches = program.launches
        kernels: dict[str, Kernel] = {}
        for launch in launches:
            if launch.kernel in kernels:
                continue
            try:
                kernel = load_kernel(program.kernels[launch.kernel], options)
                kernel.emit("ir", **{name: max(hint(n), 2) for name, n in launch.sizes.items()})
            except Error as error:
                same = (each for each in launches if each.kernel == launch.kernel)
                nodes = [node for each in same for node in each.origins]
                if all(node in refused for node in nodes):
                    raise
                refused |= dict.fromkeys(nodes, f"its kernel was refused: {error}")
                break
            kernels[launch.kernel] = kernel
        else:
            return program, kernels


def _left(step: Fallback) -> Left:
    modules = list(step.node.meta.get("nn_module_stack", {}).values())
    path = re.sub(r"^L\['\w+'\]\.?", "", modules[-1][0]) if modules else ""
    return Left(str(step.node.target), step.reason, path)


def _watched(program: Program) -> set[Buffer]:
    """What is folded. A weight that is only read in place needs no watching, but then a launch
    clears its mark. So a graph that copies no matrices, as for one token, watches those that
    another may have copied, as for a prompt."""
    folded = {buffer for launch in program.folding for buffer in launch.reads}
    matrices = {x for x in program.inputs if isinstance(x, Buffer) and len(x.shape) == 2}
    copyable = {x for x in matrices if x.replaceable}
    return folded | copyable if folded.isdisjoint(copyable) else folded


def _after_folding(
    run: Callable[..., list[Any]], fold: Callable[[Sequence[Any]], list[Any]]
) -> Callable[[list[Any]], list[Any]]:
    return lambda arguments: run(arguments, fold(arguments))


class CompiledGraph:
    def __init__(
        self,
        kind: str,
        program: Program,
        kernels: Mapping[str, Kernel],
        finish_compiling: Callable[[], None] | None,
    ) -> None:
        self._finish_compiling = finish_compiling
        self._boxed_call = True  # it takes its arguments as a list, which it may empty
        watched = _watched(program)
        for held in program.inputs:
            if isinstance(held, Buffer):
                held.frozen = held in watched
        runner = Runner(program, kernels, exact_inputs=kind != "backward")
        self._runner = runner
        self._folded: Callable[[Sequence[Any]], list[Any]]
        if any(buffer.device.type == "cuda" for buffer in watched):
            self._folded = functools.partial(fold_on_gpu, runner.fold)
        else:
            weights = [place for place, held in enumerate(program.inputs) if held in watched]
            self._folded = FoldedWeights(weights, runner.fold)
        self.run = _after_folding(runner.run, self._folded)
        launches = [step for step in program.steps if isinstance(step, Launch)]
        self._messages = {text for launch in program.launches for text in launch.messages}
        left = [_left(step) for step in program.steps if isinstance(step, Fallback) and step.reason]
        self.report = GraphReport(kind, program.source, [each.kernel for each in launches], left)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if finish := self._finish_compiling:
            finish()
            self._finish_compiling = None
        seconds = note_run(self.report)
        run = self.run
        if seconds is not None:
            run = _after_folding(self._runner.timed(seconds), self._folded)
        try:
            return run(arguments)
        except Error as error:
            message = next((text for text in self._messages if text in str(error)), None)
            if message is None:
                raise
            raise (OutOfRange if message == OUT_OF_RANGE else RuntimeError)(message) from None
