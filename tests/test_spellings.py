"""Scalar loops, short rows and columns, which the compiler gives other forms."""

import numpy as np
import pytest

import tilec

RANDOM = np.random.default_rng(15)
KERNELS = tilec.loads("""
@kernel
def search(X: T[M, N], Best: T[M], Place: i64[M], Least: T[M]):
    for m in parallel(M):
        best, place, least = X[m, 0], 0, X[m, 0]
        for n in range(N):
            if X[m, n] > best:
                best, place = X[m, n], n
        for n in range(N):
            if X[m, n] < least:
                least = X[m, n]
        Best[m], Place[m], Least[m] = best, place, least

@kernel
def positives(X: f32[M, N], Total: f32[M], Count: i64[M]):
    for m in parallel(M):
        total, count = -0.0, 0
        for n in range(N):
            if X[m, n] > 0:
                total += X[m, n]
            else:
                count -= 1
        Total[m], Count[m] = total, count

@kernel
def no_programs(X: i32[N], Y: i32[N], Total: i64[1]):
    total = 0
    for n in range(N):
        total += X[n]
        Y[n] = 2 * X[n]
    Total[0] = total + 1

@kernel
def there_and_back(X: i32[B, N, 5], Y: i32[B, N, 5], Short: i32[B, N - 2]):
    for b in parallel(B):
        for i in range(1, N):
            Y[b, i] = X[b, i] + 3 * Y[b, i - 1]
        for i in range(2, N + 1):
            Y[b, N - i, 0] -= Y[b, N - i + 1, 0]
        for i in range(N):
            Short[b, N - 1 - i] = Short[b, N - i] + 1

@kernel
def planes_convolved(X: f32[C, H, W], K: f32[F, C, 2], Y: f32[F, H, W - 1]):
    for _ in parallel(1):
        total = 0
        for s in range(2):
            total += einsum("fc,chw->fhw", K[:, :, s], X[:, :, s : s + W - 1])
        Y[:] = total

@kernel
def scaled_rows(A: i32[M, K], B: i32[K, N], Y: i32[M, N]):
    for m in parallel(M):
        for k in range(K):
            Y[m] += A[m, k] * B[k]

@kernel
def centre(X: i32[M, N], Y: i64[M, N]):
    for m in parallel(M):
        total = 0
        for n in tiles(N):
            total += X[m, n].sum() + len(n)
        for n in tiles(N):
            Y[m, n] = X[m, n] + X[m, n - 1] - total

@kernel
def columns(X: i32[M, N], Y: i32[M, N]):
    for n in parallel(N):
        Y[:, n] = X[:, n] - X[:, n].max()

@kernel
def mirror(X: T[H, W, C], Y: T[H, W, C]):
    for h, w in parallel(H, W):
        for c in range(C):
            Y[h, w, c] = X[h, W - 1 - w, C - 1 - c] + c

@kernel
def rotate_in_place(X: i32[N, 3]):
    for n in parallel(N):
        X[n, 0] = X[n, 1]
        X[n, 1] = X[n, 2]
        X[n, 2] = X[n, 0]

@kernel
def bytes_mixed(A: u8[N], B: i8[N], Y: i64[4, N]):
    for n in parallel(tiles(N)):
        a, b = i64(A[n]), i64(B[n])
        Y[0, n] = a * a // 255
        Y[1, n] = (b - 128 * a) // 7 + (b % 5)
        Y[2, n] = where(a * 257 > b, abs(b * 256), -a) >> 1
        Y[3, n] = a * a * a * 255

@kernel
def saturate(X: f32[N], Y: u8[N], Z: i16[N], Inner: u8[N]):
    for n in parallel(tiles(N)):
        Y[n], Z[n], Inner[n] = clip(X[n], 0, 255), X[n], clip(X[n], 1, 254)

@kernel
def scatter_add(G: T[N, D], Ids: i64[N], Y: T[V, D]):
    for n in parallel(N):
        atomic_add(Y[Ids[n]], G[n])

@kernel
def add_rows(X: i32[M, N], Y: i32[N], Count: i32[2]):
    for m in parallel(tiles(M)):
        atomic_add(Y[arange(N) + 0 * m[:, None]], X[m, :])
        atomic_add(Count[0 * m.index + N % 2], 1)

@kernel
def rolled(X: i32[M, N], Y: i32[M, N]):
    for m in parallel(M):
        Y[m] = roll(X[m], 21) - 2 * roll(X[m] + 1, -32)

@kernel
def whole_attention(Q: f32[L, D], K: f32[L, D], Y: f32[L, D]):
    for _ in parallel(1):
        scores = tril(Q @ K.T)
        Y[:, :] = (scores - scores.max(-1, keepdims=True)) @ K

@kernel
def box_sums(X: u8[H, W, 3], Y: i32[H - 2, W - 2, 3]):
    for y, x in parallel(H - 2, W - 2):
        Y[y, x] = X[y : y + 3, x : x + 3].sum((0, 1))

@kernel
def whole_image(X: i32[H, W], Y: i64[H - 2, W]):
    for _ in parallel(1):
        x = X[:, :] - X[:, :].sum(1, keepdims=True)
        Y[:, :] = x[2:] - x[:-2]

@kernel
def whole_product(A: f32[M, K], B: f32[K, N], Y: f32[M, N]):
    for m in parallel(M):
        Y[m] = maximum(A[m] @ B, 0)

@kernel
def joined(A: i32[M, 101], B: i32[M, 3], Y: i32[M, 205]):
    for m in parallel(M):
        Y[m] = concatenate((A[m], B[m], -A[m])) + 1
""")


