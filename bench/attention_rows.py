"""The GPU rows for forward attention in bf16, with the kernels of examples/attention.tile.

A shape is B, Hq, Hkv, Lq, Lk, D, Dv. The peers are PyTorch's fused forms that can do the job.
"""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from contest import Contest, DeviceTimer, Entrant, Row, Settings

# The weights are rounded too, and the early rows of causal attention far exceed the mean square.
TOLERANCE = 8e-2
BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
Mask = Callable[[Any, Any], Any]  # whether the query at one place sees the key at another


def tensors(b: int, hq: int, hkv: int, lq: int, lk: int, d: int, dv: int) -> list[Any]:
    """Q, K, V and O."""
    shapes = [(b, hq, lq, d), (b, hkv, lk, d), (b, hkv, lk, dv), (b, hq, lq, dv)]
    return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]


def causal(query: Any, key: Any) -> Any:
    return key <= query


def reference(q: Any, k: Any, v: Any, sees: Mask | None) -> Any:
    """In f32, a key head at a time. The queries are the last of the keys."""
    keys = torch.arange(k.shape[2], device=k.device)
    hidden = None if sees is None else ~sees(keys[-q.shape[2] :, None], keys)
    heads = []
    for h, group in enumerate(q.chunk(k.shape[1], 1)):
        scores = group.float() @ k[:, h, None].float().mT * q.shape[-1] ** -0.5
        if hidden is not None:
            scores.masked_fill_(hidden, -torch.inf)
        heads.append(scores.softmax(-1) @ v[:, h, None].float())
    return torch.cat(heads, 1)


def fused(backend: Any, *operands: Any, **options: Any) -> Any:
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(*operands, **options)


def runs(peer: Entrant) -> bool:
    """Each of PyTorch's fused forms takes only some types and shapes."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            peer()
    except RuntimeError:
        return False
    return True


def dense_peers(q: Any, k: Any, v: Any, is_causal: bool) -> dict[str, Entrant]:
    """For one query, or for as many as there are keys."""
    shared, is_causal = q.shape[1] != k.shape[1], is_causal and q.shape[2] > 1
    rows = q.view(*k.shape[:2], -1, q.shape[-1])
    peers: dict[str, Entrant] = {}
    for name, backend in BACKENDS.items():
        form = partial(fused, backend)
        peers[f"torch {name}"] = partial(form, q, k, v, is_causal=is_causal, enable_gqa=shared)
        if shared and not is_causal:
            peers[f"torch {name}, heads as rows"] = partial(form, rows, k, v)
    return {name: peer for name, peer in peers.items() if runs(peer)}


def flex_peer(q: Any, k: Any, v: Any, sees: Mask) -> Entrant:
    blocks = flex_attention.create_block_mask(
        lambda b, h, query, key: sees(query, key), None, None, q.shape[2], k.shape[2]
    )
    compiled = torch.compile(flex_attention.flex_attention, dynamic=False)
    return partial(compiled, q, k, v, block_mask=blocks, enable_gqa=q.shape[1] != k.shape[1])


def flash(q: Any, k: Any, v: Any, starts: Any, longest: int, **window: int) -> Any:
    """Causal, with the heads after the tokens."""
    forward = torch.ops.aten._flash_attention_forward
    return forward(q, k, v, starts, starts, longest, longest, 0.0, True, False, **window)[0]


def dense(is_causal: bool, settings: Settings, *shape: int) -> Contest:
    q, k, v, out = tensors(*shape)
    ours = partial(settings.kernel("attention"), q, k, v, out, causal=is_causal)
    expected = reference(q, k, v, causal if is_causal else None)
    return Contest(ours, dense_peers(q, k, v, is_causal), expected, TOLERANCE, DeviceTimer())


def window(width: int, settings: Settings, *shape: int) -> Contest:
    q, k, v, out = tensors(*shape)

    def sees(query: Any, key: Any) -> Any:
        return (key <= query) & (query - key < width)

    def flash_window() -> Any:
        x, y, z = (each.transpose(1, 2) for each in (q, k, v))
        sides = {"window_size_left": width - 1, "window_size_right": 0}
        return flash(x, y, z, None, q.shape[2], **sides).transpose(1, 2)

    peers = {"torch flash": flash_window, "torch flex_attention": flex_peer(q, k, v, sees)}
    ours = partial(settings.kernel("attention", "attention_window"), q, k, v, out, window=width)
    return Contest(ours, peers, reference(q, k, v, sees), TOLERANCE, DeviceTimer())


def packed(settings: Settings, b: int, hq: int, hkv: int, longest: int, d: int) -> Contest:
    """B sequences of random lengths up to `longest`. cuDNN's form cannot be captured in a graph."""
    lengths = [longest, *torch.randint(1, longest, (b - 1,)).tolist()]
    bounds = [0, *accumulate(lengths)]
    starts = torch.tensor(bounds, dtype=torch.int32, device="cuda")
    whole = tensors(1, hq, hkv, bounds[-1], bounds[-1], d, d)
    q, k, v, out = (x[0].transpose(0, 1).contiguous() for x in whole)

    peers: dict[str, Entrant] = {"torch flash": partial(flash, q, k, v, starts, longest)}
    parts = ([x[:, :, start:stop] for x in whole] for start, stop in pairwise(bounds))
    expected = torch.cat([reference(x, y, z, causal) for x, y, z, _ in parts], 2)[0].transpose(0, 1)
    kernel = settings.kernel("attention", "attention_packed")
    ours = partial(kernel, q, k, v, starts, out, longest=longest)
    return Contest(ours, peers, expected, TOLERANCE, DeviceTimer())


def paged(page: int, settings: Settings, *shape: int) -> Contest:
    """tilec reads pages that lie in a random order; the peers get each sequence in one piece."""
    q, k, v, out = tensors(*shape)
    b, _, keys, _ = k.shape
    order = torch.randperm(b * keys // page, device=q.device)
    caches = [x.transpose(1, 2).reshape(len(order), page, x.shape[1], -1)[order] for x in (k, v)]
    table = order.argsort().int().view(b, -1)
    length = torch.full((b,), keys, dtype=torch.int32, device=q.device)
    kernel = settings.kernel("attention", "attention_paged")
    ours = partial(kernel, q, *caches, table, length, out, P=page)
    expected = reference(q, k, v, causal)
    return Contest(ours, dense_peers(q, k, v, True), expected, TOLERANCE, DeviceTimer())


LONG = (4, 16, 16, 4096, 4096, 128, 128)
DECODING = (16, 32, 8, 1, 8192, 128, 128)
causal_dense, full_dense = partial(dense, True), partial(dense, False)

ROWS = [
    Row("attention bf16 causal", causal_dense, LONG, 0.9),
    Row("attention bf16 full", full_dense, (4, 32, 32, 4096, 4096, 64, 64), 1.0),
    Row("attention bf16 full", full_dense, (64, 12, 12, 197, 197, 64, 64), 1.1),
    Row("attention bf16 decode", causal_dense, DECODING, 1.0),
    Row("attention bf16 decode", causal_dense, (16, 32, 8, 1, 512, 128, 128), 1.1),
    Row("attention bf16 window of 1024", partial(window, 1024), LONG, 0.9),
    Row("attention bf16 packed", packed, (8, 16, 16, 4096, 128), 0.9),
    Row("attention bf16 pages of 16", partial(paged, 16), LONG, 1.0),
    Row("attention bf16 pages of 16", partial(paged, 16), DECODING, 1.0),
]
