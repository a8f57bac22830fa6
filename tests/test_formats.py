"""Products with packed weights: their results, and the instructions that they get."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import references as ref
import tilec as package
from test_architectures import require_arch, write_caller
from test_shipping import run_program

BENCH = Path(__file__).parent.parent / "bench"
sys.path.insert(0, str(BENCH))
from formats import FORMATS, random_blocks  # noqa: E402

SOURCE = BENCH / "formats.tile"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def sizes_of(name, rows):
    format = FORMATS[name]
    return [
        f"M={rows}",
        f"SIZE={format.weights}",
        f"BYTES={format.size}",
        f"format={format.number}",
    ]


def descriptions(tilec, kernel, *arguments):
    text = tilec("explain", f"{SOURCE}:{kernel}", "N=1024", "B=16", *arguments).stdout
    return [line for line in text.splitlines() if " accumulators of " in line]


def extreme_arguments(name, rows, columns=21, blocks=3):
    """The first rows and columns hold the values that would saturate a 16-bit sum."""
    format = FORMATS[name]
    weights = random_blocks(format, columns, blocks)
    scales = [at + byte for at in format.halves for byte in (0, 1)] or [0]
    for column, byte in enumerate([0xFF, 0x00, 0x80, 0x7F]):
        weights[column][:, np.setdiff1d(np.arange(format.size), scales)] = byte
    random = np.random.default_rng(2)
    codes = random.integers(-128, 128, (rows, blocks, format.weights), dtype=np.int8)
    codes[0, 0], codes[0, 1], codes[1:2] = -128, 127, -128
    scale = random.uniform(0.5, 1, (rows, blocks)).astype(np.float32)
    return {"Codes": codes, "Scale": scale, "W": weights}


def extremes(name, rows):
    """Whole numbers; the first rows are all the least or all the greatest."""
    low, high = (0, 255) if name == "u8" else (-128, 127)
    values = np.random.default_rng(rows).integers(low, high + 1, (rows, 157))
    values[:1], values[1:2] = low or high, high
    return values.astype({"i8": np.int8, **ref.TYPES}[name])


def check_object(folder, arch, arguments, expected, prologue=""):
    job = SimpleNamespace(arguments=arguments, expected={"Y": expected}, start={})
    program, _ = write_caller((folder / "kernel.h").read_text(), job, folder)
    run_program(folder, prologue + program, arch)
    np.testing.assert_array_equal(np.fromfile(folder / "Y", expected.dtype), expected.reshape(-1))


def interpreted(name, arguments):
    product = package.load(SOURCE).product.options(target="interp")
    return product(**arguments, format=FORMATS[name].number)


@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize("name", [name if name in ("Q8_0",) else slow(name) for name in FORMATS])
def test_precise_products_have_the_interpreters_bits(tilec, tmp_path, name, rows):
    arguments = extreme_arguments(name, rows)
    arguments["X"] = arguments["Codes"] * arguments["Scale"][..., None]
    for key, value in arguments.items():
        np.save(tmp_path / f"{key}.npy", value)
    for kernel, keys in [("product", ["Codes", "Scale", "W"]), ("dequantised", ["X", "W"])]:
        given = [f"{key}={tmp_path / key}.npy" for key in keys] + sizes_of(name, rows)
        tilec("run", f"{SOURCE}:{kernel}", *given, "--math", "precise", "--verify")


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_the_formats_are_ggufs(name):
    gguf = pytest.importorskip("gguf")

    format = FORMATS[name]
    weights = random_blocks(format, 19, 2)
    kind = gguf.GGMLQuantizationType(format.number)
    expected = gguf.dequantize(weights.reshape(19, -1), kind).astype(np.float64)
    x = np.random.default_rng(0).normal(size=(1, 2, format.weights)).astype(np.float32)
    y = package.load(SOURCE).dequantised(x, weights, format=format.number)
    flat = x.reshape(1, -1)
    assert (abs(y - flat @ expected.T) <= 1e-6 * (abs(flat) @ abs(expected).T)).all()


@pytest.mark.parametrize(
    ("name", "arch", "rows", "unit"),
    [
        ("Q4_0", "x86-64-v3", 1, "pmaddubsw"),
        ("Q5_0", "x86-64-v3", 512, "pmaddubsw"),
        ("Q6_K", "x86-64-v3", 1, "pmaddubsw"),
        ("MXFP4", "x86-64-v2", 4, "pmaddubsw"),
        ("Q8_0", "x86-64-v3", 512, "pmaddwd"),
        ("IQ4_NL", "x86-64-v4", 512, "pmaddwd"),
        ("Q8_0", "znver4", 512, "vpdpbusd"),
        ("Q4_K", "sapphirerapids", 1, "vpdpbusd"),
        ("Q8_0", "neoverse-n1", 1, "sdot"),
    ],
)
def test_ranges_pick_the_instruction(tilec, name, arch, rows, unit):
    found = descriptions(tilec, "product", *sizes_of(name, rows), "--arch", arch)
    assert found and all("decoding form" in line and f"({unit})" in line for line in found)
    assert all(("in registers" in line) == (rows == 1) for line in found)


def test_vnni_takes_the_weights_as_its_unsigned_operand(tilec):
    """No processor here runs it, and the operands' order is all that it does not share with Arm."""
    arguments = [f"{SOURCE}:product", "N=1024", "B=16", *sizes_of("Q4_0", 1), "--arch", "znver4"]
    code = tilec("emit", *arguments, "--stage", "asm").stdout
    products = [line for line in code.splitlines() if "vpdpbusd" in line]
    # AT&T's first operand is the signed one, and only the activations are broadcast.
    assert len(products) == 8 and all("{1to16}," in line for line in products)
    assert "pmadd" not in code


