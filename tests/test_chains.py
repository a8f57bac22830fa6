"""Programs that are one chained loop of wgmma products: clusters, teams and transposed products.

The factors are small whole numbers, so every sum is exact in any order.
"""

import math
from pathlib import Path

import numpy as np
import pytest

import tilec as package

KERNELS = package.load(Path(__file__).parent / "kernels" / "chains.tile")
UNTOUCHED = 77


def whole_numbers(*shape, dtype="f2"):
    return np.random.default_rng(sum(shape)).integers(-2, 3, shape).astype(dtype)


def product(a, b):
    return a.astype("f4") @ b.astype("f4")


def linear(m, n, k, factors="f2", results="f2"):
    x, w = whole_numbers(m, k, dtype=factors), whole_numbers(n, k, dtype=factors)
    bias, y = whole_numbers(n, dtype=results), np.full((m, n), UNTOUCHED, results)
    return KERNELS.linear, (x, w, bias, y), lambda: [(y, np.maximum(product(x, w.T) + bias, 0))]


def linear_to_f32(m, n, k):
    return linear(m, n, k, results="f4")


def linear_of_bytes(m, n, k):
    return linear(m, n, k, "i1", "i4")


def batched(m, n, k):
    a, b, c = whole_numbers(3, m, k), whole_numbers(k, n), np.full((3, m, n), UNTOUCHED, "f2")
    return KERNELS.batched, (a, b, c), lambda: [(c, product(a, b))]


def two_products(m, n, k):
    x, (v, w) = whole_numbers(k, m), whole_numbers(2, k, n)
    total, difference = np.full((m, n), UNTOUCHED, "f2"), np.full((n, m), UNTOUCHED, "f4")
    arguments = x, v, w, total, difference
    return (
        KERNELS.two_products,
        arguments,
        lambda: [(total, product(x.T, v + w)), (difference, product(x.T, v - w).T)],
    )


def corner(m, n, k):
    a, b, c = whole_numbers(m, k), whole_numbers(k, n), np.full((m, n), UNTOUCHED, "f2")
    rows, columns, depth = m - 21, n - 11, k - 5
    expected = c.copy()

    def pairs():
        expected[:rows, :columns] = product(a[:rows, :depth], b[:depth, :columns])
        return [(c, expected)]

    return KERNELS.corner, (a, b, c, rows, columns, depth), pairs


def convolution(images, side, channels, filters):
    x, taps = whole_numbers(images, side, side, channels), whole_numbers(filters, 3, 3, channels)
    y = np.full((images, side, side, filters), UNTOUCHED, "f2")

    def pairs():
        padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
        windows = [(padded[:, r:, s:][:, :side, :side], taps[:, r, s]) for r, s in np.ndindex(3, 3)]
        return [(y, sum(product(pixels, tap.T) for pixels, tap in windows))]

    return KERNELS.convolution, (x, taps, y), pairs


def nested(m, n, k, layers=3, unused=5):
    a, b, c = whole_numbers(3, m, k), whole_numbers(3, k, n), np.full((m, n), UNTOUCHED, "f2")
    depth = k - unused
    return (
        KERNELS.sum_of_products,
        (a, b, c, layers, depth),
        lambda: [(c, product(a[:layers, :, :depth], b[:layers, :depth]).sum(0))],
    )


def forced(m, n, warps, cluster, **more):
    return {"tile": {"m": m, "n": n}, "warps": warps, "cluster": cluster, **more}


# With odd numbers of tiles, so that some groups of a cluster have no program.
MANY, FEW, DEEP = (2104, 2328, 200), (296, 328, 136), (136, 200, 1096)
LONGER = (*MANY[:2], 520)  # enough for one team to hide the other's stores
MULTICAST, SPLIT, TEAMS, TRANSPOSED = "multicasts", "each group sums a part", "teams", "transposed"
HELD = "held in registers"
FORMS = [
    (linear, MANY, forced(128, 192, 8, 2, split=1), [MULTICAST, HELD]),
    (linear, LONGER, forced(128, 128, 4, 2, split=1), [MULTICAST, TEAMS]),
    (linear, (2104, 2325, 200), forced(208, 128, 8, 1), [TRANSPOSED]),
    (linear, (13, 1000, 1096), forced(16, 64, 4, 2), [TRANSPOSED, SPLIT]),
    (linear_to_f32, DEEP, forced(64, 64, 4, 8), [SPLIT]),
    (linear, (264, 264, 1096), forced(128, 128, 8, 3), [SPLIT]),
    (linear_to_f32, FEW, forced(48, 128, 8, 1), [TRANSPOSED]),
    (linear_of_bytes, (72, 136, 1104), forced(128, 128, 8, 4), [SPLIT]),
    (batched, MANY, forced(128, 256, 8, 2, split=1), [MULTICAST]),
    (batched, MANY, forced(128, 144, 8, 1), [HELD]),
    (linear, FEW, forced(40, 24, 4, 1), []),
    (batched, (72, 136, 8), forced(64, 96, 4, 3), [SPLIT]),
    (two_products, MANY, forced(128, 96, 8, 2, split=1), [MULTICAST, "shared with an earlier"]),
    (two_products, DEEP, forced(64, 64, 4, 4), [SPLIT]),
    (corner, LONGER, forced(160, 128, 4, 2, split=1), [MULTICAST, TEAMS, TRANSPOSED]),
    (corner, (264, 200, 1096), forced(128, 64, 8, 4), [SPLIT]),
    (corner, MANY, forced(128, 256, 8, 2, split=1), [MULTICAST, HELD]),
    (batched, (2104, 2328, 40), forced(208, 128, 8, 1), [TRANSPOSED, HELD]),
    (nested, MANY, forced(256, 128, 8, 1), [HELD]),
    (nested, (*MANY, 0), forced(128, 256, 8, 1), [HELD]),
    (nested, (*MANY, 2), forced(128, 128, 4, 1), [TEAMS]),
    (nested, FEW, forced(128, 128, 8, 4), [SPLIT]),
    (linear, MANY, forced(128, 128, 8, 4, split=1), ["2 along m by 2 along n"]),
    (corner, FEW, forced(64, 128, 4, 8, split=1), [MULTICAST, " by "]),
    (linear, (648, 680, 8200), forced(128, 96, 8, 8), [MULTICAST, SPLIT]),
    (convolution, (3, 14, 200, 136), {"cluster": 4}, [SPLIT]),
    (convolution, (24, 30, 72, 136), {"cluster": 2, "split": 1}, [MULTICAST]),
]


