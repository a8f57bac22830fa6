"""The rows of bench/peers.py --gpu that are products in bf16, with and without epilogues."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import tilec
from contest import Contest, DeviceTimer, Entrant, Row, Settings

TOLERANCE = 2e-2
BATCHED = Path(__file__).with_name("batched.tile")


def random(*shape: int, scale: float = 1.0) -> Any:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * scale


def product(transposes: str, settings: Settings, *shape: int) -> Contest:
    """`transposes` names the factors that are transposed views. A batch may come first."""
    *batch, m, n, k = shape
    a = random(*batch, k, m).mT if "a" in transposes else random(*batch, m, k)
    b = random(*batch, n, k).mT if "b" in transposes else random(*batch, k, n)
    kernel = settings.kernel("matmul")
    if batch:
        kernel = tilec.load(BATCHED).batched.options(**settings.options)
    peer = torch.bmm if batch else torch.mm
    ours = partial(kernel, a, b, random(*batch, m, n))
    peers: dict[str, Entrant] = {
        f"torch.{peer.__name__}": partial(peer, a, b, out=random(*batch, m, n))
    }
    return Contest(ours, peers, a.float() @ b.float(), TOLERANCE, DeviceTimer())


def linear_gelu(settings: Settings, m: int, n: int, k: int) -> Contest:
    """cuBLAS's own epilogue has the tanh form of gelu, which is as near as bf16 can tell."""
    x, w, bias = random(m, k), random(n, k, scale=k**-0.5), random(n)
    peers: dict[str, Entrant] = {
        "torch linear, gelu": lambda: functional.gelu(functional.linear(x, w, bias)),
        "cuBLAS's gelu epilogue": partial(torch._addmm_activation, bias, x, w.T, use_gelu=True),
    }
    ours = partial(settings.kernel("linear", "linear_gelu"), x, w, bias, random(m, n))
    expected = functional.gelu(functional.linear(x.float(), w.float(), bias.float()))
    return Contest(ours, peers, expected, TOLERANCE, DeviceTimer())


def gated_mlp(settings: Settings, m: int, n: int, k: int) -> Contest:
    x, gate, up = random(m, k), random(n, k, scale=k**-0.5), random(n, k, scale=k**-0.5)

    def composed(x: Any, gate: Any, up: Any) -> Any:
        return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)

    compiled = torch.compile(composed, dynamic=False)
    peers: dict[str, Entrant] = {"torch.compile": partial(compiled, x, gate, up)}
    ours = partial(settings.kernel("gated", "gated_linear"), x, gate, up, random(m, n))
    expected = composed(x.float(), gate.float(), up.float())
    return Contest(ours, peers, expected, TOLERANCE, DeviceTimer())


plain, linear, weight_gradient = (partial(product, each) for each in ("", "b", "a"))

# Rows, outputs and inputs of layers whose weights lie as torch.nn.Linear keeps them.
LINEAR_LAYERS = [
    (16, 6144, 4096),  # Llama 3 8B: queries, keys and values
    (16, 4096, 14336),  # down
    (64, 14336, 4096),  # up
    (128, 4096, 4096),  # attention's output
    (1024, 6144, 4096),
    (2048, 4096, 14336),
    (8192, 14336, 4096),
    (256, 11008, 4096),  # Llama 2 7B: up
    (2048, 32000, 4096),  # logits
    (512, 3584, 18944),  # Qwen2 7B: down
    (4096, 3072, 768),  # BERT-base: up
    (512, 768, 3072),  # down
]
# With weights the other way round, as GPT-2 keeps them and as an input's gradient reads them.
PLAIN_LAYERS = [
    (128, 3072, 768),  # GPT-2: up
    (1024, 2304, 768),  # queries, keys and values
    (8192, 768, 3072),  # down
    (4096, 1600, 6400),  # GPT-2 XL: down
    (2048, 4096, 11008),  # Llama 2 7B: up
    (32, 8192, 8192),  # Llama 3 70B: attention's output
]
# Outputs, inputs and tokens.
WEIGHT_GRADIENTS = [
    (768, 768, 8192),  # BERT-base
    (3072, 768, 8192),
    (2304, 768, 1024),  # GPT-2
    (4096, 4096, 2048),  # Llama 3 8B
    (1024, 4096, 8192),
    (14336, 4096, 4096),
]
# Layers of other models, at ragged numbers of rows too.
OTHER_LAYERS = [
    (linear, 48, 2560, 10240),  # Phi-2: down
    (linear, 96, 9216, 3072),  # Phi-3 mini: queries, keys and values
    (linear, 200, 8192, 2048),  # Llama 3.2 1B: up
    (linear, 384, 2048, 5632),  # TinyLlama: down
    (linear, 577, 4096, 1024),  # CLIP ViT-L: up
    (linear, 1500, 1280, 5120),  # Whisper large: down
    (linear, 4096, 4304, 1152),  # SigLIP: up
    (linear, 1024, 50257, 768),  # GPT-2: logits
    (plain, 512, 4096, 4096),  # Llama 3 8B: attention's output
    (plain, 777, 3584, 3584),  # Qwen2 7B: attention's output
    (plain, 6000, 896, 4864),  # Qwen2 0.5B: down
    (weight_gradient, 512, 512, 32768),  # T5-small
    (weight_gradient, 384, 1536, 12608),  # ViT-S
]
# Widths like those of Qwen, Gemma, Phi, Mistral and DeepSeek, in batches too.
ASSORTED_LAYERS = {
    linear: (
        "16x5120x17408 48x12288x4096 100x8960x1536 160x4096x12288 384x6912x1152 600x3072x3072 "
        "1000x9216x2304 1536x1024x2560 3500x2048x6144 6144x640x2048 7000x3584x2048 "
        "1024x512x7168 4096x256x1152 8x512x2816x2048 32x512x512x64"
    ),
    plain: (
        "64x3584x14336 224x7168x5120 768x2048x11008 2304x4864x896 512x1536x7168 128x64x768x2048"
    ),
    weight_gradient: (
        "1536x1536x4096 1024x2048x16384 3072x1024x2048 512x3584x4096 2304x2304x6000 "
        "640x2048x8192 128x2048x32768 8960x1536x3000 16x1408x2048x256"
    ),
}

ROWS = [
    *(Row("product square", plain, (side,) * 3, 0.96) for side in (4096, 8192)),
    *(
        Row("product ragged", plain, shape, 1.0)
        for shape in [(3000, 5000, 1000), (1000, 3000, 520)]
    ),
    *(Row("product layer X@W.T", linear, shape, 1.1) for shape in LINEAR_LAYERS),
    *(Row("product layer X@W", plain, shape, 1.1) for shape in PLAIN_LAYERS),
    *(Row("product layer dY.T@X", weight_gradient, shape, 1.1) for shape in WEIGHT_GRADIENTS),
    *(Row("product other", make, (m, n, k), 1.1) for make, m, n, k in OTHER_LAYERS),
    *(
        Row("product assorted", make, tuple(map(int, shape.split("x"))), 1.1)
        for make, shapes in ASSORTED_LAYERS.items()
        for shape in shapes.split()
    ),
    *(Row("product gelu", linear_gelu, (rows, 3072, 768), 1.0) for rows in (128, 1024, 8192)),
    Row("product gated", gated_mlp, (4096, 14336, 4096), 0.95),
]
