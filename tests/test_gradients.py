"""Derived backward kernels, against finite differences; and `--grad` on the command."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilec
from references import normalised_exp

KERNELS = Path(__file__).parent / "kernels"
STEP = 1e-6


def kernel_of(body, parameters="X: f64[M, N], Y: f64[M, N]"):
    lines = "".join(f"    {line}\n" for line in body.strip("\n").split("\n"))
    return tilec.loads(f"@kernel\ndef case({parameters}):\n{lines}").case


def assert_slopes(kernel, *inputs, target="interp"):
    """Along one random direction. Returns the backward kernel and its arguments."""
    random, forward = np.random.default_rng(1), kernel.options(target="interp")
    weights = random.normal(size=forward(*inputs).shape)
    gradients = kernel.options(target=target).grad()(*inputs, weights)
    for i, gradient in enumerate(gradients if len(inputs) > 1 else [gradients]):
        step = STEP * random.normal(size=inputs[i].shape)
        above, below = (
            forward(*inputs[:i], inputs[i] + s, *inputs[i + 1 :]) for s in (step, -step)
        )
        wanted = ((above - below) * weights).sum() / 2
        assert wanted and (gradient * step).sum() == pytest.approx(wanted, rel=1e-5)
    return kernel.grad(), (*inputs, weights)


ROWS = """
sqrt(x); rsqrt(x); exp2(x); expm1(x); log2(x); log10(x); log1p(x); sin(x) * cos(x); tan(3 * x)
tanh(x); sigmoid(x); erf(x); x ** x[:, ::-1]; x % (x[:, ::-1] / 3.1); fmod(x, x[:, ::-1] / 3.1)
sinh(x); cosh(x); arcsin(x); arccos(x); arctan(3 * x); arctan2(x - 0.5, x[:, ::-1] - 0.5)
arcsinh(x); arccosh(x + 1); arctanh(x); cbrt(x - 0.5); hypot(x, x[:, ::-1])
logaddexp(x, x[:, ::-1]); copysign(x, x - 0.5)
x.cumsum(1); x.cumprod(1); sort(x); x * x.prod(1)[:, None]; x * x.std(1)[:, None]; roll(x, 2, 1)
x[:, arange(N) // 2]; x * median(x, 1)[:, None]; x * topk(x, 2)[0][:, :1]; diff(x, prepend=0)
scan(lambda a, b: a + b + a * b, x, 1); scan(lambda a, b: maximum(a, b), x, 1)
scan(lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]), (x, x * x), 1)[1]
"""


@pytest.mark.parametrize("text", ROWS.strip().replace("\n", "; ").split("; "))
def test_functions(text):
    kernel = kernel_of(f"for m in parallel(tiles(M)):\n    x = X[m, :]\n    Y[m, :] = {text}")
    assert_slopes(kernel, np.random.default_rng(0).uniform(0.1, 0.9, (3, 7)))


FORMS = {
    "a recurrence": """
for m in parallel(tiles(M)):
    h = X[m, 0]
    for t in range(N):
        h = tanh(h * X[m, t] + 0.5)
        Y[m, t] = h""",
    "a recurrence through the output": """
for m in parallel(M):
    for t in range(N):
        Y[m, t] = sin(Y[m, t - 1]) + X[m, t] * Y[m, t - 2] + 1""",
    "a while loop and a break": """
for m, n in parallel(M, N):
    x, first = X[m, n] + 1, X[m, 0]
    while x < 9:
        x = x * x + first
    for i in range(9):
        if x < 2:
            break
        x = sqrt(x)
    Y[m, n] = x""",
    "steps between parallel loops": """
S = scratch((M, N), f64)
for m, n in parallel(M, tiles(N)):
    S[m, n] = X[m, n]
for step in range(3):
    Next = scratch((M, N), f64)
    scale = X[0, step]
    for m, n in parallel(tiles(M), tiles(N)):
        Next[m, n] = sin(S[m, n + 1] * S[m - 1, n]) + S[m, n] * scale
    for m, n in parallel(tiles(M), tiles(N)):
        S[m, n] = Next[m, n]
        Y[m, n] += Next[m, n]""",
    "a float carried between parallel loops": """
scale = X[0, 0]
for step in range(3):
    scale = sin(scale) + X[1, step] if X[2, step] > 0.5 else scale * scale
    Y[0, 0] += scale * Y[1, 1]
    for m, n in parallel(range(1, M), tiles(N)):
        Y[m, n] += X[m, n] * scale""",
    "a softmax in three passes": """
for m in parallel(M):
    top, total = -inf, 0.0
    for n in tiles(N):
        top = maximum(top, X[m, n].max())
    for n in tiles(N):
        total += exp(X[m, n] - top).sum()
    for n in tiles(N):
        Y[m, n] = exp(X[m, n] - top) / total""",
    "an online softmax whose maximum does not cancel": """
for m in parallel(M):
    top, total = -1e30, 0.0
    for n in tiles(N):
        new = maximum(top, X[m, n].max())
        total = total * exp(top - new) + exp(X[m, n] - new).sum()
        top = new
    Y[m, 0] = total""",
    "a triangle": """