def integers(*shape, dtype=np.int32):
    return RANDOM.integers(-50, 50, shape).astype(dtype)


def test_search_passes_over_nan_and_keeps_the_first_of_equals():
    x = -np.abs(integers(6, 301, dtype=np.float32)) - 1
    x[0, 7] = x[1, 0] = x[2, 1:] = np.nan
    x[3, [100, 200]] = -0.0, 0.0
    x[4], x[4, 1] = -np.inf, np.nan
    plain = KERNELS.search.options(numeric_core=False)
    for actual, expected in zip(KERNELS.search(x), plain(x), strict=True):
        assert actual.tobytes() == expected.tobytes()
    assert KERNELS.search.emit("prepared", x).count("arg_reduce") == 2


def test_steps_under_a_condition():
    x = integers(3, 77, dtype=np.float32)
    x[0], x[1, 5] = -1, np.nan
    total, count = KERNELS.positives(x)
    np.testing.assert_array_equal(total, x.sum(1, where=x > 0))
    np.testing.assert_array_equal(count, -(~(x > 0)).sum(1))
    assert "reduce" in KERNELS.positives.emit("prepared", x)


@pytest.mark.parametrize("length", [0, 300])
def test_loop_outside_all_programs(length):
    x = integers(length)
    y, total = KERNELS.no_programs(x)
    np.testing.assert_array_equal(y, 2 * x)
    assert total == x.sum() + 1


def test_rows_summed_in_a_tensor_are_a_product():
    a, b, y = integers(9, 40), integers(40, 21), integers(9, 21)
    expected = y + a @ b
    np.testing.assert_array_equal(KERNELS.scaled_rows(a, b, y), expected)
    assert "mma" in KERNELS.scaled_rows.emit("prepared", a, b)


def test_each_length_of_many_short_rows_is_pinned():
    for length in 3, 10, 3:
        x = integers(70, length)
        expected = x + np.pad(x, ((0, 0), (1, 0)))[:, :-1] - x.sum(1, keepdims=True) - length
        np.testing.assert_array_equal(KERNELS.centre(x), expected)
    assert "neighbouring programs joined  <-" in KERNELS.centre.explain(x)
    assert "short row in one tile" not in KERNELS.centre.explain(x[:5])


def test_programs_that_take_columns():
    x = integers(300, 37)
    np.testing.assert_array_equal(KERNELS.columns(x), x - x.max(0))
    assert "neighbouring programs joined  <-" in KERNELS.columns.explain(x)


@pytest.mark.parametrize(("dtype", "channels"), [(np.uint8, 3), (np.float64, 2), (np.int16, 4)])
def test_pixels_are_interleaved(dtype, channels):
    x = integers(2, 131, channels, dtype=dtype)
    expected = x[:, ::-1, ::-1] + np.arange(channels, dtype=dtype)
    np.testing.assert_array_equal(KERNELS.mirror(x), expected)
    assert "short row stored at once  <-" in KERNELS.mirror.explain(x)


def test_stores_of_a_row_stay_behind_its_loads():
    x = integers(100, 3)
    np.testing.assert_array_equal(KERNELS.rotate_in_place(x.copy()), x[:, [1, 2, 1]])


def test_narrowed_arithmetic_on_every_pair_of_bytes():
    a, b = np.indices((256, 256)).reshape(2, -1) - [[0], [128]]
    third = np.where(a * 257 > b, abs(b * 256), -a) >> 1
    expected = a * a // 255, (b - 128 * a) // 7 + b % 5, third, a**3 * 255
    given = a.astype(np.uint8), b.astype(np.int8)
    np.testing.assert_array_equal(KERNELS.bytes_mixed(*given), expected)
    assert "u16[" in KERNELS.bytes_mixed.emit("scheduled", *given)


