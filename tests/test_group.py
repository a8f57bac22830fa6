"""The group mapping and tensor cores against the interpreter, on each GPU target that is here."""

from pathlib import Path

import pytest

KERNELS = Path(__file__).parent / "kernels" / "group.tile"
PRECISE = " --math precise"

# The first run of each kernel is part of the quick suite.
RUNS = {
    "reductions": [
        "M=7 N=300",
        "M=3 N=1",
        "M=9 N=70000",
        "M=700 N=90 BM=512",
        "M=7 N=64 T=bf16",
        "M=7 N=100 T=i8",
        "M=7 N=40 T=f64 --warps 1",
        "M=7 N=300" + PRECISE,
        "M=3 N=20000" + PRECISE,
    ],
    "middle_axis": ["L=3 M=5 N=6", "L=40 M=33 N=50", "L=2 M=0 N=3", "L=9 M=33 N=5" + PRECISE],
    "scans": ["M=4 N=100", "M=4 N=1", "M=2 N=30000", "M=90 N=3 BM=70", "M=4 N=100" + PRECISE],
    "sorts": ["M=8 N=21", "M=2 N=1", "M=2 N=5000", "M=8 N=64 T=f16", "M=8 N=33 T=u8"],
    "shuffles": ["M=6 N=5", "M=5 N=64", "M=3 N=9000"],
    "transposing_loop": ["B=2 N=12", "B=3 N=64 steps=4", "B=2 N=200", "B=1 N=5 steps=0"],
    "until_small": ["M=4 N=500", "M=2 N=70000"],
    "through_memory": ["M=3 N=700", "M=2 N=50000"],
    "tickets": ["M=3 N=40", "M=2 N=3000"],
    "vector_products": ["M=70 K=300", "M=300 K=512 T=bf16", "M=70 K=300" + PRECISE],
    "product": ["M=37 K=50 N=29", "M=3 K=0 N=2", "M=300 K=264 N=520", "M=70 K=70 N=70" + PRECISE],
    "transposed_product": ["M=40 K=24 N=56", "M=70 K=33 N=9 T=f64 U=f64"],
    "partial_product": ["M=40 K=48 N=24", "M=300 K=264 N=264"],
    "batched_product": ["L=3 M=20 K=24 N=16"],
    "whole_product": ["M=5 K=7 N=3", "M=300 K=200 N=260", "M=20 K=30 N=10 T=i16 U=i32"],
    "gated_product": ["M=40 K=40 N=24"],
    "many_updates": ["M=47 N=250", "M=47 N=120 T=bf16 --warps 4"],
}

