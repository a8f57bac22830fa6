"""Products of bf16 and bytes on a CPU's matrix instructions: AMX, vdpbf16ps and Arm's."""

import sys

import numpy as np
import pytest

import references as ref
from test_architectures import require_arch
from test_formats import check_object, slow
from test_shipping import LIBC_SYMBOLS, call, on_x86

PRODUCTS = """
@kernel
def plain(A: T[M, K], B: U[K, N], Y: V[M, N]):
    for m, n in parallel(tiles(M), tiles(N)):
        Y[m, n] = sum(A[m, k] @ B[k, n] for k in tiles(K))

@kernel
def linear(A: T[M, K], B: U[N, K], Y: V[M, N]):
    for m, n in parallel(tiles(M), tiles(N)):
        acc = 3
        for k in tiles(K):
            acc += A[m, k] @ B[n, k].T
        Y[m, n] = acc - 3
"""


def factor(name, shape):
    """Whole numbers, so that every sum is exact; the first rows hold the extremes."""
    low, high = (0, 255) if name == "u8" else (-128, 127)
    values = np.random.default_rng(shape).integers(low, high + 1, shape)
    values[:1], values[1:2] = low or high, high
    return values.astype({"i8": np.int8, **ref.TYPES}[name])


def write_product(folder, kernel, left, right, shape):
    """Gives the command's arguments, the factors and their product."""
    (folder / "kernel.tile").write_text(PRODUCTS)
    m, n, k = shape
    result = "f32" if left == "bf16" else "i32"
    a, b = factor(left, (m, k)), factor(right, (n, k))
    exact = (a.astype(np.float64) @ b.astype(np.float64).T).astype(ref.TYPES[result])
    words = [f"{folder / 'kernel.tile'}:{kernel}", f"M={m}", f"N={n}", f"K={k}"]
    words += [f"T={left}", f"U={right}", f"V={result}"]
    return words, {"A": a, "B": b if kernel == "linear" else b.T.copy()}, exact


def contractions(tilec, *words):
    return [line for line in tilec("explain", *words).stdout.splitlines() if "accumulators" in line]


@pytest.mark.parametrize(
    ("kernel", "left", "right", "unit"),
    [
        ("linear", "i8", "u8", "usmmla"),
        slow("plain", "u8", "i8", "usmmla"),
        slow("plain", "i8", "i8", "smmla"),
        slow("linear", "u8", "u8", "ummla"),
        slow("plain", "bf16", "bf16", "bfdot"),
        slow("linear", "bf16", "bf16", "bfdot"),
    ],
)
def test_arm_multiplies_matrices(tilec, tmp_path, kernel, left, right, unit):
    words, factors, exact = write_product(tmp_path, kernel, left, right, (71, 85, 157))
    words += ["--arch", "neoverse-v2"]
    (line,) = contractions(tilec, *words)
    assert "outer-product form" in line and f"({unit})" in line
    tilec("build", *words, "-o", tmp_path / "kernel.o")
    check_object(tmp_path, "neoverse-v2", factors, exact)


AMX = ["--arch", "sapphirerapids"]
AMX_PRODUCTS = [
    ("plain", "bf16", "bf16", "tdpbf16ps"),
    ("linear", "bf16", "bf16", "tdpbf16ps"),
    ("plain", "i8", "i8", "tdpbssd"),
    ("linear", "u8", "i8", "tdpbusd"),
    ("plain", "i8", "u8", "tdpbsud"),
    ("linear", "u8", "u8", "tdpbuud"),
]


@pytest.mark.parametrize(("kernel", "left", "right", "unit"), AMX_PRODUCTS)
def test_many_rows_take_amx(tilec, tmp_path, kernel, left, right, unit):
    words, _, _ = write_product(tmp_path, kernel, left, right, (300, 300, 300))
    (line,) = contractions(tilec, *words, *AMX)
    assert "AMX form along n" in line and f"({unit})" in line


