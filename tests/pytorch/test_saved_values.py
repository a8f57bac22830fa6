"""What a large launch keeps for its backward pass."""

import weakref
from pathlib import Path

import pytest

import tilec

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
F = torch.nn.functional
EXAMPLES = Path(__file__).parents[2] / "examples"
softmax = tilec.load(EXAMPLES / "softmax.tile").softmax
layer = tilec.load(EXAMPLES / "linear.tile").linear_gelu
attention = tilec.load(EXAMPLES / "attention.tile").attention


def assert_same_gradients(ours, theirs, inputs, **options):
    weights = torch.randn_like(ours)
    got, wanted = (torch.autograd.grad(y, inputs, weights, **options) for y in (ours, theirs))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    return got, wanted


def test_a_layer_keeps_its_product():
    x, w, bias = ((torch.randn(s) / 4).requires_grad_() for s in [(130, 131), (37, 131), (37,)])
    y = layer(x, w, bias)
    torch.testing.assert_close(y.grad_fn.saved_tensors[3], x @ w.T, rtol=1e-4, atol=1e-4)
    assert_same_gradients(y, F.gelu(F.linear(x, w, bias)), (x, w, bias))


def test_nothing_is_kept_that_the_wanted_gradients_do_not_read():
    kernel = tilec.load(EXAMPLES / "fp8.tile").weights_only
    x, w = torch.randn(130, 131, requires_grad=True), torch.ones(37, 131).to(torch.float8_e4m3fn)
    for learns in False, True:
        y = kernel(x, w, torch.ones(37, requires_grad=learns))
        assert len(y.grad_fn.saved_tensors) == 3 + learns


@pytest.mark.parametrize("changed", [False, True])
def test_a_kept_output_may_be_changed_in_place(changed):
    x = torch.randn(130, 131, requires_grad=True)
    y = softmax(x)
    assert y.grad_fn.saved_tensors[1].data_ptr() == y.data_ptr()
    assert_same_gradients(y.mul_(3) if changed else y, x.softmax(-1) * (3 if changed else 1), x)


def test_a_kept_output_is_freed_by_the_backward_pass_and_by_checkpoints():
    from torch.utils.checkpoint import checkpoint

    x, storages = torch.randn(130, 131, requires_grad=True), []

    def squared(x):
        y = softmax(x)
        storages.append(weakref.ref(y.untyped_storage()))
        return y + y

    z = checkpoint(squared, x, use_reentrant=False)
    assert storages[0]() is None
    assert_same_gradients(z, 2 * x.softmax(-1), x)
    z = squared(x)
    assert storages[-1]() is not None
    z.sum().backward()
    assert storages[-1]() is None


def test_second_derivatives():
    x = torch.randn(130, 131, requires_grad=True)
    (got,), (wanted,) = assert_same_gradients(softmax(x), x.softmax(-1), x, create_graph=True)
    assert_same_gradients(got, wanted, x)


def test_attention_keeps_its_output_and_the_sums_of_its_rows():
    q, k, v = (torch.randn(1, heads, 130, 32, requires_grad=True) for heads in (4, 2, 2))
    o = attention(q, k, v)
    assert [x.shape for x in o.grad_fn.saved_tensors[3:]] == [o.shape, *[o.shape[:3]] * 2]
    theirs = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    assert_same_gradients(o, theirs, (q, k, v))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_keeps_the_same_values(dynamic):
    def model(q, k, v, w, bias):
        return layer(attention(q, k, v).flatten(0, 2), w, bias)

    shapes = [(1, 4, 130, 32), (1, 2, 130, 32), (1, 2, 130, 32), (37, 32), (37,)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    y = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)(*inputs)
    kept = [tuple(x.shape) for x in y.grad_fn.saved_tensors]
    assert kept.count((1, 4, 130)) == 2 and (520, 37) in kept
    assert_same_gradients(y, model(*inputs), inputs)
