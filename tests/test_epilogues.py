"""What a CPU's contraction does besides multiplying: its epilogue, and fetching the next panel.

The factors are small whole numbers, so every sum is exact in any order.
"""

from pathlib import Path

import numpy as np

import tilec as package

KERNELS = package.load(Path(__file__).parent / "kernels" / "epilogues.tile")
IN_REGISTERS = "the contraction stores each block to Y"


def numbers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype("f4")


def test_the_last_round_applies_the_epilogue_once():
    m, n = 75, 83
    for k in 100, 96, 0:
        x, w, bias, old = numbers(m, k), numbers(k, n), numbers(n), numbers(m, n)
        expected = np.maximum((x @ w + 1) * 2 + bias, 0) + old
        np.testing.assert_array_equal(KERNELS.scaled(x, w, bias, old), expected)
    assert IN_REGISTERS in str(KERNELS.scaled.explain(M=m, N=n, K=100))


def test_an_epilogue_may_read_its_own_output():
    x, w, bias, y = numbers(75, 100), numbers(100, 83), numbers(83), numbers(75, 83)
    expected = np.maximum((x @ w + 1) * 2 + bias, 0) + y
    KERNELS.scaled(x, w, bias, y, y)
    np.testing.assert_array_equal(y, expected)


def test_a_loop_that_is_left_early_gets_its_epilogue():
    x, w, bias = numbers(75, 100), numbers(100, 83), numbers(83)
    np.testing.assert_array_equal(KERNELS.left_early(x, w, bias), x[:, :64] @ w[:64] + bias)


def test_sums_go_straight_to_a_reshaped_output():
    x, w, bias = numbers(75, 100), numbers(100, 83), numbers(83)
    y = np.zeros((25, 3, 83), "f4").swapaxes(0, 1)
    KERNELS.into_sequences(x, w, bias, y)
    np.testing.assert_array_equal(y.reshape(75, 83), x @ w + bias)
    assert IN_REGISTERS in str(KERNELS.into_sequences.explain(x, w, bias, y))


def test_a_product_without_a_loop():
    x, w, bias = numbers(75, 24), numbers(24, 83), numbers(83)
    np.testing.assert_array_equal(KERNELS.without_a_loop(x, w, bias), x @ w - bias)
    assert IN_REGISTERS in str(KERNELS.without_a_loop.explain(x, w, bias))


def test_panels_are_read_where_they_lie():
    x, spread = numbers(75, 200), numbers(4, 200, 48)
    plan = str(KERNELS.in_panels.explain(M=75))
    assert "fetches the next tile of W" in plan and "packs W" not in plan
    for w in spread[..., :32].copy(), spread[::-1, :, :32]:
        np.testing.assert_array_equal(KERNELS.in_panels(x, w), x @ np.hstack(w)[:, :120])
