"""The rows of bench/peers.py --gpu that are convolutions of ResNet-50, in bf16."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import tilec
from contest import Contest, DeviceTimer, Row, Settings

TOLERANCE = 2e-2
FIELD = Path(__file__).parent / "field" / "convolutions.tile"


def cudnn(x: Any, taps: Any, stride: int) -> Any:
    first = x.permute(0, 3, 1, 2), taps.permute(0, 3, 1, 2)
    return functional.conv2d(*first, None, stride, taps.shape[1] // 2).permute(0, 2, 3, 1)


def convolution(flat: bool, settings: Settings, *shape: int) -> Contest:
    """A flat kernel has one loop over all pixels; the other has loops over images and rows."""
    batch, side, channels, filters, window, stride = shape
    torch.backends.cudnn.benchmark = True
    x, taps = (
        torch.randn(each, dtype=torch.bfloat16, device="cuda")
        for each in [(batch, side, side, channels), (filters, window, window, channels)]
    )
    y = torch.empty_like(cudnn(x, taps, stride))
    if flat:
        kernel, filter_ = settings.kernel("conv", "conv2d"), taps.permute(1, 2, 3, 0).contiguous()
        ours = partial(kernel, x, filter_, y, stride=stride, pad=window // 2)
    else:
        ours = partial(tilec.load(FIELD).conv_last.options(**settings.options), x, taps, y)
    peers = {"cuDNN": partial(cudnn, x, taps, stride)}
    return Contest(ours, peers, cudnn(x.float(), taps.float(), stride), TOLERANCE, DeviceTimer())


flat, nested = partial(convolution, True), partial(convolution, False)
STAGES = [(56, 64), (28, 128), (14, 256), (7, 512)]
POINTWISE = [(56, 64, 256, 1, 1), (14, 1024, 256, 1, 1), (56, 256, 512, 1, 2)]

ROWS = [
    *(Row("conv flat", flat, (64, side, c, c, 3, 1), 1.15) for side, c in STAGES),
    *(Row("conv nested", nested, (64, side, c, c, 3, 1), 1.15) for side, c in STAGES),
    *(Row("conv flat", flat, (64, 2 * side, c, c, 3, 2), 1.15) for side, c in STAGES[1:]),
    *(Row("conv flat", flat, (64, *layer), 1.15) for layer in POINTWISE),
]
