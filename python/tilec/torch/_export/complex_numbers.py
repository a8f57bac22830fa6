"""Rewrites a graph's complex tensors as pairs of real ones, since kernels have no complex type.

That serves rotary embeddings and spectrograms. A Fourier transform becomes a product with a table
of cosines and sines, which is as fast as an FFT at the length of a spectrogram's frame.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from tilec.torch._export.refusals import lacking, place_of

aten = torch.ops.aten
_LONGEST_TRANSFORM = 4096
_TRANSFORMS = aten._fft_r2c.default, aten._fft_c2c.default, aten._fft_c2r.default
# Besides the views, these do the same to the real and to the imaginary parts.
_LINEAR_NAMES = """cat clone copy embedding flip gather index index_select mean neg repeat
    select_scatter slice_scatter sum where _unsafe_view"""
_LINEAR = {getattr(aten, name) for name in _LINEAR_NAMES.split()}


@dataclass
class _Pair:
    real: Any
    imag: Any


def _each(function: Callable[..., Any], *operands: Any, **named: Any) -> _Pair:
    """Of the real parts, and of the imaginary ones. A real tensor of floats has zeros for those."""

    def part(x: Any, name: str) -> Any:
        if isinstance(x, _Pair):
            return getattr(x, name)
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        return torch.zeros_like(x) if is_float and name == "imag" else x

    return _Pair(
        *(
            function(*pytree.tree_map(lambda x, name=name: part(x, name), operands), **named)
            for name in ("real", "imag")
        )
    )


def _is_complex(x: Any) -> bool:
    return isinstance(x, _Pair | complex)


def _times(a: Any, b: Any, multiply: Callable[[Any, Any], Any] = torch.mul) -> _Pair:
    if not _is_complex(a):
        return _Pair(multiply(a, b.real), multiply(a, b.imag))
    if not _is_complex(b):
        return _Pair(multiply(a.real, b), multiply(a.imag, b))
    return _Pair(
        multiply(a.real, b.real) - multiply(a.imag, b.imag),
        multiply(a.real, b.imag) + multiply(a.imag, b.real),
    )


def _add(a: Any, b: Any, alpha: Any = 1) -> _Pair:
    a, b = (x if _is_complex(x) else _Pair(x, 0) for x in (a, b))
    return _Pair(*torch.broadcast_tensors(a.real + alpha * b.real, a.imag + alpha * b.imag))


def _polar(length: Any, angle: Any) -> _Pair:
    return _Pair(length * angle.cos(), length * angle.sin())


def _convert(x: Any, *, dtype: Any = None, **_: Any) -> Any:
    if dtype is not None and not dtype.is_complex:
        return x.real.to(dtype) if dtype != torch.bool else (x.real != 0) | (x.imag != 0)
    x = x if _is_complex(x) else _Pair(x, torch.zeros_like(x))
    return _each(lambda part: part.to(dtype.to_real()), x) if dtype else x


_RULES: dict[Any, Callable[..., Any]] = {
    aten.view_as_complex: lambda x: _Pair(x[..., 0], x[..., 1]),
    aten.view_as_real: lambda z: torch.stack([z.real, z.imag], -1),
    aten.complex: lambda x, y: _Pair(*torch.broadcast_tensors(x, y)),
    aten.polar: _polar,
    aten._to_copy: _convert,
    aten._conj: lambda z: _Pair(z.real, -z.imag),
    aten.abs: lambda z: torch.hypot(z.real, z.imag),
    aten.angle: lambda z: torch.atan2(z.imag, z.real),
    aten.exp: lambda z: _polar(z.real.exp(), z.imag),
    aten.add: _add,
    aten.sub: lambda a, b, alpha=1: _add(a, b, -alpha),
    aten.mul: _times,
    aten.mm: lambda a, b: _times(a, b, torch.mm),
    aten.bmm: lambda a, b: _times(a, b, torch.bmm),
    aten.sym_size: lambda z, axis: z.real.shape[axis],
}


def _lengths(node: Any) -> list[Any]:
    """Of the axes that a transform runs along."""
    signal = node if node.target is aten._fft_c2r.default else node.args[0]
    return [signal.meta["val"].shape[axis] for axis in node.args[1]]


def _table(length: int, dtype: Any) -> Any:
    """The real and the imaginary parts of the forward transform's matrix."""
    steps = torch.arange(length)
    angles = (steps[:, None] * steps % length).double() * (-2 * math.pi / length)
    return torch.stack([angles.cos(), angles.sin()]).to(dtype)


def _along(x: Any, axis: int, matrix: _Pair) -> _Pair:
    last = _each(torch.movedim, x, axis, -1) if _is_complex(x) else x.movedim(axis, -1)
    return _each(torch.movedim, _times(last, matrix, torch.matmul), -1, axis)