@pytest.mark.parametrize(
    ("name", "arch", "rows"),
    [
        ("Q5_0", "neoverse-v2", 1),
        *[slow(name, "neoverse-v2", 6) for name in ("Q4_0", "Q8_0", "IQ4_NL", "Q4_K")],
        slow("Q6_K", "neoverse-n1", 1),
        slow("MXFP4", "aarch64", 1),
    ],
)
def test_arm_gives_the_interpreters_result(tilec, tmp_path, name, arch, rows):
    arguments = extreme_arguments(name, rows)
    expected = interpreted(name, arguments)
    sizes = [*sizes_of(name, rows), "N=21", "B=3", "--arch", arch]
    tilec("build", f"{SOURCE}:product", *sizes, "--math", "precise", "-o", tmp_path / "kernel.o")
    check_object(tmp_path, arch, arguments, expected)


WHOLE_ROWS = """
@kernel
def product(A: T[M, K], B: U[N, K], Y: V[M, N], mask=0):
    for m, n in parallel(tiles(M), tiles(N)):
        Y[m, n] = A[m, :] @ (B[n, :] & mask if mask else B[n, :]).T
"""


@pytest.mark.parametrize(
    ("arch", "left", "right", "mask", "rows", "form", "unit"),
    [
        ("x86-64-v3", "i8", "u8", 127, 1, "dot", "pmaddubsw"),
        slow("x86-64-v3", "i8", "u8", 0, 1, "dot", "pmaddwd"),
        slow("x86-64-v2", "u8", "i8", 63, 70, None, "pmaddubsw"),
        slow("neoverse-v2", "i8", "i8", 0, 1, "dot", "sdot"),
        slow("neoverse-v2", "i8", "u8", 0, 70, "outer-product", "usmmla"),
        slow("neoverse-v2", "u8", "i8", 0, 1, "dot", "usdot"),
        slow("neoverse-v2", "i8", "i8", 0, 8, "dot", "smmla"),
        slow("neoverse-v2", "i8", "u8", 0, 7, "dot", "usmmla"),
        slow("neoverse-v2", "u8", "i8", 0, 7, "dot", "usmmla"),
        slow("neoverse-n1", "u8", "u8", 0, 70, "outer-product", "udot"),
        slow("neoverse-v2", "bf16", "bf16", 0, 1, "dot", "bfdot"),
        ("znver4", "bf16", "bf16", 0, 1, "dot", "vdpbf16ps"),
        slow("znver4", "i8", "u8", 0, 1, "dot", "vpdpbusd"),
    ],
)
def test_the_other_forms_use_the_instructions(
    tilec, tmp_path, arch, left, right, mask, rows, form, unit
):
    (tmp_path / "kernel.tile").write_text(WHOLE_ROWS)
    result = "f32" if left == "bf16" else "i32"
    sizes = [f"M={rows}", "N=70", "K=157", f"T={left}", f"U={right}", f"V={result}", f"mask={mask}"]
    given = [tmp_path / "kernel.tile", *sizes, "--arch", arch, "--pin", "M"]
    (line,) = [
        each for each in tilec("explain", *given).stdout.splitlines() if "accumulators" in each
    ]
    assert f"({unit})" in line and (not form or f": {form} form" in line)
    if arch == "znver4":
        code = tilec("emit", *given, "--stage", "asm").stdout
        assert f"\t{unit}\t" in code and "__trunc" not in code and "__extend" not in code
        return
    require_arch(arch)
    a, b = extremes(left, rows), extremes(right, 70)
    exact = a.astype(np.float64) @ (b & mask if mask else b).astype(np.float64).T
    tilec("build", *given, "-o", tmp_path / "kernel.o")
    check_object(tmp_path, arch, {"A": a, "B": b}, exact.astype(ref.TYPES[result]))