for m in parallel(M):
    for j in range(m + 1):
        if X[m, j] > 0.3:
            Y[m, j] = (X[j, :j + 2] * X[m, :j + 2]).sum()""",
}


@pytest.mark.parametrize("name", FORMS)
def test_loops_and_memory(name):
    x = np.random.default_rng(0).uniform(0.1, 0.9, (5, 70))
    backward, arguments = assert_slopes(kernel_of(FORMS[name]), x, target="cpu")
    backward.verify(*arguments)
    assert "atomics" not in backward.explain(*arguments).split("gradients")[1]


def test_a_backward_kernel_is_differentiated_again(examples):
    random = np.random.default_rng(0)
    text = (examples / "attention.tile").read_text()
    text = text.replace("Dv],\n              causal=True):", "Dv]):").replace("causal", "True")
    attention = tilec.loads(text).attention
    assert_slopes(attention.grad("K"), *(random.normal(size=(1, 1, 5, 2)) for _ in range(4)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("Y[m, 0] = (X[m, 0].view(i64) + 1).view(f64)", "the bits of a float"),
        ("Y[m, 0] = X[m, 0].view(i64) * 0.5", "the bits of a float"),
        ("atomic_max(Y[0, 0], X[m, 0])", "this atomic"),
        ("Y[m, 1] = atomic_add(Y[0, 0], X[m, 0])", "the old values"),
    ],
)
def test_what_has_no_gradient_is_refused_at_its_line(body, message):
    with pytest.raises(tilec.Error, match=f":4:.*cannot differentiate.*{message}"):
        kernel_of(f"for m in parallel(M):\n    {body}").grad()(np.ones((2, 2)), np.ones((2, 2)))


def test_wrong_names_and_types_are_refused(examples):
    add = tilec.load(examples / "add.tile").add
    with pytest.raises(tilec.Error, match="no float tensor called Z"):
        add.grad("Z")
    with pytest.raises(tilec.Error, match="A holds i32, which has no gradient"):
        add.grad()(*[np.ones((1, 1), np.int32)] * 3)


def test_explain_names_the_atomics_and_what_is_saved(tilec, examples):
    embed = tilec("explain", f"{examples}/gpt2/kernels.tile:embed", "--grad").stdout
    assert "line 8: DWords is added to by atomics" in embed and "own part of DPlaces" in embed
    layer = tilec("explain", examples / "linear.tile", "T=f32", "--grad=W").stdout
    assert "saved in scratch" in layer and "DX" not in layer and "atomics" not in layer


def test_the_command_runs_stores_and_builds_a_backward_kernel(tilec, examples, tmp_path):
    source, stored, built = examples / "matmul.tile", tmp_path / "ir.json", tmp_path / "backward"
    given = ["A=[[1.0,2.0]]", "B=[[3.0],[4.0]]", "DC=[[10.0]]"]
    printed = tilec("run", source, "--grad", *given).stdout
    assert "30" in printed and "20" in printed
    tilec("run", source, "--grad", "--verify", *given)
    stored.write_text(tilec("emit", source, "--grad", "T=f32", "--stage", "ir", "--json").stdout)
    assert tilec("run", stored, *given).stdout == printed
    stored.write_text(tilec("emit", source, "T=f32", "--stage", "ir", "--json").stdout)
    assert tilec("run", stored, "--grad", *given).stdout == printed
    tilec("build", source, "--grad", "T=f32", "-o", built)
    done = subprocess.run([built, "run", *given], capture_output=True, text=True, check=True)
    assert done.stdout == printed


@pytest.mark.parametrize("window", [(20, 3), (0, 0), (2**63 - 1, 2**62), (-5, 40)])
def test_a_window_narrows_the_loop_of_the_keys_gradient(window):
    kernel = tilec.load(KERNELS / "backward.tile").banded
    q, k, v, weights = np.random.default_rng(0).normal(size=(4, 150, 3))
    distance = np.arange(150)[:, None] - np.arange(131)
    scores = q @ k[:131].T / 8
    p = normalised_exp(
        np.where((distance <= window[0]) & (-distance <= window[1]), scores, -np.inf)
    )
    v[131:] = k[131:] = np.nan
    arguments = (q, k, v, np.array(131), weights, *window)
    np.testing.assert_allclose(
        kernel.grad("V")(*arguments), np.pad(p.T @ weights, [(0, 19), (0, 0)]), 1e-9, 1e-12
    )
    assert " = if " not in kernel.grad("V").emit("ir", *arguments)


TAPS = "X: f64[B, H, C], W: f64[R, C, F], Y: f64[B, 9, F]"
CONVOLUTIONS = {
    "a flat index": """
for m, f in parallel(tiles(B * 9), tiles(F)):
    b, p = m // 9, m % 9
    Y[b, p, f] = sum(X[b, p + 2 * r - 3, :] @ W[r, :, f] for r in range(R))""",
    "a flat index and an activation": """
for m, f in parallel(tiles(B * R), tiles(F)):
    b, p = m // R, m % R
    Y[b, p, f] = tanh(sum(X[b, p - r + 1, :] @ W[r, :, f] for r in range(R)))""",
    "fewer programs than outputs": """
for b, p, f in parallel(B, tiles(7), tiles(F)):
    Y[b, p, f] = sum(X[b, p + r, :] @ W[r, :, f] for r in range(R))""",
    "depthwise": """
for b, p, c in parallel(B - 1, 9, tiles(C)):
    Y[b, p, c] = sum(sin(X[b, p + r - 1, c]) * W[r, c, 0] for r in range(R))""",
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_the_gradient_of_a_convolution_is_a_gather(name):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(3, 12, 2)), random.normal(size=(4, 2, 3))
    backward, arguments = assert_slopes(kernel_of(CONVOLUTIONS[name], TAPS), x, w, target="cpu")
    assert "DX has a loop of its own, which gathers" in backward.explain(*arguments)


@pytest.mark.parametrize("rows", [5, 4099])
def test_a_gain_is_summed_in_the_loop_that_loads_the_rows(examples, rows):
    random = np.random.default_rng(0)
    norm = tilec.load(examples / "norms.tile").layer_norm
    inputs = (random.normal(size=shape) for shape in [(rows, 3), 3, 3])
    backward, arguments = assert_slopes(norm, *inputs, target="cpu")
    assert backward.emit("ir", *arguments).count("load X[") == 1
