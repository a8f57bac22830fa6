"""Slices of run-time length, indexes from the end, masks and the reshaping of spans. Each kernel's
body is also run by NumPy itself."""

import textwrap

import numpy as np
import pytest

import tilec

SIZE = 150  # above the tile size of precise math, so that a slice is cut into several pieces
HEAD = """@kernel
def k(X: f64[N], A: f64[N, N], P: i32[N], Y: f64[N], Z: f64[N, 24], a: i64, b: i32, K=3):
    for _ in parallel(1):
"""
HELPERS = """
def halve(part, count):
    part[:count] /= 2
    part[-1] += len(part)
"""
BOUNDS = [(3, 140), (0, SIZE), (70, 71), (-100, -7), (20, 1000), (-1000, 90)]
EMPTY = [(9, 9), (50, 4), (1000, 2000), (5, -1000)]


def source_of(body):
    return HEAD + textwrap.indent(textwrap.dedent(body).strip(), " " * 8) + "\n" + HELPERS


def tensors():
    rng = np.random.default_rng(0)
    x, matrix = rng.integers(-9, 9, SIZE), rng.integers(-9, 9, (SIZE, SIZE))
    return {
        "X": x.astype(float),
        "A": matrix.astype(float),
        "P": rng.permutation(SIZE).astype(np.int32),
        "Y": np.zeros(SIZE),
        "Z": np.zeros((SIZE, 24)),
    }


def numpy_tiles(count, size=SIZE):
    class Span(np.ndarray):
        start = property(lambda self: int(self[0]))
        stop = property(lambda self: int(self[-1]) + 1)

    return [np.arange(i, min(i + size, count)).view(Span) for i in range(0, count, size)]


def check(body, bounds, options):
    kernel = tilec.loads(source_of(body)).k.options(**options)
    for a, b in bounds:
        got, expected = tensors(), tensors()
        kernel(**got, a=a, b=b)
        names = {**vars(np), "tiles": numpy_tiles, "N": SIZE, "K": 3, "a": a, "b": b}
        exec(HELPERS + textwrap.dedent(body), {**names, "min": min, "max": max, **expected})
        for name, value in expected.items():
            np.testing.assert_allclose(got[name], value, 1e-12, 1e-12, err_msg=f"{name} {a}:{b}")


ANY_LENGTH = {
    "sums": """
        x = X[a:b]
        Y[0], Y[1], Y[2], Y[3] = x.sum(), x @ x, (x * X[P[a:b]]).sum(), len(x)
        Y[4], Y[5], Y[6] = (x > 7).any(), (x > -9).all(), (x[::2] != 0).sum()
        Y[7], Y[8], Y[9] = X[a:].sum(), X[b:a:-3].sum(), A[a:b, :b].sum()
        Y[10], Y[11] = X[a :: b % 3 + 1].sum(), (arange(a, b) * 0.5).sum()
        Y[12], Y[13] = X[:][a:b].sum(), (x[1:] * x[:-1] * diff(x)).sum()
        Y[14], Y[15] = x[::-1] @ x, einsum("i,ij,j", x, A[a:b, a:b], x)
    """,
    "stores": """
        Y[a:b] = 2 * X[a:b] - A[a:b, a:b] @ X[a:b]
        Z[a:b, :4] = A[a:b, :b] @ A[:b, :4]
        Z[:4, 4:8] = A[:4, a:b] @ A[a:b, :4]
        Z[a:b, 8] = X[a:b].cumsum()
        Z[a:b, 9:12] = A[a:b, :3].cumsum(0)
        Z[P[a:b], 12] += X[a:b]
        t = X[:] + 0
        t[a:b] = 1
        Z[:, 13] = t
        A[a:b, a:b] -= A[a:b, a:b].sum(1, keepdims=True)
    """,
    "shifts in place": """
        n = max(0, min(b, N - 2))
        X[:n] = X[2 : n + 2]
        A[1, 2 : n + 2] = A[1, :n] * 2
    """,
}

SOME_LENGTH = {
    "statistics": """
        x = X[a:b]
        e = exp(x - x.max())
        Y[a:b] = e / e.sum()
        Z[0, 0], Z[0, 1], Z[0, 2], Z[0, 3] = x.mean(), x.var(), x.argmax(), x.argmin()
        Z[0, 4], Z[0, 5], Z[0, 6] = x[0], x[-1], A[a:b, :5].argmax()
        Z[1, :5], Z[a:b, 23] = A[a:b, :5].min(0), A[a:b, a:b].argmax(1)
        y = x + 0
        y[y < 0] = 0
        Z[2, 0] = y.sum()
    """,
}

