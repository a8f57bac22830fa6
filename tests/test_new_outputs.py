"""Outputs that Python makes hold zeros wherever the kernel does not write, cleared or not."""

import numpy as np
import pytest

import tilec

HEADING = "@kernel\ndef k(X: f32[M, N], Y: f32[M, N]):\n    "
ROWS = "for m in parallel(M):\n        "
WHOLE = [
    "for m, n in parallel(tiles(M), tiles(N)):\n        Y[m, n] = 1",
    "for m, n in parallel(M, N):\n        Y[m, n] = 1",
    ROWS + "for n in tiles(N):\n            Y[m, n] = 1",
    ROWS + "Y[m, 0::2], Y[m, 1::2] = X[m, 0::2], X[m, 1::2]",
    ROWS + "Y[m, 0], Y[m, 1:] = 1, X[m, 1:]",
    ROWS + "Y[m, :7] = X[m, :7]\n    " + ROWS + "Y[m, 7:] = X[m, 7:]",
    "if M > 5:\n        for m in parallel(M): Y[m, :] = 1\n"
    "    else:\n        for m in parallel(M): Y[m, :] = 2",
    "for i in range(20):\n        for m in parallel(M): Y[m, :] = i",
]
PARTIAL = [
    "for m, n in parallel(range(1, M), tiles(N)):\n        Y[m, n] = 1",
    "for m, n in parallel(M, tiles(N - 1)):\n        Y[m, n] = 1",
    "for m, n in parallel(M, range(0, N, 2)):\n        Y[m, n] = 1",
    "for m, n in parallel(M, tiles(N)):\n        Y[m, n] += 1",
    "for m in parallel(tiles(M)):\n        Y[m.index, m.index] = 1",
    ROWS + "if m != 3:\n            Y[m, :] = 1",
    ROWS + "for n in range(m):\n            Y[m, n] = 1",
    ROWS
    + "for n in range(N):\n            Y[m, n] = 1\n            if n == 9:\n                break",
    ROWS + "for _ in range(m):\n            Y[m, :] = 1",
    ROWS + "Y[m, 0::3], Y[m, 1::3] = X[m, 0::3], X[m, 1::3]",
    ROWS + "Y[m, 0], Y[m, 2:] = 1, X[m, 2:]",
    ROWS + "for n in tiles(N, 8):\n            Y[m, n.start] = 1",
    ROWS + "Y[m, :7] = X[m, :7]\n    " + ROWS + "Y[m, 8:] = X[m, 8:]",
    ROWS + "Y[m, :7] = Y[m, 7:14]\n    " + ROWS + "Y[m, 7:] = X[m, 7:]",
    "if M < 5:\n        for m in parallel(M): Y[m, :] = 1",
    "for i in range(M - 100):\n        for m in parallel(M): Y[m, :] = i",
]


@pytest.fixture
def dirty_numpy(monkeypatch):
    """What numpy.empty gives is NaN, so that it shows; and its calls are counted."""
    calls = []

    def empty(shape, dtype):
        calls.append(shape)
        return np.full(shape, np.nan, dtype)

    monkeypatch.setattr(np, "empty", empty)
    return calls


@pytest.mark.parametrize("body", WHOLE + PARTIAL)
def test_only_an_output_that_is_written_whole_is_left_uncleared(body, dirty_numpy):
    kernel = tilec.loads(HEADING + body).k.options(target="interp")
    x, expected = np.full((100, 120), 1, np.float32), np.zeros((100, 120), np.float32)
    kernel(x, expected)
    made = kernel(x)
    assert bool(dirty_numpy) == (body in WHOLE)
    assert (made == expected).all()


def test_the_answer_follows_constants_and_pinned_sizes(dirty_numpy):
    text = HEADING.replace("N]):", "N], first=0):") + ROWS + "Y[m, first:120] = X[m, :].max()"
    kernel = tilec.loads(text).k.options(target="interp")
    for columns, first in (120, 0), (120, 1), (121, 0):
        made = kernel(np.full((100, columns), 1, np.float32), first=first)
        assert made.sum() == 100 * (120 - first)
    assert len(dirty_numpy) == 1


@pytest.mark.parametrize("name", ["bool", "f2", "f4", "f8", *(k + b for k in "iu" for b in "1248")])
def test_repeated_calls_make_each_its_own_type_and_shape(name):
    text = "@kernel\ndef k(X: T[N], Y: T[N - cut], cut=0):\n    Y[0] = X[0]"
    kernel = tilec.loads(text).k.options(target="interp")
    for length, cut, kind in [(5, 0, name), (5, 2, name), (6, 2, name), (5, 0, "f4")] * 2:
        made = kernel(np.ones(length, kind), cut=cut)
        assert made.dtype.type is np.dtype(kind).type
        assert made.tolist() == [1] + [0] * (length - cut - 1)
