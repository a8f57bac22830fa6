"""A product that equals its transpose is half computed, and mirrored. Any other is not."""

import numpy as np
import pytest

import tilec

MIRRORED = "with half of its symmetric result mirrored"
LOOP = """
@kernel
def product(A: f32[B, K, N], Other: f32[B, K, N], Y: f32[B, R, C]):
    for b, j, i in parallel(B, tiles(N), tiles(N)):
        acc = 0
        for k in tiles(K):
            acc += {term}
        Y[b, i, j] = {result}
"""
GRAM = "A[b, k, i].T @ A[b, k, j]"


def check(term, result, shape, sides=None):
    """Gives whether the launch mirrors. Small integers make every sum exact."""
    batch, terms, side = shape
    a, other = np.random.default_rng(0).integers(-3, 4, (2, *shape)).astype("f4")
    rows, columns = sides or (side, side)
    y, wanted = np.full((2, batch, rows, columns), 7, "f4")
    kernel = tilec.loads(LOOP.format(term=term, result=result)).product
    kernel(a, other, y)
    for b in range(batch):
        names = {"A": a, "Other": other, "b": b, "k": slice(terms), "i": slice(side)}
        names["j"] = names["i"]
        whole = eval(result, names | {"acc": eval(term, names)})
        wanted[b, :side, :side] = whole[:rows, :columns]
    np.testing.assert_array_equal(y, wanted)
    return f"{MIRRORED}  <- these sizes get it" in kernel.explain(a, other, y)


@pytest.mark.parametrize(
    ("term", "result", "shape"),
    [
        (GRAM, "acc", (2, 70, 133)),
        (GRAM, "acc", (1, 9000, 67)),
        (GRAM, "Other[b, 0, i][:, None] + Other[b, 0, j] - 2 * acc", (1, 60, 70)),
    ],
)
def test_a_symmetric_result_is_mirrored(term, result, shape):
    assert check(term, result, shape)


@pytest.mark.parametrize(
    ("term", "result", "sides"),
    [
        ("A[b, k, i].T @ Other[b, k, j]", "acc", None),
        (GRAM, "Other[b, 0, i][:, None] - Other[b, 0, j] + acc", None),
        (GRAM, "acc", (60, 70)),
    ],
)
def test_any_other_is_computed_whole(term, result, sides):
    assert not check(term, result, (1, 60, 70), sides)
