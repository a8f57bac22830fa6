"""Graphs that write their inputs."""

import pytest
from compiling import assert_same, compiled, nn, torch
from compiling import fresh as fresh

import tilec

pytestmark = pytest.mark.slow


def test_inputs_are_written_in_place_and_through_their_aliases():
    def function(a, b, c):
        before = b * 1
        a[1:].mul_(2)
        c.T.add_(b.sum())
        return before, a + b[0]

    results = []
    for run in (compiled(function), function):
        base, c = torch.arange(8.0), torch.ones(2, 3)
        results.append((run(base[:5], base[3:], c), base, c))
    assert_same(*results)


def test_a_cache_is_updated_without_a_copy():
    def function(keys, values, place, new):
        keys.index_copy_(1, place, new)
        values[2:6] = new[0, 0]
        return keys.sum(1), values * 2

    results = []
    with tilec.torch.report() as report:
        for run in (compiled(function), function):
            keys, values = torch.ones(2, 64, 4), torch.ones(50)
            results.append(
                (run(keys, values, torch.tensor([5]), torch.full((2, 1, 4), 3.0)), keys, values)
            )
    assert_same(*results)
    assert "parallel(tiles(4))" in report.source and "where" not in report.source
    assert len(report.graphs[0].launches) == 5  # a check, two updates and two results


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("AdamW", {"foreach": True, "amsgrad": True}),
        ("RMSprop", {"foreach": False, "centered": True}),
    ],
)
def test_an_optimiser_updates_each_parameter_in_one_kernel(kind, options):
    weights, gradients = torch.randn(5, 9), torch.randn(3, 5, 9)

    def trained(wrap):
        weight = nn.Parameter(weights.clone())
        optimiser = getattr(torch.optim, kind)([weight], lr=0.01, **options)
        step = wrap(lambda: optimiser.step())
        for gradient in gradients:
            weight.grad = gradient
            step()
        return weight

    with tilec.torch.report() as report:
        assert_same(
            trained(lambda step: torch.compile(step, backend="tilec")), trained(lambda x: x)
        )
    kernels = [text for text in report.source.split("def ") if "f32[45]" in text]
    assert [text.count("f32[45]") for text in kernels] == [5 if kind == "AdamW" else 4]
    assert not report.left_to_pytorch


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def leapfrog(a, b):
    force = a.sin()
    a += b
    b -= force
    return a * b


def reverse(a, b):
    a += a.flip(0)
    b.copy_(b.T * 2)


def read_later(a, b):
    old = a.T * 2
    a.mul_(3)
    b.mul_(b.sum())
    return old @ a


@pytest.mark.parametrize("function", [swap, leapfrog, reverse, read_later])
def test_no_old_value_is_overwritten_before_it_is_read(function):
    inputs, results = torch.randn(2, 70, 70), []
    for run in (compiled(function), function):
        a, b = (x.clone() for x in inputs)
        results.append((run(a, b), a, b))
    assert_same(*results)
