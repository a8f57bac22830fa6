"""Functions of PyTorch whose tracing would fix a size, and what is traced in their place."""

import functools
from collections.abc import Callable
from typing import Any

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


_SUBSTITUTES: dict[str, Callable[..., Any]] = {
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
