"""Tensor cores for 8-bit floats, TF32 and f64. Small whole numbers make every result exact."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilec as package

PATH = Path(__file__).parent / "kernels" / "units.tile"
KERNELS = package.load(PATH)
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
LARGE = "M=4096 N=4096 K=4096"


@pytest.mark.parametrize(
    ("call", "arch", "expected"),
    [
        ("T=f8e4m3 U=f8e4m3", "sm_90a", "wgmma f32.e4m3.e4m3"),
        ("T=f8e5m2 U=f8e4m3", "sm_90a", "wgmma f32.e4m3.e5m2"),
        ("T=f8e4m3 U=f16", "sm_90a", "wgmma f32.f16.f16"),
        ("T=f8e4m3 U=f8e5m2", "sm_89", "mma f32.e4m3.e5m2.f32"),
        ("T=f8e4m3 U=f8e4m3", "sm_80", "mma f32.f16.f16.f32"),
        ("T=f8e4m3 U=f8e4m3 --math precise", "sm_90a", ""),
        ("as_tf32=True", "sm_90a", "wgmma f32.tf32.tf32"),
        ("as_tf32=True", "sm_80", "mma f32.tf32.tf32.f32"),
        ("T=f16 U=bf16", "sm_80", "mma f32.tf32.tf32.f32"),
        ("T=u8 U=i8 V=i32", "sm_80", "mma s32.u8.s8.s32"),
        ("T=f32 U=f32", "sm_90a", ""),
        ("T=f32 U=bf16", "sm_90a", "wgmma f32.bf16.bf16"),  # three parts add up to each f32
        ("T=f64 U=f64", "sm_90a", "mma f64.f64.f64.f64"),
        ("T=f64 U=f64", "sm_89", ""),
    ],
)
def test_each_type_gets_its_instruction(tilec, call, arch, expected):
    arguments = f"{LARGE} {call} --target cuda --arch {arch} --tile m=128,n=64,k=32".split()
    source = tilec("emit", f"{PATH}:product", *arguments, "--stage", "source").stdout
    found = re.findall(r"(wgmma|mma)[\w.]*\.m\d+n\d+k\d+(?:\.row\.col)?\.([\w.]+)", source)
    # A transposed plan has the factors' types the other way round.
    found = {" ".join(each).replace("e5m2.e4m3", "e4m3.e5m2") for each in found}
    assert found == ({expected} if expected else set())


def test_8_bit_factors_that_the_kernel_widens_are_summed_in_full(tilec):
    arguments = f"{LARGE} T=f8e4m3 --target cuda --arch sm_90a --tile m=128,n=64,k=64".split()
    source = tilec("emit", f"{PATH}:widened", *arguments, "--stage", "source").stdout
    assert set(re.findall(r"wgmma\.mma_async[\w.]*k\d+\.([\w.]+)", source)) == {"f32.f16.f16"}


def test_wgmma_starts_8_bit_sums_afresh_in_each_iteration(tilec):
    arguments = f"{LARGE} T=f8e4m3 U=f8e4m3 --target cuda --arch sm_90a".split()
    source = tilec("emit", f"{PATH}:product", *arguments, "--stage", "source").stdout
    adds = re.findall(r"wgmma\.mma_async[^;]*, (\w+), 1, 1;", source)
    assert adds and "1 1 1 1" not in " ".join(adds)


def whole_numbers(seed, shape, dtype, transposed=False):
    values = np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)
    return np.asfortranarray(values) if transposed else values


@pytest.fixture
def cuda(tilec):
    tilec.require("cuda")
    return {"target": "cuda"}


FACTORS = [(E4M3, E4M3), (E5M2, E4M3), (np.float32, np.float32), (np.float64, np.float64)]
PLANS = [
    ((304, 272, 528), {}),
    ((301, 267, 259), {}),
    ((16, 528, 304), {}),
    ((3, 5, 2), {}),
    ((304, 400, 528), {"tile": "m=128,n=256,k=32"}),
    ((304, 400, 528), {"tile": "m=128,n=192,k=64", "warps": 8}),
    ((304, 400, 528), {"tile": "m=128,n=40,k=160", "warps": 4, "stages": 2}),
]


@pytest.mark.parametrize(("shape", "options"), PLANS, ids=str)
@pytest.mark.parametrize(("left", "right"), FACTORS)
def test_products_in_every_layout(cuda, left, right, shape, options):
    m, k, n = shape
    kernel = KERNELS.product.options(**cuda, **options)
    for turn_left, turn_right in (False, True), (False, False), (True, False):
        a, b = (
            whole_numbers(0, (m, k), left, turn_left),
            whole_numbers(1, (k, n), right, turn_right),
        )
        got = kernel(a, b, as_tf32=left is np.float32)
        np.testing.assert_array_equal(got, a.astype(np.float64) @ b.astype(np.float64))


@pytest.mark.parametrize("device", [pytest.param("opencl", marks=pytest.mark.slow), "cuda"])
@pytest.mark.parametrize(("shape", "turned"), [((150, 70, 140), True), ((1100, 72, 1300), False)])
def test_multiply_adds_on_factors_that_lie_across_the_depth(tilec, device, shape, turned):
    tilec.require(device)
    m, k, n = shape
    a, b = whole_numbers(0, (m, k), np.float32, turned), whole_numbers(1, (k, n), np.float32)
    np.testing.assert_array_equal(KERNELS.product.options(target=device)(a, b), a @ b)


@pytest.mark.parametrize(("columns", "copied"), [(4096, True), (512, False)])
def test_a_factor_of_multiply_adds_is_turned_if_it_is_loaded_often(tilec, columns, copied):
    call = f"{PATH}:product M=4096 K=4096 N={columns} --target cuda --arch sm_90a".split()
    assert (
        "A copied first into aligned rows along axis 0  <-" in tilec("explain", *call).stdout
    ) == copied


@pytest.mark.parametrize("dtype", [E4M3, np.float32, np.float64])
def test_a_computed_factor(cuda, dtype):
    shapes = [(4200, 128), (336, 128), (64, 336)]
    a, b, c = (whole_numbers(seed, shape, dtype) for seed, shape in enumerate(shapes))
    got = KERNELS.chained.options(**cuda)(a, b, c, as_tf32=dtype is np.float32)
    a, b, c = (x.astype(np.float64) for x in (a, b, c))
    np.testing.assert_array_equal(got, (a @ b.T).clip(-1, 1) @ c.T)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_finite_value_is_multiplied_exactly(cuda, dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype)
    a = np.diag(np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)).astype(dtype)
    b = np.tile(a.diagonal()[:, None], 256).T
    expected = a.astype(np.float32) @ b.astype(np.float32)
    for options in {"tile": "m=128,n=128,k=128"}, {"tile": "m=16,n=64,k=128"}:
        np.testing.assert_array_equal(KERNELS.product.options(**cuda, **options)(a, b), expected)


def test_a_long_sum_of_8_bit_products_keeps_its_small_terms(cuda):
    """The unit alone would stop growing at about 2**14 terms."""
    a = np.ones((256, 65536), E4M3)
    got = KERNELS.product.options(**cuda, split=1, tile="m=128,n=256")(a, a.T)
    np.testing.assert_array_equal(got, np.full((256, 256), 65536))


@pytest.mark.parametrize("width", [64, 63], ids=["aligned", "unaligned"])
@pytest.mark.parametrize(
    "options", [{"tile": "m=128,n=64"}, {"tile": "m=16,n=64"}, {"math": "precise"}], ids=str
)
def test_factors_are_rounded_to_tf32_however_they_come(cuda, options, width):
    """Within its range, f16 has just those values. A quarter of these are ties."""
    bits = np.random.default_rng(0).integers(0x3C000000 >> 11, 0x42000000 >> 11, (256, width))
    a = (bits << 11).astype(np.uint32).view(np.float32)
    a.view(np.uint32)[:4, 0] = [0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F7FFFFF]
    identity = np.eye(64, width, dtype=np.float32).T
    got = KERNELS.product.options(**cuda, **options)(a, identity, as_tf32=True)
    np.testing.assert_array_equal(got[4:, :width], a[4:].astype(np.float16))
    np.testing.assert_array_equal(got[:4, 0], [np.nan, np.nan, np.nan, np.inf])


@pytest.mark.parametrize("device", [pytest.param("opencl", marks=pytest.mark.slow), "cuda"])
@pytest.mark.parametrize(
    ("dtype", "tile", "run", "first"),
    [
        (E4M3, "m=128,n=256", 128, 0),
        (E4M3, "m=128,n=192", 96, 0),
        (E4M3, "m=64,n=64", 32, 8),
        (np.int8, "m=128,n=256", 1, 0),
        (np.float16, "m=128,n=256", 64, 0),
    ],
)
def test_scales_for_blocks(tilec, device, dtype, tile, run, first):
    tilec.require(device)
    m, k, n = 200, 400, 304
    a, b = whole_numbers(0, (m, k), dtype), whole_numbers(1, (k, n), dtype, dtype != np.float16)
    left, right = whole_numbers(2, (m, 4), np.float32), whole_numbers(3, (n, 4), np.float32)
    kernel = KERNELS.scaled.options(target=device, tile=tile if device == "cuda" else "m=32,n=64")
    got = kernel(a, b, left, right, run=run, first=first)
    blocks = np.arange(k) // 128
    expected = (a * left[:, blocks]) @ (b * right[np.arange(n) // run][:, blocks].T)
    np.testing.assert_array_equal(got[:, first:], expected[:, first:])


def test_what_an_epilogue_loads_comes_by_bulk_copies(tilec):
    call = f"{PATH}:finished {LARGE} T=bf16 U=bf16 --target cuda --arch sm_90a".split()
    choices = {each["choice"] for each in tilec.json("explain", *call)["loops"][-1]["decisions"]}
    assert {f"{name} comes by a bulk tensor copy" for name in ("Scale", "Rows", "Rest")} <= choices


@pytest.mark.parametrize(
    ("shape", "result", "options"),
    [
        ((20008, 64, 264), np.float16, {}),
        ((20008, 64, 264), np.float16, {"tile": "m=128,n=256,k=64"}),
        ((1000, 136, 520), np.float32, {"tile": "m=128,n=96,k=64"}),
        ((1000, 136, 520), np.float32, {"tile": "m=40,n=24,k=64"}),
        ((8, 520, 4104), np.float16, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("peaks", [False, True])
def test_epilogues(cuda, shape, result, options, peaks):
    m, k, n = shape
    a, b, rows = (whole_numbers(*each, np.float16) for each in enumerate([(m, k), (n, k), m]))
    scale, rest = whole_numbers(3, n, np.float32), whole_numbers(4, (m, n), result)
    got, top = KERNELS.finished.options(**cuda, **options)(a, b, scale, rows, rest, peaks=peaks)
    shifted = np.pad(rest, [(3, 0), (0, 8)])[:m, 8:]
    expected = a.astype(np.float32) @ b.astype(np.float32).T * scale + rows[:, None] + shifted
    np.testing.assert_array_equal(got, expected.astype(result))
    np.testing.assert_array_equal(top, expected.max(-1).clip(0) * peaks)


@pytest.mark.parametrize(
    ("images", "filters", "stride", "dtype"),
    [
        ((40, 24, 24, 64), 64, 1, np.float16),
        ((33, 7, 7, 72), 264, 1, np.float16),
        ((3, 37, 51, 32), 136, 2, E4M3),
        ((1, 70, 300, 3), 24, 3, np.float16),
    ],
)
def test_convolutions(cuda, images, filters, stride, dtype):
    x, taps = whole_numbers(0, images, dtype), whole_numbers(1, (filters, 3, 3, images[3]), dtype)
    padded = np.pad(x.astype(np.float32), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[
        :, ::stride, ::stride
    ]
    sums = np.tensordot(windows, taps.astype(np.float32), [(4, 5, 3), (1, 2, 3)])
    bias, rest = whole_numbers(2, filters, np.float32), whole_numbers(3, sums.shape, np.float16)
    got = KERNELS.convolved.options(**cuda)(x, taps, bias, rest, stride=stride)
    np.testing.assert_array_equal(got, (sums + bias + rest).astype(np.float16))
