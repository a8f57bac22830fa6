"""Products with packed weights on CUDA: which loops get the packed mapping, and their results."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import tilec as package

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "bench"))
from formats import FORMATS, random_blocks  # noqa: E402

GGUF = package.load(ROOT / "bench" / "formats.tile")
OTHERS = package.load(ROOT / "tests" / "kernels" / "packed.tile")
INT4 = package.load(ROOT / "examples" / "quantised.tile").int4_matmul
RANDOM = np.random.default_rng(0)


def normal(*shape, type=np.float32):
    return RANDOM.normal(size=shape).astype(type)


def codes(*shape, type=np.uint8):
    return RANDOM.integers(0, 256, (*shape[:-1], shape[-1] * np.dtype(type).itemsize), "u1").view(
        type
    )


def gguf_call(name, exact, m, n):
    format = FORMATS[name]
    shape = m, 37 if format.weights == 32 else 5, format.weights
    rows = [normal(*shape)] if exact else [codes(*shape, type=np.int8), normal(*shape[:2])]
    kernel = GGUF.dequantised if exact else GGUF.product
    return kernel, [*rows, random_blocks(format, n, shape[1])], {"format": format.number}


def call(kernel, *tensors, **constants):
    return kernel, tensors, constants


# Their lengths leave short last tiles, and rows that start off every boundary.
CALLS = {
    **{name: lambda m, n, name=name: gguf_call(name, False, m, n) for name in FORMATS},
    **{f"{name} exact": lambda m, n, name=name: gguf_call(name, True, m, n) for name in FORMATS},
    **{
        f"{name} {np.dtype(t).name}": lambda m, n, make=make, t=t: make(m, n, t)
        for t in (bfloat16, np.float16, np.float32)
        for name, make in {
            "int4": lambda m, n, t: call(
                INT4, normal(m, 1450, type=t), codes(725, n), normal(12, n, type=t), GROUP=128
            ),
            "halves": lambda m, n, t: call(
                OTHERS.by_halves, normal(m, 1001, type=t), codes(n, 501), normal(n, 16, type=t)
            ),
            "words": lambda m, n, t: call(
                OTHERS.words_down,
                *(normal(m, 800, type=t), codes(100, n, type=np.uint32)),
                *(normal(25, n, type=t), codes(25, n), normal(n, type=t)),
            ),
            "nf4": lambda m, n, t: call(
                OTHERS.normal_floats, normal(m, 9, 64, type=t), codes(n, 9, 32), normal(n, 9)
            ),
            "bytes": lambda m, n, t: call(
                OTHERS.bytes_only, normal(m, 528, type=t), codes(n, 528, type=np.int8), normal(n)
            ),
        }.items()
    },
    **{
        f"widened {np.dtype(t).name}": lambda m, n, t=t: call(
            OTHERS.widened, normal(m, 1000), normal(n, 1000, type=t)
        )
        for t in (bfloat16, np.float16, float8_e4m3fn)
    },
    "own table": lambda m, n: call(OTHERS.own_table, normal(21, 32), codes(21, n, 12), normal(8)),
    "long table": lambda m, n: call(
        OTHERS.long_table, normal(m, 300, type=bfloat16), codes(n, 300)
    ),
    "reciprocals": lambda m, n: call(OTHERS.reciprocals, normal(m, 300), codes(n, 300)),
    "experts": lambda m, n: call(
        OTHERS.experts,
        *(codes(3, m, 7, 64, type=np.int8), codes(2, n, 7, 2, 8), codes(2, n, 7, 2, 8)),
        np.int32([1, 5, 0]),
    ),
    "summed": lambda m, n: call(
        OTHERS.summed, normal(m, 9, 32), random_blocks(FORMATS["Q4_0"], n, 9)
    ),
    "nested": lambda m, n: call(
        OTHERS.nested, normal(m, 200, type=bfloat16), codes(n, 200), normal(n, 4, type=bfloat16)
    ),
    "strided": lambda m, n: call(
        GGUF.dequantised, normal(m, 20, 32), random_blocks(FORMATS["Q4_0"], n, 40)[::-1, ::2]
    ),
}


def explained(kernel, tensors, constants, arch="sm_90a", **options):
    return str(kernel.options(target="cuda", arch=arch, **options).explain(*tensors, **constants))


def assert_right(kernel, tensors, constants, **options):
    actual = kernel.options(target="cuda", **options)(*tensors, **constants)
    expected = kernel.options(target="interp")(*tensors, **constants).astype(np.float64)
    bound = 0 if actual.dtype == np.int32 else 2e-6 if actual.itemsize == 4 else 8e-3
    assert np.abs(actual - expected).max() <= bound * np.abs(expected).max()


@pytest.mark.parametrize(
    "name", [name for name in CALLS if not re.search("_K exact|Q2_0 e|float[13]", name)]
)
def test_any_format_is_decoded_in_registers(name):
    text = explained(*CALLS[name](1, 300))
    assert "mapped to packed" in text and "mapped to group" not in text
    assert "not copied" not in text


@pytest.mark.parametrize(("m", "n"), [(1, 21), (13, 48), (70, 150)])
@pytest.mark.parametrize("name", CALLS)
def test_cuda_agrees_with_the_interpreter(tilec, name, m, n):
    tilec.require("cuda")
    assert_right(*CALLS[name](m, n))


@pytest.mark.parametrize("name", ["Q4_0", "Q6_K exact", "int4 bfloat16"])
@pytest.mark.parametrize(
    "options",
    [
        {"tile": "m=1,n=128"},
        {"tile": "m=16,n=128", "stages": 2},
        {"tile": "m=64,n=128"},
        {"tile": "m=100,n=24", "warps": 2},
    ],
    ids=str,
)
def test_cuda_takes_any_tiles(tilec, name, options):
    tilec.require("cuda")
    made = CALLS[name](20, 272)
    assert "mapped to packed" in explained(*made, **options)
    assert_right(*made, **options)


def test_cuda_loses_no_bit_of_an_f32_activation(tilec):
    tilec.require("cuda")
    x = normal(5, 64) * np.float32(2) ** RANDOM.integers(-90, 90, (5, 64), np.int8)
    x[0, 0] = np.finfo(np.float32).max
    widened = OTHERS.widened.options(target="cuda")
    np.testing.assert_array_equal(widened(x, np.eye(64, dtype=bfloat16)), x)
    x[1, 3], x[2, 3] = -np.inf, np.nan
    np.testing.assert_array_equal(widened(x, np.ones((9, 64), bfloat16))[1:3, 0], x[1:3, 3])


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_cuda_keeps_an_infinite_factor_of_a_product_in_parts(tilec, dtype):
    tilec.require("cuda")
    x, w = np.full((5, 64), -1.5, np.float32), np.ones((9, 64), dtype)
    x[1, 3], x[2, 7], w[4, 7], w[5, 3] = np.inf, 0, np.inf, 0
    with np.errstate(invalid="ignore"):
        expected = (x[:, None] * w.astype(np.float32)).sum(-1)
    np.testing.assert_array_equal(OTHERS.widened.options(target="cuda")(x, w), expected)


def test_a_very_long_sum_is_still_compensated():
    kernel = OTHERS.widened.options(target="cuda", arch="sm_90a")
    short, long = (str(kernel.explain(M=1, N=64, K=k, T="bf16")) for k in (1 << 16, 1 << 20))
    assert "mapped to packed" in short and not re.search("compensated +<-", short)
    assert re.search("compensated +<-", long)


def test_wider_tiles_are_for_launches_that_they_fill():
    few, many = (explained(*CALLS["int4 bfloat16"](16, n)) for n in (1024, 14336))
    assert " n = 16: " in few and " n = 128: " in many


@pytest.mark.parametrize("options", [{"math": "precise"}, {"arch": "sm_75"}, {"split": 2}], ids=str)
def test_a_group_runs_what_the_packed_mapping_cannot(options):
    assert "mapped to packed" not in explained(*CALLS["Q4_0"](1, 64), **options)


@pytest.mark.slow
@pytest.mark.nvrtc
@pytest.mark.parametrize(("name", "arch"), [("Q5_1", "sm_80"), ("nf4 bfloat16", "sm_90a")])
def test_the_weights_are_copied_and_multiplied_by_tensor_cores(tilec, name, arch):
    if name in FORMATS:
        kernel = f"{ROOT}/bench/formats.tile:product", "SIZE=32", "BYTES=24", "format=7"
    else:
        kernel = f"{ROOT}/tests/kernels/packed.tile:normal_floats", "T=bf16"
    sizes = "M=1", "N=32", "B=8", "--pin", "N"
    ptx = tilec(
        "emit", *kernel, *sizes, "--target", "cuda", "--arch", arch, "--stage", "asm"
    ).stdout
    assert "cp.async.cg" in ptx and "mma.sync" in ptx
