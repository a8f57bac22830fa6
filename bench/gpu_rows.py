"""The GPU rows of bench/peers.py. Outputs are made beforehand wherever a peer allows it.

Dispatch time is the host's clock round a run of calls and the wait for the last. Device time is
that of a CUDA graph of calls, by events, so it leaves out the host's part of each launch.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from torch.nn import functional

import attention_backward_rows
import attention_form_rows
import attention_rows
import convolution_rows
import fp8_rows
import packed_rows
import product_rows
import triton_kernels
from contest import EXAMPLES, Contest, DeviceTimer, Entrant, Result, Row, Settings, WrongResult

BF16_TOLERANCE, TF32_TOLERANCE = 2e-2, 4e-3


def describe_machine() -> str:
    versions = f"PyTorch {torch.__version__}, Triton {triton.__version__}"
    return f"{torch.cuda.get_device_name()}, {versions}"


def dispatch_timer(entrant: Entrant, calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        entrant()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def device_contest(ours: Entrant, peers: dict[str, Entrant], expected: Any, like: Any) -> Contest:
    tolerance = BF16_TOLERANCE if like.dtype == torch.bfloat16 else Contest.tolerance
    return Contest(ours, peers, expected, tolerance, DeviceTimer())


def against(library: str, make: Any) -> Any:
    """The same row, with only the peers whose names start with `library`."""

    def narrowed(settings: Settings, *shape: int) -> Contest:
        contest: Contest = make(settings, *shape)
        contest.peers = {n: peer for n, peer in contest.peers.items() if n.startswith(library)}
        return contest

    return narrowed


def random(*shape: int, dtype: Any = torch.float32) -> Any:
    return torch.randn(shape, dtype=dtype, device="cuda")


def add(settings: Settings, m: int, n: int) -> Contest:
    a, b, ours, theirs = (random(m, n) for _ in range(4))
    kernel = settings.kernel("add")
    peers = {
        "torch.add": lambda: torch.add(a, b, out=theirs),
        "triton": lambda: triton_kernels.add(a, b, theirs),
        "triton, untuned": lambda: triton_kernels.add_untuned(a, b, theirs),
    }
    return device_contest(lambda: kernel(a, b, ours), peers, a.double() + b.double(), a)


def add_dispatch(settings: Settings, m: int, n: int) -> Contest:
    contest = add(settings, m, n)
    contest.timer = dispatch_timer
    return contest


def add_reference(settings: Settings, m: int, n: int) -> Contest:
    a, b, ours, theirs = (random(m, n) for _ in range(4))
    kernel = settings.kernel("add")
    reference = partial(kernel.options(element_grid="reference"), a, b, theirs)
    peers = {"tilec element-grid reference": reference}
    expected = a.double() + b.double()
    return Contest(partial(kernel, a, b, ours), peers, expected, timer=dispatch_timer)


def softmax(settings: Settings, m: int, n: int) -> Contest:
    x, ours, theirs = (random(m, n) for _ in range(3))
    peers: dict[str, Entrant] = {
        "torch.softmax": partial(torch.softmax, x, -1, out=theirs),
        "triton": partial(triton_kernels.softmax, x, theirs),
    }
    kernel = settings.kernel("softmax")
    return device_contest(partial(kernel, x, ours), peers, x.double().softmax(-1), x)


def rms_norm(settings: Settings, m: int, n: int) -> Contest:
    (x, ours, theirs), gain = (random(m, n) for _ in range(3)), random(n)
    peers: dict[str, Entrant] = {
        "torch rms_norm": partial(functional.rms_norm, x, (n,), gain, 1e-5),
        "triton": partial(triton_kernels.norm, x, gain, None, theirs),
    }
    expected = functional.rms_norm(x.double(), (n,), gain.double(), 1e-5)
    kernel = settings.kernel("norms", "rms_norm")
    return device_contest(partial(kernel, x, gain, ours), peers, expected, x)


def layer_norm(settings: Settings, m: int, n: int) -> Contest:
    (x, ours, theirs), gain, bias = (random(m, n) for _ in range(3)), random(n), random(n)
    peers: dict[str, Entrant] = {
        "torch layer_norm": partial(functional.layer_norm, x, (n,), gain, bias),
        "triton": partial(triton_kernels.norm, x, gain, bias, theirs),
    }
    expected = functional.layer_norm(x.double(), (n,), gain.double(), bias.double())
    kernel = settings.kernel("norms", "layer_norm")
    return device_contest(partial(kernel, x, gain, bias, ours), peers, expected, x)


def wider(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor.double()


def matmul(dtype: Any, settings: Settings, m: int, n: int, k: int) -> Contest:
    torch.backends.cuda.matmul.allow_tf32 = False
    a, b, ours, theirs = (random(*s, dtype=dtype) for s in [(m, k), (k, n), (m, n), (m, n)])
    peers: dict[str, Entrant] = {"torch.mm": partial(torch.mm, a, b, out=theirs)}
    if dtype == torch.bfloat16:
        peers["triton"] = partial(triton_kernels.matmul, a, b, theirs)
    kernel = settings.kernel("matmul")
    contest = device_contest(partial(kernel, a, b, ours), peers, wider(a) @ wider(b), a)
    if dtype == torch.float64:  # nothing is wider, so the reference is summed in another order
        contest.expected, contest.tolerance = a.flip(1) @ b.flip(0), 1e-12
    return contest


def tf32_matmul(transposed: bool, settings: Settings, m: int, n: int, k: int) -> Contest:
    a, b, ours, theirs = random(m, k), random(k, n), random(m, n), random(m, n)
    b = b.T.contiguous().T if transposed else b

    def peer() -> Any:
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.mm(a, b, out=theirs)
        torch.backends.cuda.matmul.allow_tf32 = False
        return theirs

    kernel = settings.kernel("tf32", "linear_tf32" if transposed else "matmul_tf32")
    entrant = partial(kernel, a, b.T if transposed else b, ours)
    return Contest(entrant, {"torch.mm": peer}, wider(a) @ wider(b), TF32_TOLERANCE, DeviceTimer())


def linear_gelu(settings: Settings, m: int, n: int, k: int) -> Contest:
    x, w, bias, y = (random(*s, dtype=torch.bfloat16) for s in [(m, k), (n, k), (n,), (m, n)])
    w *= k**-0.5

    def composed(x: Any, w: Any, bias: Any) -> Any:
        return functional.gelu(functional.linear(x, w, bias))

    peers: dict[str, Entrant] = {"torch linear, gelu": partial(composed, x, w, bias)}
    ours = partial(settings.kernel("linear", "linear_gelu"), x, w, bias, y)
    return device_contest(ours, peers, composed(wider(x), wider(w), wider(bias)), x)


def composed_attention(q: Any, k: Any, v: Any, bias: Any) -> Any:
    """Two batched products, in which the query heads of one key head are rows of one matrix."""
    batch, heads, queries, width = q.shape
    scores = (q * width**-0.5).view(batch, k.shape[1], -1, width) @ k.mT
    if bias is not None:
        scores.view(batch, heads, queries, -1).add_(bias)
    return (scores.softmax(-1) @ v).view(batch, heads, queries, -1)


def attention_peers(q: Any, k: Any, v: Any, bias: Any) -> dict[str, Entrant]:
    (batch, heads, queries, width), (_, key_heads, keys, _) = q.shape, k.shape
    mask = {"is_causal": True} if queries == keys else {"attn_mask": bias}
    rows = q.view(batch, key_heads, -1, width)
    row_bias = None if bias is None else bias.repeat(heads // key_heads, 1)
    peers: dict[str, Entrant] = {}
    for name, backend in attention_rows.BACKENDS.items():
        fused = partial(attention_rows.fused, backend)
        peers[f"torch {name}"] = partial(fused, q, k, v, enable_gqa=heads != key_heads, **mask)
        if heads != key_heads:
            peers[f"torch {name}, heads as rows"] = partial(fused, rows, k, v, row_bias)
    # In bf16 its rounded scores would miss the tolerance.
    if q.dtype == torch.float32:
        peers["torch matmul, softmax, matmul"] = partial(composed_attention, q, k, v, bias)
    return {name: peer for name, peer in peers.items() if attention_rows.runs(peer)}


def attention(dtype: Any, settings: Settings, *shape: int) -> Contest:
    """Causal. One query goes to attention_split."""
    b, hq, hkv, lq, lk, d, dv = shape
    shapes = [(b, hq, lq, d), (b, hkv, lk, d), (b, hkv, lk, dv), (b, hq, lq, dv), (b, hq, lq, dv)]
    q, k, v, out, theirs = (random(*each, dtype=dtype) for each in shapes)
    bias = None
    if lq > 1:
        bias = torch.full((lq, lk), -torch.inf, dtype=dtype, device="cuda").triu(lk - lq + 1)
    peers = attention_peers(q, k, v, bias)
    if dtype == torch.bfloat16 and q.shape == k.shape == v.shape and lq % 128 == 0:
        peers["triton"] = partial(triton_kernels.causal_attention, q, k, v, theirs)
    if lq == 1:
        ours = partial(
            settings.kernel("attention", "attention_split"), q[:, :, 0], k, v, out[:, :, 0]
        )
    else:
        ours = partial(settings.kernel("attention"), q, k, v, out)
    parts = zip(*(wider(tensor).split(1) for tensor in (q, k, v)))
    expected = torch.cat([composed_attention(x, y, z, bias) for x, y, z in parts])
    contest = device_contest(ours, peers, expected, q)
    if dtype == torch.bfloat16:
        contest.tolerance *= 4  # weights are rounded too, and early rows far exceed the mean square
    return contest


FIRST_CALL = """
import sys, time, torch
m, n, k = map(int, sys.argv[2:])
a, b, c = (torch.randn(s, dtype=torch.bfloat16, device="cuda") for s in [(m, k), (k, n), (m, n)])
torch.cuda.synchronize()
start = time.perf_counter()
if sys.argv[1] == "triton":
    import triton_kernels
    triton_kernels.matmul_untuned(a, b, c)
