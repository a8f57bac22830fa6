"""The rows of bench/peers.py --gpu for attention's backward pass, without its forward pass."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from contest import Contest, DeviceTimer, Row, Settings

# Weights and slopes are rounded to bf16. In the first causal rows, terms that are some 30 times the
# root mean square cancel.
TOLERANCE = 0.25


def expected_gradients(inputs: list[Any], incoming: Any, causal: bool) -> tuple[Any, ...]:
    """In f32, for one member of the batch at a time."""
    members = []
    for *member, part in zip(*(x.split(1) for x in (*inputs, incoming))):
        q, k, v = (x.float().requires_grad_() for x in member)
        shared = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        y = functional.scaled_dot_product_attention(q, *shared, is_causal=causal)
        members.append(torch.autograd.grad(y, (q, k, v), part.float()))
    return tuple(map(torch.cat, zip(*members)))


def backward(causal: bool, settings: Settings, *shape: int) -> Contest:
    batch, heads, key_heads, length, width = shape
    *inputs, incoming = (
        torch.randn(batch, count, length, width, dtype=torch.bfloat16, device="cuda")
        for count in (heads, key_heads, key_heads, heads)
    )
    with torch.enable_grad(), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        leaves = (x.detach().requires_grad_() for x in inputs)
        theirs = functional.scaled_dot_product_attention(*leaves, is_causal=causal, enable_gqa=True)
    with torch.enable_grad():
        expected = expected_gradients(inputs, incoming, causal)
    kept = settings.kernel("attention_backward", "forward")(*inputs, causal=causal)
    kernel = settings.kernel("attention_backward", "backward")
    ours = partial(kernel, *inputs, *kept, incoming, *map(torch.empty_like, inputs), causal=causal)
    peers = {"torch cuDNN": lambda: theirs.grad_fn(incoming)}
    return Contest(ours, peers, expected, TOLERANCE, DeviceTimer())


ROWS = [
    Row(f"attention backward{', causal' * causal}", partial(backward, causal), shape, 1.15)
    for shape in [(4, 16, 16, 4096, 128), (4, 32, 32, 4096, 64), (4, 32, 8, 4096, 128)]
    for causal in (True, False)
] + [
    Row("attention backward, causal", partial(backward, True), shape, None)
    for shape in [(2, 32, 32, 2048, 80), (2, 16, 16, 2048, 192), (2, 8, 8, 2048, 256)]
]
