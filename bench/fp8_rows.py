"""The rows of bench/peers.py --gpu that are products of 8-bit floats."""

from functools import partial
from typing import Any

import torch

from contest import Contest, DeviceTimer, Entrant, Row, Settings

TOLERANCE = 2e-2
BLOCK = 128


def scaled(x: Any, scale: Any) -> Any:
    for axis, length in enumerate(scale.shape):
        scale = scale.repeat_interleave(x.shape[axis] // length, axis)
    return x.float() * scale


def product(scales: str, settings: Settings, m: int, n: int, k: int) -> Contest:
    """`scales` is "tensor", "row" or "block"."""
    a, b = (torch.randn(rows, k, device="cuda").to(torch.float8_e4m3fn) for rows in (m, n))
    shapes: dict[str, list[tuple[int, ...]]] = {
        "tensor": [(), ()],
        "row": [(m, 1), (n, 1)],
        "block": [(m, k // BLOCK), (n // BLOCK, k // BLOCK)],
    }
    scale_a, scale_b = (torch.rand(shape, device=a.device) + 0.5 for shape in shapes[scales])
    y, theirs = (torch.empty(m, n, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    own = [scale[:, 0] if scales == "row" else scale for scale in (scale_a, scale_b)]
    ours = partial(settings.kernel("fp8", f"{scales}_scaled"), a, b, *own, y)
    by_columns = scale_a.t().contiguous().t() if scales == "block" else scale_a
    peer = partial(torch._scaled_mm, a, b.t(), by_columns, scale_b.t(), out_dtype=y.dtype)
    peers: dict[str, Entrant] = {"torch._scaled_mm": partial(peer, out=theirs)}
    expected = scaled(a, scale_a) @ scaled(b, scale_b).T
    return Contest(ours, peers, expected, TOLERANCE, DeviceTimer())


LARGE = [(4096, 4096, 4096), (4096, 7168, 16384)]
THIN = [(16, 4096, 14336), (64, 7168, 2048)]

ROWS = [
    Row(f"matmul fp8, {scales} scales", partial(product, scales), shape, goal)
    for shapes, goal in [(LARGE, 1.0), (THIN, None)]
    for scales in ("tensor", "row", "block")
    for shape in shapes
]
