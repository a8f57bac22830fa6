"""Turns a generated program into Python functions that allocate its tensors and launch its
kernels."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tilec._kernel import Kernel, loads
from tilec.torch._generator.expression import Buffer
from tilec.torch._generator.index import Index, Shape, Symbol, Term, index_text
from tilec.torch._generator.loops import View
from tilec.torch._generator.program import Action, Launch, Program
from tilec.torch._generator.steps import Alias, Binding, Fallback, Formula, Opaque, Seed, Trap

Held = Buffer | Opaque


@functools.lru_cache(maxsize=4096)
def load_kernel(text: str, options: tuple[tuple[str, Any], ...]) -> Kernel:
    (kernel,) = vars(loads(text, "<generated>")).values()
    loaded: Kernel = kernel.options(**dict(options))
    return loaded


def _with_strides(tensor: Any, strides: tuple[int, ...]) -> Any:
    """The tensor as it was traced. An operator's real result now and then has other strides."""
    actual = tensor.stride()
    if actual == strides or all(a == b or n < 2 for a, b, n in zip(actual, strides, tensor.shape)):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides)
    once = tuple(slice(1) if stride == 0 else slice(None) for stride in strides)
    copy[once].copy_(tensor[once])
    return copy


def _size(index: Index) -> str:
    return index_text(index, lambda atom: f"({atom.formula})" if isinstance(atom, Symbol) else None)


def _sizes(shape: Shape) -> str:
    return f"({''.join(_size(size) + ', ' for size in shape)})"