ODD_LOOPS = {
    "taps": """
            part = 0
            for t in range(3):
                part += X[m + t, b, :] @ f32(W[n, t, b, :]).T
            acc += part * (b + 1)""",
    "one table along both axes": """
            T = array([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
            w = W[n, 0, b, :] & 1
            acc += X[m, b, :] @ f32(T[w, 2] * T[2, w]).T""",
    "a sum of products": """
            acc += f32((i32(i8(X[m, b, None, :] * 9)) * (W[n, 0, b, :] >> 4)).sum(-1))""",
    "an unsigned tile that is replaced": """
            acc = u32(i8(X[m, b, :] * 9) @ W[n, 0, b, :].T & 255)""",
}


@pytest.mark.parametrize("name", ODD_LOOPS)
def test_odd_decoding_loops(tilec, tmp_path, name):
    (tmp_path / "kernel.tile").write_text(f"""
@kernel
def odd(X: f32[M + 2, B, 8], W: i8[N, 3, B, 8], Y: f32[M, N]):
    for m, n in parallel(tiles(M), tiles(N)):
        acc = 0
        for b in range(B):{ODD_LOOPS[name]}
        Y[m, n] = acc
""")
    given = [tmp_path / "kernel.tile", "M=8", "N=40", "B=3"]
    assert "decoding form" in tilec("explain", *given).stdout
    tilec("run", *given, "--verify")


# The tensors, and a weight by its indexes n and k, which means the same in NumPy.
DIVIDED = {
    "nibbles": (
        "Q: u8[N, K // 2], S: f32[N, K // 64]",
        "(f32(Q[n, k // 2] >> k % 2 * 4 & 15) - 8) * S[n, k // 64]",
    ),
    "words down the columns": (
        "Q: i32[K // 8, N], S: f32[K // 64, N]",
        "f32(Q[k // 8, n] >> k % 8 * 4 & 15) * S[k // 64, n] - 3",
    ),
    "words along the outputs": ("Q: i32[K, N // 8]", "f32(Q[k, n // 8] >> n % 8 * 4 & 15)"),
    "ten to a word": ("Q: i32[N, cdiv(K, 10)]", "f32((Q[n, k // 10] >> k % 10 * 3 & 7) - 4)"),
    "digits": ("Q: u8[N, cdiv(K, 5)]", "f32(Q[n, k // 5] // 3 ** (k % 5) % 3) - 1"),
    "a flat tensor": (
        "Q: u8[N * K // 2], S: f32[16]",
        "S[Q[(n * K + k) // 2] >> (n * K + k) % 2 * 4 & 15]",
    ),
    "a book of vectors": ("Q: u8[N, K // 4], S: f32[256, 4]", "S[Q[n, k // 4], k % 4]"),
    "8-bit floats": ("Q: f8e4m3[N, K], S: f32[N, K // 64]", "f32(Q[n, k]) * S[n, k // 64]"),
}


