"""The CPU rows of bench/peers.py: f32 unless named, with outputs made beforehand if a peer can."""

import itertools
import os
import platform
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl
import torch
from torch.nn import functional

import tilec
from contest import Contest, Entrant, Result, Row, Settings

WIDENING_MATMUL = """
@kernel
def matmul(A: T[M, K], B: T[K, N], C: U[M, N]):
    for m, n in parallel(tiles(M), tiles(N)):
        C[m, n] = sum(A[m, k] @ B[k, n] for k in tiles(K))
"""


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = model[1] if model else platform.machine()
    return (
        f"{cpu}, load {os.getloadavg()[0]:.1f}, PyTorch {torch.__version__}, NumPy {np.__version__}"
    )


def causal_bias(queries: int, keys: int) -> Any:
    """What to add to the scores; None where every query sees every key."""
    return torch.full((queries, keys), -torch.inf).triu(keys - queries + 1) if queries > 1 else None


def grouped_attention(q: Any, k: Any, v: Any, bias: Any) -> Any:
    """Two batched products, in which the query heads of one key head are rows of one matrix."""
    batch, heads, queries, width = q.shape
    scores = (q * width**-0.5).view(batch, k.shape[1], -1, width) @ k.mT
    if bias is not None:
        scores.view(batch, heads, queries, -1).add_(bias)
    return (scores.softmax(-1) @ v).view(batch, heads, queries, -1)


def attention_tensors(b: int, hq: int, hkv: int, lq: int, lk: int, d: int, dv: int) -> list[Any]:
    shapes = [(b, hq, lq, d), (b, hkv, lk, d), (b, hkv, lk, dv), (b, hq, lq, dv)]
    return [torch.randn(shape) for shape in shapes]


def attention(settings: Settings, *shape: int) -> Contest:
    q, k, v, out = attention_tensors(*shape)
    (batch, _, queries, width), (_, key_heads, keys, _) = q.shape, k.shape
    bias = causal_bias(queries, keys)
    fused = functional.scaled_dot_product_attention
    mask = {"is_causal": True} if queries == keys else {"attn_mask": bias}
    rows = q.view(batch, key_heads, -1, width)
    row_bias = None if bias is None else bias.repeat(rows.shape[2] // queries, 1)
    peers = {
        "torch matmul, softmax, matmul": partial(grouped_attention, q, k, v, bias),
        "torch fused": partial(fused, q, k, v, enable_gqa=True, **mask),
        "torch fused, heads as rows": partial(fused, rows, k, v, row_bias),
    }
    expected = grouped_attention(q.double(), k.double(), v.double(), bias)
    return Contest(partial(settings.kernel("attention"), q, k, v, out), peers, expected)


def attention_blocks(settings: Settings, *shape: int) -> Contest:
    q, k, v, out = attention_tensors(*shape)
    kernel, rows = settings.kernel("attention", "attention_blocks"), min(q.shape[2], 4)
    peers = {
        f"tilec mma-cap {cap}, mma-group {group}": partial(
            kernel.options(mma_cap=cap, mma_group=group), q, k, v, out, BM=rows
        )
        for cap, group in itertools.product((0, 8, 32), (1, 2, 4, 8))
    }
    bias = causal_bias(q.shape[2], k.shape[2])
    expected = grouped_attention(q.double(), k.double(), v.double(), bias)
    return Contest(partial(kernel, q, k, v, out, BM=rows), peers, expected)


def matmul(settings: Settings, m: int, n: int, k: int) -> Contest:
    a, b, c = torch.randn(m, k), torch.randn(k, n), torch.empty(m, n)
    threadpoolctl.threadpool_limits(torch.get_num_threads(), "blas")
    peers = {
        "torch.mm": partial(torch.mm, a, b, out=c),
        "numpy.matmul": partial(np.matmul, a.numpy(), b.numpy(), c.numpy()),
    }
    return Contest(partial(settings.kernel("matmul"), a, b, c), peers, a.double() @ b.double())


def scaling(settings: Settings, m: int, n: int, k: int) -> Contest:
    a, b, c = torch.randn(m, k), torch.randn(k, n), torch.empty(m, n)
    kernel = settings.kernel("matmul")
    peers = {"tilec on 1 thread": partial(kernel.options(threads=1), a, b, c)}
    return Contest(partial(kernel, a, b, c), peers, a.double() @ b.double())


def int8_matmul(settings: Settings, m: int, n: int, k: int) -> Contest:
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(m, k), (k, n)])
    rows, columns, y = torch.rand(m), torch.rand(n), torch.empty(m, n)
    ours = partial(settings.kernel("quantised", "int8_matmul"), a, b, rows, columns, y)
    left, right = a * rows[:, None], b * columns
    peers = {"tilec f32 matmul": partial(settings.kernel("matmul"), left, right, y)}
    return Contest(ours, peers, left.double() @ right.double())


