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
