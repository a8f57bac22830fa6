"""What keeps a GPU's memory busy: wide loads, aligned scratch, and tiles that suit the sizes."""

import re
from pathlib import Path

import numpy as np
import pytest

import tilec as package

KERNELS = Path(__file__).parent / "kernels" / "streams.tile"
HOPPER = ("--target", "cuda", "--arch", "sm_90a")


def source_of(tilec, name, sizes):
    return tilec("emit", f"{KERNELS}:{name}", *sizes.split(), *HOPPER, "--stage", "source").stdout


def tiles_of(tilec, name, sizes):
    return tilec.json("explain", f"{KERNELS}:{name}", *sizes.split(), *HOPPER)["loops"][-1]["tiles"]


@pytest.mark.parametrize("device", ["opencl", "cuda"])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("differences", "M=5 N=304 T=bf16"),
        ("pair_sums", "N=70"),
        ("through_scratch", "M=40 K=301 N=24 T=f32"),
        *(
            pytest.param(name, sizes, marks=pytest.mark.slow)
            for name, sizes in [
                ("differences", "M=1 N=1001 T=i8"),
                ("differences", "M=3 N=300 T=f32"),
                ("through_scratch", "M=300 K=301 N=264 T=bf16"),
                ("few_rows", "M=3 K=264 N=9000 T=bf16"),
                ("few_rows", "M=1 K=264 N=20000 T=f32"),
            ]
        ),
    ],
)
def test_agrees_with_the_interpreter(tilec, device, name, sizes):
    tilec.require(device)
    tilec("run", f"{KERNELS}:{name}", *sizes.split(), "--target", device, "--verify")


def test_strided_slices_are_loaded_in_whole_chunks(tilec):
    loads = re.findall(r"= (\*\(uint4 \*\)&)?v\d+\w*\[", source_of(tilec, "pair_sums", "N=700"))
    assert loads
    assert all(loads)


def test_a_scratch_factor_of_any_length_comes_by_bulk_copies(tilec):
    call = f"{KERNELS}:through_scratch", "M=4096", "K=4095", "N=4096", "T=bf16"
    decisions = tilec.json("explain", *call, *HOPPER)["loops"][-1]["decisions"]
    assert sum("comes by bulk tensor copies" in each["choice"] for each in decisions) == 2


def test_a_product_with_few_programs_gets_the_tile_that_fills_one_round(tilec):
    tiles = tiles_of(tilec, "few_rows", "M=512 K=4096 N=4096 T=bf16")
    assert tiles["m"] * tiles["n"] == 128 * 128


def test_a_wider_matrix_streams_in_wider_tiles(tilec):
    narrow, wide = (tiles_of(tilec, "few_rows", f"M=1 K=768 N={n} T=bf16") for n in (4096, 50304))
    assert narrow["n"] < wide["n"]


def test_sigmoid_and_tanh_keep_their_bounds_on_cuda(tilec):
    tilec.require("cuda")
    x = np.concatenate([np.linspace(-80, 80, 100001), np.logspace(-30, 1, 100000)], dtype="f4")
    sigmoid, tanh = package.load(KERNELS).saturating.options(target="cuda")(x)
    wide = x.astype(np.float64)
    for actual, exact, bound in (
        (sigmoid, 1 / (1 + np.exp(-wide)), 3 + 1.2 * abs(wide)),
        (tanh, np.tanh(wide), 3),
    ):
        assert (abs(actual - exact) <= bound * np.spacing(abs(exact).astype("f4"))).all()


def test_a_launch_that_picks_another_plan_gets_its_code(tilec):
    tilec.require("cuda")
    kernel = package.load(KERNELS).few_rows.options(target="cuda")
    for columns in 2048, 20000, 2048, 6000:
        b = np.arange(columns * 320).reshape(columns, 320) % 3
        a = np.ones((2, 320), np.float16)
        assert np.array_equal(kernel(a, b.astype(np.float16)), a @ b.T)
