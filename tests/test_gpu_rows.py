"""Reductions on a GPU whose plans depend on how many, how long and how aligned the rows are."""

from pathlib import Path

import numpy as np
import pytest

import tilec as package

KERNELS = Path(__file__).parent / "kernels" / "rows.tile"
HOPPER = ("--target", "cuda", "--arch", "sm_90a")


def loops_of(tilec, name, sizes):
    return tilec.json("explain", f"{KERNELS}:{name}", *sizes.split(), *HOPPER)["loops"]


@pytest.mark.parametrize("device", ["opencl", "cuda"])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("pooled", "B=2 H=70 W=65 C=21 T=bf16"),
        ("centred", "M=301 N=777 T=bf16"),
        pytest.param("centred", "M=140001 N=16 T=f32", marks=pytest.mark.slow),
        ("nearest", "M=13001 N=7 D=3"),
    ],
)
def test_agrees_with_the_interpreter(tilec, device, name, sizes):
    tilec.require(device)
    tilec("run", f"{KERNELS}:{name}", *sizes.split(), "--target", device, "--verify")


@pytest.mark.parametrize("device", ["opencl", "cuda"])
def test_segments_of_any_length_are_summed(tilec, device):
    tilec.require(device)
    kernel = package.load(KERNELS).segment_sums.options(target=device)
    for rows, longest in (20000, 7), (300, 700), (20000, 7):
        start = np.cumsum(np.arange(rows + 1) % longest, dtype=np.int32)
        values = (np.arange(start[-1]) % 5).astype(np.float32)
        running = np.concatenate([[0], np.cumsum(values, dtype=np.float64)])
        assert np.array_equal(kernel(start, values), np.diff(running[start]))


@pytest.mark.parametrize(
    ("sizes", "mapping"),
    [("M=100000 E=300000", "thread"), ("M=100000 E=30000000", "group"), ("M=20 E=400", "group")],
)
def test_only_many_short_segments_get_a_thread_each(tilec, sizes, mapping):
    assert loops_of(tilec, "segment_sums", sizes)[-1]["mapping"] == mapping


def test_a_large_tile_still_loads_whole_sectors(tilec):
    assert loops_of(tilec, "pooled", "B=128 H=112 W=112 C=96 T=bf16")[-1]["tiles"]["c"] == 16


@pytest.mark.parametrize(("name", "sizes"), [("centred", "N=64 T=f32"), ("nearest", "N=99 D=8")])
def test_more_rows_get_larger_programs(tilec, name, sizes):
    few, many = (loops_of(tilec, name, f"M={m} {sizes}")[-1]["tiles"]["m"] for m in (500, 500000))
    assert many >= 4 * few


def test_a_deep_product_is_split_so_that_large_tiles_fill_the_gpu(tilec):
    parts, _ = loops_of(tilec, "deep_product", "K=8192 M=768 N=768 T=bf16 --cluster 1")
    assert parts["tiles"]["m"] * parts["tiles"]["n"] == 128 * 128