def dividing_kernel(tensors, weight):
    return f"""
@kernel
def product(X: f32[M, K], {tensors}, Y: f32[M, N]):
    for m, columns in parallel(tiles(M), tiles(N)):
        acc = 0
        for terms in tiles(K):
            n, k = columns[None, :], terms[:, None]
            acc += X[m, terms] @ ({weight})
        Y[m, columns] = acc
"""


def random_tensors(tensors, random, **sizes):
    made = {}
    for name, element, extents in re.findall(r"(\w+): (\w+)\[([^]]*)\]", tensors):
        shape = eval(f"({extents},)", {"cdiv": lambda a, b: -(-a // b), **sizes})
        dtype = {"u8": np.uint8, "i8": np.int8, "i32": np.int32}.get(element)
        values = random.integers(0, 2**32, shape) if dtype else random.normal(size=shape)
        made[name] = values.astype(dtype or ref.TYPES[element])
    return made


def check_decoded(kernel, arguments, weights):
    x = arguments["X"].astype(np.float64)
    y = np.zeros((len(x), weights.shape[1]), np.float32)
    kernel(**arguments, Y=y)
    assert (abs(y - x @ weights) <= 1e-5 * (abs(x) @ abs(weights))).all()
    assert "decoding form" in str(kernel.explain(**arguments, Y=y))


@pytest.mark.parametrize("rows", [1, slow(5)])
@pytest.mark.parametrize("name", [name if name == "nibbles" else slow(name) for name in DIVIDED])
def test_a_loop_that_divides_its_indexes_is_decoded(name, rows):
    tensors, weight = DIVIDED[name]
    random = np.random.default_rng(0)
    arguments = random_tensors(f"X: f32[M, K], {tensors}", random, M=rows, N=72, K=192)
    indexes = {"n": np.arange(72)[None, :], "k": np.arange(192)[:, None], "K": 192}
    weights = eval(weight, {"f32": lambda x: x.astype(np.float64), **arguments, **indexes})
    check_decoded(package.loads(dividing_kernel(tensors, weight)).product, arguments, weights)


# Whole rows: the tensors, and the weights of the rows n, which mean the same in NumPy.
WHOLE = {
    "repeated scales": (
        "Q: u8[N, K // 2], S: f32[N, K // 64]",
        "stack((Q[n, :] >> 4, Q[n, :] & 15), -1).reshape(-1, K) * repeat(S[n, :], 64, -1)",
    ),
    "blocks": (
        "Q: u8[N, K // 32, 16], S: f32[N, K // 32]",
        "(concatenate((Q[n, :, :] & 15, Q[n, :, :] >> 4), -1) * S[n, :, None]).reshape(-1, K)",
    ),
    "words down the columns": (
        "Q: i32[K // 8, N], S: f32[K // 128, N]",
        "((Q[:, None, n] >> 4 * arange(8)[:, None] & 15).reshape(K, -1)"
        " * repeat(S[:, n], 128, 0)).T",
    ),
    "divided indexes": (
        "Q: u8[N, K // 2], S: f32[N, K // 48]",
        "(Q[n, arange(K) // 2] >> arange(K) % 2 * 4 & 15) * S[n, arange(K) // 48]",
    ),
}


@pytest.mark.parametrize(
    "name", [name if name == "repeated scales" else slow(name) for name in WHOLE]
)
def test_whole_rows_get_a_loop_over_their_blocks(name):
    tensors, weights = WHOLE[name]
    kernel = package.loads(f"""
@kernel
def product(X: f32[M, K], {tensors}, Y: f32[M, N]):
    for m, n in parallel(tiles(M), tiles(N)):
        Y[m, n] = X[m, :] @ ({weights.replace("(-1, K)", "(n, K)").replace("(K, -1)", "(K, n)")}).T
""").product
    random = np.random.default_rng(0)
    arguments = random_tensors(f"X: f32[M, K], {tensors}", random, M=1, N=21, K=384)
    dense = eval(weights, {**vars(np), **arguments, "n": slice(None), "K": 384}).T
    check_decoded(kernel, arguments, dense)


@pytest.mark.slow
def test_a_group_size_may_come_with_the_launch():
    tensors = "Q: i8[N, 64], S: f32[N, G]"
    source = dividing_kernel(tensors, "Q[n, k] * S[n, k // (64 // G)]").replace("K", "64")
    kernel = package.loads(source).product
    for groups in 8, 4, 8:
        random = np.random.default_rng(groups)
        arguments = random_tensors(f"X: f32[M, 64], {tensors}", random, M=1, N=21, G=groups)
        weights = arguments["Q"] * arguments["S"].repeat(64 // groups, 1)
        check_decoded(kernel, arguments, weights.T)
    assert "with a known size for its groups of weights  <-" in str(kernel.explain(**arguments))


def test_a_sum_of_another_shape_gets_its_own_loop(tilec, tmp_path):
    (tmp_path / "kernel.tile").write_text("""
@kernel
def product(X: f32[M, B, 8], W: u8[N, B, 8], Y: f32[M, N]):
    for m, n in parallel(tiles(M), tiles(N)):
        acc, squares = 0, 0
        for b in range(B):
            acc += X[m, b, :] @ f32(W[n, b, :] >> 4).T
            squares += (X[m, b, :] ** 2).sum(-1, keepdims=True)
        Y[m, n] = acc * rsqrt(squares)
""")
    given = [tmp_path / "kernel.tile", "M=1", "N=21", "B=3"]
    assert "decoding form" in tilec("explain", *given).stdout
    tilec("run", *given, "--verify")


def test_a_formula_of_four_bits_is_a_table(tilec, tmp_path):
    code = "(Q[n, k // 2] >> k % 2 * 4 & 15)"
    weight = f"where({code} < 2, f32({code}) / 2, exp2(f32({code} >> 1)) * (2 + f32({code} & 1)))"
    (tmp_path / "kernel.tile").write_text(dividing_kernel("Q: u8[N, K // 2]", weight))
    given = [tmp_path / "kernel.tile", "M=1", "N=21", "K=32", "--pin", "K"]
    tilec("run", *given, "--verify")
    assert "lookup" in tilec("emit", *given, "--stage", "loops").stdout


def test_a_zero_point_leaves_an_integer_sum(tilec, tmp_path):
    """Less their zero points, the codes would need 16 bits."""
    (tmp_path / "kernel.tile").write_text("""
@kernel
def product(X: i8[M, B, 16], W: u8[N, B, 16], Zero: u8[N, B], Y: i32[M, N]):
    for m, n in parallel(tiles(M), tiles(N)):
        acc = 0
        for b in range(B):
            acc += X[m, b, :] @ (i32(W[n, b, :] & 15) - Zero[n, b, None]).T
        Y[m, n] = acc
""")
    given = [tmp_path / "kernel.tile", "M=5", "N=21", "B=3"]
    assert "(pmaddubsw)" in tilec("explain", *given, "--arch", "x86-64-v3").stdout
    tilec("run", *given, "--verify")


def test_a_record_that_ends_outside_has_zeros_there(tilec, tmp_path):
    """Five bits in a row: the last code's second byte does not exist."""
    pair = "i32(Q[n, 5 * k // 8]) | i32(Q[n, 5 * k // 8 + 1]) << 8"
    source = dividing_kernel("Q: u8[N, 5 * K // 8]", f"f32(({pair}) >> 5 * k % 8 & 63)")
    (tmp_path / "kernel.tile").write_text(source)
    given = [tmp_path / "kernel.tile", "M=1", "N=21", "K=64"]
    assert "decoding form" in tilec("explain", *given).stdout
    tilec("run", *given, "--verify")


def test_programs_of_one_output_are_joined_to_be_decoded(tilec, tmp_path):
    (tmp_path / "kernel.tile").write_text("""
@kernel
def product(X: i8[B, 32], W: u8[N, B, 16], Y: i32[N]):
    for n in parallel(N):
        acc = 0
        for b in range(B):
            packed = W[n, b, :].reshape(2, 8)
            acc += X[b, :] @ concatenate((packed & 15, packed >> 4), -1).reshape(32)
        Y[n] = acc
""")
    given = [tmp_path / "kernel.tile", "N=43", "B=3"]
    assert "decoding form along n" in tilec("explain", *given).stdout
    tilec("run", *given, "--verify")


def test_rows_of_a_flat_tensor_may_be_of_any_length(tilec, tmp_path):
    """Every second row starts within a byte."""
    (tmp_path / "kernel.tile").write_text(dividing_kernel(*DIVIDED["a flat tensor"]))
    tilec("run", tmp_path / "kernel.tile", "M=1", "N=22", "K=67", "--verify")


def test_avx_512_looks_small_codes_up_in_one_vector(tilec):
    sizes = ["N=1024", "B=16", *sizes_of("IQ4_NL", 1), "--arch", "x86-64-v4"]
    code = tilec("emit", f"{SOURCE}:dequantised", *sizes, "--stage", "asm").stdout
    assert len(re.findall(r"\tvperm(d|ps)\t", code)) >= 32 and "vcvtdq2ps" not in code


HOSTILE_ACTIVATIONS = {
    "tiny": lambda x: x * 1e-36,
    "the least ordinary ones": lambda x: np.copysign(2.0**-64, x),
    "the greatest ordinary ones": lambda x: np.copysign(2.0**63.9, x),
    "huge": lambda x: x * 1e32,
    "one infinity": lambda x: np.where(x == x.max(), np.inf, x),
    "two infinities in a block": lambda x: np.where(np.isin(x, x[0, 1, 2:4]), -np.inf, x),
    "one NaN": lambda x: np.where(x == x.min(), np.nan, x),
    "one tiny among zeros": lambda x: np.where(x == x.max(), 1e-35, 0),
    "zeros": lambda x: x * 0,
}


def decoded(name, w):
    format = FORMATS[name]
    source = (
        SOURCE.read_text()
        + f"""
@kernel
def weights(W: u8[N, B, {format.size}], Y: f32[N, B, {format.weights}]):
    for n, b in parallel(tiles(N), B):
        codes, scales, mins = decode(W[n, b, :], n, {format.number})
        scaled = codes.reshape(n, scales.shape[1], -1) * scales[:, :, None]
        Y[n, b, :] = (scaled if mins is None else scaled - mins[:, :, None]).reshape(n, -1)
"""
    )
    return package.loads(source).weights.options(target="interp")(w).reshape(len(w), -1)


def check_hostile_activations(name, rows, multiply):
    """`multiply` takes all the cases at once, which lie along a first axis."""
    format, w = FORMATS[name], extreme_arguments(name, 1, columns=11, blocks=2)["W"]
    normal = np.random.default_rng(3).normal(size=(rows, 2, format.weights))
    x = np.array([case(normal) for case in HOSTILE_ACTIVATIONS.values()], np.float32)
    dense = decoded(name, w)
    for case, each, y in zip(HOSTILE_ACTIVATIONS, x, multiply(x, w), strict=True):
        with np.errstate(invalid="ignore"):
            terms = each.reshape(rows, 1, -1).astype(np.float64) * dense
            expected = terms.sum(-1)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(y[~finite], expected[~finite], case)
        assert (abs(y[finite] - expected[finite]) <= 1e-6 * abs(terms).sum(-1)[finite]).all(), case


@pytest.mark.parametrize(
    ("name", "rows"),
    [("Q8_0", 1), ("Q5_1", 1), slow("Q8_0", 3), slow("Q2_K", 1), slow("IQ4_NL", 1)],
)
def test_activations_of_any_size_keep_their_bits(name, rows):
    kernel, number = package.load(SOURCE).dequantised, FORMATS[name].number
    check_hostile_activations(name, rows, lambda x, w: [kernel(row, w, format=number) for row in x])
