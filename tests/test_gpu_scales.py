"""Scaled products on tensor cores. Small whole numbers and powers of two make results exact."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilec as package

KERNELS = package.load(Path(__file__).parent / "kernels" / "scaled.tile")
E4M3, E5M2, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16
HOPPER = {"target": "cuda", "arch": "sm_90a"}
FP8 = {"T": "f8e4m3", "U": "f8e4m3"}
RANDOM = np.random.default_rng(0)


def whole_numbers(dtype, *shape):
    return RANDOM.integers(0 if dtype == np.uint8 else -3, 4, shape).astype(dtype)


def powers_of_two(*shape):
    return np.float32(2) ** RANDOM.integers(-1, 2, shape, np.int8)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64).T


@pytest.fixture
def cuda(tilec):
    tilec.require("cuda")
    return {"target": "cuda"}


def explained(kernel, options=(), **values):
    sizes = {"M": 4096, "N": 4096, "K": 4096, **values}
    return str(kernel.options(**HOPPER, **dict(options)).explain(**sizes))


def test_scales_of_blocks_leave_the_factors_and_come_with_their_stages():
    plan = explained(KERNELS.before, {"tile": "m=128,n=128", "cluster": 1}, **FP8, L=32, R=32)
    assert "tensor cores by wgmma" in plan
    assert plan.count("it scales a product, and comes with the factors") == 2


def test_a_scale_that_runs_along_the_depth_stays_with_its_factor():
    plan = explained(KERNELS.along_depth, {"tile": "m=64,n=64,k=32"}, T="f8e4m3")
    assert "in place of its factors" not in plan


def test_scales_that_a_loop_does_not_change_leave_it():
    options = {"tile": "m=128,n=128,k=64", "cluster": 1}
    plan = explained(KERNELS.rows_inside, options, T="f16", U="f16", alpha=1.0)
    assert "an iteration's products run on into the next" in plan


@pytest.mark.parametrize(("name", "split"), [("gated", True), ("decayed", False)])
def test_only_sums_of_parts_are_split_over_a_cluster(name, split):
    sizes = {"M": 16, "T": "f8e4m3", **({"L": 32} if name == "gated" else {})}
    plan = explained(getattr(KERNELS, name), {"tile": "m=16,n=64", "cluster": 2}, **sizes)
    assert ("each group sums a part" in plan) == split


def test_the_depth_of_one_row_is_split_too():
    plan = explained(KERNELS.gated, {"tile": "n=64", "cluster": 8}, M=1, T="f8e4m3", L=32)
    assert "each group sums a part" in plan


SHAPES = [
    ((1500, 3000, 656), {}),
    ((300, 520, 1040), {"tile": "m=128,n=256", "cluster": 2, "split": 1}),
    ((1, 1000, 2064), {"cluster": 8}),
    ((20, 520, 2064), {"tile": "m=32,n=64", "cluster": 4}),
    ((130, 200, 272), {"tile": "m=64,n=128", "cluster": 8}),
]


@pytest.mark.parametrize(("shape", "options"), SHAPES, ids=str)
@pytest.mark.parametrize(
    ("name", "left", "right", "scale", "block", "run"),
    [
        ("after", E4M3, E4M3, np.float32, 128, 128),
        ("after", E5M2, E4M3, np.float32, 32, 1),
        ("after", E4M3, E4M3, BF16, 128, 4),
        ("after", np.uint8, np.int8, np.float32, 64, 4),
        ("before", E4M3, E4M3, np.float32, 256, 128),
        ("before", BF16, E5M2, np.float32, 96, 1),
    ],
)
def test_scales_of_blocks(cuda, name, left, right, scale, block, run, shape, options):
    m, n, k = shape
    a, b = whole_numbers(left, m, k), whole_numbers(right, n, k)
    blocks, runs = np.arange(k) // block, np.arange(n) // run
    rows = powers_of_two(m, blocks[-1] + 1)
    columns = powers_of_two(blocks[-1] + 1, runs[-1] + 1).T
    kernel = getattr(KERNELS, name).options(**cuda, **options)
    got = kernel(a, b, rows.astype(scale), columns.astype(scale), G=block, run=run)
    np.testing.assert_array_equal(got, product(a * rows[:, blocks], b * columns[runs][:, blocks]))


@pytest.mark.parametrize("shape", [(1500, 1000, 400), (7, 300, 1000), (70, 90, 0)], ids=str)
@pytest.mark.parametrize(
    ("name", "dtype", "constants"),
    [
        ("rows_before", E4M3, {}),
        ("rows_before", BF16, {}),
        ("rows_inside", E4M3, {}),
        ("rows_inside", np.int8, {}),
        ("rows_inside", BF16, {"start": 3}),
    ],
)
def test_scales_of_rows(cuda, name, dtype, constants, shape):
    m, n, k = shape
    a, b = whole_numbers(dtype, m, k), whole_numbers(dtype, n, k)
    rows, columns = powers_of_two(m), powers_of_two(n)
    expected = product(a, b) * 4 * rows[:, None] / columns + constants.get("start", 0)
    alpha = 4 if k else np.inf
    got = getattr(KERNELS, name).options(**cuda)(a, b.T, rows, columns, alpha, **constants)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(("shape", "options"), SHAPES[::2], ids=str)
@pytest.mark.parametrize("scaled", [False, True])
def test_a_gated_pair(cuda, scaled, shape, options):
    m, n, k = shape
    a, b, d = (whole_numbers(E4M3, rows, k) for rows in (m, n, n))
    scales = powers_of_two(m, -(-k // 128))
    got = KERNELS.gated.options(**cuda, **options)(a, b, d, scales, scaled=scaled)
    a = a * scales[:, np.arange(k) // 128] if scaled else a
    np.testing.assert_array_equal(got, np.where(product(a, b) > 0, product(a, d), product(a, b)))


def test_parts_that_are_not_only_added_keep_their_order(cuda):
    a, b = whole_numbers(E4M3, 16, 4096), whole_numbers(E4M3, 256, 4096)
    signs = np.where(np.arange(4096) // 128 % 2, 2, -2).astype(np.float32)
    np.testing.assert_array_equal(KERNELS.decayed.options(**cuda)(a, b), product(a * signs, b))


@pytest.mark.parametrize(("columns", "once"), [(4096, True), (256, False)])
def test_a_factor_that_many_programs_share_is_computed_once(columns, once):
    plan = explained(KERNELS.weighted, {"tile": "m=64,n=64,k=64"}, N=columns, T="bf16")
    assert ("left factor computed first, once  <-" in plan) == once


def with_peaks(rows, length):
    """Each block of a row has a power of two as its largest value."""
    x = whole_numbers(np.float32, rows, length)
    x[:, ::128] = 4
    return x * powers_of_two(rows, 1)


@pytest.mark.parametrize("shape", [(700, 900, 521), (3, 1100, 1024)], ids=str)
def test_factors_that_the_kernel_computes(cuda, shape):
    m, n, k = shape
    x, w, b = (
        with_peaks(2 * m, k).astype(BF16),
        with_peaks(n, k).astype(BF16),
        whole_numbers(E4M3, n, k),
    )
    got = KERNELS.quantised_rows.options(**cuda)(x.reshape(2, m, k), b)
    np.testing.assert_array_equal(got.reshape(-1, n), product(x, b))
    got = KERNELS.quantised_blocks.options(**cuda)(x, np.ascontiguousarray(w.T))
    np.testing.assert_array_equal(got, product(x, w))
    weight, kept, got = whole_numbers(BF16, k), np.zeros_like(x), np.zeros_like(got)
    KERNELS.weighted.options(**cuda)(x, weight, w.T, got, kept)
    np.testing.assert_array_equal(got, product(x * weight, w))
    np.testing.assert_array_equal(kept, x * weight)


def test_a_loop_over_the_numbers_of_blocks_takes_one_product_at_a_time():
    plan = explained(KERNELS.experts, {"tile": "m=128", "warps": 8}, T="f8e4m3", E=8, L=32, R=32)
    assert "tensor cores by wgmma" in plan and "comes with the factors" in plan


@pytest.mark.parametrize("options", [{}, {"tile": "m=32,n=64", "warps": 1}], ids=["wgmma", "warps"])
@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_signed_and_unsigned_bytes(cuda, left, right, options):
    a, b = (RANDOM.integers(0, 256, (rows, 208), np.uint8) for rows in (400, 600))
    a, b = a.view(left), b.view(right)
    ones = np.ones(600, np.float32)
    got = KERNELS.rows_inside.options(**cuda, **options)(a, b.T, ones[:400], ones, 1)
    np.testing.assert_array_equal(got, product(a, b))


def test_experts(cuda):
    starts, n, k = np.array([0, 700, 700, 703, 1500], np.int32), 2000, 400
    a, b = whole_numbers(E4M3, 1500, k), whole_numbers(E4M3, 4, n, k)
    rows, squares = powers_of_two(1500, 4), powers_of_two(4, 16, 4)
    got = KERNELS.experts.options(**cuda)(a, b, starts, rows, squares)
    a = a * rows.repeat(128, 1)[:, :k]
    b = b * squares.repeat(128, 1).repeat(128, 2)[:, :n, :k]
    expected = [product(part, w) for part, w in zip(np.split(a, starts[1:-1]), b, strict=True)]
    np.testing.assert_array_equal(got, np.concatenate(expected))


ONE_PLAN = {"tile": "m=128,n=128", "cluster": 1}


@pytest.mark.parametrize("way", range(3))
def test_powers_of_two_stay_in_factors_that_are_computed_once(way):
    plan = explained(KERNELS.microscaled, ONE_PLAN, **FP8, L=128, way=way)
    assert "with narrow factors converted to bf16  <-" in plan
    assert plan.count("factor computed first, once  <-") == 2
    assert "an iteration's products run on into the next" in plan


@pytest.mark.parametrize("way", [1, 3])
def test_narrow_scales_of_long_blocks_come_with_the_factors(way):
    plan = explained(KERNELS.microscaled, ONE_PLAN, **FP8, K=2**15, L=256, way=way, G=128)
    assert plan.count("it scales a product, and comes with the factors") == 2
    assert "compensated  <-" not in plan


@pytest.mark.parametrize(
    ("values", "kept"),
    [
        ({}, "k = 16"),
        ({"V": "f8e4m3"}, "run on into the next"),
        ({"zero": 3000}, "multiply-adds"),
        ({"step": 0.3}, "multiply-adds"),
    ],
    ids=str,
)
def test_a_factor_keeps_what_16_bits_hold(values, kept):
    options = {"tile": "m=128,n=128", "cluster": 1, "split": 2}
    values = {"V": "f32", "L": 256, "alpha": 1.0, **values}
    assert kept in explained(KERNELS.coded, options, **values)


def test_few_rows_leave_weights_packed():
    plan = explained(KERNELS.microscaled, **FP8, M=16, L=128)
    assert "mapped to packed" in plan and "computed first" not in plan


@pytest.mark.parametrize("shape", [(800, 900, 1000), (130, 2000, 512), (3, 300, 96)], ids=str)
@pytest.mark.parametrize(
    ("way", "block", "left", "right"),
    [
        (0, 32, E4M3, E5M2),
        (1, 32, E4M3, E4M3),
        (1, 64, np.int8, np.int8),
        (1, 128, E4M3, E4M3),
        (2, 32, BF16, E4M3),
        (3, 32, E4M3, E4M3),
    ],
)
def test_microscaled_factors(cuda, way, block, left, right, shape):
    m, n, k = shape
    a, b, blocks = whole_numbers(left, m, k), whole_numbers(right, n, k), np.arange(k) // block
    rows, columns = (RANDOM.integers(-1, 2, (count, blocks[-1] + 1)) for count in (m, n))
    exponents = (rows + 167).astype(np.uint8), (columns + 87).astype(np.uint8)
    got = KERNELS.microscaled.options(**cuda)(a, b, *exponents, way=way, G=block)
    expected = product(a * 2.0 ** rows[:, blocks], b * 2.0 ** columns[:, blocks])
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("scale", [E4M3, np.float32])
def test_codes_with_scales(cuda, scale):
    a, b = whole_numbers(np.uint8, 600, 400), whole_numbers(np.uint8, 700, 400)
    columns = powers_of_two(700, 25) * np.float32(1.875)
    got = KERNELS.coded.options(**cuda)(a, b, columns.astype(scale), 3)
    weights = np.array([0, 0.5, -1, 6])[b] * columns.repeat(16, 1) * 3
    np.testing.assert_array_equal(got, product(a - 2.0, weights))


def test_a_cache_of_bytes_is_copied_ahead_as_it_is():
    sizes = {"H": 128, "M": 4, "N": 4096, "D": 128, "E": 128}
    plan = str(KERNELS.two_products.options(**HOPPER).explain(**sizes, T="bf16", U="f8e4m3"))
    assert "factor Keys comes by" in plan and "factor Values comes by" in plan


@pytest.mark.parametrize("shape", [(3, 4, 1000, 128, 128), (2, 13, 70, 80, 8)], ids=str)
@pytest.mark.parametrize(("wide", "narrow"), [(BF16, E4M3), (np.float16, np.int8)])
def test_a_cache_of_bytes(cuda, wide, narrow, shape):
    h, m, n, d, e = shape
    q, keys = whole_numbers(wide, h, m, d), whole_numbers(narrow, h, n, d)
    values = whole_numbers(narrow, h, n, e)
    got = KERNELS.two_products.options(**cuda)(q, keys, values)
    expected = [product(product(q[i], keys[i]) % 2, values[i].T) for i in range(h)]
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("narrow", [np.int8, np.uint8, E4M3, E5M2])
def test_every_byte_is_widened_as_it_is_read(cuda, narrow, half):
    every = np.resize(np.arange(256, dtype=np.uint8), (16, 16)).view(narrow)
    every = np.where(np.isfinite(every.astype(np.float32)), every, narrow(0))
    ones = np.eye(16).astype(narrow)
    kernel = KERNELS.widened.options(**cuda, tile="m=16,n=16,k=16", warps=1)
    for a, b in [
        (every, ones),
        (ones, every),
        (np.asfortranarray(every), ones),
        (ones, np.asfortranarray(every)),
    ]:
        np.testing.assert_array_equal(kernel(a, b, half=half), every.astype(np.float32))


def test_zero_points_leave_a_product_of_bytes():
    plan = explained(KERNELS.zero_points, ONE_PLAN, T="u8", U="i8", zero=1)
    assert "tensor cores by wgmma" in plan and plan.count("sums computed first, once  <-") == 2


@pytest.mark.parametrize("shape", [(900, 800, 1001), (5, 300, 256), (70, 90, 0)], ids=str)
@pytest.mark.parametrize("zero", [-131, 2**30 + 1])
def test_zero_points(cuda, zero, shape):
    m, n, k = shape
    a = RANDOM.integers(0, 256, (m, k), np.uint8)
    b, zeros = (RANDOM.integers(-128, 128, size, np.int8) for size in [(k, n), n])
    weights = b.astype(np.int64) - zeros
    expected = product(a, weights.T).astype(np.int64) + zero * weights.sum(0) + 5
    got = KERNELS.zero_points.options(**cuda)(a, b, zero, zeros)
    np.testing.assert_array_equal(got, expected.astype(np.int32))


@pytest.mark.parametrize(("zero", "leaves"), [("u8", True), ("i16", False)])
def test_a_zero_point_stays_where_the_difference_may_wrap(zero, leaves):
    plan = explained(KERNELS.short_zero_point, {"tile": "m=128,n=128"}, V=zero)
    assert ("zero points applied after the product  <-" in plan) == leaves


def test_a_zero_point_over_a_whole_axis(cuda):
    a, zeros = (RANDOM.integers(0, 256, size, np.uint8) for size in [(800, 1001), 800])
    b = RANDOM.integers(-128, 128, (900, 1001), np.int8)
    got = KERNELS.short_zero_point.options(**cuda)(a, b, zeros)
    np.testing.assert_array_equal(got, product(a - zeros[:, None].astype(np.int16), b))


def test_scales_along_the_depth_cross_to_a_wide_factor():
    sizes = {"M": 4096, "N": 4096, "D": 64, "T": "i8", "alpha": 1.0}
    plan = str(KERNELS.scaled_values.options(**HOPPER, tile="m=64,n=64").explain(**sizes))
    assert "tensor cores by" in plan and "multiply-adds" not in plan


@pytest.mark.parametrize("dtype", [E4M3, np.int8])
def test_scaled_values_beside_wide_weights(cuda, dtype):
    weights = RANDOM.normal(size=(70, 333)).astype(np.float32)
    values, scale = whole_numbers(dtype, 333, 48), RANDOM.uniform(1, 2, 333).astype(np.float32)
    got = KERNELS.scaled_values.options(**cuda)(weights, values, scale, 3)
    np.testing.assert_allclose(got, product(weights * 3 / scale, values.T), atol=1e-3)


@pytest.mark.parametrize("way", range(5))
def test_scales_leave_the_tiles_that_lie_within_blocks(way):
    plan = explained(KERNELS.indexed, {"tile": "m=128,n=128"}, T="i8", U="u8", L=64, way=way)
    assert ("narrow factors converted to i32  <-" in plan) == (way != 2)


@pytest.mark.parametrize("way", range(5))
@pytest.mark.parametrize(("left", "right"), [(np.int8, np.uint8), (E4M3, E5M2)])
def test_scales_in_tiles_of_the_kernels_own(cuda, left, right, way):
    a, b = whole_numbers(left, 800, 576), whole_numbers(right, 770, 576)
    rows = powers_of_two(800, 9) * np.float32(1 + 2**-9)
    got = KERNELS.indexed.options(**cuda)(a, b, rows, way=way)
    expected = product(a * rows.repeat(64, 1), b)
    np.testing.assert_allclose(got, expected, rtol=0, atol=0.01 if way == 2 else 0)


@pytest.mark.parametrize(("rows", "once"), [(8192, True), (256, False)])
def test_experts_with_many_rows_decode_their_weights_once(rows, once):
    plan = explained(KERNELS.microscaled_experts, {"tile": "m=128,n=128,k=64"}, M=rows, E=8, L=128)
    assert ("right factor computed first, once  <-" in plan) == once


def test_microscaled_experts(cuda):
    starts, n, k = np.array([0, 1700, 1700, 1703, 3000], np.int32), 500, 400
    x, b = whole_numbers(BF16, 3000, k), whole_numbers(E4M3, 4, n, k)
    exponents = RANDOM.integers(126, 129, (4, n, 13), np.uint8)
    got = KERNELS.microscaled_experts.options(**cuda)(x, b, starts, exponents)
    b = b * 2.0 ** (exponents.repeat(32, 2)[..., :k] - 127.0)
    expected = [product(part, w) for part, w in zip(np.split(x, starts[1:-1]), b, strict=True)]
    np.testing.assert_array_equal(got, np.concatenate(expected))
