"""The interpreter against NumPy, operation by operation. Compiled code is held to the interpreter.

Where the language departs from NumPy, the expected value is worked out with Python's integers.
"""

import math

import numpy as np
import pytest

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float16, np.float32, np.float64]
TYPES = [np.bool_, *INTEGERS, *FLOATS]
RANDOM = np.random.default_rng(0)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def type_name(dtype):
    dtype = np.dtype(dtype)
    return "bool" if dtype.kind == "b" else f"{dtype.kind}{8 * dtype.itemsize}"


def declare(name, array):
    return f"{name}: {type_name(array.dtype)}[{', '.join(map(str, array.shape))}]"


@pytest.fixture
def check(tilec, tmp_path):
    """Runs each expression over whole tensors, and demands its array's very bits, NaN aside."""

    def run(expected, setup="pass", helpers="", options=(), **inputs):
        arrays = [np.atleast_1d(array) for array in expected.values()]
        parameters = [declare(name.upper(), array) for name, array in inputs.items()]
        parameters += [declare(f"Out{i}", array) for i, array in enumerate(arrays)]
        body = [f"{name} = {name.upper()}[...]" for name in inputs] + setup.splitlines()
        body += [f"Out{i}[...] = {text}" for i, text in enumerate(expected)]
        path = tmp_path / "kernel.tile"
        path.write_text(
            f"{helpers}\n@kernel\ndef f({', '.join(parameters)}):\n    for _ in parallel(1):\n"
            + "".join(f"        {line}\n" for line in body)
        )
        for name, array in inputs.items():
            np.save(tmp_path / f"{name}.npy", array)
        files = [f"{name.upper()}={tmp_path / name}.npy" for name in inputs]
        tilec("run", path, *files, "--target", "interp", "--out", tmp_path / "out", *options)
        for i, (text, want) in enumerate(zip(expected, arrays, strict=True)):
            got = np.load(tmp_path / "out" / f"Out{i}.npy")
            np.testing.assert_array_equal(got, want, err_msg=text, strict=True)
            if want.dtype.kind == "f":
                assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all(), text

    return run


def edge_values(dtype):
    if dtype is np.bool_:
        return np.array([False, True])
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        small = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 63, 64, 100]
        values = [*small, *(-v for v in small if limits.min), limits.min, limits.min + 1]
        some = RANDOM.integers(limits.min, limits.max, 12, dtype)
        return np.concatenate([np.array([*values, limits.max, limits.max - 1], dtype), some])
    limits = np.finfo(dtype)
    values = [0, 0.1, 0.5, 1, 1.5, 2.5, 3, 127.5, 255.9, 2049, 65519, 2.0**31, 2.0**63, 2.0**64]
    values += [limits.max, limits.smallest_normal, limits.smallest_subnormal, math.inf]
    values += list(np.exp(RANDOM.normal(0, 4, 10)))
    return np.array([*values, *(-v for v in values), math.nan], dtype)


def all_pairs(dtype):
    values = edge_values(dtype)
    return np.repeat(values, len(values)), np.tile(values, len(values))


def in_python(function, dtype, *arrays):
    results = [function(*values) for values in zip(*(a.tolist() for a in arrays), strict=True)]
    return np.array([value % 2**64 for value in results], np.uint64).astype(dtype)


def like_numpy(texts, **arrays):
    return {text: eval(text, {**vars(np), **arrays}) for text in texts}


COMPARISONS = ["a < b", "a <= b", "a > b", "a >= b", "a == b", "a != b", "where(a < b, a, b)"]


def test_bools(check):
    a, b = all_pairs(np.bool_)
    check(like_numpy(["a & b", "a | b", "a ^ b", "~a", *COMPARISONS], a=a, b=b), a=a, b=b)


def integer_power(base, exponent):
    if exponent < 0:
        return base ** (exponent % 2) if abs(base) == 1 else 0
    return pow(base, exponent, 2**64)


