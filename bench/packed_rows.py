"""The rows of bench/peers.py --gpu that are products with packed weights.

Each entrant has the weights in its own layout, and goes through copies of them, so that the level 2
cache does not serve them. With many rows the peers include a product of weights in bf16.
"""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tilec
from checkpoints import MAKERS
from contest import GRAPH_CALLS, Contest, DeviceTimer, Entrant, Row, Settings
from formats import FORMATS

GROUP, TOLERANCE = 128, 2e-2
MANY_ROWS = 64


def in_turn(call: Callable[[Any], Any], weights: Any) -> Entrant:
    copies = itertools.cycle([weights.clone() for _ in range(GRAPH_CALLS)])
    return lambda: call(next(copies))


class Int4:
    """Random activations and 4-bit weights in bf16, and PyTorch's products of them."""

    def __init__(self, m: int, n: int, k: int) -> None:
        self.x = x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
        self.codes = torch.randint(16, (n, k), dtype=torch.uint8, device=x.device)
        self.scale = torch.randn(k // GROUP, n, dtype=x.dtype, device=x.device)
        weights = (self.codes.T.float() - 8) * self.scale.float().repeat_interleave(GROUP, 0)
        self.expected = x.float() @ weights
        tiled = torch._convert_weight_to_int4pack(self.codes[:, ::2] << 4 | self.codes[:, 1::2], 8)
        both = torch.stack([self.scale, torch.zeros_like(self.scale)], -1)
        packed = in_turn(lambda w: torch._weight_int4pack_mm(x, w, GROUP, both), tiled)
        self.peers = {"torch._weight_int4pack_mm": packed}
        if m >= MANY_ROWS:
            self.peers["torch.mm of bf16"] = in_turn(partial(torch.mm, x), weights.bfloat16())


def int4_matmul(settings: Settings, m: int, n: int, k: int) -> Contest:
    data, kernel = Int4(m, n, k), settings.kernel("quantised", "int4_matmul")
    packed = (data.codes[:, ::2] | data.codes[:, 1::2] << 4).T.contiguous()
    y = data.x.new_empty(m, n)
    ours = in_turn(lambda w: kernel(data.x, w, data.scale, y, GROUP=GROUP), packed)
    return Contest(ours, data.peers, data.expected, TOLERANCE, DeviceTimer())


def q4_0(name: str, settings: Settings, m: int, n: int, k: int) -> Contest:
    """A kernel of formats.tile, on the same weights as GGUF's blocks. Its activations are f32."""
    data, format = Int4(m, n, k), FORMATS["Q4_0"]
    kernel = getattr(tilec.load(Path(__file__).with_name("formats.tile")), name)
    codes = data.codes.view(n, -1, 2, format.weights // 2)
    scales = data.scale.T.repeat_interleave(GROUP // format.weights, 1).half()[..., None]
    blocks = torch.cat([scales.view(torch.uint8), codes[:, :, 0] | codes[:, :, 1] << 4], -1)
    x = data.x.float().view(m, -1, format.weights)
    call = partial(kernel.options(**settings.options), x, Y=x.new_empty(m, n))
    return Contest(in_turn(call, blocks), data.peers, data.expected, 2 * TOLERANCE, DeviceTimer())


def checkpoint(name: str, settings: Settings, m: int, n: int, k: int) -> Contest:
    """A kernel of checkpoints.tile, beside the product of the same weights in bf16."""
    with torch.device("cuda"):
        tensors, weights = MAKERS[name](n, k, torch.bfloat16)
        x, y = torch.randn(m, k).bfloat16(), torch.empty(m, n).bfloat16()
    kernel = getattr(tilec.load(Path(__file__).with_name("checkpoints.tile")), name)
    call = partial(kernel.options(**settings.options), x)
    ours = in_turn(lambda codes: call(codes, *tensors[1:], y), tensors[0])
    peers = {"torch.mm of bf16": in_turn(lambda w: torch.mm(x, w.T), weights.bfloat16())}
    return Contest(ours, peers, x.float() @ weights.T, 2 * TOLERANCE, DeviceTimer())


ROWS = [
    *(Row("matmul int4", int4_matmul, (rows, 14336, 4096), 1.0) for rows in (1, 16)),
    *(Row("matmul int4", int4_matmul, (rows, 14336, 4096), None) for rows in (64, 512, 4096)),
    *(
        Row(f"matmul Q4_0 {name}", partial(q4_0, name), (rows, 14336, 4096), None)
        for name in ("dequantised", "integer")
        for rows in (1, 16, 512)
    ),
    *(
        Row(f"checkpoint {name}", partial(checkpoint, name), (rows, 14336, 4096), None)
        for name in MAKERS
        for rows in (1, 16, 512)
    ),
]
