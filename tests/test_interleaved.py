"""Records whose fields are loaded and stored apart, as pixels and complex numbers are."""

import ctypes
import mmap

import numpy as np
import pytest

import tilec

KERNELS = tilec.loads("""
@kernel
def rotate_fields(X: T[F * N], Y: T[F * N], F=2):
    for n in parallel(tiles(N)):
        for f in unroll(F):
            Y[F * n + (f + 1) % F] = X[F * n + f]

@kernel
def planes(X: T[N, F], Y: T[F, N], F=2):
    for n in parallel(tiles(N)):
        for f in unroll(F):
            Y[f, n] = X[n, f]

@kernel
def every_other(X: i16[2 * N - 1], Y: i32[N]):
    for n in parallel(tiles(N)):
        Y[n] = X[2 * n]

@kernel
def overlapping(X: i32[N], Y: i32[2 * N + 2]):
    for _ in parallel(1):
        places = 2 * arange(N) + arange(2)[:, None]
        Y[places] = X[:]
        Y[places + 1] = -X[:]

@kernel
def halves(X: i32[M, 2 * N], Y: i32[M, 2 * N], GAP=0):
    for m in parallel(M):
        for n in range(N):
            Y[m, n] = X[m, 2 * n] + X[m, 2 * n + 1]
            Y[m, N + n - GAP] = X[m, 2 * n] - X[m, 2 * n + 1]
""")


def beside_a_guard_page(values, at_end):
    """A copy of the values, such that reading one byte too far faults."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    for start in 0, 2 * page:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    start = 2 * page - values.nbytes if at_end else page
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@pytest.mark.parametrize(
    ("dtype", "fields"),
    [(np.uint8, 4), (np.int16, 2), (np.int16, 3), (np.float16, 4), (np.float32, 3), (np.int64, 4)],
)
def test_fields_share_loads_that_stay_inside_the_tensor(dtype, fields):
    for count, at_end in (96, False), (96, True), (101, True):
        records = (np.arange(count * fields) % 251 - 100).astype(dtype).reshape(count, fields)
        x = beside_a_guard_page(records, at_end)
        np.testing.assert_array_equal(KERNELS.planes(x, F=fields), records.T)
        rotated = KERNELS.rotate_fields(x.ravel(), F=fields)
        np.testing.assert_array_equal(rotated, np.roll(records, 1, 1).ravel())
    assert KERNELS.rotate_fields.emit("scheduled", x.ravel(), F=fields).count("store") == 1


def test_a_last_record_that_is_cut_short_is_not_read_whole():
    x = beside_a_guard_page(np.arange(-100, 91, dtype=np.int16), at_end=True)
    np.testing.assert_array_equal(KERNELS.every_other(x), x[::2])


def test_stores_that_overlap_keep_their_order():
    x = np.arange(1, 41, dtype=np.int32)
    np.testing.assert_array_equal(KERNELS.overlapping(x), [1, *np.repeat(-x, 2), 0])


@pytest.mark.parametrize("gap", [0, 1])
def test_a_loop_is_widened_only_if_its_stores_never_meet(gap):
    x = np.arange(3 * 80, dtype=np.int32).reshape(3, 80) ** 2
    expected = KERNELS.halves.options(target="interp")(x, GAP=gap)
    np.testing.assert_array_equal(KERNELS.halves(x, GAP=gap), expected)
    assert ("for n in tiles" in KERNELS.halves.emit("prepared", x, GAP=gap)) == (gap == 0)