def narrow_matmul(settings: Settings, m: int, n: int, k: int, dtype: Any, turned: bool) -> Contest:
    """In bf16 or i8. With `turned`, the right factor lies as torch.nn.Linear keeps it."""
    whole = dtype == torch.int8
    a, b = (
        torch.randint(-128, 128, shape, dtype=dtype) if whole else torch.randn(shape, dtype=dtype)
        for shape in [(m, k), (n, k) if turned else (k, n)]
    )
    b = b.T if turned else b
    c = torch.empty(m, n, dtype=torch.int32 if whole else dtype)
    kernel = tilec.loads(WIDENING_MATMUL).matmul.options(**settings.options)
    name, peer = ("torch._int_mm", torch._int_mm) if whole else ("torch.mm", torch.mm)
    peers = {name: partial(peer, a, b, out=c)}
    return Contest(partial(kernel, a, b, c), peers, a.double() @ b.double(), 0 if whole else 1e-2)


def add(settings: Settings, m: int, n: int) -> Contest:
    a, b, c = torch.randn(3, m, n)
    kernel = settings.kernel("add")
    peers = {"torch.add": lambda: torch.add(a, b, out=c)}
    return Contest(lambda: kernel(a, b, c), peers, a.double() + b.double())


def softmax(settings: Settings, m: int, n: int) -> Contest:
    x, y = torch.randn(2, m, n)
    peers = {
        "torch.softmax": partial(torch.softmax, x, -1),
        "torch.softmax, out": partial(torch.softmax, x, -1, out=y),
    }
    return Contest(partial(settings.kernel("softmax"), x, y), peers, x.double().softmax(-1))


def rms_norm(settings: Settings, m: int, n: int) -> Contest:
    (x, y), gain = torch.randn(2, m, n), torch.randn(n)

    def in_place() -> Any:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(n)
        return torch.mul(x, scale.add_(1e-5).rsqrt_(), out=y).mul_(gain)

    peers: dict[str, Entrant] = {
        "torch rms_norm": partial(functional.rms_norm, x, (n,), gain, 1e-5),
        "torch norm, multiply, multiply": in_place,
    }
    expected = functional.rms_norm(x.double(), (n,), gain.double(), 1e-5)
    return Contest(partial(settings.kernel("norms", "rms_norm"), x, gain, y), peers, expected)


def layer_norm(settings: Settings, m: int, n: int) -> Contest:
    (x, y), (gain, bias) = torch.randn(2, m, n), torch.randn(2, n)
    ours = partial(settings.kernel("norms", "layer_norm"), x, gain, bias, y)
    peers = {"torch layer_norm": partial(functional.layer_norm, x, (n,), gain, bias)}
    return Contest(
        ours, peers, functional.layer_norm(x.double(), (n,), gain.double(), bias.double())
    )


def linear_gelu(settings: Settings, m: int, n: int, k: int) -> Contest:
    x, w, bias, y = torch.randn(m, k), torch.randn(n, k) / k**0.5, torch.randn(n), torch.empty(m, n)
    peers = {
        "torch linear, gelu": lambda: functional.gelu(functional.linear(x, w, bias)),
        "torch addmm, gelu in place": lambda: torch.ops.aten.gelu_(
            torch.addmm(bias, x, w.T, out=y)
        ),
    }
    expected = functional.gelu(functional.linear(x.double(), w.double(), bias.double()))
    return Contest(
        partial(settings.kernel("linear", "linear_gelu"), x, w, bias, y), peers, expected
    )