@pytest.mark.parametrize("options", [(), ("--verify",)], ids=["plain", "oracle"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(check, dtype, options):
    a, b = all_pairs(dtype)
    texts = ["a + b", "a - b", "a * b", "a // b", "a % b", "a & b", "a | b", "a ^ b", "~a", "-a"]
    texts += ["abs(a)", "minimum(a, b)", "maximum(a, b)", "clip(a, 3, 100)", "a << b", "a >> b"]
    expected = like_numpy(texts + COMPARISONS, a=a, b=b)
    expected["a ** b"] = in_python(integer_power, dtype, a, b)
    expected["up"] = in_python(lambda x, y: -(-x // y) if y else 0, dtype, a, b)
    setup = f"up = a\nfor i in range({len(a)}):\n    up[i] = cdiv(a[i], b[i])"
    check(expected, setup, options=options, a=a, b=b)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats(check, dtype):
    a, b = all_pairs(dtype)
    texts = ["a + b", "a - b", "a * b", "a / b", "a // b", "a % b", "-a", "abs(a)", "sqrt(a)"]
    texts += ["floor(a)", "ceil(a)", "trunc(a)", "round(a)", "isnan(a)", "isinf(a)"]
    expected = like_numpy(texts + COMPARISONS, a=a, b=b)
    expected["minimum(a, b)"] = np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))
    expected["maximum(a, b)"] = np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))
    check(expected, a=a, b=b)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floored_division_of_any_floats(check, dtype):
    size = np.dtype(dtype).itemsize
    a, b = np.frombuffer(RANDOM.bytes(8000 * size), dtype).reshape(2, -1)
    check(like_numpy(["a // b", "a % b"], a=a, b=b), a=a, b=b)


def saturate(value, dtype):
    limits = np.iinfo(dtype)
    return 0 if math.isnan(value) else int(min(max(value, limits.min), limits.max))


@pytest.mark.parametrize("source", TYPES)
def test_conversions(check, source):
    a = edge_values(source)
    expected = {}
    for dtype in TYPES:
        name = type_name(dtype)
        if source in FLOATS and dtype in INTEGERS:
            expected[f"{name}(a)"] = in_python(lambda x, to=dtype: saturate(x, to), dtype, a)
        else:
            expected[f"{name}(a)"] = a.astype(dtype)
        if np.bool_ not in (source, dtype) and np.dtype(dtype).itemsize == a.itemsize:
            expected[f"a.view({name})"] = a.view(dtype)
    check(expected, a=a)


def test_every_f16_widens_and_every_tie_narrows(check):
    a = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    ties = (a[:-1].astype(np.float64) + a[1:]) / 2
    b = np.concatenate([ties, np.nextafter(ties, math.inf), np.nextafter(ties, -math.inf)])
    check({"f64(a)": a.astype(np.float64), "f16(b)": b.astype(np.float16)}, a=a, b=b)


def test_bf16_rounds_once(check):
    upper = np.arange(0x7F80, dtype=np.uint32)
    tie = (upper << 16 | 0x8000).view(np.float32).astype(np.float64)
    wide = np.array([(257 << 54) + 1, 257 << 54, (259 << 54) - 1], np.int64)
    expected = {
        "bf16(tie).view(u16)": (upper + (upper & 1)).astype(np.uint16),
        "bf16(above).view(u16)": (upper + 1).astype(np.uint16),
        "i64(bf16(wide))": np.array([258 << 54, 256 << 54, 258 << 54], np.int64),
    }
    check(expected, tie=tie, above=np.nextafter(tie, math.inf), wide=wide)


def small(dtype, *shape):
    return RANDOM.integers(0 if np.dtype(dtype).kind in "bu" else -3, 4, shape).astype(dtype)


def accumulator(dtype):
    if dtype in FLOATS:
        return np.promote_types(dtype, np.float32)
    return np.uint64 if dtype is np.uint64 else np.int64


