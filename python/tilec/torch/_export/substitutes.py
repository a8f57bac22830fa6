"""Functions of PyTorch whose tracing would fix a size, and what is traced in their place."""

import functools
import operator
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.nn import functional

from tilec.torch._export.recurrent import run_layers


def _max_pool1d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    pooled = functional.max_pool1d_with_indices(
        input, kernel_size, stride, padding, dilation, ceil_mode
    )
    return pooled if return_indices else pooled[0]


def _embedding_bag(input: Any, weight: Any, offsets: Any = None, *_: Any, **options: Any) -> Any:
    """Bags of one length, as the rows of a matrix."""
    is_plain = all(options.get(key) is None for key in ("max_norm", "padding_idx"))
    if input.ndim != 2 or offsets is not None or not is_plain:
        return None
    rows, scales = functional.embedding(input, weight), options.get("per_sample_weights")
    rows = rows if scales is None else rows * scales[..., None]
    return {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[options["mode"]](rows, 1)


def _bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Any:
    mixed = functional.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    product = (mixed * input1[..., None, :]).sum(-1)
    return product if bias is None else product + bias


def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> Any:
    if not isinstance(steps, torch.SymInt) or any(map(torch.is_tensor, (start, end))):
        return None
    places = torch.arange(steps, dtype=torch.float64, device=options.get("device"))
    spaced = start + (end - start) * places / torch.sym_max(steps - 1, 1)
    return spaced.to(options.get("dtype") or torch.get_default_dtype())


_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "bilinear": _bilinear,
    "linspace": _linspace,
    "embedding_bag": _embedding_bag,
    "max_pool1d": _max_pool1d,
    **{
        cell: functools.partial(run_layers, cell)
        for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    },
}


class Substitutes(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Under any mode, `nn.TransformerEncoder` computes padded positions too, as when traced."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        substitute = _SUBSTITUTES.get(getattr(function, "__name__", ""))
        result = substitute(*args, **kwargs or {}) if substitute else None
        return function(*args, **kwargs or {}) if result is None else result


def plain_pooling_sizes() -> Any:
    """A context. PyTorch 2.11 would fix whether a pooling's stride divides its input's length."""
    return mock.patch.object(torch._meta_registrations, "div_rtn", operator.floordiv)
