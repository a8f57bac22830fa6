"""Operators that `torch.compile` leaves to PyTorch, which is faster at them. An export has no
PyTorch to fall back on, so it takes them apart."""

from typing import Any

import torch

from tilec.torch._generator import decompositions

aten = torch.ops.aten


def _distances(x: Any, y: Any, p: float, _mode: Any = None) -> Any:
    return torch.linalg.vector_norm(x[..., None, :] - y[..., None, :, :], p, -1)


def _kth_value(x: Any, k: Any, dim: int = -1, keepdim: bool = False) -> tuple[Any, ...]:
    picked = (each.narrow(dim, k - 1, 1) for each in x.sort(dim=dim, stable=True))
    return tuple(each if keepdim else each.squeeze(dim) for each in picked)


def _median_along(x: Any, dim: int, keepdim: bool = False) -> tuple[Any, ...]:
    """The lower of two middle elements, or else the first NaN."""
    values, places = x.sort(dim=dim, stable=True)
    numbers = (x == x).sum(dim, keepdim=True)
    rank = torch.where(numbers < x.shape[dim], numbers, (x.shape[dim] - 1) // 2)
    picked = values.gather(dim, rank), places.gather(dim, rank)
    return tuple(each if keepdim else each.squeeze(dim) for each in picked)


def _is_in(x: Any, among: Any, *, assume_unique: bool = False, invert: bool = False) -> Any:
    return (x[..., None] == among.reshape(-1)).any(-1) ^ invert


def export_decompositions() -> dict[Any, Any]:
    return decompositions(composites=True) | {
        aten._cdist_forward.default: _distances,
        aten.isin.Tensor_Tensor: _is_in,
        aten.kthvalue.default: _kth_value,
        aten.median.dim: _median_along,
        aten.median.default: lambda x: _median_along(x.reshape(-1), 0)[0],
    }
