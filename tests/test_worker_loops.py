"""The CPU's loops that take another way at run time give what the plain ones give."""

import numpy as np
import pytest

from tilec import load

RANDOM = np.random.default_rng(15)


def run(tilec, tmp_path, source, *words, **arrays):
    """The outputs by name, and the text of `explain`."""
    (tmp_path / "k.tile").write_text(source)
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    given = [tmp_path / "k.tile", *words, *(f"{name}={tmp_path / name}.npy" for name in arrays)]
    tilec("run", *given, "--out", tmp_path / "out")
    outputs = {path.stem: np.load(path) for path in (tmp_path / "out").iterdir()}
    return outputs, tilec("explain", *given).stdout


def padded(x, rows, columns):
    inside = (rows >= 0) & (rows < x.shape[0]) & (columns >= 0) & (columns < x.shape[1])
    return np.where(inside, x[rows.clip(0, x.shape[0] - 1), columns.clip(0, x.shape[1] - 1)], 0)


SHIFTS = """
@kernel
def shifts(X: T[H, W], Shift: i64[H], Y: T[H, W], Moved: T[H, W], Sums: T[H]):
    for h, w in parallel(tiles(H), tiles(W)):
        Y[h, w] = X[h - 1, w + 1] + X[h + 1, w - 1] + X[h, 2 * w - 9] + X[h, W - w]
        Y[h, w] += X[Shift[h], 3][:, None]
    for i in parallel(H):
        total = 0
        for w in tiles(W):
            total += X[i, w + Shift[i]].sum()
            Moved[i, w - Shift[i]] = X[i, w]
        Sums[i] = total
"""


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 67), (np.int16, 300)])
def test_interior_of_rows(tilec, tmp_path, dtype, width):
    shift = np.array([0, 1, -1, 8, -17, width - 1, -width, 2**62, -(2**62), 2**63 - 400, 2**32])
    x = RANDOM.integers(1, 50, (len(shift), width)).astype(dtype)
    out, text = run(tilec, tmp_path, SHIFTS, X=x, Shift=shift)
    h, w = np.indices(x.shape)
    taps = (h - 1, w + 1), (h + 1, w - 1), (h, 2 * w - 9), (h, width - w), (shift[h], 3)
    np.testing.assert_array_equal(
        out["Y"], sum(padded(x, *np.broadcast_arrays(*tap)) for tap in taps)
    )
    np.testing.assert_array_equal(out["Moved"], padded(x, h, w + shift[:, None]))
    np.testing.assert_array_equal(out["Sums"], out["Moved"].sum(1))
    assert text.count("only at the edges") >= 3


SLICES = """
@kernel
def slices(X: f32[M, N], Z: f32[K], Y: f32[M, 16]):
    for m in parallel(tiles(M)):
        Y[m, :] = X[m, 0:16] + X[m, 24:40] + Z[2 * m + 1, None]
"""


@pytest.mark.parametrize(("width", "count"), [(40, 10), (39, 10), (40, 9)])
def test_checks_that_the_sizes_settle(tilec, tmp_path, width, count):
    x, z = RANDOM.random((5, width), np.float32), RANDOM.random(count, np.float32)
    out, text = run(tilec, tmp_path, SLICES, X=x, Z=z)
    x, z = np.pad(x, ((0, 0), (0, 1))), np.pad(z, (0, 1))
    np.testing.assert_array_equal(out["Y"], x[:, :16] + x[:, 24:40] + z[1:10:2, None])
    assert ("the sizes settle  <-" in text) == ((width, count) == (40, 10))


SPARSE = """
@kernel
def sparse(Start: i64[M + 1], Column: i64[E], Value: f32[E], X: f32[N], Y: f32[3, M]):
    for i in parallel(M):
        dot, total, top = 1.0, 0.0, -inf
        for e in range(Start[i], Start[i + 1]):
            dot += Value[e] * X[Column[e]]
        for k in tiles(range(Start[i], Start[i + 1])):
            total += Value[k].sum()
            top = maximum(top, Value[k].max())
        Y[0, i], Y[1, i], Y[2, i] = dot, total, top
"""


def test_short_and_long_rows(tilec, tmp_path):
    start = np.cumsum([0, 0, 1, 2, 15, 16, 17, 0, 127, 128, 129, 5000])
    column = RANDOM.integers(0, 22, start[-1])
    value, x = (RANDOM.integers(-9, 9, n).astype(np.float32) for n in (start[-1], 20))
    outside = np.append(start, [start[-1] - 3, start[-1] + 4])
    out, text = run(tilec, tmp_path, SPARSE, Start=outside, Column=column, Value=value, X=x)
    rows = [slice(a, b) for a, b in zip(outside, outside[1:], strict=False)]
    x = np.pad(x, (0, 2))
    expected = [
        (1 + value[r] @ x[column[r]], value[r].sum(), value[r].max(initial=-np.inf)) for r in rows
    ]
    expected[-1] = (*expected[-1][:2], max(expected[-1][2], 0))
    np.testing.assert_array_equal(out["Y"].T, expected)
    assert "turn out short  <-" in text


PLACES = """
@kernel
def places(X: T[M, N], Y: i64[2, M]):
    for m in parallel(tiles(M)):
        Y[0, m], Y[1, m] = X[m, :].argmax(-1), X[m, :].argmin(-1)
"""


