"""The rows of bench/peers.py --gpu that are products of 8-bit factors."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

import tilec
from contest import Contest, DeviceTimer, Entrant, Row, Settings

TOLERANCE = 2e-2
BLOCK = 128
SPELLINGS = Path(__file__).with_name("scaled.tile")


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


def random_fp8(*shape: int) -> Any:
    return torch.randn(shape, device="cuda").to(torch.float8_e4m3fn)


def against_bf16(
    settings: Settings, name: str, arguments: list[Any], left: Any, right: Any, **constants: int
) -> Contest:
    """The peer multiplies the matrices that the arguments stand for, rounded to bf16 beforehand."""
    y = torch.empty(len(left), len(right), dtype=torch.bfloat16, device="cuda")
    kernel = getattr(tilec.load(SPELLINGS), name).options(**settings.options)
    peer = partial(torch.mm, left.bfloat16(), right.bfloat16().t(), out=torch.empty_like(y))
    ours = partial(kernel, *arguments, y, **constants)
    expected = left.float() @ right.float().T
    return Contest(ours, {"torch.mm": peer}, expected, TOLERANCE, DeviceTimer())


def microscaled(settings: Settings, m: int, n: int, k: int) -> Contest:
    factors = [random_fp8(rows, k) for rows in (m, n)]
    exponents = [torch.randint(124, 130, (rows, k // 32), device="cuda").byte() for rows in (m, n)]
    left, right = (scaled(x, (e - 127.0).exp2()) for x, e in zip(factors, exponents, strict=True))
    return against_bf16(settings, "mxfp8", factors + exponents, left, right)


def in_blocks(block: int, settings: Settings, m: int, n: int, k: int) -> Contest:
    factors = [random_fp8(rows, k) for rows in (m, n)]
    scales = [torch.rand(rows, k // block, device="cuda") + 0.5 for rows in (m, n)]
    left, right = map(scaled, factors, scales)
    return against_bf16(settings, "blocks", factors + scales, left, right, G=block)


def weights_in_blocks(settings: Settings, m: int, n: int, k: int) -> Contest:
    x, weights = torch.randn(m, k, device="cuda").bfloat16(), random_fp8(n, k)
    scale = torch.rand(n, k // BLOCK, device="cuda") + 0.5
    return against_bf16(settings, "weight_blocks", [x, weights, scale], x, scaled(weights, scale))


def with_zero_point(settings: Settings, m: int, n: int, k: int) -> Contest:
    a = torch.randint(0, 256, (m, k), device="cuda", dtype=torch.uint8)
    b = torch.randint(-128, 128, (n, k), device="cuda", dtype=torch.int8)
    return against_bf16(settings, "zero_point", [a, b, 120, 1 / 64], a - 120.0, b / 64)


def decoding(settings: Settings, batch: int, heads: int, key_heads: int, keys: int) -> Contest:
    """The peer has the same cache in bf16."""
    q = torch.randn(batch, heads, 1, 128, device="cuda").bfloat16()
    cache = [random_fp8(batch, key_heads, keys, 128) for _ in range(2)]
    kernel = tilec.load(SPELLINGS).byte_cache.options(**settings.options)
    attend = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
    peer = partial(attend, q, *(x.bfloat16() for x in cache))
    expected = attend(q.float(), *(x.float() for x in cache))
    ours = partial(kernel, q, *cache, 1.0, torch.empty_like(q))
    return Contest(ours, {"PyTorch": peer}, expected, TOLERANCE, DeviceTimer())


LARGE = [(4096, 4096, 4096), (4096, 7168, 16384)]
THIN = [(16, 4096, 14336), (64, 7168, 2048)]

ROWS = [
    Row(f"matmul fp8, {scales} scales", partial(product, scales), shape, goal)
    for shapes, goal in [(LARGE, 1.0), (THIN, None)]
    for scales in ("tensor", "row", "block")
    for shape in shapes
]
ROWS += [
    Row("scaled MXFP8 /bf16", microscaled, LARGE[0], None),
    Row("scaled blocks of 128 /bf16", partial(in_blocks, 128), LARGE[0], None),
    Row("scaled blocks of 32 /bf16", partial(in_blocks, 32), LARGE[0], None),
    Row("scaled weights /bf16", weights_in_blocks, LARGE[0], None),
    Row("scaled zero point /bf16", with_zero_point, LARGE[0], None),
    Row("scaled fp8 cache /bf16", decoding, (16, 32, 8, 4096), None),
]
