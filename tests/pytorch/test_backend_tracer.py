"""Which graphs the one-pass tracer takes, and that either way the results are eager's."""

import pytest

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
F = torch.nn.functional


def overwrites_its_own(x, w):
    y = F.relu(F.linear(x[None], w), inplace=True)
    y += x
    return y.mT.half().mul_(w)


def overwrites_a_constant(x, _):
    return torch.tensor([1.0, 2, 3], device=x.device).add_(x[0])


def casts(x, w):
    with torch.autocast(x.device.type, torch.bfloat16):
        return x @ w, w.float().det()


def reads_an_older_view(x, _):
    y = x + 1
    row = y[0]
    y.mul_(2)
    return row + 1


def overwrites_a_part(x, _):
    y = x + 1
    y[0] = 7
    return y


def overwrites_an_input(x, _):
    return x.mul_(2) + 1


def wants_gradients(x, w):
    with torch.enable_grad():
        return x @ w


@pytest.mark.parametrize(
    ("function", "is_taken"),
    [
        (overwrites_its_own, True),
        (overwrites_a_constant, True),
        (casts, True),
        (reads_an_older_view, False),
        (overwrites_a_part, False),
        (overwrites_an_input, False),
        (wants_gradients, False),
        (lambda _, w: w.detach(), False),
    ],
)
def test_results_are_eagers(function, is_taken, device, monkeypatch):
    from tilec.torch import _backend

    traced, trace = [], _backend.trace
    monkeypatch.setattr(_backend, "trace", lambda *x: traced.append(trace(*x)) or traced[-1])
    torch.compiler.reset()
    x, w = torch.randint(5, (2, 3, 3), device=device).float()
    ours, theirs, w = x.clone(), x.clone(), torch.nn.Parameter(w.clone())
    fast = torch.compile(function, backend="tilec", fullgraph=True)
    for _ in range(2):
        with torch.no_grad():
            actual, expected = fast(ours, w), function(theirs, w)
        torch.testing.assert_close((actual, ours), (expected, theirs), check_stride=True)
        assert actual[0].requires_grad == expected[0].requires_grad
    assert [graph is not None for graph in traced] == [is_taken]
