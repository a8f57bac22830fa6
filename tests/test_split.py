"""The schedule stage: which alternative a launch gets, and that split loops stay right."""

from pathlib import Path

import numpy as np
import pytest

import tilec as package

ROOT = Path(__file__).resolve().parent.parent
KERNELS = ROOT / "tests" / "kernels" / "long_loops.tile"
SPLIT = "with its long loops split over more programs"


@pytest.fixture(params=["cpu", "opencl", "cuda"])
def device(request, tilec):
    tilec.require(request.param)
    return request.param


def picked(tilec, path, *arguments):
    schedule = tilec.json("explain", path, *arguments)["schedule"]
    return [choice["alternatives"][choice["picked"]]["description"] for choice in schedule]


def run(tilec, tmp_path, name, inputs, *options, path=KERNELS):
    np.savez(tmp_path / "in.npz", **inputs)
    arguments = [*(f"{key}={tmp_path}/in.npz:{key}" for key in inputs), *options]
    if "opencl" in options:  # PoCL may have too few units to want parts
        arguments += ["--split", "7"]
    assert SPLIT in picked(tilec, f"{path}:{name}", *arguments)
    tilec("run", f"{path}:{name}", *arguments, "--out", tmp_path / "out")
    return {file.stem: np.load(file) for file in (tmp_path / "out").iterdir()}


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def test_a_sum_counts_its_start_once(tilec, tmp_path, device):
    x = np.random.default_rng(0).integers(0, 4, 1_000_003).astype(np.float32)
    out = run(tilec, tmp_path, "total", {"X": x}, "--target", device)
    assert out["Y"][0] == x.sum(dtype=np.float64) + 5


def test_several_folds_in_one_loop(tilec, tmp_path, device):
    x = normal(30_011, 37)
    out = run(tilec, tmp_path, "column_statistics", {"X": x}, "--target", device)
    np.testing.assert_allclose(out["Mean"], x.mean(0, dtype=np.float64), atol=1e-6)
    np.testing.assert_array_equal(out["Top"], x.max(0))
    np.testing.assert_array_equal(out["Any"], (x > 4).any(0))


def test_a_deep_product_keeps_its_bias_and_its_epilogue(tilec, tmp_path, device):
    a, b, bias = normal(19, 20_001), normal(20_001, 50), 100 * normal(50)
    out = run(tilec, tmp_path, "product", {"A": a, "B": b, "Bias": bias}, "--target", device)
    np.testing.assert_allclose(out["C"], np.maximum(a.astype(float) @ b + bias, 0), atol=2e-3)


def test_a_sum_through_branches_and_inner_loops(tilec, tmp_path, device):
    x = normal(50, 2, 30_001)
    out = run(tilec, tmp_path, "nested", {"X": x}, "--target", device)
    kept = x[np.arange(50) % 3 != 1].astype(float)
    np.testing.assert_allclose(out["Y"], (kept**2).sum((0, 2)), rtol=1e-5)


def test_a_scan(tilec, tmp_path, device):
    x = np.random.default_rng(0).integers(-3, 4, (1, 700_001)).astype(np.float32)
    out = run(tilec, tmp_path, "running_sums", {"X": x}, "--target", device)
    np.testing.assert_array_equal(out["Y"], x.cumsum(-1))
    np.testing.assert_array_equal(out["Last"], x.sum(-1))


def test_the_first_of_equal_extremes_wins(tilec, tmp_path, device):
    x = normal(3, 900_001)
    x[0, [300_000, 300_001, 800_000]] = 9
    x[2] = -np.inf
    out = run(tilec, tmp_path, "place_of_largest", {"X": x}, "--target", device)
    assert out["Ids"].tolist() == [300_000, x[1].argmax(), -1]


def test_an_online_softmax_with_masked_stretches(tilec, tmp_path, device):
    x = 30 * normal(3, 500_001)
    x[0, 1000:] = x[1, :400_000] = x[2] = -np.inf
    out = run(tilec, tmp_path, "online_softmax", {"X": x}, "--target", device)
    weights = np.exp(x[:2].astype(float) - x[:2].max(-1, keepdims=True))
    expected = weights / weights.sum(-1, keepdims=True)
    np.testing.assert_allclose(out["Y"][:2], expected, rtol=1e-4, atol=1e-30)
    assert not out["Y"][2].any()
    np.testing.assert_array_equal(out["Top"][:, 0], x.max(-1))


def test_each_pass_sees_the_whole_of_the_one_before(tilec, tmp_path, device):
    x = normal(2, 800_001) + np.linspace(0, 9, 800_001, dtype=np.float32)
    out = run(tilec, tmp_path, "normalise", {"X": x}, "--target", device)
    wide = x.astype(float)
    expected = (wide - wide.mean(-1, keepdims=True)) / wide.std(-1, keepdims=True)
    np.testing.assert_allclose(out["Y"], expected, atol=1e-4)


