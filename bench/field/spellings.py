"""The cases of spellings.tile."""

from typing import Any

import torch
from torch.nn import functional as fn

from cases import FEATURES, IMAGES, Case


def entropy_gradient(x: Any, labels: Any) -> Any:
    return x.softmax(-1).scatter_add_(1, labels[:, None], torch.full_like(x[:, :1], -1))


def batch_norm(x: Any) -> Any:
    return fn.batch_norm(x.permute(0, 3, 1, 2), None, None, training=True).permute(0, 2, 3, 1)


def window_pool(x: Any) -> Any:
    return fn.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1)


def factor_machine(x: Any) -> Any:
    return 0.5 * (x.float().sum(1).square() - x.float().square().sum(1)).sum(1)


def moving_average(x: Any) -> Any:
    """Each step doubles the reach, up to where the weights vanish."""
    for reach in (2**i for i in range(8) if 2**i < x.shape[1]):
        x = torch.add(x, fn.pad(x[:, :-reach], (reach, 0)), alpha=0.9**reach)
    return x


def gain_gradient(x: Any, dy: Any) -> Any:
    gain = torch.ones_like(x[0])
    _, mean, scale = torch.native_layer_norm(x, gain.shape, None, None, 1e-5)
    backward = torch.ops.aten.native_layer_norm_backward
    return backward(dy, x, gain.shape, mean, scale, gain, None, [False, True, False])[1]


ROWS = "512x1024 300003x10 8x64 301x777 2048x4096"

# fmt: off
SPELLINGS = [
    Case("spellings:softmax_in_passes", "M N", "M,N", lambda x: x.softmax(-1), ROWS),
    Case("spellings:entropy_gradient", "M N", "M,N M:N", entropy_gradient, ROWS),
    Case("spellings:head_norm", "L H D", "L,H,D D",
         lambda x, gain: fn.rms_norm(x, gain.shape, gain, 1e-5),
         "64x32x128 1x32x128 4x2x16 77x5x80 512x32x128"),
    Case("spellings:mix_experts", "M K R D", "R,D M,K:R M,K:float32",
         lambda x, ids, weights: (x[ids] * weights[..., None]).sum(1).to(x.dtype),
         "128x2x2048x1024 4x8x32x7168 4x2x8x16 1001x3x5000x50 512x4x8192x2048"),
    Case("spellings:squared_error", "M N", "M,N M,N", fn.mse_loss, ROWS),
    Case("spellings:batch_norm", "B C H W", "B,H,W,C", batch_norm, FEATURES),
    Case("spellings:window_conv", "B C H W F", "B,C,H,W F,C,3,3", fn.conv2d,
         "2x128x30x30x128 1x128x16x16x128 1x4x8x8x8 1x3x113x113x24 4x64x58x58x64"),
    Case("spellings:window_pool", "B C H W", "B,H,W,C", window_pool, FEATURES),
    Case("spellings:channels_first", "B C H W", "B,H,W,C",
         lambda x: x.permute(0, 3, 1, 2).contiguous(), FEATURES),
    Case("spellings:factor_machine", "B F D", "B,F,D", factor_machine,
         "256x26x128 100003x5x10 4x4x8 1001x39x17 8192x39x16"),
    Case("spellings:scatter_rows", "M v D", "M,D:float32 M:v",
         lambda x, ids, v: x.new_zeros(v, x.shape[1]).index_add_(0, ids, x),
         "256x1024x256 200000x16x64 8x4x16 10007x1001x10 2048x5000x768"),
    Case("spellings:column_variance", "M N", "M,N:float32", lambda x: x.var(0, correction=0), ROWS),
    Case("spellings:summed_area", "H W", "H,W:float32", lambda x: x.cumsum(1).cumsum(0), IMAGES, 4),
    Case("spellings:median_filter", "H W", "H,W:float32",
         lambda x: x.unfold(0, 3, 1).unfold(1, 3, 1).flatten(2).median(2).values, IMAGES, 4),
    Case("spellings:small_products", "B N", "B,N,N:float32 B,N,N:float32", torch.bmm,
         "1024x16 500000x3 4x4 1001x7 65536x4"),
    Case("spellings:moving_average", "M N", "M,N:float32", moving_average, ROWS),
    Case("spellings:gain_gradient", "M N", "M,N M,N", gain_gradient, ROWS),
    Case("spellings:peaks", "H W", "H,W:float32",
         lambda x: x * (fn.max_pool2d(x[None], 3, 1, 1)[0] == x), IMAGES, 4),
]
# fmt: on
