"""The cells of an LSTM and a GRU in plain operators. On CUDA, PyTorch has a fused operator for
each, whose gradient reads a workspace that only it understands."""

from typing import Any

import torch
from torch.nn import functional


def _gates(x: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> list[Any]:
    return [functional.linear(x, w_ih, b_ih), functional.linear(h, w_hh, b_hh)]


def _widened(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def lstm_cell(x: Any, state: Any, *weights: Any) -> tuple[Any, Any]:
    new, old = _gates(x, state[0], *weights)
    admit, forget, candidate, show = (_widened(new) + _widened(old)).chunk(4, 1)
    memory = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return (show.sigmoid() * memory.tanh()).to(new.dtype), memory.to(new.dtype)


def gru_cell(x: Any, state: Any, *weights: Any) -> Any:
    gates = _gates(x, state, *weights)
    new, old = (_widened(each).chunk(3, 1) for each in gates)
    reset, keep = ((new[gate] + old[gate]).sigmoid() for gate in range(2))
    candidate = (new[2] + reset * old[2]).tanh()
    return (candidate + keep * (state - candidate)).to(gates[0].dtype)