else:
    import tilec
    tilec.load(sys.argv[1]).matmul(a, b, c)
torch.cuda.synchronize()
print(time.perf_counter() - start)
torch.testing.assert_close(c.float(), a.float() @ b.float(), rtol=2e-2, atol=2e-2 * k**0.5)
"""


def first_call(_: Settings, *shape: int) -> Result:
    """From importing the compiler to the result, in a new process that has empty caches."""

    def microseconds(entrant: str | Path) -> float:
        with tempfile.TemporaryDirectory() as empty:
            caches = dict.fromkeys(("TILEC_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"), empty)
            done = subprocess.run(
                [sys.executable, "-c", FIRST_CALL, entrant, *map(str, shape)],
                env={**os.environ, **caches, "PYTHONPATH": os.pathsep.join(sys.path)},
                capture_output=True,
                text=True,
                check=False,
            )
        if done.returncode:
            raise WrongResult(done.stderr)
        return float(done.stdout) * 1e6

    pairs = [(microseconds(EXAMPLES / "matmul.tile"), microseconds("triton")) for _ in range(2)]
    ours, theirs = (statistics.median(times) for times in zip(*pairs))
    ratios = [a / b for a, b in pairs]
    span = (min(ratios), max(ratios))
    return Result("triton, untuned", ours, theirs, statistics.median(ratios), span)


SMALL_ADDS = [(1, 127), (17, 257), (128, 1024), (4096, 256)]
ROW_KERNELS = [softmax, rms_norm, layer_norm]
f32_attention = partial(attention, torch.float32)
bf16_attention = partial(attention, torch.bfloat16)
bf16_matmul = partial(matmul, torch.bfloat16)
torch_matmul, triton_matmul = against("torch", bf16_matmul), against("triton", bf16_matmul)
LONG_ATTENTION = (4, 16, 16, 4096, 4096, 128, 128)

ROWS = [
    *(Row("add dispatch", add_dispatch, shape, 0.6) for shape in SMALL_ADDS),
    Row("add dispatch /triton", against("triton", add_dispatch), SMALL_ADDS[0], 0.5),
    *(Row("add auto/reference", add_reference, shape, None) for shape in SMALL_ADDS),
    Row("add", add, (8192, 8192), 1.02),
    *(Row(make.__name__, make, (4096, 4096), 1.0) for make in ROW_KERNELS),
    *(Row(f"{m.__name__} /torch", against("torch", m), (4096, 4096), 0.85) for m in ROW_KERNELS),
    Row("attention f32 decode", f32_attention, (1, 8, 2, 1, 2053, 80, 96), 1.0),
    Row("attention f32 MHA", f32_attention, (1, 8, 8, 1, 2048, 64, 64), 1.0),
    Row("attention f32 prefill", f32_attention, (1, 4, 2, 32, 65, 32, 32), 1.0),
    Row("attention f32 tail", f32_attention, (1, 6, 2, 1, 2053, 80, 96), 1.0),
    Row("matmul f32", partial(matmul, torch.float32), (4096, 4096, 4096), 1.0),
    Row("matmul f64", partial(matmul, torch.float64), (4096, 4096, 4096), 1.1),
    Row("matmul tf32", partial(tf32_matmul, False), (4096, 4096, 4096), None),
    Row("linear tf32", partial(tf32_matmul, True), (4096, 4096, 4096), None),
    *convolution_rows.ROWS,
    Row("matmul bf16 /torch", torch_matmul, (4096, 4096, 4096), 1 / 0.9),
    Row("matmul bf16 /torch", torch_matmul, (8192, 8192, 8192), 1 / 0.9),
    Row("matmul bf16 /triton", triton_matmul, (4096, 4096, 4096), 1.0),
    Row("matmul bf16 /triton", triton_matmul, (8192, 8192, 8192), 1.0),
    Row("matmul bf16 /torch", torch_matmul, (1000, 3000, 520), 1 / 0.75),
    Row("matmul bf16 /torch", torch_matmul, (16, 4096, 4096), 1 / 0.75),
    *fp8_rows.ROWS,
    *packed_rows.ROWS,
    *product_rows.ROWS,
    *attention_backward_rows.ROWS,
    Row("linear_gelu bf16", linear_gelu, (4096, 4096, 4096), 1.0),
    *attention_rows.ROWS,
    *attention_form_rows.ROWS,
    Row("attention bf16 /triton", against("triton", bf16_attention), LONG_ATTENTION, 1.0),
    Row("first call bf16", first_call, (4096, 4096, 4096), 0.5),
]
