"""Derived gradients against PyTorch's autograd: of every example, and in each of its modes."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

import tilec

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
F = torch.nn.functional
EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    file, kernel = name.split(":")
    return getattr(tilec.load(EXAMPLES / f"{file}.tile"), kernel)


def attention(q, k, v, causal=True):
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, mask if causal else None, enable_gqa=True)


def paged(q, k, v, table, length):
    def keys(x, b):
        return x[table[b].long()].flatten(0, 1)[: length[b]].transpose(0, 1)[None]

    rows = [attention(q[b, None, :, None], keys(k, b), keys(v, b), False) for b in range(len(q))]
    return torch.cat(rows)[:, :, 0]


def conv2d(x, w, stride, pad, **_):
    y = F.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), stride=stride, padding=pad)
    return y.permute(0, 2, 3, 1)


def rotate(a, b, position):
    angle = position[:, None, None] * 10000.0 ** (-torch.arange(a.shape[-1]) / a.shape[-1])
    return a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()


def heat(u, steps):
    for _ in range(steps):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u = u + F.pad(0.2 * around - 0.8 * u[1:-1, 1:-1], (1, 1, 1, 1))
    return u


def median(image, mode):
    windows = F.unfold(F.pad(image[None, None], (1, 1, 1, 1), mode), 3)
    return windows[0].median(0).values.reshape(image.shape)


def int4_matmul(x, packed, scale):
    w = torch.stack([packed & 15, packed >> 4], 1).flatten(0, 1).to(x.dtype) - 8
    return x @ (w * scale.repeat_interleave(8, 0))


def bag_backward(dout, ids, starts, V):
    counts = starts.diff()
    shares = (dout / counts[:, None]).repeat_interleave(counts, 0)
    return dout.new_zeros(V, dout.shape[1]).index_add(0, ids, shares)


def dropout(x, seed):
    return x * example("dropout:dropout")(torch.ones(len(x)), seed=seed)


def integers(high, *shape, dtype=torch.int64):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(1)).to(dtype)


# The kernel, its inputs with a shape for each float one, its other arguments, and PyTorch's form.
CASES = [
    ("add:add", [(5, 70), (5, 70)], {}, torch.add),
    ("matmul:matmul", [(70, 90), (90, 50)], {}, torch.matmul),
    ("linear:linear_gelu", [(70, 30), (90, 30), (90,)], {}, lambda *x: F.gelu(F.linear(*x))),
    ("swiglu:swiglu", [(5, 70), (5, 70)], {}, lambda gate, up: F.silu(gate) * up),
    ("softmax:softmax", [(33, 50)], {}, lambda x: x.softmax(-1)),
    ("norms:rms_norm", [(3, 11, 40), (40,)], {}, lambda x, g: F.rms_norm(x, [40], g, 1e-5)),
    ("norms:layer_norm", [(35, 40), (40,), (40,)], {}, lambda x, *g: F.layer_norm(x, [40], *g)),
    (
        "cross_entropy:forward",
        [(3, 300), torch.tensor([7, -100, 299])],
        {},
        lambda x, t: (F.cross_entropy(x, t, reduction="none"), x.logsumexp(-1)),
    ),
    (
        "cross_entropy:backward",
        [(9, 30), integers(30, 9), (9,), (9,)],
        {},
        lambda x, t, lse, g: ((x - lse[:, None]).exp() - F.one_hot(t, 30)) * g[:, None],
    ),
    ("attention:attention", [(1, 4, 70, 8), (1, 2, 90, 8), (1, 2, 90, 4)], {}, attention),
    (
        "attention:attention",
        [(2, 1, 9, 8), (2, 1, 70, 8), (2, 1, 70, 8)],
        {"causal": False},
        attention,
    ),
    ("attention:attention_blocks", [(1, 4, 9, 8), (1, 2, 20, 8), (1, 2, 20, 4)], {}, attention),
    (
        "attention:attention_split",
        [(2, 4, 8), (2, 2, 150, 8), (2, 2, 150, 4)],
        {"SPLITS": 2},
        lambda q, k, v, SPLITS: attention(q[:, :, None], k, v, False)[:, :, 0],
    ),
    (
        "paged_attention:decode",
        [
            (2, 4, 8),
            (5, 4, 2, 8),
            (5, 4, 2, 8),
            integers(5, 2, 3).int(),
            torch.tensor([11, 4]).int(),
        ],
        {},
        paged,
    ),
    ("conv:conv2d", [(2, 9, 7, 5), (3, 3, 5, 6)], {"stride": 2, "pad": 1, "P": 5, "Q": 4}, conv2d),
    ("conv:conv2d", [(2, 9, 7, 5), (3, 2, 5, 6)], {"stride": 1, "pad": 1, "P": 9, "Q": 8}, conv2d),
    (
        "conv:max_pool",
        [(2, 9, 7, 5)],
        {},
        lambda x: F.max_pool2d(x.permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1),
    ),
    (
        "rope:half_split",
        [(9, 2, 12), integers(9, 9).int()],
        {},
        lambda x, at: torch.cat(rotate(*x.chunk(2, -1), at), -1),
    ),
    (
        "rope:interleaved",
        [(9, 2, 12), integers(9, 9).int()],
        {},
        lambda x, at: torch.stack(rotate(x[..., ::2], x[..., 1::2], at), -1).flatten(-2),
    ),
    ("dropout:dropout", [(99,)], {"seed": 3}, dropout),
    ("jacobi:heat", [(9, 11)], {"steps": 3}, heat),
    ("median:network", [(6, 9)], {}, lambda x: median(x, "replicate")),
    ("median:sorting", [(6, 9)], {}, lambda x: median(x, "constant")),
    ("quantised:int4_matmul", [(5, 24), integers(256, 12, 7).byte(), (3, 7)], {}, int4_matmul),
    (
        "quantised:int8_matmul",
        [integers(9, 5, 24).char(), integers(9, 24, 7).char(), (5,), (7,)],
        {},
        lambda a, b, rows, columns: (a.float() @ b.float()) * rows[:, None] * columns,
    ),
    (
        "atomics:embedding_bag_backward",
        [(2, 5), integers(4, 7), torch.tensor([0, 3, 7])],
        {"V": 4},
        bag_backward,
    ),
    ("gpt2/kernels:embed", [integers(4, 9), (4, 20), (9, 20)], {}, lambda t, w, p: w[t] + p),
]


def normal(*shapes, dtype=torch.float32):
    random = torch.Generator().manual_seed(0)
    return [
        torch.randn(x, generator=random).to(dtype).requires_grad_() if isinstance(x, tuple) else x
        for x in shapes
    ]


def gradients(function, inputs, **named):
    results = function(*inputs, **named)
    loss = sum(
        (y.cpu() * torch.arange(y.numel()).sin().reshape(y.shape)).sum()
        for y in (results if isinstance(results, tuple) else [results])
    )
    return torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])


def assert_close(got, wanted, tolerance=1e-4):
    for a, b in zip(got, wanted, strict=True):
        assert b.abs().max() > 0
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * b.abs().max().item())


@pytest.mark.parametrize("where", ["cpu", "cuda"])
@pytest.mark.parametrize(("name", "shapes", "named", "reference"), CASES, ids=[c[0] for c in CASES])
def test_an_example_has_pytorchs_gradient(tilec, where, name, shapes, named, reference):
    tilec.require(where)
    inputs, kernel = normal(*shapes), example(name)
    got = gradients(lambda *x: kernel(*(each.to(where) for each in x), **named), inputs)
    assert_close(got, gradients(reference, inputs, **named))


@pytest.mark.parametrize("case", [2, 6, 7, 9])
def test_narrow_floats(case):
    name, shapes, named, reference = CASES[case]
    inputs = normal(*shapes, dtype=torch.bfloat16)
    wide = gradients(
        lambda *x: reference(*(v.float() if v.requires_grad else v for v in x)), inputs
    )
    assert_close(gradients(example(name), inputs, **named), wide, 0.03)


LAYER = example("linear:linear_gelu")
KERNELS = tilec.loads("""
@kernel
def kinks(X: f32[N], Y: f32[5, N]):
    for _ in parallel(1):
        x = X[:]
        Y[0], Y[1], Y[2] = abs(x), maximum(x, 0), x.max() + x.prod()
        Y[3], Y[4] = where(x > 0, sqrt(x) + log(x), 0), clip(x, 0, 2)

