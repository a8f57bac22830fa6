"""The Triton peers of bench/peers.py: each is the usual way to write its job, and is autotuned."""

from typing import Any

import triton
import triton.language as tl


def tuned(configs: list[Any], *key: str) -> Any:
    def measure(call: Any, quantiles: Any) -> Any:
        return triton.testing.do_bench(call, warmup=3, rep=15, quantiles=quantiles)

    return triton.autotune(configs, key=list(key), do_bench=measure)


ROW_CONFIGS = [triton.Config({}, num_warps=warps) for warps in (4, 8, 16)]


@tuned([triton.Config({"BLOCK": block}) for block in (512, 1024, 2048)], "count")
@triton.jit
def add_kernel(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(c + at, tl.load(a + at, inside) + tl.load(b + at, inside), inside)


def add(a: Any, b: Any, c: Any) -> Any:
    count = c.numel()
    add_kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](a, b, c, count)
    return c


def add_untuned(a: Any, b: Any, c: Any) -> Any:
    """Without the autotuner's look-up, which is most of a small launch."""
    count = c.numel()
    add_kernel.fn[((count + 1023) // 1024,)](a, b, c, count, 1024)
    return c


@tuned(ROW_CONFIGS, "n")
@triton.jit
def softmax_kernel(x: tl.tensor, y: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + column
    row = tl.load(x + at, column < n, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(y + at, weights / tl.sum(weights), column < n)


def softmax(x: Any, y: Any) -> Any:
    rows, n = x.shape
    softmax_kernel[(rows,)](x, y, n, triton.next_power_of_2(n))
    return y


@tuned(ROW_CONFIGS, "n", "CENTRED")
@triton.jit
def norm_kernel(
    x: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    n: tl.tensor,
    CENTRED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + column, column < n
    row = tl.load(x + at, inside, other=0.0)
    if CENTRED:
        row = tl.where(inside, row - tl.sum(row) / n, 0.0)
    row = row * tl.rsqrt(tl.sum(row * row) / n + 1e-5) * tl.load(gain + column, inside)
    if CENTRED:
        row += tl.load(bias + column, inside)
    tl.store(y + at, row, inside)


def norm(x: Any, gain: Any, bias: Any, y: Any) -> Any:
    """Layer norm, or with no bias RMS norm."""
    rows, n = x.shape
    norm_kernel[(rows,)](x, gain, bias, y, n, bias is not None, triton.next_power_of_2(n))
    return y


@tuned(
    [
        triton.Config({"BM": m, "BN": n, "BK": k}, num_warps=warps, num_stages=stages)
        for m, n, k, warps, stages in [
            (128, 256, 64, 8, 3),
            (128, 256, 64, 8, 4),
            (256, 128, 64, 8, 4),
            (128, 128, 64, 4, 4),
            (64, 128, 64, 4, 4),
        ]
    ],
    *("M", "N", "K"),
)
@triton.jit
def matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    # Programs go down bands of eight tile rows, so that neighbours share operands in the cache.
    down, across = tl.cdiv(M, BM), tl.cdiv(N, BN)
    program = tl.program_id(0)
    i, j = tl.swizzle2d(program // across, program % across, down, across, 8)
    m, n, k = i * BM + tl.arange(0, BM), j * BN + tl.arange(0, BN), tl.arange(0, BK)
    left = a + (m % M)[:, None] * K + k[None, :]
    right = b + k[:, None] * N + (n % N)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        inside = k < K - start
        total = tl.dot(
            tl.load(left, inside[None, :], other=0.0),
            tl.load(right, inside[:, None], other=0.0),
            total,
        )
        left += BK
        right += BK * N
    stored = (m < M)[:, None] & (n < N)[None, :]
    tl.store(c + m[:, None] * N + n[None, :], total.to(c.dtype.element_ty), stored)


def matmul(a: Any, b: Any, c: Any) -> Any:
    (m, k), n = a.shape, b.shape[1]

    def grid(meta: Any) -> tuple[int]:
        return (triton.cdiv(m, meta["BM"]) * triton.cdiv(n, meta["BN"]),)

    matmul_kernel[grid](a, b, c, m, n, k)
    return c


def matmul_untuned(a: Any, b: Any, c: Any) -> Any:
    """One configuration, so that a first call compiles once."""
    (m, k), n = a.shape, b.shape[1]
    grid = (triton.cdiv(m, 128) * triton.cdiv(n, 256),)
    matmul_kernel.fn[grid](a, b, c, m, n, k, 128, 256, 64, num_warps=8, num_stages=3)
    return c


@triton.jit
def absorb_keys(
    state: tl.tuple,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    D: tl.constexpr,
    BN: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top, total, acc = state
    scale: tl.constexpr = D**-0.5 * 1.4426950408889634
    for first in range(start, stop, BN):
        n = first + tl.arange(0, BN)
        at = n[:, None] * D + tl.arange(0, D)[None, :]
        scores = tl.dot(q, tl.trans(tl.load(keys + at)))
        if MASKED:
            scores = tl.where(n[None, :] <= rows[:, None], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(q.dtype), tl.load(values + at), acc * decay[:, None])
        top = new_top
    return top, total, acc


@tuned(
    [
        triton.Config({"BM": m, "BN": n}, num_warps=warps, num_stages=stages)
        for m, n, warps, stages in [(128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 3)]
    ],
    *("L", "D"),
)
@triton.jit
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    o: tl.tensor,
    L: tl.tensor,
    D: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * BM  # the longest rows first
    head = tl.program_id(1).to(tl.int64) * L * D
    rows = first + tl.arange(0, BM)
    at = head + rows[:, None] * D + tl.arange(0, D)[None, :]
    queries = tl.load(q + at)
    state = (
        tl.full((BM,), -1e30, tl.float32),
        tl.zeros((BM,), tl.float32),
        tl.zeros((BM, D), tl.float32),
    )
    state = absorb_keys(state, queries, k + head, v + head, rows, 0, first, D, BN, False)
    state = absorb_keys(state, queries, k + head, v + head, rows, first, first + BM, D, BN, True)
    _, total, acc = state
    tl.store(o + at, (acc / total[:, None]).to(queries.dtype))


def causal_attention(q: Any, k: Any, v: Any, o: Any) -> Any:
    """For four tensors of one shape, whose length is a multiple of 128."""
    batch, heads, length, width = q.shape
    attention_kernel[lambda meta: (length // meta["BM"], batch * heads)](q, k, v, o, length, width)
    return o
