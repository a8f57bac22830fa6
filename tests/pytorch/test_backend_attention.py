"""The back end's own operators for attention, which stand in for PyTorch's on CUDA."""

import pytest

import tilec

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, **options):
    return torch.compile(function, backend="tilec", fullgraph=True, **options)


def test_kernels_and_the_operators_bodies_drop_the_same_weights(device):
    from tilec.torch._generator.attention_operators import attention, attention_backward

    q, gradient = torch.randn(2, 2, 4, 70, 16, device=device)
    k, v = torch.randn(2, 2, 2, 45, 16, device=device)
    salts = torch.randint(-(2**31), 2**31, (2, 4, 70), dtype=torch.int32, device=device)
    options = torch.randn(70, 45, device=device), salts, 0.3, True, None

    def both_passes(q, k, v):
        results = attention(q, k, v, *options)
        return results, attention_backward(gradient, q, k, v, *results, *options)

    with tilec.torch.report() as report:
        actual = compiled(both_passes)(q, k, v)
    assert not report.left_to_pytorch
    torch.testing.assert_close(actual, both_passes(q, k, v), rtol=1e-4, atol=1e-4)


def test_dropouts_mask_has_no_pattern():
    from tilec.torch._generator.attention_operators import attention

    q, salts = torch.zeros(1, 1, 512, 1), torch.randint(-(2**31), 2**31, (1, 1, 512)).int()
    weights = attention(q, q, torch.eye(512)[None, None], None, salts, 0.25, False, None)[0][0, 0]
    dropped = (weights == 0).float()
    assert dropped.mean().item() == pytest.approx(0.25, abs=0.005)
    assert weights.sum(1).mean().item() == pytest.approx(1, abs=0.01)
    for lines in (dropped, dropped.T):  # six standard deviations
        assert (lines.corrcoef() - torch.eye(512)).abs().max() < 6 / 512**0.5


def restricted_to(kind):
    attention = torch.nn.attention
    return attention.sdpa_kernel(getattr(attention.SDPBackend, f"{kind.upper()}_ATTENTION"))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("kind", "keys", "heads", "mask", "options"),
    [
        ("flash", 150, 2, None, {"is_causal": True, "enable_gqa": True}),
        ("flash", 77, 4, None, {"scale": 0.2}),
        ("cudnn", 150, 4, None, {"is_causal": True}),
        ("cudnn", 64, 4, "flags", {}),
        ("efficient", 77, 4, None, {"is_causal": True}),
        ("efficient", 77, 4, "learnt", {}),
    ],
)
def test_each_of_pytorchs_kinds_trains(device, kind, keys, heads, mask, options):
    shapes = (2, 4, 150, 64), (2, heads, keys, 64), (2, heads, keys, 64), (1, 4, 150, keys)
    inputs = [torch.randn(x, device=device, dtype=torch.half, requires_grad=True) for x in shapes]
    bias = {None: None, "flags": inputs[3] > 0, "learnt": inputs[3]}[mask]
    wanted, results = inputs[: 3 + (mask == "learnt")], []
    with restricted_to(kind), tilec.torch.report() as report:
        for run in (compiled(F.scaled_dot_product_attention), F.scaled_dot_product_attention):
            y = run(*inputs[:3], bias, **options)
            results.append((y, y.stride(), torch.autograd.grad(y.sin().sum(), wanted)))
    assert len(report.graphs) == 2 and not report.left_to_pytorch
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("kind", ["flash", "cudnn", "efficient"])
def test_gradients_follow_dropouts_mask(device, kind):
    """With the identity for values, the output shows the mask."""
    q, k = torch.randn(2, 2, 3, 64, 64, device=device, dtype=torch.half).unbind()
    inputs = [x.requires_grad_() for x in (q, k, torch.eye(64).repeat(2, 3, 1, 1).to(q))]
    fast = compiled(lambda *inputs: F.scaled_dot_product_attention(*inputs, dropout_p=0.25))
    with restricted_to(kind), tilec.torch.report() as report:
        actual, again = fast(*inputs), fast(*inputs)
        gradients = torch.autograd.grad(actual.exp().sum(), inputs)
    assert not report.left_to_pytorch and not torch.equal(actual, again)
    assert (actual == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    expected = ((q @ k.mT / 8).softmax(-1) * (actual != 0) / 0.75) @ inputs[2]
    wanted = torch.autograd.grad(expected.exp().sum(), inputs)
    torch.testing.assert_close((actual, gradients), (expected, wanted), rtol=1e-2, atol=1e-2)
