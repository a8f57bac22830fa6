"""The GPU rows for attention as people write it, with the kernels of attention_forms.tile.

A shape is heads, tokens and the width of a head.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch

import tilec
from attention_rows import BACKENDS, TOLERANCE, causal, dense_peers, fused, reference, tensors
from contest import Contest, DeviceTimer, Row, Settings


def form(settings: Settings, name: str) -> tilec.Kernel:
    kernel: tilec.Kernel = getattr(
        tilec.load(Path(__file__).with_name("attention_forms.tile")), name
    )
    return kernel.options(**settings.options)


def causal_form(name: str, given: dict[str, int], settings: Settings, *shape: int) -> Contest:
    heads, length, width = shape
    q, k, v, out = tensors(1, heads, heads, length, length, width, width)
    ours = partial(form(settings, name), q[0], k[0], v[0], out[0], **given)
    peers, expected = dense_peers(q, k, v, True), reference(q, k, v, causal)
    return Contest(ours, peers, expected, TOLERANCE, DeviceTimer())


def given_mask(rounds: bool, dtype: Any, settings: Settings, *shape: int) -> Contest:
    heads, length, width = shape
    q, k, v, out = (x.to(dtype) for x in tensors(1, heads, heads, length, length, width, width))
    mask = torch.rand(length, length, device="cuda") < 0.5
    ours = partial(form(settings, "given_mask"), q[0], k[0], v[0], mask, out[0], rounds=rounds)
    peers = {"torch cuDNN": partial(fused, BACKENDS["cuDNN"], q, k, v, attn_mask=mask)}
    return Contest(ours, peers, reference(q, k, v, lambda *_: mask), TOLERANCE, DeviceTimer())


SHAPE = (32, 4096, 128)
ROWS = [
    Row(f"attention form: {title}", make, SHAPE, None)
    for title, make in {
        "blocks of a range": partial(causal_form, "blocks", {}),
        "a break": partial(causal_form, "leaving", {"way": 0, "w": 2**30}),
        "masked over all keys": partial(causal_form, "leaving", {"way": 4, "w": 2**30}),
        "a mask tensor": partial(given_mask, True, torch.bfloat16),
        "f32 weights, bf16": partial(given_mask, False, torch.bfloat16),
        "f32 weights, f16": partial(given_mask, False, torch.float16),
    }.items()
]