class Runner:
    """`fold(arguments)` gives what is made of the weights, and `run(arguments, folded)` the
    outputs. `run` empties its list of arguments, so that each tensor is freed after its last
    use. `fold` also takes a function, which it calls before each launch with the number of a
    *chain*: launches of different chains share nothing that they write."""

    fold: Callable[..., list[Any]]
    run: Callable[[list[Any], Sequence[Any]], list[Any]]

    def __init__(self, program: Program, kernels: Mapping[str, Kernel], exact_inputs: bool) -> None:
        self._globals: dict[str, Any] = {
            "torch": torch,
            "math": math,
            "empty_strided": torch.empty_strided,
            "as_strided": torch.as_strided,
            "with_strides": _with_strides,
            **{f"launch_{name}": kernel._launch for name, kernel in kernels.items()},
            **{f"t_{held.name}": value for held, value in program.constants.items()},
        }
        self._program, self._kernels = program, kernels
        self._lines: list[str] = []
        self._layouts: dict[Held, tuple[Shape, Shape] | None] = {}  # of each variable that is set
        launches = [step for step in program.steps if isinstance(step, Launch)]
        views = (view for launch in launches for view in launch.tensors if view.buffer.frozen)
        self._folded = {view: f"folded{place}" for place, view in enumerate(dict.fromkeys(views))}
        others = (step.reads for step in program.steps if not isinstance(step, Launch))
        self._exposed = {*_held(program.outputs), *(held for reads in others for held in reads)}

        self._chains = _chains(program.folding)

        self._begin("fold(arguments, enter=lambda chain: None)")
        self._steps(program.folding, {view.buffer for view in self._folded}, {})
        self._emit(f"return [{', '.join(map(self._view, self._folded))}]")

        self._begin("run(arguments, folded)")
        self._emit("arguments.clear()")
        self._emit(f"[{', '.join(self._folded.values())}] = folded")
        self._bind(program.bindings)
        for held in () if exact_inputs else program.inputs:
            self._conform(held)
        self._steps(program.steps, _held(program.outputs), self._folded)
        self._emit(f"return {self._argument(program.outputs)}")

        self.text = "\n".join(self._lines)
        exec(compile(self.text, "<tilec graph>", "exec"), self._globals)
        self.fold, self.run = self._globals["fold"], self._globals["run"]

    def timed(self, seconds: dict[str, float]) -> Callable[..., list[Any]]:
        """A `run` that adds each launch's time to its kernel's."""

        def launch(name: str, /, *tensors: Any, **numbers: Any) -> None:
            start = time.perf_counter()
            self._kernels[name]._launch(*tensors, **numbers)
            self._kernels[name].wait()
            seconds[name] += time.perf_counter() - start

        launches = {f"launch_{name}": functools.partial(launch, name) for name in seconds}
        return FunctionType(self.run.__code__, self._globals | launches)

    def _emit(self, line: str) -> None:
        self._lines.append(f"    {line}")

    def _begin(self, signature: str) -> None:
        self._lines.append(f"def {signature}:")
        self._emit(f"[{', '.join(f't_{held.name}' for held in self._program.inputs)}] = arguments")
        self._layouts = dict.fromkeys((*self._program.inputs, *self._program.constants))

    def _bind(self, bindings: Iterable[Binding]) -> None:
        for symbol, source, path in bindings:
            self._emit(f"{symbol.formula} = t_{source.name}{path}")

    def _conform(self, held: Held) -> None:
        if isinstance(held, Buffer) and held.shape:
            self._emit(f"t_{held.name} = with_strides(t_{held.name}, {_sizes(held.strides)})")

    def _object(self, value: Any) -> str:
        name = f"object{len(self._globals)}"
        self._globals[name] = value
        return name

    def _tensor(self, held: Held, view: View | None = None) -> str:
        """The variable's name. A new buffer is allocated, if it can be as the view that is
        wanted."""
        if held not in self._layouts:
            assert isinstance(held, Buffer)
            like = view if view and held not in self._exposed else held
            self._layouts[held] = like.shape, like.strides
            kind = f"dtype={self._object(held.dtype)}, device={self._object(held.device)}"
            layout = f"{_sizes(like.shape)}, {_sizes(like.strides)}"
            self._emit(f"t_{held.name} = empty_strided({layout}, {kind})")
        return f"t_{held.name}"

    def _view(self, view: View) -> str:
        name, buffer = self._tensor(view.buffer, view), view.buffer
        if (self._layouts[buffer] or (buffer.shape, buffer.strides)) == (view.shape, view.strides):
            return name
        return f"as_strided({name}, {_sizes(view.shape)}, {_sizes(view.strides)})"

    def _argument(self, value: Any) -> str:
        if isinstance(value, Held):
            return self._tensor(value)
        if isinstance(value, Term):
            return _size(value)
        if isinstance(value, Formula):
            return value.text
        if isinstance(value, list | tuple):
            parts = "".join(f"{self._argument(part)}, " for part in value)
            return f"[{parts}]" if isinstance(value, list) else f"({parts})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{k!r}: {self._argument(v)}' for k, v in value.items())}}}"
        return self._object(value)

    def _steps(self, steps: Sequence[Action], kept: set[Any], folded: Mapping[View, str]) -> None:
        last_use: dict[Held, Action] = {}
        for step in steps:
            last_use |= dict.fromkeys((*step.reads, *step.writes), step)
        dying: dict[Action, list[Held]] = {}
        for held, step in last_use.items():
            if held not in kept and held not in self._program.constants:
                dying.setdefault(step, []).append(held)
        for step in steps:
            self._step(step, folded)
            if names := [f"t_{held.name}" for held in dying.get(step, ()) if held in self._layouts]:
                self._emit(f"del {', '.join(names)}")

    def _step(self, step: Action, folded: Mapping[View, str]) -> None:
        if isinstance(step, Launch):
            if step in self._chains:
                self._emit(f"enter({self._chains[step]})")
            arguments = [folded.get(view) or self._view(view) for view in step.tensors]
            arguments += [f"{name}={_size(size)}" for name, size in step.sizes.items()]
            arguments += [f"{name}={text}" for name, text in step.scalars.items()]
            self._emit(f"launch_{step.kernel}({', '.join(arguments)})")
            return
        if isinstance(step, Trap):
            self._emit(f"torch._assert_async(t_{step.flag.name}, {step.message!r})")
            return
        (result,) = step.writes
        if isinstance(step, Alias):
            base, view = self._tensor(step.base), step.buffer
            start = f"{base}.storage_offset() + {_size(step.offset)}"
            value = f"as_strided({base}, {_sizes(view.shape)}, {_sizes(view.strides)}, {start})"
        elif isinstance(step, Seed):
            value = f"torch.randint(2**63 - 1, (), device={self._object(step.buffer.device)})"
        else:
            given = f"*{self._argument(step.arguments)}, **{self._argument(step.keywords)}"
            value = f"{self._object(step.function)}({given})"
        self._emit(f"t_{result.name} = {value}")
        self._layouts[result] = None
        if isinstance(step, Fallback):
            self._bind(step.bindings)
            self._conform(result)


def _chains(launches: Sequence[Launch]) -> dict[Launch, int]:
    chains = {launch: place for place, launch in enumerate(launches)}
    writers: dict[Buffer, Launch] = {}
    for launch in launches:
        for buffer in {*launch.reads, *launch.writes} & writers.keys():
            old, new = chains[launch], chains[writers[buffer]]
            chains = {each: new if chain == old else chain for each, chain in chains.items()}
        writers |= dict.fromkeys(launch.writes, launch)
    return chains


def _held(values: Any) -> set[Held]:
    return {value for value in tree_leaves(values) if isinstance(value, Held)}