def conv2d(settings: Settings, b: int, h: int, w: int, c: int, f: int) -> Contest:
    """3 x 3 with a border of 1. Each peer gets the layout that it prefers, made beforehand."""
    x, taps, y = torch.randn(b, h, w, c), torch.randn(3, 3, c, f), torch.empty(b, h, w, f)
    image, weight = x.permute(0, 3, 1, 2), taps.permute(3, 2, 0, 1)

    def convolve(image: Any, weight: Any) -> Any:
        return functional.conv2d(image, weight, padding=1).permute(0, 2, 3, 1)

    last = weight.contiguous(memory_format=torch.channels_last)
    peers = {
        "torch conv2d, channels last": partial(convolve, image, last),
        "torch conv2d, channels first": partial(convolve, image.contiguous(), weight.contiguous()),
    }
    ours = partial(settings.kernel("conv", "conv2d"), x, taps, y, pad=1)
    return Contest(ours, peers, convolve(image.double(), weight.double()))


FIRST_CALL = """
import time, torch, contest, cpu_rows
torch.set_num_threads(1)
q, k, v, out = cpu_rows.attention_tensors(*{shape})
bias = cpu_rows.causal_bias(q.shape[2], k.shape[2])
start = time.perf_counter()
{call}
print(time.perf_counter() - start)
"""


def first_call(shape: tuple[int, ...], call: str) -> float:
    """In microseconds, in a new process with empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        environment |= dict.fromkeys(("TILEC_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
        command = [sys.executable, "-c", FIRST_CALL.format(shape=shape, call=call)]
        return float(subprocess.check_output(command, env=environment)) * 1e6


def cold_compile(settings: Settings, *shape: int) -> Result:
    ours = first_call(shape, f"contest.{settings!r}.kernel('attention')(q, k, v, out)")
    theirs = first_call(shape, "torch.compile(cpu_rows.grouped_attention)(q, k, v, bias)")
    return Result("torch.compile", ours, theirs, ours / theirs, (ours / theirs, ours / theirs))


# B, Hq, Hkv, Lq, Lk, D, Dv
ATTENTION_SHAPES = {
    "decode": (1, 8, 2, 1, 2053, 80, 96),
    "MHA": (1, 8, 8, 1, 2048, 64, 64),
    "prefill": (1, 4, 2, 32, 65, 32, 32),
    "tail": (1, 6, 2, 1, 2053, 80, 96),
}
CAUSAL = (1, 8, 8, 1024, 1024, 64, 64)

# Products are M x N x K.
ROWS = [
    *(Row(f"attention {name}", attention, shape, 0.75) for name, shape in ATTENTION_SHAPES.items()),
    Row("attention causal", attention, CAUSAL, 0.75),
    Row("attention causal", attention, CAUSAL, 0.75, threads=2),
    Row("matmul", matmul, (64, 64, 64), 0.85),
    Row("matmul", matmul, (256, 256, 256), 1.0),
    Row("matmul", matmul, (1024, 1024, 1024), 1.0),
    Row("matmul", matmul, (1000, 1023, 517), 1.0),
    Row("matmul", matmul, (1, 4096, 4096), 1.0),
    Row("matmul", matmul, (2048, 2048, 2048), 1.0, threads=2),
    Row("scaling", scaling, (1024, 1024, 1024), 1 / 1.7, threads=2),
    Row("add launch", add, (1, 127), 1.5),
    Row("add", add, (128, 1024), 1.0),
    Row("softmax", softmax, (128, 1024), 0.6),
    Row("rms_norm", rms_norm, (128, 1024), 0.5),
    Row("layer_norm", layer_norm, (128, 1024), 0.8),
    Row("linear_gelu", linear_gelu, (512, 3072, 768), 1.0),
    Row("conv2d", conv2d, (1, 56, 56, 64, 64), 1.25),
    *(
        Row(
            f"{name}_{layout}",
            partial(narrow_matmul, dtype=dtype, turned=layout == "nt"),
            (512, 2048, 2048),
            1 / 0.9,
        )
        for name, dtype in [("bf16", torch.bfloat16), ("i8", torch.int8)]
        for layout in ("nn", "nt")
        if "amx_bf16" in Path("/proc/cpuinfo").read_text()  # elsewhere a peer's call takes seconds
    ),
    Row("int8", int8_matmul, (1024, 1024, 1024), 0.7),
    *(
        Row(f"blocks {name}", attention_blocks, shape, 1.05)
        for name, shape in ATTENTION_SHAPES.items()
    ),
    Row("compile", cold_compile, ATTENTION_SHAPES["decode"], 0.05),
]
