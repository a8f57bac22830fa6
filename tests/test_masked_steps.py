"""Steps that a mask empties are left out, and no result shows it."""

from pathlib import Path

import numpy as np
import pytest

import tilec as package
from test_examples import need

KERNELS = Path(__file__).parent / "kernels" / "masks.tile"
SKIPS = "without the steps that its mask empties  <-"
DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), "cuda"]
B, L, D, W = 2, 600, 16, 70
I, J = np.ogrid[:L, :L]
MASKS = [
    lambda length: J <= I,
    lambda length: (J <= I) & (I - J < W),
    lambda length: abs(J - I) <= W,
    lambda length: I // 96 == J // 96,
    lambda length: (J <= I) | (length > J),
    lambda length: length > J,
    lambda length: 2 * J > 3 * I - W,
]


@pytest.mark.parametrize(
    ("options", "skips"),
    [
        *((f"mask={mask}", mask < len(MASKS)) for mask in range(len(MASKS) + 1)),
        ("fill=1", True),
        ("fill=2", False),
        ("--math precise", False),
    ],
)
def test_only_a_mask_that_has_an_end_and_leaves_nothing_is_skipped(tilec, options, skips):
    call = f"{KERNELS}:masked T=f32 B=8 L=4096 D=64 w=9 {options} --after masked-steps"
    assert ("scratch wild" in tilec("emit", *call.split()).stdout) == skips


def tensors(device):
    """A GPU needs far more work for a look at the values to pay."""
    need(device)
    batch, element = (1024, np.float16) if device == "cuda" else (B, np.float32)
    few = np.random.default_rng(0).normal(size=(3, B, L, D)).astype(element)
    return np.tile(few, (1, batch // B, 1, 1))


def spoiled(x, element):
    x = x.copy()
    x[0, L // 2, 3] = element
    return x


def assert_close(actual, expected, device):
    tolerance = 1e-2 if device == "cuda" else 1e-4
    np.testing.assert_allclose(actual[:B], expected, tolerance, tolerance)


def scores_of(q, k):
    return np.float64(q[:B]) @ np.float64(k[:B]).swapaxes(1, 2) / 4


def product(weights, v):
    """BLAS may skip zeros."""
    return np.einsum("bij,bjd->bid", weights, np.float64(v[:B]))


@pytest.mark.parametrize(
    ("device", "mask", "fill"),
    [
        ("cpu", 1, 0),
        pytest.param("cpu", 4, 1, marks=pytest.mark.slow),
        *(("cuda", mask, mask // 4) for mask in range(len(MASKS))),
    ],
)
def test_masked_attention_keeps_even_the_nans_of_hidden_values(device, mask, fill):
    q, k, v = tensors(device)
    length, sink = np.resize([2**63 - 1, 130], len(q)), np.resize(np.float32([0.5, -2]), len(q))
    kernel = package.load(KERNELS).masked.options(target=device)
    assert SKIPS in kernel.explain(q, k, v, length, sink, w=W, mask=mask, fill=fill)
    seen = np.array([np.broadcast_to(MASKS[mask](each), (L, L)) for each in length[:B]])
    for keys, values in (k, v), (k, spoiled(v, np.inf)), (spoiled(k, np.nan), v):
        with np.errstate(invalid="ignore"):
            s = scores_of(q, keys)
            p = np.exp(s + np.where(seen, 0, -np.inf) if fill else np.where(seen, s, -np.inf))
            expected = product(p, values) / (np.exp(sink[:B, None]) + p.sum(-1))[..., None]
        actual = kernel(q, keys, values, length, sink, w=W, mask=mask, fill=fill)
        assert_close(actual, expected, device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_softmax_over_nothing_is_still_nan(device):
    q, k, v = tensors(device)
    length = np.resize(np.int32([0, 333]), len(q))
    kernel = package.load(KERNELS).in_blocks.options(target=device)
    assert SKIPS in kernel.explain(q, k, v, length)
    p = np.exp(scores_of(q, k)) * (J <= I) * (length[:B, None, None] > J)
    total = np.where(length[:B, None] == 0, np.nan, p.sum(-1))
    y, lse = kernel(q, k, v, length)
    assert_close(y, product(p, v) / total[..., None], device)
    assert_close(lse, np.log(total), device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_mask_that_multiplies_keeps_the_nans_of_all_its_factors(device):
    q, k, v = tensors(device)
    kernel = package.load(KERNELS).linear.options(target=device)
    assert SKIPS in kernel.explain(q, k, v, scale=1.0)
    for queries, scale in (q, 1 / 64), (spoiled(q, np.inf), 1 / 64), (q, np.inf):
        with np.errstate(invalid="ignore"):
            s = scores_of(k, queries) * 4 * scale * (I <= J)
            expected = product(s, v), product(s.swapaxes(1, 2), v)
        for actual, wanted in zip(kernel(queries, k, v, scale=scale), expected, strict=True):
            assert_close(actual, wanted, device)