class _InPairs(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, module: Any, tables: Mapping[Any, Any]) -> None:
        super().__init__(module)
        self.tables, self.extra_traceback = tables, False

    def run_node(self, node: Any) -> Any:
        if node.op == "placeholder" and _has_complex(node):
            return _RULES[aten.view_as_complex](super().run_node(node))
        if node.op == "output" and _has_complex(*node.all_input_nodes):
            raise lacking(["a complex result: return torch.view_as_real of it"])
        if node.op != "call_function" or not _has_complex(node, *node.all_input_nodes):
            return super().run_node(node)
        arguments, keywords = self.fetch_args_kwargs_from_env(node)
        packet = getattr(node.target, "overloadpacket", None)
        with self._set_current_node(node):
            if node.target in _TRANSFORMS:
                return self.transform(node, *arguments)
            if packet in _RULES:
                return _RULES[packet](*arguments, **keywords)
            if packet is aten.div and not keywords and not _is_complex(arguments[1]):
                return _each(lambda part: part / arguments[1], arguments[0])
            is_view = getattr(node.target, "is_view", False) and node.target is not aten.view.dtype
            if (is_view or packet in _LINEAR) and not keywords.get("dtype"):
                pair = _each(node.target, *arguments, **keywords)
                is_list = isinstance(pair.real, list | tuple)
                return [*map(_Pair, pair.real, pair.imag)] if is_list else pair
            if not packet:
                return node.target(*arguments, **keywords)
        raise lacking([f"{node.target}: for complex tensors{place_of(node)}"])

    def transform(self, node: Any, x: Any, axes: Sequence[int], norm: int, option: Any) -> Any:
        """`option` is whether the result is one-sided, the direction, or the last length."""
        lengths, dtype = _lengths(node), node.meta["val"].dtype.to_real()
        to_real = node.target is aten._fft_c2r.default
        is_inverse = to_real or (node.target is aten._fft_c2c.default and not option)
        tables = (self.tables[int(length), dtype] for length in lengths)
        *others, last = (_Pair(each[0], -each[1] if is_inverse else each[1]) for each in tables)
        half = lengths[-1] // 2 + 1
        if to_real:  # each frequency but the ends stands for its mirror image too
            bins = torch.arange(half, device=last.real.device)[:, None]
            last = _times(
                _each(lambda part: part[:half], last), 2 - (2 * bins % lengths[-1] == 0) * 1
            )
            x = _each(torch.narrow, x, axes[-1], 0, half)
        elif node.target is aten._fft_r2c.default and option:
            last = _each(lambda part: part[:, :half], last)
        steps = [*zip(axes, [*others, last])]
        for axis, matrix in steps if to_real else reversed(steps):
            x = _along(x, axis, matrix)
        x = _times(x, math.prod(map(int, lengths)) ** (-norm / 2))
        return x.real if to_real else x


def _has_complex(*nodes: Any) -> bool:
    values = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in values)


def _tables(graph: Any) -> dict[Any, Any]:
    tables = {}
    for node in (node for node in graph.nodes if node.target in _TRANSFORMS):
        for length in _lengths(node):
            if not isinstance(length, int) or length > _LONGEST_TRANSFORM:
                limit = f"its length is free, or above {_LONGEST_TRANSFORM}"
                raise lacking([f"{node.target}: {limit}{place_of(node)}"])
            dtype, device = node.meta["val"].dtype.to_real(), node.meta["val"].device
            tables[length, dtype] = _table(length, dtype).to(device)
    return tables


def in_real_numbers(
    module: Any, names: dict[Any, str], weights: dict[Any, Any], decompositions: Mapping[Any, Any]
) -> tuple[Any, dict[Any, str], dict[Any, Any]]:
    """The graph, with the name of each placeholder and the weights among them. A complex weight
    gets a last axis of 2, and the tables are further weights."""
    if not _has_complex(*module.graph.nodes):
        return module, names, weights
    old, tables = module.graph.find_nodes(op="placeholder"), _tables(module.graph)
    if any(_has_complex(node) for node in old if node not in weights):
        raise lacking(["a complex input: take torch.view_as_real of it"])
    stored = [weights.get(node) for node in old] + [*tables.values()]
    stored = [x if x is None or not x.is_complex() else torch.view_as_real(x) for x in stored]
    mode = torch._guards.detect_fake_mode([node.meta["val"] for node in old])
    examples = [
        old[at].meta["val"] if x is None else mode.from_tensor(x, static_shapes=True)
        for at, x in enumerate(stored)
    ]

    def run(*given: Any) -> Any:
        return _InPairs(module, dict(zip(tables, given[len(old) :]))).run(*given[: len(old)])

    with mode, enable_python_dispatcher(), torch.fx.traceback.preserve_node_meta():
        rewritten = make_fx(run, decompositions)(*examples)
    new = rewritten.graph.find_nodes(op="placeholder")
    titles = [names[node] for node in old] + [f"fourier_{length}" for length, _ in tables]
    return rewritten, dict(zip(new, titles)), {n: x for n, x in zip(new, stored) if x is not None}
