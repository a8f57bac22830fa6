"""The 8-bit floats against ml_dtypes, and tf32 against its definition, on every target."""

import json
import platform

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import tilec as package

TYPES = {"f8e4m3": ml_dtypes.float8_e4m3fn, "f8e5m2": ml_dtypes.float8_e5m2}
SOURCE = """
@kernel
def widen(X: T[N], Half: f16[N], Brain: bf16[N], Single: f32[N], Whole: i16[N], Bits: u8[N]):
    for n in parallel(tiles(N)):
        Half[n], Brain[n], Single[n], Whole[n], Bits[n] = X[n], X[n], X[n], X[n], X[n].view(u8)

@kernel
def narrow(X: T[N], Four: f8e4m3[N], Five: f8e5m2[N]):
    for n in parallel(tiles(N)):
        Four[n], Five[n] = X[n], X[n]

@kernel
def arithmetic(X: T[N], Sum: T[N, N], Quotient: T[N, N], Less: bool[N, N]):
    for m, n in parallel(tiles(N), tiles(N)):
        a, b = X[m, None], X[n]
        Sum[m, n], Quotient[m, n], Less[m, n] = a + b, a / b, a < b

@kernel
def product(A: T[M, K], B: U[K, N], C: f32[M, N]):
    for m, n in parallel(tiles(M), tiles(N)):
        C[m, n] = sum(A[m, k] @ B[k, n] for k in tiles(K))

@kernel
def functions(X: T[N], Y: f64[13]):
    for _ in parallel(1):
        x, limits = X[:], finfo(T)
        Y[:5] = array([limits.max, limits.eps, limits.tiny, limits.smallest_subnormal, limits.bits])
        Y[5], Y[6], Y[7] = x.max(initial=-inf), x.min(where=x > 0, initial=inf), x.sum()
        Y[8], Y[9], Y[10] = hypot(x[0], x[1]), nextafter(x[0], 0), isinf(x).any()
        Y[11], Y[12] = sort(x)[0], topk(x, 2)[0][1]

@kernel
def rounded(X: f32[N], Y: f32[N]):
    for n in parallel(tiles(N)):
        Y[n] = tf32(X[n])

@kernel
def copy(X: T[N], Y: T[N]):
    for n in parallel(tiles(N)):
        Y[n] = X[n]
"""
KERNELS = package.loads(SOURCE)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_type = pytest.mark.parametrize("dtype", TYPES.values(), ids=TYPES)


@pytest.fixture(
    params=["interp", "cpu", "x86-64-v2", pytest.param("opencl", marks=pytest.mark.slow), "cuda"]
)
def where(request, tilec):
    """x86-64-v2 cannot convert f16, so there every conversion is made of integer steps."""
    if request.param == "x86-64-v2":
        if platform.machine() != "x86_64":
            pytest.skip("needs x86")
        return {"arch": "x86-64-v2"}
    tilec.require(request.param)
    return {"target": request.param}


def every_value(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


def assert_same(got, expected):
    """The very values, with the signs of zeros."""
    assert got.dtype == expected.dtype
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(got, expected)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()


@every_type
def test_every_value_widens_exactly(where, dtype):
    x = every_value(dtype)
    *floats, whole, bits = KERNELS.widen.options(**where)(x)
    for got in floats:
        assert_same(got, x.astype(np.float32).astype(got.dtype))
    assert_same(whole, np.nan_to_num(x.astype(np.float32)).clip(-32768, 32767).astype(np.int16))
    assert_same(bits, x.view(np.uint8))


def test_narrowing_rounds_to_even_and_overflows_as_ml_dtypes(where):
    """Every pattern of the upper 16 bits includes each tie; the lower ones lie just beside it."""
    bits = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16) | np.uint32([0, 1, 0xFFFF])
    x = bits.ravel().view(np.float32)
    for got in KERNELS.narrow.options(**where)(x):
        assert_same(got, x.astype(got.dtype))


@pytest.mark.parametrize("target", ["interp", "cpu"])
def test_wider_numbers_are_rounded_once(target):
    narrow = KERNELS.narrow.options(target=target)
    four, five = narrow(np.array([1.0625, 1.0625 + 2**-40, 1.125, 1.125 + 2**-40, 1e300]))
    assert_same(four, np.array([1, 1.125, 1.125, 1.125, np.nan], four.dtype))
    assert_same(five, np.array([1, 1, 1, 1.25, np.inf], five.dtype))
    integers = np.append(np.arange(-70000, 70000, 16), [17, 19, 465, 2**63 - 1, -(2**63)])
    for got in narrow(integers):
        assert_same(got, integers.astype(np.float32).astype(got.dtype))


@every_type
@pytest.mark.parametrize("target", ["interp", "cpu"])
def test_arithmetic_on_every_pair(target, dtype):
    x = every_value(dtype)
    a, b = x.astype(np.float32)[:, None], x.astype(np.float32)
    results = KERNELS.arithmetic.options(target=target)(x)
    for got, expected in zip(results, (a + b, a / b, a < b), strict=True):
        assert_same(got, expected.astype(got.dtype))