FIXED = {
    "elimination": """
        for k in range(4):
            A[k, k] += 50
            A[k + 1 :, k] /= A[k, k]
            A[k + 1 :, k + 1 :] -= A[k + 1 :, k, None] * A[k, k + 1 :]
            row = A[k, k:]
            for i in range(k + 1, 6):
                A[i, k:] -= row / 4
            A[k:, k] = A[k:, k] - A[k:, :k] @ A[k, :k] / 1000
    """,
    "from the end": """
        x, last = X[:], -2
        Y[0], Y[1], Y[2], Y[3], Y[4] = X[-1], X[-K], X[-N], x[last], X[-K - 1]
        Y[5], Y[6], Y[7] = X[-K:].sum(), X[: -K + 1].sum(), x[-2 * K : -1].sum()
        Y[8], Y[9], Y[10] = X[-1:-5:-1] @ x[:4], A[-1, -2], X[: -(K - 3)].sum()
        Y[-1], Y[-4:-2], Y[12:14], Y[14:16] = 1, 2, X[[0, -1]], A[-1, array([-2, 3])]
        for n in tiles(N, 64):
            Y[11] += X[n][-1]
    """,
    "masks": """
        x, t = X[:] + 0, A[:, :4] + 0
        x[x < 0] = 0
        x[x > 5] *= -2
        low = x < 3
        x[low] = exp(X[low]) + x[low]
        t[x > 2] = arange(4)
        t[:, arange(4) > 2] = -1
        t[t == 4] += 100
        t[0, t[1] > 0] = 7
        Y[:], Z[:, :4] = x, t
        Y[X[:] > 6] = 9
        Z[low, 5] = X[low]
    """,
    "parts of tensors": """
        halve(X[a:b], b - 9)
        halve(A[-2, -9:-1], a)
        halve(A[a:b, 5:9], a)
        halve(A[100 : 100 + b, 0], a)
    """,
    "reshapes": """
        for n in tiles(144, 64):
            x = X[n]
            blocks = x.reshape(-1, 16)
            top = abs(blocks).max(-1, keepdims=True)
            Y[n] = (blocks / top).reshape(-1)
            Z[n.start // 16 : n.stop // 16, 0] = top[:, 0]
            Z[0, 1] += top.min()
            Z[n, 2] = (blocks - blocks.mean(-1, keepdims=True)).reshape(len(n))
            Z[1, 1] += stack((x, -x * x)).reshape(-1)[::3].sum()
        for m in tiles(70):
            pairs = stack((X[m], -X[m]), -1).reshape(-1)
            Z[2 * m.start : 2 * m.stop, 3] = pairs
            Z[2, 1] += pairs @ A[0, 2 * m.start : 2 * m.stop]
        for m in tiles(20, 8):
            Z[3 * m.start : 3 * m.stop, 4] = A[m, :3].reshape(-1)
        for n in tiles(128, 64):
            Z[n, 5] = X[n].reshape(4, 16).T.reshape(n.shape)
        Z[:b, 6:8] = X[a : a + 2 * b].reshape(-1, 2)
    """,
}
CASES = {
    **{name: (body, BOUNDS + EMPTY) for name, body in ANY_LENGTH.items()},
    **{name: (body, BOUNDS) for name, body in SOME_LENGTH.items()},
    **{name: (body, [(3, 70)]) for name, body in FIXED.items()},
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "options",
    [
        {"target": "interp", "math": "precise"},
        {"target": "cpu"},
        pytest.param({"target": "cpu", "math": "precise"}, marks=pytest.mark.slow),
        pytest.param({"target": "opencl"}, marks=pytest.mark.slow),
    ],
    ids=lambda options: "-".join(options.values()),
)
def test_the_result_is_numpys(name, options):
    check(*CASES[name], options)


def test_lengths_that_differ_fail_the_launch():
    kernel = tilec.loads(source_of("Y[:a] = X[:b]")).k
    kernel(**tensors(), a=5, b=5)
    with pytest.raises(tilec.Error, match=":4:.*a check on this line failed"):
        kernel(**tensors(), a=5, b=6)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("Y[:b] = sort(X[:b])", "cannot be sorted"),
        ("Y[0] = concatenate((X[:b], X[:b])).sum()", "whose length varies"),
        ("t = X[:b]\nfor i in range(a):\n    t = t * 2\nY[:b] = t", "carried by a loop"),
        ("t = 0\nfor i in range(a):\n    t = t + X[:i]\nY[0] = t.sum()", "carried by a loop"),
        ("t = X[:b]\nt[0] = 1\nY[:b] = t", "changed in part"),
        ("t = X[:b]\nX[0] = 1\nY[0] = t.sum()", "store on line 5 may have changed"),
        ("t = X[:b] + 1\nfor i in range(a):\n    X[i] = t.sum()", "may have changed"),
        ("X[:b] = X[:b][::-1]", "may overlap"),
        ("A[:b, :b] = A[:b, :b].T", "may overlap"),
        ("X[1 : b + 1] = X[:b] + X[2 : b + 2]", "may overlap"),
        ("Y[0] = X[:b].cumsum()[-1]", "in order"),
        ("x = X[:]\nY[0] = x[x > 0].sum()", "would depend on data"),
        ("x = X[:]\nY[x > 0] = x[x > 0] - x[x > 0].mean()", "would depend on data"),
        ("x = X[:]\nY[x > 0] = x[x < 0]", "would depend on data"),
        ("x = X[:]\nY[x > 0] = x", "cannot be spread"),
        ("for n in tiles(N):\n    Y[X[n] > 0] = 1", "does not fit"),
        ("for n in tiles(N):\n    Y[0] += X[n].reshape(-1, 2).max(-1).sum()", "cannot reshape"),
    ],
)
def test_a_refusal_says_why(body, words):
    with pytest.raises(tilec.Error, match=words):
        tilec.loads(source_of(body)).k.options(target="interp")(**tensors(), a=1, b=2)
