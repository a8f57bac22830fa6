"""PyTorch's 8-bit floats into and out of kernels."""

from pathlib import Path

import pytest

import tilec

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

FP8 = tilec.load(Path(__file__).parents[2] / "examples" / "fp8.tile")
KERNELS = tilec.loads("""
@kernel
def convert(X: T[N], Y: U[N]):
    for n in parallel(tiles(N)):
        Y[n] = X[n]

@kernel
def saturate(X: f32[N], Y: f8e4m3[N]):
    for n in parallel(tiles(N)):
        Y[n] = clip(X[n], -448, 448)
""")
every_type = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])


def assert_same(got, expected):
    assert got.dtype == expected.dtype
    torch.testing.assert_close(got.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


class Foreign:
    """An array that tilec knows only through DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@every_type
def test_every_value_widens(dtype):
    x = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert_same(KERNELS.convert(x, U=torch.float32), x.float())
    assert_same(torch.from_numpy(KERNELS.convert(Foreign(x), U="f32")), x.float())


def test_narrowing():
    bits = torch.arange(1 << 16)[:, None] << 16 | torch.tensor([0, 1, 0xFFFF])
    x = bits.int().flatten().view(torch.float32)
    assert_same(KERNELS.convert(x, U=torch.float8_e5m2), x.to(torch.float8_e5m2))
    assert_same(KERNELS.saturate(x), x.clamp(-448, 448).to(torch.float8_e4m3fn))
    within = x[x.abs() <= 464]
    assert_same(KERNELS.convert(within, U="f8e4m3"), within.to(torch.float8_e4m3fn))


def test_a_scaled_product_is_pytorchs():
    a, b = (torch.randn(rows, 96).to(torch.float8_e4m3fn) for rows in (48, 80))
    scales = torch.tensor(0.3), torch.tensor(1.7)
    expected = torch._scaled_mm(a, b.t(), *scales, out_dtype=torch.float32)
    torch.testing.assert_close(FP8.tensor_scaled(a, b, *scales), expected, rtol=1e-5, atol=1e-4)


def test_gradients_pass_frozen_weights():
    x, scale = torch.randn(5, 70, requires_grad=True), torch.rand(33)
    weights = torch.randn(33, 70).to(torch.float8_e4m3fn)
    FP8.weights_only(x, weights, scale).sum().backward()
    torch.testing.assert_close(x.grad, (scale @ weights.float()).expand(5, 70))


def test_autocast_neither_narrows_to_8_bits_nor_widens_them():
    x, weights = torch.ones(2, 8), torch.ones(3, 8).to(torch.float8_e4m3fn)
    with torch.autocast("cpu", torch.bfloat16):
        assert FP8.weights_only(x, weights, torch.ones(3)).dtype == torch.bfloat16
        assert_same(KERNELS.convert(weights[0], U="f32"), x[0])
        with pytest.raises(tilec.Error, match="f8e4m3"):
            FP8.weights_only(x, weights.float(), torch.ones(3))


@every_type
def test_torch_compile_fuses_conversions_as_eager_rounds_them(dtype):
    def requantised(q, scale):
        wide = q.to(torch.bfloat16) * scale
        return wide.to(dtype), torch.cat([q, torch.full((2,), 0.3, dtype=dtype)])

    q = torch.arange(256, dtype=torch.uint8).view(dtype)
    scale = torch.tensor([[0.37], [3.0]], dtype=torch.bfloat16)
    with tilec.torch.report() as report:
        got = torch.compile(requantised, backend="tilec")(q, scale)
    assert not report.left_to_pytorch
    for each, expected in zip(got, requantised(q, scale)):
        assert_same(each, expected)
