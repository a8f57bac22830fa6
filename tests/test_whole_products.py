"""Products over whole axes, as in `X[m, :] @ W[:, :]`, get tiles and stay right."""

from pathlib import Path

import numpy as np
import pytest

KERNELS = Path(__file__).resolve().parent / "kernels" / "whole_products.tile"
SHARED = "with its products' whole axes shared among programs"
ONLINE = "with its softmax taken online, a tile at a time"
CUT = "with its products' long axes taken in tiles"
SEPARATE = "computed first, by a loop of its own"

# Sizes that are cheap to check, and the rewrites that they get.
CASES = {
    "batched": ("B=2 M=260 K=261 N=260", SHARED, CUT),
    "heads": ("B=2 H=5 M=64 K=9 N=64", SHARED),
    "gram": ("B=2 M=259 K=7", SHARED),
    "layer": ("M=9 K=270 N=301", SHARED, CUT),
    "in_place": ("M=9 K=270 N=301", CUT),
    "weight_gradient": ("M=11 K=270 N=301", SHARED),
    "norm_after": ("B=3 M=12 K=33 N=301", SEPARATE),
    "norm_before": ("M=9 K=301 N=40", SEPARATE, CUT),
    "gated": ("M=9 K=270 N=301", SEPARATE, SHARED, CUT),
    "low_rank": ("M=9 K=270 R=8 N=520", SHARED, SEPARATE),
    "nearest": ("M=9 K=270 N=301", SEPARATE, CUT),
    "loss": ("M=9 K=20 N=301", ONLINE),
    "probabilities": ("M=9 K=270 N=301", SEPARATE),
    "attention_gradients": ("B=2 L=260 D=16", ONLINE, SEPARATE),
    "shifted_by_tile": ("M=9 K=270 N=40", SEPARATE),
}


def picked(report):
    return [each["alternatives"][each["picked"]]["description"] for each in report["schedule"]]


@pytest.mark.parametrize("name", CASES)
def test_each_gets_its_rewrites_and_the_fastest_unit(tilec, name):
    sizes, *rewrites = CASES[name]
    arguments = (
        f"{KERNELS}:{name}",
        "T=bf16",
        *sizes.split(),
        "--target",
        "cuda",
        "--arch",
        "sm_90a",
    )
    chosen = picked(tilec.json("explain", *arguments))
    assert all(any(rewrite in each for each in chosen) for rewrite in rewrites), chosen
    text = tilec("explain", *arguments).stdout
    assert "tensor cores" in text and "global workspace" not in text


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("name", CASES)
def test_each_agrees_with_the_interpreter(tilec, name, target):
    tilec.require(target)
    for element in ["f32", "f16"] if target == "cuda" else ["f32"]:
        sizes = CASES[name][0].split()
        tilec("run", f"{KERNELS}:{name}", f"T={element}", *sizes, "--target", target, "--verify")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in_place", "gated", "low_rank"])
def test_the_rewrites_of_a_gpu_agree_with_the_interpreter_on_opencl(tilec, name):
    tilec.require("opencl")
    tilec("run", f"{KERNELS}:{name}", *CASES[name][0].split(), "--target", "opencl", "--verify")


@pytest.mark.parametrize(("depth", "separate"), [(16, False), (5000, True)])
def test_a_cpu_keeps_a_product_only_if_its_weights_exceed_the_cache(tilec, depth, separate):
    call = f"{KERNELS}:norm_after", "B=2", "M=5", f"K={depth}", "N=301"
    assert any(SEPARATE in each for each in picked(tilec.json("explain", *call))) == separate
    tilec("run", *call, "--verify")


def test_an_online_softmax_keeps_the_meaning_of_hidden_scores(tilec, tmp_path, device):
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((2, n, 16), np.float32) for n in (260, 400, 400))
    sees = random.random((260, 400)) < 0.9
    sees[0], sees[1, :390], sees[2, 1:], sees[2, 0] = False, False, False, True
    q[1, 5, 0], q[1, 6] = np.nan, 1e4
    np.savez(tmp_path / "in.npz", Q=q, K=k, V=v, Sees=sees)
    inputs = [f"{name}={tmp_path}/in.npz:{name}" for name in ("Q", "K", "V", "Sees")]
    arguments = f"{KERNELS}:attention", *inputs, "--target", device
    assert {SHARED, ONLINE} <= set(picked(tilec.json("explain", *arguments)))
    tilec("run", *arguments, "--out", tmp_path)
    with np.errstate(invalid="ignore"):
        scores = np.where(sees, q.astype(float) @ k.swapaxes(1, 2) / 4, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        expected = weights / weights.sum(-1, keepdims=True) @ v
    np.testing.assert_allclose(np.load(tmp_path / "O.npy"), expected, atol=1e-4)
    np.testing.assert_allclose(np.load(tmp_path / "Top.npy"), scores.max(-1), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("out", "products"), [("bf16", 2), ("f32", 3)])
def test_weights_are_rounded_as_written_where_the_result_could_show_it(tilec, out, products):
    sizes = "B=200", "L=512", "S=512", "D=64", "T=bf16", f"Out={out}"
    arguments = f"{KERNELS}:attention", *sizes, "--target", "cuda", "--arch", "sm_90a"
    assert tilec("explain", *arguments).stdout.count("tensor cores by wgmma") == products
