"""Loops that a GPU scans, and variances that it takes in one pass."""

from pathlib import Path

import numpy as np
import pytest

import tilec as package

KERNELS = Path(__file__).parent / "kernels" / "recurrences.tile"
DEVICES = [pytest.param("opencl", marks=pytest.mark.slow), "cuda"]
SCANNED, ONE_PASS = "as scans of tiles  <-", "from the first pass, in f64  <-"


def assert_as_interpreted(name, device, *inputs):
    kernel = getattr(package.load(KERNELS), name)
    results = (kernel.options(target=target)(*inputs) for target in (device, "interp"))
    for actual, wanted in zip(*(r if isinstance(r, tuple) else [r] for r in results)):
        np.testing.assert_array_equal(actual, wanted)


def factors_and_terms(dtype, shape):
    """Every result is a small whole number, so it is exact in any order."""
    generator = np.random.default_rng(0)
    factors = generator.choice([1, -1, 0], shape, p=[0.8, 0.199, 0.001])
    return factors.astype(dtype), generator.integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize("device", DEVICES)
def test_linear_recurrences_that_grow_or_overflow_run_as_written(tilec, device):
    tilec.require(device)
    a, x = factors_and_terms("f4", (5, 9001))
    a[1, 300:900], x[1, 300:900] = 2, -1  # it rests at 1, and the factors' product overflows
    a[1, 299], x[1, 299] = 0, 1
    a[2], x[2, 100] = 0.5, np.inf  # it stays infinite, and the factors' product underflows
    x[2, :100] = 0
    x[3, 5000] = np.nan
    assert_as_interpreted("along_rows", device, a, x)


@pytest.mark.parametrize(
    ("device", "name", "dtype", "shape"),
    [
        *(("cuda", "tangled", "f4", shape) for shape in [(3, 9001), (3001, 77), (2, 0)]),
        ("cuda", "tangled", "i4", (3, 777)),
        ("cuda", "along_rows", "f8", (37, 777)),
        ("cuda", "down_columns", "f4", (3001, 37)),
    ],
)
def test_recurrences_agree_with_the_interpreter(tilec, device, name, dtype, shape):
    tilec.require(device)
    a, x = factors_and_terms(dtype, shape)
    a[-1, shape[1] // 2 :][:1] = 3
    assert_as_interpreted(name, device, a, x)


@pytest.mark.parametrize(
    ("name", "shape"), [("column_variance", (30001, 9)), ("channel_variance", (40, 33, 31, 9))]
)
def test_a_variance_in_one_pass_is_as_accurate_on_cuda(tilec, name, shape):
    tilec.require("cuda")
    x = np.random.default_rng(0).standard_normal(shape).astype("f4")
    columns = x.reshape(-1, 9)
    columns[:, 1] += 3000
    columns[:, 2] = 7
    columns[0, 3], columns[77, 4], columns[78, 5] = 1e6, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = columns.astype("f8").var(0)
    actual = getattr(package.load(KERNELS), name).options(target="cuda")(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_squares_about_another_centre_keep_their_infinities_on_cuda(tilec):
    tilec.require("cuda")
    x = np.random.default_rng(0).integers(-4, 5, (3, 70001)).astype("f4")
    x[1, 5], x[2, 5] = -np.inf, np.inf
    assert_as_interpreted("spread_below_top", "cuda", x)


@pytest.mark.parametrize(
    ("name", "sizes", "choice", "picked"),
    [
        ("tangled", "M=64 N=5000", SCANNED, True),
        ("along_rows", "M=90000 N=10", SCANNED, False),
        ("down_columns", "M=64 N=5000", SCANNED, True),
        ("down_columns", "M=90000 N=5000", SCANNED, False),
        ("held", "M=64 N=5000", SCANNED, True),
        ("held", "M=64 N=5000 T=bf16", SCANNED, False),
        ("two_steps_back", "M=64 N=5000", SCANNED, False),
        ("column_variance", "M=32768 N=4096", ONE_PASS, True),
        ("column_variance", "M=32768 N=4096 --arch sm_89", ONE_PASS, False),
        ("channel_variance", "B=128 H=112 W=112 C=96", ONE_PASS, True),
        ("spread_below_top", "M=3 N=70001", ONE_PASS, True),
    ],
)
def test_the_plan_follows_the_shape(tilec, name, sizes, choice, picked):
    arch = () if "--arch" in sizes else ("--arch", "sm_90a")
    plan = tilec("explain", f"{KERNELS}:{name}", *sizes.split(), "--target", "cuda", *arch)
    assert (choice in plan.stdout) == picked