@kernel
def add_to_half(X: f32[N], Y: f32[2 * N], Bias: f32[N] = None):
    for n in parallel(tiles(N)):
        Y[n] = sin(Y[n]) * X[n]
        if Bias is not None:
            Y[n] += Bias[n]
""")


def layer(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


def test_ties_and_kinks_follow_pytorch():
    def reference(x):
        positive = torch.where(x > 0, x, 1)
        rows = [x.abs(), torch.maximum(x, torch.zeros(5)), (x.amax() + x.prod()).expand(5)]
        return torch.stack(
            [*rows, (x > 0) * (positive.sqrt() + positive.log()), F.hardtanh(x, 0, 2)]
        )

    x = [torch.tensor([-1.0, 0, 2, 2, 0.5], requires_grad=True)]
    assert_close(gradients(KERNELS.kinks, x), gradients(reference, x))


def test_only_the_needed_gradients_are_computed():
    kernel, (x, w, bias) = example("linear:linear_gelu"), normal((3, 4), (5, 4), (5,))
    inputs = [x.detach(), w, bias.detach()]
    assert_close(gradients(kernel, inputs), gradients(layer, inputs))
    assert list(kernel._with_options) == [(("grad", "W"),)]


def test_given_outputs_and_optional_inputs():
    def launched(x, y, bias):
        return KERNELS.add_to_half(x, y * 2, bias)

    def reference(x, y, bias):
        return torch.cat([(2 * y[:3]).sin() * x + bias, 2 * y[3:]])

    inputs = normal((3,), (6,), (3,))
    assert_close(gradients(launched, inputs), gradients(reference, inputs))


def test_an_output_that_is_also_an_input_is_refused():
    x = normal((2, 2))[0] * 2
    with pytest.raises(tilec.Error, match="cannot differentiate through add"):
        example("add:add")(x, x, x).sum().backward()


def test_a_constant_that_changes_before_the_backward_pass_is_refused():
    from tilec.lang import f32, kernel, parallel

    factor = 2

    @kernel
    def scale(X: f32[1], Y: f32[1]):
        for i in parallel(1):
            Y[i] = X[i] * factor

    y = scale(*normal((1,)))
    factor = 3
    with pytest.raises(tilec.Error, match="has changed since the launch"):
        y.sum().backward()


def test_second_derivatives():
    inputs = normal((3, 4), (5, 4), (5,), dtype=torch.float64)
    assert torch.autograd.gradgradcheck(LAYER, inputs, fast_mode=True)


def test_autocast():
    inputs = normal((3, 4), (5, 4), (5,))
    with torch.autocast("cpu", torch.bfloat16):
        assert LAYER(*inputs).dtype == LAYER(*(x.detach() for x in inputs)).dtype == torch.bfloat16
        got = gradients(LAYER, inputs)
    assert_close(got, gradients(layer, inputs), 0.05)


def test_torch_func():
    xs, w, bias = (x.detach() for x in normal((2, 3, 4), (5, 4), (5,)))

    def for_each_sample(function):
        gradient = torch.func.grad(lambda w, x: function(x, w, bias).square().sum())
        return gradient(w, xs[0]), torch.func.vmap(gradient, (None, 0))(w, xs)

    assert_close(for_each_sample(LAYER), for_each_sample(layer))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_makes_one_graph(backend):
    kernel, inputs = example("linear:linear_gelu"), normal((3, 4), (5, 4), (5,))
    compiled = torch.compile(lambda *x: kernel(*x), fullgraph=True, backend=backend)
    assert_close(gradients(compiled, inputs), gradients(layer, inputs))


def test_a_later_process_can_run_the_backward_graph_that_inductor_cached(tmp_path, monkeypatch):
    script = """
