"""The `_foreach` operators, in which optimisers are written, as a plain operator for each tensor.
All that a step does to one parameter can then be one kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten

_SAME_NAME = """abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf exp expm1 floor
    frac lerp log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt
    sub tan tanh trunc"""
_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "zero": torch.zeros_like,
    "copy": aten.copy.default,
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
}
# Each takes its list of numbers as a tensor.
_LEFT = aten._foreach_addcmul.Tensor, aten._foreach_addcdiv.Tensor


def _for_each(plain: Callable[..., Any], *arguments: Any, **keywords: Any) -> list[Any]:
    count = next(len(each) for each in arguments if isinstance(each, list | tuple))
    lists = (each if isinstance(each, list | tuple) else [each] * count for each in arguments)
    return [plain(*operands, **keywords) for operands in zip(*lists, strict=True)]


def foreach_decompositions() -> dict[Any, Any]:
    table = {}
    for name, plain in _PLAIN.items():
        packet = getattr(aten, f"_foreach_{name}")
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            if not operator._schema.is_mutable and operator not in _LEFT:
                table[operator] = functools.partial(_for_each, plain)
    return table
