"""Random weights for each kernel of checkpoints.tile, and the matrices that they stand for."""

from collections.abc import Callable
from typing import Any

import torch

FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]

Made = tuple[list[Any], Any]  # the kernel's tensors between X and Y, and W[n, k] in f32


def noise(*shape: int, dtype: Any = torch.uint8) -> Any:
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize)).byte().view(dtype)


def scales(*shape: int, dtype: Any = torch.float32) -> Any:
    return (torch.rand(shape) + 0.5).to(dtype)


def fields(words: Any, bits: int, order: list[int] | None = None) -> Any:
    """The codes along the last axis, lowest bits first."""
    places = torch.tensor(order or range(8 * words.itemsize // bits), dtype=torch.int32)
    return (words[..., None].int() >> bits * places & 2**bits - 1).flatten(-2)


def spread(factors: Any, each: int) -> Any:
    return factors.float().repeat_interleave(each, -1)


def awq(n: int, k: int, t: Any) -> Made:
    q, zero = (noise(rows, n // 8, dtype=torch.int32) for rows in (k, k // 128))
    scale = scales(k // 128, n, dtype=t)
    codes = fields(q, 4, AWQ_ORDER).T - spread(fields(zero, 4, AWQ_ORDER).T, 128)
    return [q, zero, scale], codes * spread(scale.T, 128)


def gptq(n: int, k: int, t: Any) -> Made:
    q, zero = noise(k // 8, n, dtype=torch.int32), noise(k // 128, n // 8, dtype=torch.int32)
    scale = scales(k // 128, n, dtype=t)
    codes = fields(q.T, 4) - spread(fields(zero, 4).T + 1, 128)
    return [q, zero, scale], codes * spread(scale.T, 128)


def gptq_ordered(n: int, k: int, t: Any) -> Made:
    q, scale = noise(k // 8, n, dtype=torch.int32), scales(k // 128, n, dtype=t)
    group = torch.randperm(k) // 128
    return [q, group.int(), scale], (fields(q.T, 4) - 8) * scale[group].T.float()


def nf4(n: int, k: int, t: Any) -> Made:
    q, largest, levels = noise(n * k // 2), scales(n * k // 64), torch.randn(16)
    return [q, largest, levels], (levels[fields(q, 4, [1, 0])] * spread(largest, 64)).view(n, k)


def nvfp4(n: int, k: int, t: Any) -> Made:
    q, scale, whole = noise(n, k // 2), scales(n, k // 16, dtype=torch.float8_e4m3fn), scales(1)
    return [q, scale, whole], torch.tensor(FP4)[fields(q, 4)] * spread(scale, 16) * whole


def mxfp4(n: int, k: int, t: Any) -> Made:
    q, exponent = noise(n, k // 32, 16), noise(n, k // 32) % 4 + 124
    levels = torch.tensor(FP4)[fields(q, 4).flatten(1)]
    return [q, exponent], levels * spread(2 ** (exponent - 127.0), 32)


def mlx(n: int, k: int, t: Any) -> Made:
    q, scale = noise(n, k // 8, dtype=torch.int32), scales(n, k // 64, dtype=t)
    bias = -8 * scales(n, k // 64, dtype=t)
    return [q.view(torch.uint32), scale, bias], fields(q, 4) * spread(scale, 64) + spread(bias, 64)


def three_bits(n: int, k: int, t: Any) -> Made:
    q, scale = noise(n, -(-k // 10), dtype=torch.int32), scales(n, dtype=t)
    return [q, scale], (fields(q, 3)[:, :k] - 4) * scale[:, None].float()


def five_bits(n: int, k: int, t: Any) -> Made:
    q, scale = noise(n, 5 * k // 8), scales(n, k // 64, dtype=t)
    bits = fields(q, 1).byte().view(n, k, 5)
    return [q, scale], (sum(bits[..., i] * 2.0**i for i in range(5)) - 16) * spread(scale, 64)


def six_bits(n: int, k: int, t: Any) -> Made:
    low, high, scale = noise(n, k // 2), noise(n, k // 4), scales(n, dtype=t)
    sizes = [(i % 4 + 4 * (i > 3)) * 2.0 ** (max(i // 4, 1) - 5) for i in range(32)]
    levels = torch.tensor(sizes + [-size for size in sizes])
    return [low, high, scale], levels[fields(low, 4) + 16 * fields(high, 2)] * scale[:, None]


def trits(n: int, k: int, t: Any) -> Made:
    q, scale = noise(n, -(-k // 5)) % 243, scales(1)
    digits = torch.stack([q // 3**i % 3 for i in range(5)], -1).flatten(1)
    return [q, scale], (digits[:, :k] - 1.0) * scale


def bitnet(n: int, k: int, t: Any) -> Made:
    q, scale = noise(n // 4, k), scales(1)
    return [q, scale], (torch.cat([q >> 2 * i & 3 for i in range(4)]) - 1.0) * scale


def signs(n: int, k: int, t: Any) -> Made:
    q, scale = noise(n, k // 8), scales(n, k // 128, dtype=t)
    return [q, scale], (2 * fields(q, 1) - 1) * spread(scale, 128)


def int8(n: int, k: int, t: Any) -> Made:
    q, scale = noise(n, k, dtype=torch.int8), scales(n, dtype=t) / 16
    return [q, scale], q * scale[:, None].float()


def fp8_blocks(n: int, k: int, t: Any) -> Made:
    q, scale = torch.randn(n, k).to(torch.float8_e4m3fn), scales(-(-n // 128), k // 128)
    return [q, scale], q.float() * spread(spread(scale, 128).T, 128).T[:n]


def row_tables(n: int, k: int, t: Any) -> Made:
    q, levels = noise(n, k // 2), torch.randn(n, 16).to(t)
    return [q, levels], levels.float().gather(1, fields(q, 4).long())


def codebook(n: int, k: int, t: Any) -> Made:
    q, book, scale = noise(n, k // 4), torch.randn(256, 4).to(t), scales(n, dtype=t)
    return [q, book, scale], book.float()[q.int()].flatten(1) * scale[:, None]


def row_by_row(n: int, k: int, t: Any) -> Made:
    q, scale = noise(n, k // 2), scales(n, k // 64, dtype=t)
    return [q, scale], (fields(q, 4) - 8) * spread(scale, 64)


MAKERS: dict[str, Callable[[int, int, Any], Made]] = {
    "awq_words": awq,
    "int8_whole": int8,
    **{
        make.__name__: make
        for make in (
            *(awq, gptq, gptq_ordered, nf4, nvfp4, mxfp4, mlx, three_bits, five_bits, six_bits),
            *(trits, bitnet, signs, int8, fp8_blocks, row_tables, codebook, row_by_row),
        )
    },
}
