"""Sorts, scans and arg-reductions of long rows on the CPU, against NumPy."""

import numpy as np
import pytest

SOURCE = """\
@kernel
def rows(X: T[M, N], Sorted: T[M, N], Order: i64[M, N], Sums: S[M, N], Tops: T[M, N],
         Ends: i64[M, 2], count: i64):
    for m in parallel(M):
        for n in tiles(min(count, N), 300):
            x = X[m, n]
            Sorted[m, n], Order[m, n] = sort(x), argsort(x)
            Sums[m, n], Tops[m, n] = x.cumsum(0), scan(larger, x, 0)
            Ends[m, 0], Ends[m, 1] = x.argmin(), x.argmax()


def larger(left, right):
    return maximum(left, right)
"""
SLOW_TYPES = ["f64", "i8", "u16", "i32", "u32", "i64", "u64"]


def make_rows(element):
    """Few distinct values, so that stability shows; float rows end in ever stranger ones."""
    dtype = np.dtype(f"{element[0]}{int(element[1:]) // 8}")
    random = np.random.default_rng(0)
    rows = random.integers(-40, 40, (4, 300)).astype(dtype)
    if dtype.kind == "f":
        extremes = [np.inf], [-0.0, 0.0], [np.nan, -np.inf, -np.nan]
    else:
        extremes = [np.iinfo(dtype).max], [np.iinfo(dtype).min], [0]
    for row, values in zip(rows[1:], extremes):
        row[random.integers(0, 300, 60)] = np.resize(np.array(values, dtype), 60)
    return rows


@pytest.mark.parametrize(
    "element", ["f32", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_TYPES)]
)
def test_long_rows(tilec, tmp_path, element):
    (tmp_path / "rows.tile").write_text(SOURCE)
    rows = make_rows(element)
    np.save(tmp_path / "X.npy", rows)
    sums = element if element[0] == "f" else "i64"
    for count in 2, 16, 17, 48, 127, 256, 300:
        arguments = f"X={tmp_path}/X.npy", f"S={sums}", f"count={count}"
        tilec("run", tmp_path / "rows.tile", *arguments, "--out", tmp_path / str(count))
        got = {path.stem: np.load(path)[:, :count] for path in (tmp_path / str(count)).iterdir()}
        x = rows[:, :count]
        order = np.argsort(x, kind="stable")
        np.testing.assert_array_equal(got["Order"], order)
        assert got["Sorted"].tobytes() == np.take_along_axis(x, order, 1).tobytes()
        np.testing.assert_array_equal(got["Sums"], x.cumsum(1).astype(got["Sums"].dtype))
        np.testing.assert_array_equal(got["Tops"], np.maximum.accumulate(x, 1))
        np.testing.assert_array_equal(got["Ends"][:, 0], x.argmin(1))
        np.testing.assert_array_equal(got["Ends"][:, 1], x.argmax(1))
