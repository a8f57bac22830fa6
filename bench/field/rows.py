"""Turns a case at one shape into a contest between tilec and its peers."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from layers import LAYERS
from spellings import SPELLINGS

import tilec
from cases import CASES, SHAPE_NAMES, Case
from contest import Contest, DeviceTimer, Entrant, host_timer

# Of an element's magnitude plus the root mean square. PyTorch's f32 sums set the first.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
TABLES = {"field": CASES, "layers": LAYERS, "spellings": SPELLINGS}
SERIAL_NUMBERS = itertools.count(1)


def compile_apart(function: Callable[..., Any]) -> Any:
    """torch.compile keeps a list of variants for each code object, and a call searches it. With a
    code object of its own, each row's variant is the only one."""

    def call(*inputs: Any) -> Any:
        return function(*inputs)

    call.__code__ = call.__code__.replace(co_firstlineno=next(SERIAL_NUMBERS))
    return torch.compile(call, dynamic=False)


@dataclass(frozen=True)
class FieldRow:
    case: Case
    kind: str
    shape: tuple[int, ...]
    gpu: bool

    @property
    def name(self) -> str:
        return self.case.kernel.partition(":")[2]

    @property
    def path(self) -> Path:
        return Path(__file__).parent / f"{self.case.kernel.partition(':')[0]}.tile"

    @property
    def title(self) -> str:
        return f"{self.name} {self.kind} {'x'.join(map(str, self.shape))}"

    @property
    def constants(self) -> dict[str, int]:
        """The sizes with small letters, which the kernel and its meaning take by name."""
        sizes = zip(self.case.sizes.split(), self.shape)
        return {name: size for name, size in sizes if name.islower()}

    @property
    def kernel(self) -> tilec.Kernel:
        kernel: tilec.Kernel = getattr(tilec.load(self.path), self.name)
        return kernel

    @property
    def timer(self) -> Callable[[Entrant, int], float]:
        if not self.gpu:
            return host_timer
        return DeviceTimer()

    def inputs(self) -> list[Any]:
        """f32 on a CPU and bf16 on a GPU, where the case names no type."""
        torch.manual_seed(0)
        device, usual = ("cuda", "bfloat16") if self.gpu else ("cpu", "float32")
        if self.case.make:
            return [tensor.to(device) for tensor in self.case.make(*self.shape)]
        sizes = dict(zip(self.case.sizes.split(), self.shape))
        tensors = []
        for text in self.case.inputs.split():
            axes, _, kind = text.partition(":")
            shape = [sizes.get(axis) or int(axis) for axis in axes.split(",")]
            if kind in sizes:  # indexes below that size
                tensors.append(torch.randint(sizes[kind], shape, device=device))
            elif kind == "uint8":
                tensors.append(torch.randint(256, shape, dtype=torch.uint8, device=device))
            else:
                tensors.append(
                    torch.randn(shape, dtype=getattr(torch, kind or usual), device=device)
                )
        return tensors

    def contest(self, compiled_peers: bool) -> Contest:
        case, inputs = self.case, self.inputs()
        meaning = partial(case.meaning, **self.constants)
        peers: dict[str, Entrant] = {"PyTorch": partial(meaning, *inputs)}
        if compiled_peers and not case.make:  # it cannot compile a sparse product
            peers["torch.compile"] = partial(compile_apart(meaning), *inputs)
        arrays = [] if self.gpu else [tensor.numpy() for tensor in inputs]
        if case.numpy and arrays:
            peers["NumPy"] = partial(case.numpy, *arrays)
        if case.loops and arrays and compiled_peers:
            import numba

            peers["Numba"] = partial(numba.njit(case.loops, fastmath=True), *arrays)
        wide = [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]
        expected = meaning(*wide).double()
        tolerance = TOLERANCES.get(inputs[0].dtype, TOLERANCES[torch.float32])
        ours = partial(self.kernel, *inputs, **self.constants)
        if peers.keys() & {"NumPy", "Numba"}:  # an array takes less time to make than a tensor
            kernel = self.kernel.options(threads=torch.get_num_threads())
            ours = partial(kernel, *arrays, **self.constants)
        return Contest(ours, peers, expected, tolerance, self.timer)


def field_rows(gpu: bool, words: list[str], table: str) -> list[FieldRow]:
    rows = []
    for case in TABLES[table]:
        shapes = case.shapes.split()
        for kind, text in zip(
            ["layer"] * len(shapes) if table == "layers" else SHAPE_NAMES, shapes, strict=True
        ):
            first, *rest = map(int, text.split("x"))
            growth = case.growth if gpu and kind not in ("thin", "tiny") else 1
            rows.append(FieldRow(case, kind, (first * growth, *rest), gpu))
    return [row for row in rows if not words or any(word in row.title for word in words)]
