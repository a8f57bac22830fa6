"""Plain kernels at awkward shapes on GPUs: the plan that each gets, and its result.

The inputs are small integers or quarters, so every result is exact in any order of its sums.
"""

from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view as windows

import tilec as package

KERNELS = Path(__file__).parent / "kernels" / "shapes.tile"
HOPPER = ("--target", "cuda", "--arch", "sm_90a")


def pad_and_test(x):
    return np.pad(x, 1), np.pad(x, 1) > 2


def cross(x):
    x = np.pad(x, 1)
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]


def alternate(x):
    signs = (-1) ** np.arange(len(x))[:, None]
    return (x * signs).cumsum(0) * signs


def squares(a, b):
    return ((a[:, None] - b) ** 2).sum(-1)


def fill_forward(x):
    marks = np.maximum.accumulate(np.where(x > 3, np.arange(x.shape[1]), 0), 1)
    return np.take_along_axis(x, marks, 1)


def order_tiles(x):
    return np.concatenate(
        [np.argsort(x[n : n + 300], kind="stable") for n in range(0, len(x), 300)]
    )


def centre_groups(x):
    groups = x.reshape(len(x), -1, 8, x.shape[2] // 8)
    return (groups - groups.max((1, 3), keepdims=True)).reshape(x.shape)


def sized(x):
    m, n = np.indices(x.shape)
    return x + 1, x + np.minimum(4, len(x) - m // 4 * 4) + n // 8 * 8


def first_peak(x):
    best = np.nanmax(x, 1, initial=3)
    return best, np.where(best > 3, 2 * (x == best[:, None]).argmax(1), -1)


def mark(x):
    x = x.copy()
    x[:, 1] -= 9 * (np.arange(x.shape[2]) == np.arange(len(x))[:, None] % (x.shape[2] + 2) - 1)
    x[:, :, 0] = x.max(2)
    return x


def window_places(x):
    x = windows(x, (3, 3)).reshape(len(x) - 2, -1, 9)
    return x.argmax(2), np.median(x, 2)


def keep_rows(x):
    (places,) = np.nonzero(x[:, 0] > 1)
    rows, rest = x[places] + np.arange(len(places))[:, None] % 3, len(x) - len(places)
    return np.pad(rows, ((0, rest), (0, 0))), np.pad(places, (0, rest)), len(places)


def normals(a, b):
    return np.cross(a, b) - np.cross(a, b).max(1, keepdims=True)


def regrouped(x):
    groups = x.reshape(len(x), 4, -1)
    centred = groups - groups.sum(2, keepdims=True)
    return centred.reshape(x.shape) + np.arange(x.shape[1])[:, None, None]


def last_seen(x):
    return np.where(x[:, None] == np.arange(5)[:, None], np.arange(x.shape[1]), 0).max(2)


def thirds(x):
    for axis in 1, 2:
        x = np.add.reduceat(x, np.arange(3) * x.shape[axis] // 3, axis)
    return x


def triangle_totals(x):
    m, n = np.indices(x.shape[1:])
    inside = n < x.shape[2] - 5000 * m - 5000
    return (x * inside).sum((1, 2)), np.where(inside, x - m, -9).max((1, 2))


MEANINGS = {
    "regrouped": regrouped,
    "plane_products": lambda x: np.einsum("bcyx,bdyx->bcd", x, x),
    "still_to_come": lambda x: x.sum(1, keepdims=True) - x.cumsum(1),
    "ranks_among_equals": lambda x: sum((x == k) * ((x == k).cumsum() - 1) for k in range(-4, 5)),
    "masked_products": lambda a, x: (np.minimum(a, 0) * x).sum((0, 2, 3)),
    "seen": lambda x: 2 * (x[:, None] == np.arange(5)[:, None]).any(2),
    "last_seen": last_seen,
    "thirds": thirds,
    "rows_into_totals": lambda x: ((x - x.max(1)[:, None]).sum(0), x.max(0, initial=0)),
    "inversions": lambda x: (x[..., None] > x[:, None] + np.arange(x.shape[1]) % 2).sum((1, 2)),
    "quarter_turn": np.rot90,
    "channel_totals": lambda x: x.sum((0, 1, 2)),
    "triangle_totals": triangle_totals,
    "window_sums": lambda x, k: np.einsum("byxcrs,rsc->byxc", windows(x, (5, 5), (1, 2)), k),
    "window_products": lambda x, k: np.einsum("bcyxrs,fcrs->bfyx", windows(x, (3, 2), (2, 3)), k),
    "clipped_tops": lambda x: windows(np.pad(x, ((1, 1), (0, 0)), "edge"), 3, 0).max(2),
    "scalar_products": np.matmul,
    "normals": normals,
    "first_peak": first_peak,
    "nearest_by_loop": lambda a, b: squares(a, b).argmin(-1),
    "scalar_plane_sums": lambda x: 7 + x.sum((1, 2)),
    "mark": mark,
    "keep_rows": keep_rows,
    "channels_last": lambda x: x.transpose(0, 2, 3, 1),
    "reverse_rows": lambda x: x[::-1],
    "spread_out": lambda x: x.repeat(2, 1).repeat(2, 2) + np.tile([[0, 1], [2, 3]], x.shape[1:]),
    "window_places": window_places,
    "brightest": lambda x: (x + np.arange(len(x))[:, None] % 300).argmax(),
    "in_passes": lambda x: x - (x - x.max(1)[:, None]).sum(1)[:, None] + np.arange(x.shape[1]),
    "tally": lambda x: ((x == np.arange(-4, 5)[:, None, None]).sum(1), x.sum()),
    "row_by_row": lambda x: np.sort(x).cumsum(1) - x.max(1, keepdims=True),
    "channels_first": lambda x: x.transpose(0, 3, 1, 2),
    "summed_area": lambda x: x.cumsum(0).cumsum(1),
    "lowered": lambda x: x - x.max(1, keepdims=True),
    "in_loops": lambda x: np.roll(x, 3, 2) + np.arange(x.shape[1])[:, None] % 3,
    "sized": sized,
    "centre_groups": centre_groups,
    "group_sums": lambda x: x.reshape(len(x), -1, 8, x.shape[2] // 8).sum((1, 3)),
    "running_total": lambda x: (2 * (5 + x.cumsum(1)), 5 + x.sum(1)),
    "middle_sums": lambda x: x.sum(1),
    "window_tops": lambda x: x.reshape(len(x) // 4, 4, -1, 4).max((1, 3)),
    "small_products": np.matmul,
    "correlate": np.correlate,
    "column_totals": lambda x: x.sum(0),
    "scale_planes": lambda x, gain: x * gain[:, None, None] + 1,
    "pad_and_test": pad_and_test,
    "cross": cross,
    "transpose": np.transpose,
    "alternate": alternate,
    "plane_sums": lambda x: x.sum((2, 3)),
    "channel_range": lambda x: x.sum((0, 2, 3)) + 3 - x.max((0, 2, 3)),
    "below_the_top": lambda x: x - x.max((0, 2, 3), keepdims=True),
    "total": lambda x: x.sum(),
    "join": lambda a, b: np.hstack((a, b)),
    "distances": squares,
    "blocks_apart": lambda a, b: abs(a[:, None] - b).sum(-1),
    "least_distance": lambda a, b: squares(a, b).min(-1),
    "nearest": lambda a, b: squares(a, b).argmin(-1),
    "scan_rows": lambda x: x.cumsum(1),
    "scan_columns": lambda x: x.cumsum(0),
    "peaks": lambda x: np.maximum.accumulate(x, 1),
    "fill_forward": fill_forward,
    "sort_rows": lambda x: np.sort(x, kind="stable"),
    "order_rows": lambda x: np.argsort(x, kind="stable"),
    "order_columns": lambda x: np.argsort(x, 0, kind="stable"),
    "order_tiles": order_tiles,
    "least_places": lambda x: np.argsort(x, kind="stable")[:, :20],
}

# The kernel, its type, and its inputs' shapes.
ANY_GPU = [
    "scale_planes f2 3x5x7x7 5",
    "pad_and_test f4 9x7",
    "cross f2 61x5",
    "alternate f4 53x9",
    "channel_range f4 9x3x5x7",
    "small_products f4 16001x3x3 16001x3x3",
]
LARGER = [
    "keep_rows f4 200003x3",
    "keep_rows f2 301x40",
    "window_sums f2 3x33x35x40 5x5x40",
    "window_products f2 2x19x11x13 21x19x3x2",
    "clipped_tops f4 4001x37",
    "scalar_products f4 4001x5x5 4001x5x5",
    "normals f4 30001x3 30001x3",
    "first_peak f4 3001x9",
    "first_peak f4 3x70001",
    "nearest_by_loop f4 301x20 77x20",
    "scalar_plane_sums f2 3001x7x9",
    "scalar_plane_sums f4 2x301x203",
    "mark f4 3001x4x7",
    "mark f2 9x4x301",
    "tally f4 3001x7",
    "row_by_row f4 3001x9",
    "channels_first f2 3x7x7x77",
    "summed_area f4 2001x37",
    "lowered f4 3x70001",
    "channels_last f2 3x72x7x7",
    "reverse_rows f2 37x1000",
    "spread_out f2 2x301x203",
    "window_places f4 2501x37",
    "brightest f4 701x701",
    "tally f4 301x1001",
    *(f"in_passes {each}" for each in ["f2 3001x10", "f4 37x777", "f2 37x64"]),
    "in_loops f4 3x5x2",
    "in_loops f2 3x5x301",
    "sized f4 9x21",
    "group_sums f2 2x3001x24",
    "group_sums f4 1x20001x8",
    "centre_groups f2 2x3001x24",
    "running_total f4 2x70001",
    "running_total f4 5x777",
    "window_tops f2 1604x1604",
    "correlate f4 140001 37",
    "middle_sums f4 3001x7x50",
    "scale_planes i1 1x3x1x301 3",
    "scale_planes f8 2x1x9x1 1",
    "cross f4 23x37",
    "cross f2 5x777",
    "transpose f2 67x45",
    "transpose f4 3x1001",
    "transpose i1 1001x3",
    "alternate f4 35x140000",
    "plane_sums f2 7x401x7x7",
    "below_the_top f4 2x3x151x203",
    "below_the_top f2 3x2x128x128",
    "total f2 5x90001",
    "total f4 2001x301",
    "join f4 3x70001 3x301",
    "scan_columns f4 1001x37",
]
WITH_WARPS = [
    "regrouped f2 2x24x80x70",
    "plane_products f2 2x24x150x160",
    "still_to_come f4 2x70001",
    "ranks_among_equals i4 30001",
    "masked_products f2 9x5x7x9 9x5x7x9",
    *(f"{name} f4 37x301" for name in ["seen", "last_seen"]),
    *(f"thirds f2 {shape}" for shape in ["9001x7x8", "301x40x50"]),
    *(f"rows_into_totals {each}" for each in ["f2 3001x5120", "f4 30001x10", "f4 3001x777"]),
    "inversions f4 2x1001",
    "quarter_turn i1 301x203x3",
    "channel_totals f2 3x400x400x8",
    "triangle_totals f4 300x5x19001",
    "middle_sums f4 300x9001x33",
    *(f"middle_sums {each}" for each in ["f2 48x197x768", "f4 3x20001x33"]),
    *(f"column_totals {each}" for each in ["f2 4096x1024", "f4 30001x10"]),
    *(f"transpose {each}" for each in ["f4 301x17", "i1 1001x333", "f8 33x65", "f2 1001x40"]),
    *(f"distances {t} 301x{d} 403x{d}" for t, d in [("f4", 3), ("f2", 50), ("f4", 64)]),
    "blocks_apart f4 301x77 203x77",
    *(f"least_distance f4 3001x{d} {n}x{d}" for n, d in [(37, 3), (300, 16), (45, 100)]),
    *(f"nearest f4 9001x{d} {n}x{d}" for n, d in [(13, 3), (100, 32)]),
    *(f"scan_rows {each}" for each in ["f4 9x5", "f2 70x777", "f4 3x4096", "i1 2x9001"]),
    *(f"scan_columns f4 {shape}" for shape in ["5x1001", "200x24"]),
    *(f"peaks {each}" for each in ["f2 9x5", "f2 70x777", "f4 3x3001"]),
    *(f"fill_forward f4 {shape}" for shape in ["9x100", "3x3001"]),
    *(f"sort_rows {each}" for each in ["f4 301x20", "u1 9x777", "f4 2x8192", "f4 3x50001"]),
    *(f"order_rows {each}" for each in ["f4 3x1", "i4 5x130", "u4 2x3001", "i2 2x20000"]),
    "order_columns f4 100x37",
    "order_tiles f4 1001",
    *(f"least_places f4 {shape}" for shape in ["300x777", "2x100003"]),
]


def inputs_of(case):
    name, dtype, *shapes = case.split()
    generator = np.random.default_rng(0)
    inputs = [
        generator.integers(-4, 5, tuple(map(int, shape.split("x")))).astype(dtype)
        for shape in shapes
    ]
    if dtype == "f4" and name.startswith(("sort", "order", "least_places")):
        inputs[0] *= generator.choice([1, 37, -1, np.nan], inputs[0].shape)
    if dtype[0] == "f" and name.startswith(("scan", "peaks", "transpose", "middle", "cross")):
        inputs[0] /= 4
    if name in ("first_peak", "window_places"):
        inputs[0] *= generator.choice([1] * 8 + [2, np.nan], inputs[0].shape)
    if name == "peaks":
        inputs[0] += np.arange(inputs[0].shape[1]) / 16
        inputs[0][1, 1] = np.nan
    return name, inputs


def check(name, inputs, device):
    results = getattr(package.load(KERNELS), name).options(target=device)(*inputs)
    expected = MEANINGS[name](*(x.astype(np.float64) for x in inputs))
    for actual, wanted in zip(*((r if isinstance(r, tuple) else [r]) for r in (results, expected))):
        np.testing.assert_array_equal(actual, wanted)
        if name == "sort_rows":  # which keeps the zeros in their order
            assert ((np.signbit(actual) == np.signbit(wanted)) | np.isnan(wanted)).all()


@pytest.mark.parametrize(
    ("device", "case"),
    [
        *(("opencl", case) for case in ANY_GPU),
        *(pytest.param("opencl", case, marks=pytest.mark.slow) for case in LARGER[::2]),
        *(("cuda", case) for case in ANY_GPU + LARGER + WITH_WARPS),
    ],
)
def test_agrees_with_numpy(tilec, device, case):
    tilec.require(device)
    check(*inputs_of(case), device)


@pytest.mark.parametrize("device", ["opencl", "cuda"])
def test_rows_are_taken_as_one_only_while_they_follow_one_another(tilec, device):
    tilec.require(device)
    kernel = package.load(KERNELS).scale_planes.options(target=device)
    memory, gain = np.arange(2 * 3 * 5 * 9 + 1, dtype="f4"), np.array([1, 2, 3], "f4")
    dense = memory[: 2 * 3 * 5 * 7].reshape(2, 3, 5, 7)
    for x in dense, memory[1:].reshape(2, 3, 5, 9)[..., :7], dense:
        np.testing.assert_array_equal(kernel(x, gain), x * gain[:, None, None] + 1)


@pytest.mark.parametrize("device", [pytest.param("opencl", marks=pytest.mark.slow), "cuda"])
def test_a_row_in_one_tile_serves_only_its_own_lengths(tilec, device):
    tilec.require(device)
    kernel = package.load(KERNELS).in_passes.options(target=device)
    for length in 100, 127, 128, 65, 129, 0:
        x = inputs_of(f"in_passes f4 5x{length}")[1][0]
        np.testing.assert_array_equal(kernel(x), MEANINGS["in_passes"](x) if length else x)


@pytest.mark.parametrize("device", [pytest.param("opencl", marks=pytest.mark.slow), "cuda"])
def test_halves_of_rows_are_taken_for_aligned_only_while_they_are(tilec, device):
    tilec.require(device)
    kernel = package.load(KERNELS).halves.options(target=device)
    for length in 320, 328, 336:
        x = inputs_of(f"halves f2 5x{length}")[1][0]
        left, right = np.hsplit(x, 2)
        np.testing.assert_array_equal(kernel(x), np.hstack((left + right, left - right)))


@pytest.mark.parametrize(("segments", "longest"), [(9001, 200), (30, 200), (20, 9000)])
def test_segments_of_any_length_on_cuda(tilec, segments, longest):
    tilec.require("cuda")
    generator = np.random.default_rng(0)
    starts = generator.integers(0, longest, segments + 1).cumsum()
    x = generator.integers(-4, 5, starts[-1]).astype("f4")
    sums = package.load(KERNELS).segment_sums.options(target="cuda")(starts, x)
    np.testing.assert_array_equal(sums, np.diff(np.append(0, x.cumsum())[starts]))


@pytest.mark.parametrize(
    ("name", "sizes", "choice"),
    [
        ("scale_planes", "B=64 C=512 H=7 W=7", "all rows as one  <-"),
        ("cross", "H=9000 W=7", "neighbouring threads go on from one into the next"),
        ("cross", "H=9000 W=37", "so a thread takes several"),
        ("alternate", "L=4000 D=7777", "one element to a thread  <-"),
        ("plane_sums", "B=64 C=512 H=7 W=7", "with small programs joined  <-"),
        ("plane_sums", "B=2 C=3 H=513 W=767", "split over more programs  <-"),
        ("channel_range", "B=48 C=37 H=39 W=31", "reduced once, at its end  <-"),
        ("total", "M=5 N=300007", "with its long inner loop outermost  <-"),
        ("join", "M=16 N=100000 K=3001", "split over more programs  <-"),
        ("segment_sums", "M=800000 E=50000000", "four programs share a group"),
        ("distances", "M=2000 N=3001 D=64", "m = 32, n = 32, and 128 threads  <-"),
        ("in_loops", "B=9 M=300000 N=10", "mapped to element-grid"),
        ("centre_groups", "B=1 P=65536 G=4 T=bf16", "share cache lines joined  <-"),
        ("sized", "M=4099 N=777", "all rows as one  <-"),
        ("running_total", "M=4099 N=777", "as scans of tiles  <-"),
        ("correlate", "L=1000000 K=129", "mapped to element-grid"),
        ("middle_sums", "B=64 M=197 N=768 T=bf16", "n = 64, and 256 threads  <-"),
        ("transpose", "H=1332 W=517 T=bf16", "which shared memory does faster"),
        ("window_sums", "B=32 H=60 W=60 C=96 T=bf16", "mapped to element-grid"),
        ("window_products", "B=16 C=64 H=58 W=58 F=64 T=bf16", "each axis of a window  <-"),
        ("clipped_tops", "H=100000 C=64", "mapped to element-grid"),
        ("scalar_products", "B=100000 N=3", "terms of its own results  <-"),
        ("normals", "N=1000000", "mapped to element-grid"),
        ("in_passes", "M=8192 N=777", "each row in one tile, which all its passes share  <-"),
        ("nearest_by_loop", "M=20000 N=64 D=32", "search for an extreme in tiles  <-"),
        ("scalar_plane_sums", "B=2048 H=56 W=56", "several small tiles folded at once  <-"),
        ("mark", "M=100000 N=7", "with small programs joined  <-"),
        ("tally", "M=4000 N=777", "atomics on one place combined first  <-"),
        ("row_by_row", "M=300000 N=10", "with small programs joined  <-"),
        ("channels_first", "B=32 H=56 W=56 C=64", "neighbours in memory joined  <-"),
        ("summed_area", "H=100000 W=12", "split over more programs  <-"),
        ("lowered", "M=4 N=1000000", "split over more programs  <-"),
        ("halves", "M=4096 N=4096 T=bf16", "keep vectors aligned  <-"),
        ("spread_out", "B=3 H=541 W=961", "split over more programs  <-"),
        ("channels_first", "B=64 H=7 W=7 C=512 T=bf16", "which shared memory does faster"),
        ("keep_rows", "M=1000000 N=3", "split over more programs  <-"),
        ("regrouped", "B=2 C=128 H=64 W=64", "split over more programs  <-"),
        ("still_to_come", "M=1 N=128256", "split over more programs  <-"),
        ("ranks_among_equals", "N=100000", "as scans of tiles  <-"),
        ("seen", "M=2 N=4096", "iterations as programs  <-"),
        ("thirds", "B=32768 H=7 W=7", "a thread for each segment  <-"),
        ("inversions", "M=2 N=4096", "split over more programs  <-"),
        ("channel_totals", "B=8 H=400 W=400 C=32", "share cache lines joined  <-"),
        ("scan_rows", "M=9000 N=777", "warps combine their parts of a scan"),
        ("scan_columns", "M=8192 N=1024", "with its long axis taken a tile at a time  <-"),
    ],
)
def test_the_plan_follows_the_shape(tilec, name, sizes, choice):
    assert choice in tilec("explain", f"{KERNELS}:{name}", *sizes.split(), *HOPPER).stdout


def test_a_window_that_slides_along_the_last_axis_shares_its_filter(tilec):
    kernel = f"{KERNELS.parents[2]}/bench/field/convolutions.tile:conv_first"
    sizes = ["B=32", "C=128", "H=30", "W=30", "F=128", "R=3", "S=3", "T=bf16"]
    plan = tilec("explain", kernel, *sizes, *HOPPER).stdout
    assert "share a factor joined  <-" in plan
    assert "x = 16:" in plan  # a stored row fills a sector