def test_floats_saturate_to_narrow_integers():
    x = np.array([np.nan, np.inf, -np.inf, -0.5, 0.9, 254.9, 255.5, 32767.5, -32768.5, -4e4], "f4")
    bounds = (0, 255), (-32768, 32767), (1, 254)
    for actual, (low, high) in zip(KERNELS.saturate(x), bounds, strict=True):
        np.testing.assert_array_equal(actual, np.trunc(np.nan_to_num(x.clip(low, high))))


@pytest.mark.parametrize(("dtype", "width", "step"), [(np.float32, 37, 1), (np.int64, 5, 2)])
def test_private_copy_of_a_table(dtype, width, step):
    g, ids = integers(4000, width, dtype=dtype), RANDOM.integers(-2, 12, 4000)
    table = integers(10, step * width + 3, dtype=dtype)
    expected, inside = table.copy(), (ids >= 0) & (ids < 10)
    np.add.at(expected[:, :-3:step], ids[inside], g[inside])
    KERNELS.scatter_add.options(threads=3)(g, ids, table[:, :-3:step])
    np.testing.assert_array_equal(table, expected)


@pytest.mark.parametrize("precise", [False, True])
def test_private_copy_is_updated_at_one_place_again_and_again(precise):
    x = integers(300, 5)
    y, count = KERNELS.add_rows.options(math="precise" if precise else "default")(x)
    np.testing.assert_array_equal(y, x.sum(0))
    np.testing.assert_array_equal(count, [0, 300])


def test_rolls_of_long_rows():
    x = integers(2, 333)
    expected = np.roll(x, 21, 1) - 2 * np.roll(x + 1, -32, 1)
    np.testing.assert_array_equal(KERNELS.rolled(x), expected)


def test_small_window_is_written_out():
    x = integers(4, 45, 3, dtype=np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (0, 1))
    np.testing.assert_array_equal(KERNELS.box_sums(x), windows.sum((-1, -2)))
    assert "reduce" not in KERNELS.box_sums.emit("scheduled", x)


def test_long_parts_that_end_within_a_vector():
    a, b = integers(2, 101), integers(2, 3)
    np.testing.assert_array_equal(KERNELS.joined(a, b), np.hstack((a, b, -a)) + 1)


def test_large_array_is_cut_into_programs():
    x = integers(203, 170)
    centred = x - x.sum(1, keepdims=True)
    np.testing.assert_array_equal(KERNELS.whole_image(x), centred[2:] - centred[:-2])
    assert "cut into tiles  <-" in KERNELS.whole_image.explain(x)


def test_only_the_stored_one_of_two_equal_axes_is_cut():
    q, k = RANDOM.integers(-3, 3, (2, 190, 9)).astype(np.float32)
    scores = np.tril(q @ k.T)
    expected = (scores - scores.max(-1, keepdims=True)) @ k
    np.testing.assert_array_equal(KERNELS.whole_attention(q, k), expected)
    assert KERNELS.whole_attention.emit("scheduled", q, k).count("tiles(") == 1


def test_product_of_whole_axes_is_blocked():
    a, b = integers(3, 300, dtype=np.float32), integers(300, 257, dtype=np.float32)
    np.testing.assert_array_equal(KERNELS.whole_product(a, b), np.maximum(a @ b, 0))
    assert "cut into tiles  <-" in KERNELS.whole_product.explain(a, b)


def test_what_an_iteration_stores_for_the_next_is_carried():
    """The last loop starts outside its tensor, where nothing is stored."""
    x = integers(3, 30, 5)
    expected = KERNELS.there_and_back.options(target="interp")(x)
    for actual, wanted in zip(KERNELS.there_and_back(x), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)
    loops = KERNELS.there_and_back.emit("prepared", x).split("for i in")[1:]
    assert ["carrying" in loop.splitlines()[0] for loop in loops[:3]] == [True, True, False]


def test_a_lone_program_shares_out_an_axis_that_it_stores():
    x, k = integers(64, 20, 21, dtype=np.float32), integers(70, 64, 2, dtype=np.float32)
    expected = sum(np.einsum("fc,chw->fhw", k[..., s], x[..., s : s + 20]) for s in range(2))
    np.testing.assert_array_equal(KERNELS.planes_convolved(x, k), expected)
    assert "a whole axis shared among programs  <-" in KERNELS.planes_convolved.explain(x, k)
