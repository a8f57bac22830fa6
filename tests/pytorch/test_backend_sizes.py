"""Graphs whose sizes are symbols."""

import copy

import pytest
from compiling import Block, agrees, assert_same, compiled, nn, torch
from compiling import fresh as fresh

import tilec

pytestmark = pytest.mark.slow


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.ConvTranspose2d(8, 6, 3, 2, 1, groups=2),
        nn.AvgPool2d(2),
    )


@pytest.mark.parametrize(
    ("make", "shapes"),
    [(Block, [(2, 9, 32), (3, 14, 32)]), (convolutions, [(2, 3, 21, 18), (3, 3, 25, 26)])],
)
def test_one_graph_trains_at_every_size(make, shapes):
    model = make()
    twin = copy.deepcopy(model)
    fast = compiled(model, dynamic=True)
    with tilec.torch.report() as report:
        for shape in shapes:
            x = torch.randn(shape, requires_grad=True)
            results = []
            for function, owner in ((fast, model), (twin, twin)):
                y = function(x)
                gradients = torch.autograd.grad(y.sin().sum(), [x, *owner.parameters()])
                results.append((y, gradients, list(owner.buffers())))
            assert_same(*results, tolerance=5e-4)
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]
    assert not report.left_to_pytorch


def test_sizes_that_come_from_data():
    def function(x):
        picked = x[x > 0]
        return (picked * 2).sum() + picked.shape[0], picked.exp()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(function)
        for x in (torch.randn(9), -torch.ones(9), torch.eye(9)[0]):
            assert_same(fast(x), function(x))


def test_a_size_that_is_1_only_by_its_formula_broadcasts():
    def function(x, y):
        return x[::3] * y, y[:, : x.shape[0] // 2].sum(1)

    agrees(function, torch.randn(3), torch.randn(5, 7), dynamic=True)


def test_a_jagged_tensor():
    x = torch.nested.nested_tensor([torch.randn(n, 8) for n in (3, 5, 1)], layout=torch.jagged)
    assert_same(compiled(lambda x: x.sin() * 2)(x).values(), x.values().sin() * 2)