@pytest.mark.parametrize("other", [*TYPES.values(), np.int8, ml_dtypes.bfloat16])
def test_a_product_rounds_neither_factor(other):
    random = np.random.default_rng(0)
    a = random.integers(-16, 16, (19, 70)).astype(TYPES["f8e4m3"])
    b = random.integers(-127, 128, (70, 37)).astype(other)
    for target in "interp", "cpu":
        got = KERNELS.product.options(target=target)(a, b)
        np.testing.assert_array_equal(got, a.astype(np.float32) @ b.astype(np.float32))


def test_a_gradient_is_not_rounded_to_8_bits_before_its_product():
    a, b = np.full((2, 3), 256, TYPES["f8e4m3"]), np.full((3, 4), 256, TYPES["f8e4m3"])
    da, db = KERNELS.product.grad()(a, b, np.full((2, 4), 2**-13, np.float32))
    assert_same(da, np.full_like(a, 4 * 2**-5))
    assert_same(db, np.full_like(b, 2 * 2**-5))


@every_type
def test_limits_and_functions(dtype):
    x, limits = np.array([3, 4, -448, 448, 448], dtype), ml_dtypes.finfo(dtype)
    expected = [limits.max, limits.eps, limits.tiny, limits.smallest_subnormal, 8]
    expected += [448, 3, 455, 5, 3 - 2 * float(limits.eps), 0, -448, 448]
    assert KERNELS.functions.options(target="interp")(x).tolist() == list(map(float, expected))


def test_tf32_keeps_ten_bits_of_fraction(where):
    """Within its range, f16 has just those values."""
    x = np.arange(0x3F800000, 0x40800000, 0x800, dtype=np.uint32).view(np.float32)
    x = np.concatenate([x, -np.nextafter(x, 0), np.nextafter(x, 9)])
    rounded = KERNELS.rounded.options(**where)
    for scale in np.float32([1, 2.0**100, 2.0**-100]):
        assert_same(rounded(x * scale), x.astype(np.float16).astype(np.float32) * scale)
    edges = np.uint32([0x80000000, 0x7F800000, 0x7F800001, 0xFFFFFFFF, 0x7F7FFFFF])
    assert_same(rounded(edges.view(np.float32)), np.float32([-0.0, np.inf, np.nan, np.nan, np.inf]))


def test_a_gradient_passes_through_tf32():
    x = np.float32([0.1, -3e30])
    assert_same(KERNELS.rounded.options(target="interp").grad()(x, x), x)


@pytest.mark.parametrize("name", TYPES)
def test_files(tilec, tmp_path, name):
    x = every_value(TYPES[name])
    (tmp_path / "k.tile").write_text(SOURCE)
    np.save(tmp_path / "x.npy", x)
    safetensors.numpy.save_file({"X": x}, tmp_path / "x.safetensors")

    def run(*arguments, status=0):
        call = ["run", "k.tile:copy", "--target", "interp", *arguments]
        return tilec(*call, cwd=tmp_path, status=status)

    run("X=x.safetensors", "--out", "y.safetensors")
    ((_, saved),) = safetensors.deserialize((tmp_path / "y.safetensors").read_bytes())
    assert (saved["dtype"], saved["data"]) == (f"F8_{name[2:].upper()}", x.tobytes())
    run("X=x.npy", f"T={name}", "--out", "out")
    assert_same(np.load(tmp_path / "out" / "Y.npy"), x.astype(np.float32))
    if name == "f8e4m3":  # saved just as float8_e4m3fnuz and int4 are
        assert "if they are f8e4m3, give T=f8e4m3" in run("X=x.npy", status=1).stderr
    printed = json.loads(run("X=[0.3, -448]", f"T={name}", "--json").stdout)["outputs"]["Y"]
    assert (printed["dtype"], printed["data"]) == (name, [0.3125, -448])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "plan"),
    [
        ("opencl", "B widened first into aligned rows along axis 1  <-"),
        ("cuda", "mapped to packed"),
    ],
)
def test_a_gpu_widens_weights_once_or_in_registers(tilec, examples, device, plan):
    tilec.require(device)
    call = [f"{examples}/fp8.tile:weights_only", "M=1100", "N=300", "K=301", "T=f16"]
    assert plan in tilec("explain", *call, "--target", device).stdout
    random = np.random.default_rng(0)
    x, b = (random.integers(-2, 3, (rows, 301)).astype(np.float32) for rows in (1100, 300))
    kernel = package.load(examples / "fp8.tile").weights_only.options(target=device)
    got = kernel(x.astype(np.float16), b.astype(TYPES["f8e4m3"]), np.ones(300, np.float32))
    np.testing.assert_array_equal(got, x @ b.T)


@pytest.mark.parametrize("name", ["tensor_scaled", "row_scaled", "block_scaled"])
def test_a_large_product_is_the_f16_one_on_ampere(tilec, examples, name):
    call = [f"{examples}/fp8.tile:{name}", "M=4096", "N=4096", "K=4096", "T=bf16"]
    source = tilec("emit", *call, "--target", "cuda", "--arch", "sm_80", "--stage", "source")
    _, left, right, product, *_ = source.stdout.split("__global__")
    assert "mma.sync" not in left + right
    assert ".f32.f16.f16" in product and product.count("cp.async.cg") > 1
    assert "u8 *" not in product.partition("{")[0]
