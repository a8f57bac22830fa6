"""Loops of several products on a GPU, as backward passes have, and atomic adds of whole tiles."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import references as ref
import tilec as package

KERNELS = Path(__file__).parent / "kernels" / "backward.tile"
HOPPER = ("--target", "cuda", "--arch", "sm_90a")
LARGE = ("T=bf16", "B=4", "Hq=16", "Hkv=4", "Lq=4096", "Lk=4096", "D=128", "Dv=128")
SHAPES = [
    (1, 2, 2, 300, 300, 128, 128, True),
    (2, 6, 2, 270, 333, 64, 64, True),
    (1, 4, 1, 391, 270, 128, 128, True),
    (1, 2, 2, 300, 517, 64, 128, False),
    (1, 2, 1, 333, 270, 80, 96, True),
    (1, 2, 1, 270, 300, 192, 128, True),
    (1, 2, 2, 300, 270, 256, 256, False),
]


def assert_close(got, expected):
    for actual, wanted in zip(got, expected, strict=True):
        error = np.abs(ref.wide(actual) - wanted)
        assert (error <= 0.08 * (np.abs(wanted) + np.sqrt((wanted**2).mean()))).all()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_both_backward_passes_of_attention_on_cuda(tilec, examples, shape):
    tilec.require("cuda")
    job = ref.attention_backward(ref.Data("bf16"), *shape)
    by_hand = package.load(examples / "attention_backward.tile").backward.options(target="cuda")
    assert_close(by_hand(**job.arguments), job.expected.values())

    forward = package.load(examples / "attention.tile").attention.options(
        target="cuda", save="rows"
    )
    inputs, causal = [job.arguments[name] for name in "QKV"], shape[-1]
    o, _, *rows = forward(*inputs, causal=causal)
    first, second = (forward.grad()(*inputs, job.arguments["DO"], causal, o, *rows) for _ in "12")
    assert_close(first, job.expected.values())
    assert [x.tobytes() for x in first] == [x.tobytes() for x in second]


@pytest.mark.parametrize(
    ("factor", "total"),
    [(np.float16, t) for t in (np.float32, np.float16, ml_dtypes.bfloat16)] + [(np.int8, np.int32)],
)
def test_atomic_adds_of_products_on_cuda(tilec, factor, total):
    """Rows that are shifted or trimmed give tiles that the copy engine cannot take."""
    tilec.require("cuda")
    kernel, random = package.load(KERNELS).partial_products.options(target="cuda"), ref.Data("f32")
    a, b = (random.integers(-1, 2, *shape, dtype=factor) for shape in [(300, 272), (272, 272)])
    for shift, trimmed in (0, 0), (-70, 0), (3, 29), (2**40, 0):
        c = random.integers(-9, 9, 290, 272, dtype=total)
        expected, rows = ref.wide(c), np.arange(300 - trimmed)
        rows = rows[(rows + shift >= 0) & (rows + shift < 290)]
        expected[rows + shift] += ref.wide(a[rows]) @ ref.wide(b)
        kernel(a, np.asfortranarray(b), c, shift, trimmed)
        assert np.array_equal(ref.wide(c), expected)


def test_the_copy_engine_adds_whole_tiles(tilec):
    call = (f"{KERNELS}:partial_products", "T=f16", "U=f32", "M=512", "K=512", "N=512", "J=512")
    assert "cp.reduce.async.bulk" in tilec("emit", *call, *HOPPER).stdout


def test_ragged_widths_need_no_more_tensor_maps_than_a_launch_has(tilec, examples):
    call = (f"{examples}/attention_backward.tile:backward", *LARGE[:-2], "D=80", "Dv=96")
    assert len(set(re.findall(r"&map\d+", tilec("emit", *call, *HOPPER).stdout))) <= 12


def test_five_products_load_each_tile_once_and_overlap(tilec, examples):
    text = tilec("explain", f"{examples}/attention_backward.tile:backward", *LARGE, *HOPPER).stdout
    assert text.count("tensor cores by wgmma") == 5
    assert sorted(re.findall(r"factor (\w+) comes by bulk", text)) == ["do", "k", "q", "v"]
    assert text.count("stays in flight") == 5 and "the copy engine adds" in text


def test_a_factor_in_flight_leaves_fewer_registers_for_the_next_product(tilec):
    call = f"{KERNELS}:loss_gradient T=bf16 N=1024 V=32000 D=128"
    text = tilec("explain", *call.split(), *HOPPER).stdout
    assert re.findall(r"by wgmma, (\d+) sums", text) == ["64"] * 3


def test_derived_attention_keeps_its_scores_in_registers(tilec, examples):
    call = ("explain", examples / "attention.tile", "--grad", "--save", "rows")
    text = tilec(*call, *LARGE, *HOPPER).stdout
    assert text.count("tensor cores by wgmma") == 7 and text.count("stays in registers") == 3
    assert "atomics" not in text and "on a tape" not in text


@pytest.mark.parametrize("sizes", ["B=811 N=1000 T=bf16", "B=37 N=4096 T=f32", "B=9001 N=72 T=f32"])
def test_the_gradient_of_a_norm_on_cuda(tilec, examples, sizes):
    tilec.require("cuda")
    call = (f"{examples}/norms.tile:layer_norm", "--grad", *sizes.split())
    tilec("run", *call, "--target", "cuda", "--verify")


def test_a_norm_copies_its_rows_ahead_of_the_loop_that_sums_the_gain(tilec, examples):
    call = (f"{examples}/norms.tile:rms_norm", "--grad", "B=8192", "N=4096", "T=bf16")
    copied = re.findall(
        r"(\w+), \d+ bytes: it is copied ahead", tilec("explain", *call, *HOPPER).stdout
    )
    assert {"X", "DY"} <= set(copied)
    assert "cp.async.cg" in tilec("emit", *call, *HOPPER).stdout


@pytest.mark.parametrize(
    "call",
    [
        "{examples}/attention.tile B=1 Hq=4 Hkv=2 Lq=270 Lk=300 D=128 Dv=128",
        f"{KERNELS}:banded L=400 D=64 Length=371 Q=random K=random V=random DO=random before=130",
    ],
    ids=["causal", "banded"],
)
def test_attention_that_saves_nothing_on_cuda(tilec, examples, call):
    tilec.require("cuda")
    words = [word.format(examples=examples) for word in call.split()]
    tilec("run", *words, "T=bf16", "--grad", "--target", "cuda", "--verify")