MATRIX_SHAPES = [
    "M=304 K=272 N=528",
    "M=301 K=267 N=259",
    "M=16 K=528 N=304",
    "M=3 K=5 N=2",
    "M=304 K=272 N=528 --tile m=128,n=256,k=64",
    "M=304 K=272 N=528 --tile m=64,n=96,k=48 --warps 4 --stages 2",
    "M=304 K=272 N=528 --tile m=128,n=40,k=32 --warps 4",
    "M=304 K=272 N=528 --tile m=32,n=64,k=160 --warps 8",
]
MATRIX_RUNS = [
    *(
        (kernel, f"{shape} {types}")
        for kernel in ("product", "transposed_product", "partial_product")
        for shape in MATRIX_SHAPES
        for types in ("T=bf16 U=f32", "T=i8 U=i32")
    ),
    ("product", "M=1000 K=264 N=3000 T=f16 U=f16"),
    ("product", "M=304 K=272 N=528 T=u8 U=i32"),
    ("product", "M=304 K=272 N=528 T=bf16 U=bf16 --stages 1"),
    ("partial_product", "M=304 K=272 N=528 T=bf16 U=bf16 --tile m=128,n=256,k=64"),
    ("batched_product", "L=3 M=72 K=80 N=40 T=f16 U=f32"),
    ("whole_product", "M=64 K=80 N=96 T=bf16 U=f32"),
    ("gated_product", "M=304 K=272 N=264 T=bf16"),
    *(
        ("shifted_product", f"M=304 J={columns} K=272 N=264 T={element} chunks={chunks}")
        for element in ("f32", "f64")
        for columns, chunks in [
            (272, 1),
            (272, -1),
            (272, 2**25),
            (272, 2**40),
            (272, -(2**26)),
            (0, 0),
        ]
    ),
]
EXAMPLE_RUNS = [
    ("attention", "B=1 Hq=2 Hkv=2 Lq=300 Lk=300 D=128 Dv=128 T=bf16"),
    ("attention", "B=2 Hq=6 Hkv=2 Lq=270 Lk=333 D=80 Dv=96 T=bf16"),
    ("attention", "B=1 Hq=8 Hkv=2 Lq=300 Lk=280 D=64 Dv=64 T=bf16 causal=False"),
    ("attention", "B=1 Hq=2 Hkv=1 Lq=40 Lk=70 D=20 Dv=12 T=bf16"),
    ("attention:attention_split", "B=2 Hq=8 Hkv=2 Lk=2053 D=128 Dv=128 T=bf16"),
    ("conv:conv2d", "B=2 H=20 W=20 C=64 R=3 S=3 F=272 P=20 Q=20 pad=1 T=bf16"),
    *(
        ("conv:conv2d", f"B=5 H=14 W=21 C=72 R=3 S=2 F=80 {sizes}")
        for sizes in ("P=7 Q=11 pad=1 stride=2 T=f16", "P=4 Q=7 stride=3 dilation=2 T=bf16")
    ),
    ("conv:conv2d", "B=3 H=9 W=29 C=72 R=3 S=2 F=80 P=9 Q=30 pad=1 T=bf16 --grad"),
    ("fp8:row_scaled", "M=300 K=528 N=264 T=f32"),
    ("tf32:matmul_tf32", "M=300 K=264 N=520"),
    ("linear", "M=300 K=264 N=520 T=bf16"),
    ("quantised:int8_matmul", "M=304 K=272 N=528"),
    ("quantised:int8_matmul", "M=40 K=64 N=17 --pin N"),
    ("quantised:int4_matmul", "M=70 K=256 N=72 GROUP=64 T=f16"),
]


def group_runs():
    for kernel, runs in RUNS.items():
        for number, run in enumerate(runs):
            marks = [pytest.mark.slow] if number else []
            yield pytest.param(kernel, run, marks=marks, id=f"{kernel}-{number}")


@pytest.mark.parametrize("device", ["opencl", "cuda"])
@pytest.mark.parametrize(("kernel", "run"), list(group_runs()))
def test_group_agrees_with_the_interpreter(tilec, device, kernel, run):
    tilec.require(device)
    tilec("run", f"{KERNELS}:{kernel}", *run.split(), "--target", device, "--verify")


def test_many_accesses_of_a_large_tile_become_loops(tilec):
    call = (f"{KERNELS}:many_updates", "N=250", "--target", "cuda", "--warps", "8")
    assert "visited in loops" in tilec("explain", *call).stdout
    assert tilec("emit", *call, "--stage", "source").stdout.count("\n") < 5000


@pytest.mark.parametrize(("kernel", "run"), MATRIX_RUNS)
def test_tensor_cores_agree_with_the_interpreter(tilec, kernel, run):
    tilec.require("cuda")
    tilec("run", f"{KERNELS}:{kernel}", *run.split(), "--target", "cuda", "--verify")


@pytest.mark.parametrize(("name", "run"), EXAMPLE_RUNS)
def test_examples_on_tensor_cores(tilec, examples, name, run):
    tilec.require("cuda")
    stem, colon, kernel = name.partition(":")
    path = f"{examples / stem}.tile{colon}{kernel}"
    tilec("run", path, *run.split(), "--target", "cuda", "--verify")


@pytest.mark.parametrize(("kernel", "sizes"), [("through_memory", "N=700"), ("tickets", "N=40")])
def test_explain_lists_the_barriers(tilec, kernel, sizes):
    call = (f"{KERNELS}:{kernel}", sizes, "--target", "cuda")
    decisions = tilec.json("explain", *call)["loops"][0]["decisions"]
    listed = sum(decision["choice"] == "a barrier" for decision in decisions)
    assert 0 < listed <= tilec("emit", *call, "--stage", "source").stdout.count("__syncthreads")