@pytest.mark.parametrize("dtype", TYPES)
def test_reductions(check, dtype):
    a = small(dtype, 3, 4, 5)
    wide = a.astype(accumulator(dtype))
    expected = {}
    for axis in ["", "0", "1", "-1", "1, keepdims=True", "(0, 2)"]:
        names = ["max", "min", "any", "all"] + ["argmax", "argmin"] * ("(" not in axis)
        expected |= like_numpy([f"a.{name}({axis})" for name in names], a=a)
        expected |= like_numpy([f"a.sum({axis})", f"a.prod({axis or 2})"], a=wide)
    expected |= like_numpy(["a.cumsum(0)", "a.cumsum(1)", "a.cumsum(-1)"], a=wide)
    expected["a.mean(1)"] = a.mean(1).astype(np.float64 if dtype is np.float64 else np.float32)
    check(expected, a=a)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_sorting(check, dtype):
    a = RANDOM.choice(edge_values(dtype), (7, 90))
    expected = {}
    for axis in (0, -1):
        order = np.argsort(a, axis, kind="stable")
        expected[f"argsort(a, {axis})"] = order
        expected[f"sort(a, {axis})"] = np.take_along_axis(a, order, axis)
    check(expected, a=a)


def test_shaping_and_indexing(check):
    a, b = small(np.int32, 3, 4, 6), small(np.int32, 3, 2, 6)
    at = RANDOM.integers(0, 4, (3, 5, 6))
    texts = ["a.transpose(2, 0, 1)", "a.transpose(1, 0, 2).reshape(2, 36)", "a.reshape(12, 3, 2)"]
    texts += ["concatenate((a, b, a), 1)", "stack((a, a + 1), 2)", "stack((b, -b), -1)"]
    texts += ["broadcast_to(a[:, 1, None], (2, 3, 5, 6))", "a[1]", "a[:, 1:4:2]", "a[..., None, 3]"]
    texts += ["a[:, at[0]]", "a[:, at[0], at[1]]", "take_along_axis(a, at, 1)", "a * arange(6)"]
    expected = like_numpy(texts, a=a, b=b, at=at)
    expected["a.T"] = a.swapaxes(-1, -2)
    expected["A[:, at[0], at[1]]"] = a[:, at[0], at[1]]
    expected["a[:, 2:6]"] = np.pad(a[:, 2:], ((0, 0), (0, 2), (0, 0)))
    expected["changed"] = a.copy()
    expected["changed"][:, 1:3] = b
    expected["changed"][2, :, 0] = 9
    expected["a"] = a
    check(expected, "changed = a\nchanged[:, 1:3] = b\nchanged[2, :, 0] = 9", a=a, b=b, at=at)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, *FLOATS])
def test_contractions(check, dtype):
    a, b, v = small(dtype, 2, 5, 7), small(dtype, 2, 7, 37), small(dtype, 7)
    if dtype in INTEGERS:
        a, b = (RANDOM.choice(edge_values(dtype), x.shape) for x in (a, b))
    wide = np.promote_types(dtype, np.float32 if dtype in FLOATS else np.int32)
    texts = ["a @ b", "a[0] @ b", "a @ b[1]", "a @ v", "v @ b", "v @ v", "a[:, None] @ b"]
    check(like_numpy(texts, a=a.astype(wide), b=b.astype(wide), v=v.astype(wide)), a=a, b=b, v=v)


def test_sums_go_in_index_order(check):
    a, b, c = (RANDOM.normal(size=s).astype(np.float32) for s in [(3, 300), (300, 21), (3, 21)])
    product = c
    for k in range(300):
        product = product + a[:, k, None] * b[k]
    sums = np.cumsum(a, 1)
    check({"mma(a, b, c)": product, "a.sum(1)": sums[:, -1], "a.cumsum(1)": sums}, a=a, b=b, c=c)


def test_scan_of_a_tuple(check):
    a, b = small(np.int64, 9, 4), small(np.int64, 9, 4)
    states = b.copy()
    for i in range(1, 9):
        states[i] += a[i] * states[i - 1]
    helper = "def compose(f, g):\n    return f[0] * g[0], f[1] * g[0] + g[1]\n"
    check({"scan(compose, (a, b), 0)[1]": states}, helpers=helper, a=a, b=b)
