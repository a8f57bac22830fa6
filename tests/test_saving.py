"""The option `save`: backward kernels that read forward values, against those that compute them."""

import numpy as np
import pytest

import tilec
from references import TYPES

HEAD = """
@kernel
def case(X: f32[M, K], W: f32[N, K], V: f32[N, K], Y: f32[M, N]):
    for m, n in parallel(tiles(M), tiles(N)):
"""
PRODUCT = "acc = sum(X[m, k] @ W[n, k].T for k in tiles(K))"
# Each body, how many products are read, and whether the output is.
BODIES = {
    "an activation": (f"{PRODUCT}; Y[m, n] = erf(acc + V[n, 0])", 1, False),
    "one that is known by its value": (f"{PRODUCT}; Y[m, n] = tanh(acc)", 1, True),
    "no activation": (f"{PRODUCT}; Y[m, n] = 2 * acc + V[n, 0]", 0, False),
    "a gate": (
        "a, b = 0, 0; for k in tiles(K):;  a += X[m, k] @ W[n, k].T;  b += X[m, k] @ V[n, k].T; "
        "Y[m, n] = sin(a) * b",
        2,
        False,
    ),
    "a whole axis": ("Y[m, n] = sin(X[m, :] @ W[n, :].T)", 1, False),
    "a store that may fall outside": (f"{PRODUCT}; Y[m, n + 1] = tanh(acc)", 0, False),
    "an output that is stored again": (
        f"{PRODUCT}; Y[m, n] = tanh(acc); Y[m, n] += 1",
        1,
        False,
    ),
    "a loop that carries more than sums": (
        "acc, top = 0, -inf; for k in tiles(K):;  acc += X[m, k] @ W[n, k].T; "
        " top = maximum(top, X[m, k].max(1)); Y[m, n] = sin(acc - top[:, None])",
        0,
        False,
    ),
}


@pytest.mark.parametrize(("body", "products", "output"), BODIES.values(), ids=BODIES)
def test_gradients_are_those_of_the_plain_backward_kernel(body, products, output):
    lines = "".join(f"        {line}\n" for line in body.split("; "))
    kernel = tilec.loads(HEAD + lines).case.options(target="interp")
    random = np.random.default_rng(0)
    *inputs, dy = (random.random(s, np.float32) for s in [(7, 9), (5, 9), (5, 9), (7, 5)])
    expected = kernel.grad()(*inputs, dy)
    y, *saved = kernel.options(save=2)(*inputs)
    np.testing.assert_allclose(y, kernel(*inputs), 1e-5)
    for save, given, read in (2, saved, products), ("output", [y], output):
        backward = kernel.options(save=save).grad()
        text = backward.emit("ir", *inputs)
        assert text.count("load Y_saved") == read
        for got, wanted in zip(backward(*inputs, dy, *given), expected, strict=True):
            np.testing.assert_allclose(got, wanted, 1e-4, 1e-5)


def test_a_saved_product_is_not_multiplied_again(examples):
    layer = tilec.load(examples / "linear.tile").linear_gelu
    texts = (each.grad().emit("ir", T="f32") for each in (layer, layer.options(save=1)))
    plain, saving = texts
    assert (plain.count("= mma"), saving.count("= mma"), saving.count("= erf")) == (3, 2, 1)


def test_a_softmax_needs_only_its_output(examples):
    softmax = tilec.load(examples / "softmax.tile").softmax.options(save="output")
    x, dy = np.random.default_rng(0).normal(size=(2, 3, 11))
    y = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    got = softmax.grad()(np.full_like(x, np.nan), dy, y)
    np.testing.assert_allclose(got, y * (dy - (dy * y).sum(1, keepdims=True)), 1e-12)


def test_stored_ir_saves_too(tilec, examples, tmp_path):
    stored = tmp_path / "ir.json"
    call = ["emit", examples / "linear.tile", "T=f32", "--stage", "ir", "--json"]
    stored.write_text(tilec(*call).stdout)
    tilec("run", stored, "M=5", "N=7", "K=9", "--save", "1", "--verify", "--target", "interp")
    assert "read from Y_saved0" in tilec("explain", stored, "--grad", "--save", "1").stdout
    refused = tilec("explain", stored, "--grad=on/on", "--save", "1", status=2)
    assert "second derivative" in refused.stderr


@pytest.mark.parametrize("causal", [True, False])
def test_attention_needs_only_its_output_and_two_sums_for_each_row(examples, causal):
    attention = tilec.load(examples / "attention.tile").attention.options(target="interp")
    saving, random = attention.options(save="rows"), np.random.default_rng(0)
    *inputs, do = (
        random.random((2, h, n, 3), np.float32) for h, n in [(4, 9), (2, 7), (2, 7), (4, 9)]
    )
    o, copy, *rows = saving(*inputs, causal=causal)
    assert copy is None and [x.shape for x in rows] == [(2, 4, 9)] * 2
    expected = attention.grad()(*inputs, do, causal)
    for got, wanted in zip(saving.grad()(*inputs, do, causal, o, *rows), expected, strict=True):
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-5)
    assert saving.grad().emit("ir", *inputs).count("= mma") == 7


def test_a_loss_keeps_its_online_softmax(examples):
    loss = tilec.load(examples / "cross_entropy.tile").forward.options(target="interp")
    random = np.random.default_rng(0)
    inputs = random.random((3, 70), np.float32), np.array([5, -100, 69])
    saving, weights = loss.options(save=2), random.random(3, np.float32)
    _, _, top, total = saving(*inputs)
    got = saving.grad()(*inputs, weights, weights, Loss_saved0=top, Loss_saved1=total)
    np.testing.assert_allclose(got, loss.grad()(*inputs, weights, weights), 1e-4, 1e-7)
    assert "reduce maximum" not in saving.grad().emit("ir", *inputs)


@pytest.mark.parametrize("element", ["f32", "bf16"])
@pytest.mark.parametrize(
    "extreme",
    [
        "x.max(1, keepdims=True); Y[m, :1] = top",
        "x.min(1); Y[m, 0] = top",
        "scan(lambda a, b: maximum(a, b), x, 1); Y[m, :] = top",
        "x.max(1, keepdims=True) * 1.5; Y[m, :1] = top + where(x * 1.5 == top, x, 0)[:, :1]",
    ],
)
def test_a_saved_extreme_is_not_compared_with_elements_that_are_computed_again(extreme, element):
    """The output is off by its last bit, as another order of a sum would leave it."""
    kernel = tilec.loads(f"""
@kernel
def case(X: T[M, N, K], Y: T[M, N]):
    for m in parallel(tiles(M)):
        x = X[m, :, :].sum(2)
        top = {extreme.replace("; ", chr(10) + " " * 8)}
""").case.options(target="interp")
    x = np.random.default_rng(0).random((3, 5, 4)).astype(TYPES[element])
    y = kernel(x)
    off = (y.view(f"u{y.itemsize}") - 1).view(y.dtype)
    expected = kernel.grad()(x, y)
    assert expected.any()
    assert np.array_equal(kernel.options(save="output").grad()(x, y, off), expected)