def explain(kernel, arguments, **options):
    return kernel.options(target="cuda", arch="sm_90a", **options).explain(*arguments)


def picked_plan(kernel, arguments, **options):
    return explain(kernel, arguments, **options).rpartition("parallel loop, mapped to")[2]


@pytest.mark.parametrize(("make", "shape", "options", "features"), FORMS)
def test_options_and_sizes_lead_to_each_form(make, shape, options, features):
    kernel, arguments, _ = make(*shape)
    plan = picked_plan(kernel, arguments, **options)
    assert [feature for feature in features if feature not in plan] == []


def assert_exact(make, shape, options):
    kernel, arguments, pairs = make(*shape)
    kernel.options(target="cuda", **options)(*arguments)
    for actual, expected in pairs():
        np.testing.assert_array_equal(actual, expected.astype(actual.dtype))


@pytest.mark.parametrize(("make", "shape", "options"), [form[:3] for form in FORMS])
def test_each_form_is_exact_on_cuda(tilec, make, shape, options):
    tilec.require("cuda")
    assert_exact(make, shape, options)


@pytest.mark.parametrize("seed", range(12))
def test_the_picked_form_is_exact_at_random_sizes_on_cuda(tilec, seed):
    tilec.require("cuda")
    shape = 8 * np.exp2(np.random.default_rng(seed).uniform(2, 8.5, 3)).astype(int)
    assert_exact([linear, batched, two_products, corner][seed % 4], shape.tolist(), {})


def test_few_deep_programs_are_split_over_clusters_in_one_kernel():
    kernel, arguments, _ = linear(128, 768, 8192)
    assert explain(kernel, arguments).count("parallel loop, mapped to") == 1
    assert SPLIT in picked_plan(kernel, arguments)
    assert SPLIT not in picked_plan(kernel, arguments, split=1)
    assert "clusters" not in picked_plan(kernel, arguments, cluster=1)


@pytest.mark.parametrize(("name", "bound"), [("erf", 3e-7), ("tanh", 5e-7)])
def test_a_function_that_is_added_to_one_keeps_its_bound_on_cuda(tilec, name, bound):
    tilec.require("cuda")
    x = np.concatenate([np.linspace(-7, 7, 100001), [-np.inf, -1e30, 1e30, np.inf]], dtype="f4")
    f, wide = np.vectorize(getattr(math, name)), x.astype("f8")
    exact = [1 + f(wide), 1 - f(0.75 * wide), f(-3 * wide) - 1, f(100 * wide) + 1]
    run = getattr(KERNELS, f"gates_of_{name}").options(target="cuda")
    assert abs(run(x) - exact).max() <= bound
    assert np.isnan(run(np.full_like(x, np.nan))).all()


@pytest.mark.parametrize("target", ["opencl", "cuda"])
def test_bands_that_end_short_run_each_program_once(tilec, target):
    tilec.require(target)
    a, b = whole_numbers(3, 2 * 37 + 1, 8), whole_numbers(3, 8, 32 * 6 + 1)
    c = np.full((3, a.shape[1], b.shape[2]), UNTOUCHED, "f2")
    kernel = KERNELS.batch_between.options(target=target, tile={"m": 2, "n": 32})
    assert "programs run in bands" in kernel.explain(a, b, c)
    kernel(a, b, c)
    np.testing.assert_array_equal(c, product(a, b) + UNTOUCHED)


def test_a_convolution_keeps_the_forms_that_suit_its_own_sizes():
    """Large tiles fill the GPU in one round here, but not at a quarter of each size."""
    x, taps = np.empty((64, 7, 7, 512), "f2"), np.empty((512, 3, 3, 512), "f2")
    assert "groups of 256 threads" in picked_plan(KERNELS.convolution, (x, taps, x.copy()))