@pytest.mark.parametrize(
    ("dtype", "length"), [(np.float32, 1003), (np.float64, 512), (np.uint8, 2100)]
)
def test_place_of_an_extreme(tilec, tmp_path, dtype, length):
    floating = np.issubdtype(dtype, np.floating)
    rare = [np.nan, np.inf, -np.inf, -0.0, 0.0, 200] if floating else [0, 255, 200]
    x = RANDOM.integers(1, 200, (300, length)).astype(dtype)
    x[1::2] = -x[1::2]
    for row in x:
        row[RANDOM.integers(0, length, 3)] = RANDOM.choice(rare, 3)
    x[: len(rare)] = np.array(rare)[:, None]
    x[10:13] = 7
    x[10, -1], x[11, -1], x[12, -1] = 8, 6, rare[0]
    out, _ = run(tilec, tmp_path, PLACES, X=x)
    np.testing.assert_array_equal(out["Y"], [x.argmax(1), x.argmin(1)])


ROWS = """
@kernel
def rows(W: f16[N, K], X: f32[K], Ids: i64[B, L], Y: f32[N], Bags: f32[B, K]):
    for n in parallel(tiles(N)):
        acc = f32(n)
        for k in tiles(K):
            acc += W[n, k] @ X[k]
        Y[n] = acc
    for b, k in parallel(B, tiles(K)):
        bag = 0.0
        for i in range(L):
            bag += W[Ids[b, i], k]
        Bags[b, k] = bag
"""


def test_distant_and_gathered_rows(tilec, tmp_path):
    w = RANDOM.integers(-9, 9, (1237, 301)).astype(np.float16)
    x, ids = RANDOM.integers(-9, 9, 301).astype(np.float32), RANDOM.integers(0, 1240, (3, 77))
    out, text = run(tilec, tmp_path, ROWS, W=w, X=x, Ids=ids)
    w = w.astype(np.float32)
    np.testing.assert_array_equal(out["Y"], w @ x + np.arange(1237))
    np.testing.assert_array_equal(out["Bags"], np.pad(w, ((0, 3), (0, 0)))[ids].sum(1))
    assert "rows that lie far apart" in text
    assert "gathered rows added up a tile at a time  <-" in text


PIXELS = """
@kernel
def pixels(X: T[H, W, 3], Grey: i32[H, W], Swapped: T[H, W, 3]):
    for h, w in parallel(tiles(H), tiles(W)):
        Grey[h, w] = i32(X[h, w, 0]) + 2 * i32(X[h, w + 1, 1]) + 4 * i32(X[h, w - 1, 2])
        for c in range(3):
            Swapped[h, w, c] = X[h, w, 2 - c]
"""


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_interleaved_channels_at_any_stride(tmp_path, dtype):
    (tmp_path / "k.tile").write_text(PIXELS)
    kernel = load(tmp_path / "k.tile").pixels
    wide = RANDOM.integers(0, 200, (5, 77, 4)).astype(dtype)
    for x in wide[..., :3].copy(), wide[..., :3]:
        grey, swapped = kernel(x)
        near = np.pad(x.astype(int), [(0, 0), (1, 1), (0, 0)])
        np.testing.assert_array_equal(grey, x[..., 0] + 2 * near[:, 2:, 1] + 4 * near[:, :-2, 2])
        np.testing.assert_array_equal(swapped, x[..., ::-1])
        assert ("follow one another  <-" in kernel.explain(x)) == x.flags.c_contiguous


FLAT = """
@kernel
def flat(X: f32[B, H, W], Y: f32[B, H, W]):
    for m in parallel(tiles(B * H * W)):
        rest = m % (H * W)
        Y[m // (H * W), rest // W, m % W] = X[m // W // H, m // W % H - 1, rest % W] + m + m % 7
"""


@pytest.mark.parametrize("shape", [(3, 5, 19), (3, 5, 2), (2, 0, 9)])
def test_a_flat_index_gets_its_counters_back(tilec, tmp_path, shape):
    x = RANDOM.integers(0, 99, shape).astype(np.float32)
    outputs, text = run(tilec, tmp_path, FLAT, X=x)
    m = np.arange(x.size).reshape(shape)
    above = np.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1]
    np.testing.assert_array_equal(outputs["Y"], above + m + m % 7)
    assert ("of its flat index  <-" in text) == (shape[2] > 5)


CROSSWISE = """
@kernel
def crosswise(A: T[M, N], B: T[N, M], Y: T[M, N], Tops: T[M]):
    for m, n in parallel(tiles(M), tiles(N)):
        Y[m, n] = A[m, n] - 2 * B[n - 1, m].T
    for m in parallel(tiles(M)):
        Tops[m] = (A[m, :] + B[:, m].T).max(-1)
"""


def test_a_crosswise_load_is_transposed(tilec, tmp_path):
    a, b = (RANDOM.integers(0, 99, shape).astype(np.float32) for shape in [(301, 277), (277, 301)])
    outputs, text = run(tilec, tmp_path, CROSSWISE, A=a, B=b)
    np.testing.assert_array_equal(outputs["Y"], a - 2 * np.pad(b, [(1, 0), (0, 0)])[:-1].T)
    np.testing.assert_array_equal(outputs["Tops"], (a + b.T).max(-1))
    assert text.count("it lies crosswise") == 2
