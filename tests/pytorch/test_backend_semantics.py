"""Types, strides, errors and random numbers under the back end are PyTorch's."""

import pytest
from compiling import Block, F, agrees, assert_same, compiled, nn, on_cpu, on_cuda, torch
from compiling import fresh as fresh

import tilec

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_round_after_each_operator_as_in_eager(dtype):
    x, y = torch.randn(2, 500).to(dtype)
    agrees(lambda x, y: (x * y + x) * 0.1 == (y * x + x) * 0.1, x, y)
    agrees(lambda x, y: (x * y + x) * 0.1 - y / 3, x, y, tolerance=0)
    agrees(Block().to(dtype), torch.randn(2, 9, 32).to(dtype), tolerance=0.05)


def test_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        report = agrees(
            nn.Sequential(nn.Linear(40, 70), nn.GELU()), torch.randn(5, 40), tolerance=0.02
        )
    assert "Weight: bf16[" in report.source


def test_promotion():
    def function(small, whole, flag, half, double):
        return (
            small + 200,
            small * whole,
            whole / 2,
            flag + flag,
            flag * 2.5,
            half * double,
            whole // -3,
            small > 1.5,
            flag.sum(),
        )

    small, whole = torch.tensor([1, 100, 255], dtype=torch.uint8), torch.tensor([-7, 0, 2**40])
    double = torch.tensor(0.3, dtype=torch.float64)
    agrees(function, small, whole, small > 1, torch.randn(3).half(), double, tolerance=1e-3)


def test_numbers_and_scalar_tensors_may_be_the_hosts():
    def function(x, number, scale):
        steps = torch.arange(x.shape[0], device="cpu").to(x.device)
        return (x * number + steps) / (scale + 1) - scale

    fast = compiled(function, dynamic=True)
    with tilec.torch.report() as report:
        for number in (0.5, 3.0):
            inputs = torch.randn(7), number, torch.tensor(number + 1, device="cpu")
            assert_same(fast(*inputs), function(*inputs))
    assert not report.left_to_pytorch


@on_cuda
def test_tf32_is_used_where_eager_would():
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.Flatten(2), nn.Linear(64, 64))
    x = torch.randn(4, 32, 10, 10)
    assert "tf32" not in agrees(model, x).source
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        kernels = agrees(model, x, tolerance=3e-3).source.split("def ")
    assert {text.partition("_")[0] for text in kernels if "tf32" in text} == {"convolution"}


@on_cuda
def test_no_atomics_are_used_where_results_must_repeat(request):
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    inputs = torch.zeros(50, 4), torch.randint(50, (99,)), torch.randn(99, 4)
    agrees(lambda x, i, y: x.index_add(0, i, y), *inputs, left=["aten.index_add.default"])


def test_outputs_have_eagers_strides_and_share_what_they_would():
    def function(x):
        y = x * 2
        return (
            x[1],
            y,
            y.permute(2, 0, 1)[1:],
            y.clone(),
            x * 2,
            x.contiguous(),
            x.clone(),
            y[:, :1].expand(-1, 5, -1),
        )

    def sharing(x, outputs):
        storages = [each.untyped_storage().data_ptr() for each in (x, *outputs)]
        return [storages.index(each) for each in storages], [y.stride() for y in outputs]

    x = torch.randn(4, 7, 6)[1:, ::2].permute(1, 2, 0)
    actual, expected = compiled(function)(x), function(x)
    assert_same(actual, expected)
    assert sharing(x, actual) == sharing(x, expected)


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, i: F.embedding(i, x), 3, -1),
        (lambda x, i: x[i], -4, 4),
        (lambda x, i: x[:, i].sum(), -3, -4),
        (lambda x, i: x.gather(1, i[None]), 2, 3),
        (lambda x, i: x.index_put((i,), x[0]), -1, 4),
        (lambda x, i: x.index_add(0, i, x[:2]), 0, -1),
        (lambda x, i: F.cross_entropy(x[:2], i), -100, 3),
        (lambda x, i: 7 // (i + 1), 1, -1),
    ],
)
@on_cpu
def test_bad_data_raises_pytorchs_error(function, good, bad):
    x, fast = torch.randn(4, 3), compiled(function)
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(x, torch.tensor([0, bad]))
    with pytest.raises(eager.type, match="out of range|ZeroDivision"):
        fast(x, torch.tensor([0, bad]))
    assert_same(fast(x, torch.tensor([0, good])), function(x, torch.tensor([0, good])))


def test_dropout_follows_the_seed_and_its_gradient_the_mask():
    fast, x = (
        compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25))),
        torch.ones(100, 201, requires_grad=True),
    )
    torch.manual_seed(1)
    (first, other), (second, _) = fast(x), fast(x)
    torch.manual_seed(1)
    assert torch.equal(fast(x)[0], first)
    assert not torch.equal(first, second) and not torch.equal(first, other)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert ((first[:, 1:] == 0) & (first[:, :-1] == 0)).float().mean().item() == pytest.approx(
        1 / 16, abs=0.01
    )
    assert_same(torch.autograd.grad(first.sum(), x)[0], first.detach())


def test_dropout_draws_for_each_element_of_any_shape():
    inputs = torch.ones(()), torch.ones(0, 3), torch.ones(1, 3, 5, 7).permute(2, 0, 3, 1)
    fast = compiled(lambda *inputs: [F.dropout(x, 0.5) for x in inputs], dynamic=True)
    for results in zip(*(fast(*inputs) for _ in range(40))):
        draws = torch.stack(results)
        assert (draws.amin(0) == 0).all() and (draws.amax(0) == 2).all()
