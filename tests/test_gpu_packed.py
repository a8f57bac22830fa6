"""Products with packed weights on CUDA: which loops get the packed mapping, and their results."""

import re
import sys
from functools import partial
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
CHECKPOINTS = package.load(ROOT / "bench" / "checkpoints.tile")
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


def checkpoint_call(name, m, n, t=bfloat16):
    """384 terms; 392 where a format's groups allow a short last round."""
    n += -n % 8

    def words(*shape):
        return codes(*shape, type=np.int32)

    def scales(*shape):
        return normal(*shape, type=t)

    k, weights = {
        "awq": lambda: (392, [words(392, n // 8), words(4, n // 8), scales(4, n)]),
        "gptq": lambda: (384, [words(48, n), words(3, n // 8), scales(3, n)]),
        "gptq_ordered": lambda: (392, [words(49, n), words(392) % 5, scales(4, n)]),
        "nf4": lambda: (384, [codes(n * 192), normal(n * 6), normal(16)]),
        "mlx": lambda: (392, [codes(n, 49, type=np.uint32), scales(n, 7), scales(n, 7)]),
        "three_bits": lambda: (392, [words(n, 40), scales(n)]),
        "trits": lambda: (392, [codes(n, 79), normal(1)]),
        "bitnet": lambda: (392, [codes(n // 4, 392), normal(1)]),
        "signs": lambda: (384, [codes(n, 48), scales(n, 3)]),
        "int8": lambda: (392, [codes(n, 392, type=np.int8), scales(n)]),
        "fp8_blocks": lambda: (392, [normal(n, 392, type=float8_e4m3fn), normal(-(-n // 128), 4)]),
        "row_tables": lambda: (392, [codes(n, 196), scales(n, 16)]),
        "codebook": lambda: (392, [codes(n, 98), scales(256, 4), scales(n)]),
    }[name]()
    return call(
        getattr(CHECKPOINTS, name), scales(m, k), *weights, **({"N": n} if name == "nf4" else {})
    )


COPIED = "awq", "gptq", "nf4", "mlx", "three_bits", "trits", "bitnet", "signs", "int8"
PARTLY_LOADED = "gptq_ordered", "fp8_blocks", "row_tables", "codebook"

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
    **{name: partial(checkpoint_call, name) for name in COPIED + PARTLY_LOADED},
    **{
        f"{name} float16": partial(checkpoint_call, name, t=np.float16) for name in ("awq", "signs")
    },
    "merged": lambda m, n: call(
        OTHERS.merged, normal(m, 9, 32, type=bfloat16), random_blocks(FORMATS["Q4_0"], n, 9)
    ),
    "normed": lambda m, n: call(
        OTHERS.normed, normal(m, 9, 32), codes(9 * n, 36, type=np.int8) & -2
    ),
    "scalars": lambda m, n: call(OTHERS.scalars, normal(m, 9, 32), codes(n, 9, 16), normal(n, 9)),
    "formula": lambda m, n: call(OTHERS.formula, normal(m, 9, 32), codes(n, 9, 20)),
    "two of four": lambda m, n: call(
        OTHERS.two_of_four, normal(m, 9, 32), codes(n, 9, 8, 2, type=np.int8), codes(n, 9, 8)
    ),
    "own table": lambda m, n: call(OTHERS.own_table, normal(21, 32), codes(21, n, 12), normal(8)),
    "long table": lambda m, n: call(
        OTHERS.long_table, normal(m, 300, type=bfloat16), codes(n, 300)
    ),
    "signed grid": lambda m, n: call(
        OTHERS.signed_grid, normal(m, 9, 32, type=bfloat16), codes(n, 9, 8)
    ),
    "vectors": lambda m, n: call(
        OTHERS.vectors, normal(m, 296, type=bfloat16), codes(n, 37), normal(200, 8, type=bfloat16)
    ),
    "adapted": lambda m, n: call(
        OTHERS.adapted,
        normal(m, 300, type=bfloat16),
        codes(n, 300),
        normal(m, 12, type=bfloat16),
        normal(n, 12, type=bfloat16),
    ),
    "pairs": lambda m, n: call(
        OTHERS.pairs, normal(m, 300, type=bfloat16), codes(300, (n + 1) // 2), normal(n)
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
    assert "decoding form along m" not in text
    assert ("not copied" in text) == (name in (*PARTLY_LOADED, "vectors"))


@pytest.mark.parametrize(
    ("name", "arch", "rows", "unit"),
    [
        ("gptq", "sm_90a", 256, "wgmma"),
        ("mlx", "sm_90a", 256, "wgmma"),
        ("int4 bfloat16", "sm_90a", 128, "wgmma"),
        ("gptq", "sm_80", 64, "mma.sync"),
    ],
)
def test_many_rows_get_as_large_a_tile_as_the_registers_hold(name, arch, rows, unit):
    text = explained(*CALLS[name](512, 8192), arch=arch)
    assert f" m = {rows}: " in text and f"along n: {unit} " in text


@pytest.mark.parametrize(("m", "n"), [(1, 21), (13, 48), (70, 150)])
@pytest.mark.parametrize("name", CALLS)
def test_cuda_agrees_with_the_interpreter(tilec, name, m, n):
    tilec.require("cuda")
    assert_right(*CALLS[name](m, n))


@pytest.mark.parametrize("name", ["Q4_0", "Q6_K exact", "int4 bfloat16", "awq", "pairs", "experts"])
@pytest.mark.parametrize(
    "options",
    [
        {"tile": "m=1,n=128"},
        {"tile": "m=16,n=128", "stages": 2},
        {"tile": "m=64,n=128"},
        {"tile": "m=128,n=128", "stages": 2},
        {"tile": "m=100,n=20", "warps": 2},
    ],
    ids=str,
)
def test_cuda_takes_any_tiles(tilec, name, options):
    tilec.require("cuda")
    made = CALLS[name](20, 272)
    assert "mapped to packed" in explained(*made, **options)
    assert_right(*made, **options)


@pytest.mark.parametrize("name", ["gptq", "int4 bfloat16", "Q4_K"])
def test_cuda_fills_the_largest_tiles(tilec, name):
    tilec.require("cuda")
    kernel, (x, *weights), constants = CALLS[name](5, 4096)
    many = [
        np.concatenate([each] * 200) for each in ([x, weights.pop(0)] if name == "Q4_K" else [x])
    ]
    actual = kernel.options(target="cuda")(*many, *weights, **constants).astype(np.float32)
    expected = kernel(*(each[:5] for each in many), *weights, **constants).astype(np.float32)
    assert np.abs(actual.reshape(200, 5, -1) - expected).max() <= 8e-3 * np.abs(expected).max()


def test_cuda_checks_an_assert_of_every_round(tilec):
    tilec.require("cuda")
    kernel, (x, w), _ = CALLS["normed"](1, 40)
    w[8, 35] = 77
    with pytest.raises(package.Error, match="assert"):
        kernel.options(target="cuda")(x, w)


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


def extreme_rows(dtype):
    """The sixth term of each block has a weight of 0, unless its offset is a fraction."""
    x = normal(8, 9, 32)
    x[0, 2, 3], x[1, 8, 31], x[2, 0, 0], x[3, 4, 5] = np.inf, -np.inf, np.nan, np.inf
    x[4, :, 5] = 1e30
    x[5] *= 1e30
    x[6] *= 1e-25
    x[7, 1, 1], x[7, 7, 1] = np.inf, -np.inf
    return x.astype(dtype)


@pytest.mark.parametrize("rows", [1, 8, 72])
@pytest.mark.parametrize(
    ("form", "zero_type", "dtype"),
    [(0, "f4", "f4"), (1, "f4", "f4"), (0, "u1", "f4"), (1, "f4", bfloat16), (2, "u1", bfloat16)],
)
def test_cuda_leaves_an_offset_in_its_weights(tilec, form, zero_type, dtype, rows):
    tilec.require("cuda")
    x, w = extreme_rows(dtype), codes(40, 9, 16)
    scale, zero = normal(40, 9, type=np.float16).astype("f4"), (w[..., 5] & 15).astype(zero_type)
    scale[7] = 0
    weights = np.concatenate([w & 15, w >> 4], -1) - (7.5 if form == 2 else 1.0 * zero[..., None])
    with np.errstate(invalid="ignore"):
        terms = x.astype("f8")[:, None] * (weights * scale[..., None])
        expected, bound = terms.sum((2, 3)), 1e-6 * np.abs(terms).sum((2, 3))
    parts = np.split(x, 8) if rows == 1 else [np.tile(x, (rows // 8, 1, 1))]
    assert "mapped to packed" in explained(
        OTHERS.offsets, (parts[0], w, scale, zero), {"form": form}
    )
    kernel = OTHERS.offsets.options(target="cuda")
    actual = np.vstack([kernel(part, w, scale, zero, form=form) for part in parts])[-8:]
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    assert (np.abs(actual[finite] - expected[finite]) <= bound[finite]).all()


@pytest.mark.parametrize("name", ["Q4_0", "Q4_0 exact", "nf4 bfloat16"])
def test_cuda_keeps_an_infinite_scale_to_its_own_block(tilec, name):
    tilec.require("cuda")
    kernel, (x, *others), constants = CALLS[name](1, 20)
    x[:] = 1
    if name == "nf4 bfloat16":
        others[0][3, 6], others[1][3, 6] = 0xFF, np.inf
    else:
        others[-1][3, 6] = 0xFF
        others[-1][3, 6, :2] = np.float16([np.inf]).view("u1")
    actual = kernel.options(target="cuda")(x, *others, **constants)[0].astype("f4")
    assert np.isinf(actual[3]) and np.isfinite(np.delete(actual, 3)).all()


def test_explain_says_what_keeps_a_product_off_the_packed_mapping():
    sizes = {"M": 1, "J": 64, "K": 256, "G": 2, "T": "bf16"}
    text = str(CHECKPOINTS.awq_words.options(target="cuda", arch="sm_90a").explain(**sizes))
    assert "the packed mapping: " in text and "mapped to packed" not in text


def test_warpgroups_take_the_weights_from_registers(tilec):
    kernel = f"{ROOT}/bench/checkpoints.tile:gptq", "T=bf16", "M=512", "N=4096", "K=256", "G=2"
    target = "--target", "cuda", "--arch", "sm_90a"
    source = tilec("emit", *kernel, *target, "--stage", "source").stdout
    assert "wgmma.mma_async" in source and "cp.async.bulk.shared" in source


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("Q4_0", "each thread takes whole rounds"),
        ("Q5_1 exact", "multiply-adds"),
        ("nf4 bfloat16", "in registers\n"),
        ("int4 bfloat16", "in registers\n"),
    ],
)
def test_one_row_gives_each_thread_its_own_rounds_of_finite_codes_in_rows(name, form):
    assert form in explained(*CALLS[name](1, 64))


def test_a_quad_shares_rounds_that_a_stage_cannot_hold_four_of():
    text = explained(*CALLS["Q6_K"](1, 300), tile="n=256")
    assert "mapped to packed" in text and "whole rounds" not in text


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