import torch, tilec
from torch._dynamo.utils import counters
kernel = tilec.loads('''
@kernel
def square(X: f32[N], Y: f32[N]):
    for i in parallel(N):
        Y[i] = X[i] * X[i]
''').square
x = torch.arange(3.0, requires_grad=True)
torch.compile(lambda x: kernel(x), fullgraph=True)(x).sum().backward()
print(counters["aot_autograd"]["autograd_cache_hit"], x.grad.tolist())
"""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    for hits in (0, 1):
        printed = subprocess.check_output([sys.executable, "-c", script], text=True)
        assert printed.strip() == f"{hits} [0.0, 2.0, 4.0]"


def test_torch_compile_leaves_to_python_what_no_operator_takes():
    kernel, inputs = example("linear:linear_gelu"), normal((3, 4), (5, 4), (5,))
    compiled = torch.compile(lambda *x: kernel(*x, T="f32") * 1, backend="aot_eager")
    assert_close(gradients(compiled, inputs), gradients(layer, inputs))


def test_a_transformer_trains_as_pytorchs_does():
    command = [sys.executable, EXAMPLES / "train.py", "--steps", "12"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    losses = [[float(word) for word in line.split()[1:]] for line in done.stdout.splitlines()[1:]]
    assert len(losses) == 12 and losses[-1][0] < 0.8 * losses[0][0]
    assert all(math.isclose(ours, theirs, rel_tol=1e-3) for ours, theirs in losses)