def test_whole_rows_that_are_long(tilec, tmp_path, device):
    x = np.random.default_rng(0).integers(-3, 4, (2, 300_001)).astype(np.float32)
    x[1, [200_000, 250_000]] = np.nan
    out = run(tilec, tmp_path, "whole_rows", {"X": x}, "--target", device)
    np.testing.assert_array_equal(out["Sums"], x.cumsum(-1))
    np.testing.assert_array_equal(out["Ids"], x.argmax(-1))
    np.testing.assert_array_equal(out["Dot"], x @ x[0])
    weights = np.exp(x.astype(float))
    np.testing.assert_allclose(out["Soft"], weights / weights.sum(-1, keepdims=True), rtol=1e-5)


def test_causal_attention_over_many_keys(tilec, tmp_path, device):
    q, k, v = normal(1, 4, 3, 32), normal(1, 1, 9001, 32), normal(1, 1, 9001, 48)
    inputs, path = {"Q": q, "K": k, "V": v}, ROOT / "examples" / "attention.tile"
    out = run(tilec, tmp_path, "attention", inputs, "--target", device, path=path)
    scores = q.astype(float) @ k.swapaxes(-1, -2) / 32**0.5
    weights = np.exp(scores) * (np.arange(9001) <= np.arange(3)[:, None] + 9001 - 3)
    np.testing.assert_allclose(out["O"], weights @ v / weights.sum(-1, keepdims=True), atol=1e-5)


def test_a_loop_makes_its_atomics_once_in_parts(tilec, tmp_path, device):
    x, y = np.sign(normal(5, 8)), np.sign(normal(900, 8))
    out = run(
        tilec, tmp_path, "both_gradients", {"X": x, "Y": y}, "--target", device, "--split", "7"
    )
    np.testing.assert_array_equal(out["DX"], 1 + x @ y.T @ y)
    np.testing.assert_array_equal(out["DY"], y @ x.T @ x)
    call = f"{KERNELS}:both_gradients M=5 N=900 D=8 running=true --split 7"
    assert SPLIT not in picked(tilec, *call.split())


@pytest.mark.parametrize(("batch", "parts"), [(1, True), (4, False)])
def test_a_backward_pass_with_few_key_heads_is_split(tilec, batch, parts):
    path = ROOT / "examples" / "attention_backward.tile"
    sizes = f"T=bf16 Wide=f32 B={batch} Hq=32 Hkv=8 Lq=2048 Lk=2048 D=128 Dv=128"
    gpu = "--target", "cuda", "--arch", "sm_90a"
    assert (SPLIT in picked(tilec, f"{path}:backward", *sizes.split(), *gpu)) == parts


@pytest.mark.parametrize("name", ["decaying", "in_place_steps", "last_wins"])
def test_iterations_that_depend_on_each_other_stay_in_order(tilec, name):
    assert SPLIT not in picked(tilec, f"{KERNELS}:{name}", "N=1000000")


def test_an_axis_that_cannot_be_cut_stays_whole(tilec):
    assert not picked(tilec, f"{KERNELS}:sorted_rows", "M=1", "N=1000000")


def test_precise_math_and_full_grids_are_left_whole(tilec):
    product = [f"{KERNELS}:product", "K=100000"]
    assert SPLIT in picked(tilec, *product, "M=64", "N=64")
    assert SPLIT not in picked(tilec, *product, "M=64", "N=64", "--math", "precise")
    assert SPLIT not in picked(tilec, *product, "M=2048", "N=2048")


def test_the_bits_depend_on_neither_the_threads_nor_earlier_launches():
    total = package.load(KERNELS).total
    x = normal(3_000_001)
    first = total.options(threads=1)(x)
    for threads in 2, 5:
        kernel = total.options(threads=threads)
        kernel(x[:300])
        assert kernel(x).tobytes() == first.tobytes()
    assert f"{SPLIT}  <- these sizes get it" in total.explain(x)


def test_an_executable_picks_at_each_launch(tilec, tmp_path):
    tilec("build", f"{KERNELS}:total", "T=f32", "-o", tmp_path / "total")
    built = type(tilec)(tmp_path / "total")
    for length in 7, 2_000_001:
        np.save(tmp_path / "x.npy", normal(length))
        given = f"X={tmp_path}/x.npy"
        ours = tilec.json("run", f"{KERNELS}:total", given)["outputs"]["Y"]["data"]
        assert built.json("run", given)["outputs"]["Y"]["data"] == pytest.approx(ours, rel=1e-4)