@pytest.mark.parametrize(
    ("type", "rows", "options", "unit"),
    [
        ("bf16", 1, AMX, None),
        ("i8", 1, AMX, "vpdpbusd"),
        ("i8", 4, AMX, "tdpbssd"),
        ("bf16", 300, [*AMX, "--math", "precise"], None),
        ("i8", 300, [*AMX, "--math", "precise"], "tdpbssd"),
        ("bf16", 300, ["--arch", "znver4"], "vdpbf16ps"),
        ("bf16", 300, ["--arch", "znver4", "--math", "precise"], None),
    ],
)
def test_the_rows_and_the_math_decide(tilec, tmp_path, type, rows, options, unit):
    words, _, _ = write_product(tmp_path, "linear", type, type, (rows, 300, 300))
    line = contractions(tilec, *words, *options)[0]
    assert f"({unit})" in line if unit else "to an instruction" not in line


@pytest.mark.parametrize(
    ("kernel", "sizes", "count"),
    [
        ("attention.tile:attention", "Hq=8 Hkv=2 Lq=512 Lk=512 D=64 Dv=64 T=bf16", 2),
        ("conv.tile:conv2d", "B=1 H=56 W=56 C=64 R=3 S=3 F=64 P=54 Q=54 T=bf16", 1),
        ("quantised.tile:int8_matmul", "M=300 N=300 K=300", 1),
    ],
)
def test_the_examples_take_amx(tilec, examples, kernel, sizes, count):
    found = contractions(tilec, examples / kernel, *sizes.split(), *AMX)
    assert len(found) >= count and all("AMX form" in line for line in found)


# Before the call the thread has a configuration of its own, and afterwards it must have it again.
CONFIGURED = """
static char before[64] = {1, [16] = 8, [48] = 3}, after[64];
__attribute__((constructor)) static void configure(void) {
    __asm__ volatile("ldtilecfg %0" : : "m"(before));
}
__attribute__((destructor)) static void compare(void) {
    __asm__ volatile("sttilecfg %0" : "=m"(after));
    if (__builtin_memcmp(before, after, 64)) abort();
}
"""


@on_x86
@pytest.mark.parametrize(("kernel", "left", "right", "unit"), [slow(*row) for row in AMX_PRODUCTS])
def test_an_object_runs_amx(tilec, tmp_path, kernel, left, right, unit):
    require_arch("sapphirerapids")
    words, factors, exact = write_product(tmp_path, kernel, left, right, (71, 85, 157))
    tilec("build", *words, *AMX, "-o", tmp_path / "kernel.o")
    check_object(tmp_path, "sapphirerapids", factors, exact, CONFIGURED)


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize(("type", "needed"), [("bf16", True), ("f16", False)])
def test_an_object_needs_amx_only_if_it_uses_it(tilec, examples, tmp_path, type, needed):
    tilec("build", examples / "matmul.tile", f"T={type}", *AMX, "-o", tmp_path / "kernel.o")
    assert (b"+amx-tile" in (tmp_path / "kernel.o").read_bytes()) == needed
    assert set(call("nm", "-u", "-j", tmp_path / "kernel.o").stdout.split()) <= LIBC_SYMBOLS


SMALL_SIGNAL_STACK = """
import ctypes, sys
import numpy as np, tilec

room = ctypes.create_string_buffer(8192)
stack = (ctypes.c_size_t * 3)(ctypes.addressof(room), 0, len(room))
assert ctypes.CDLL(None).sigaltstack(stack, None) == 0
a, y = np.ones((70, 70), np.int8), np.zeros((70, 70), np.int32)
plain = tilec.load(sys.argv[1]).plain
plain(a, a, y)
assert (y == 70).all() and "AMX" not in str(plain.explain(a, a, y))
"""


@pytest.mark.slow
def test_a_process_that_is_refused_amx_does_without(tmp_path):
    """Linux refuses it if a signal's frame would no longer fit the alternate stack."""
    require_arch("sapphirerapids")
    (tmp_path / "kernel.tile").write_text(PRODUCTS)
    call(sys.executable, "-c", SMALL_SIGNAL_STACK, tmp_path / "kernel.tile")
