"""Weights are folded once, and again when they change."""

import copy
import gc
import weakref

import pytest
from compiling import agrees, assert_same, compiled, frozen_model, nn, on_cpu, torch
from compiling import fresh as fresh

pytestmark = pytest.mark.slow


@on_cpu
@torch.no_grad()
def test_a_large_linear_weight_is_folded_once_though_one_row_reads_it_in_place(monkeypatch):
    from tilec.torch import _weights

    layer, x = nn.Linear(300, 500), torch.randn(9, 300)
    assert "def fold" in agrees(layer, x, dynamic=False).source
    assert "def fold" not in agrees(layer, x[:1], dynamic=False).source
    fast, folds, fold = compiled(layer, dynamic=False), [], _weights._Fold
    fast(x), fast(x[:1])
    monkeypatch.setattr(_weights, "_Fold", lambda *given: folds.append(1) or fold(*given))
    fast(x), fast(x[:1]), fast(x)
    assert not folds
    layer.weight.data.mul_(2)
    assert_same((fast(x[:1]), fast(x)), (layer(x[:1]), layer(x)))


@torch.no_grad()
def test_folded_weights_are_never_stale(monkeypatch, device):
    model, other, x = frozen_model(), frozen_model(), torch.randn(1, 6, 5, 5)
    fast, wider, folds = compiled(model, dynamic=False), torch.randn(2, 6, 5, 5), []
    from tilec.torch import _weights

    unwatched = _weights._unwatched
    monkeypatch.setattr(_weights, "_unwatched", lambda x: folds.append(1) or unwatched(x))
    fast(x), fast(wider)
    count = len(folds)
    fast(x), fast(wider), fast(x)
    assert count == len(folds) and (count > 0) == (device == "cpu")
    convolution, norm = model
    norm.weight.grad = torch.ones(40)
    changes = [
        lambda: convolution.weight.mul_(2),
        lambda: convolution.weight.data.add_(0.1),
        lambda: torch._foreach_lerp_([convolution.weight.data], [other[0].weight], 0.5),
        lambda: torch.optim.Adam([norm.weight], lr=0.1, fused=True).step(),
        lambda: norm.running_var.data[3:].fill_(4),
        lambda: setattr(convolution.weight, "data", torch.randn(40, 6, 3, 3)),
        lambda: model.load_state_dict(other.state_dict()),
        lambda: setattr(convolution, "weight", nn.Parameter(torch.randn(40, 6, 3, 3))),
        lambda: arrays.append(convolution.weight.detach().numpy()),
        lambda: arrays[0].fill(0.5),
        lambda: arrays[0][7, 1].fill(2),
        lambda: arrays[0].__setitem__([6, 7], arrays[0][[7, 6]]),
    ]
    arrays = []
    for change in changes if device == "cpu" else changes[:-4]:  # NumPy shares no GPU's memory
        change()
        for inputs in (x, wider):  # two graphs, which share the weights
            assert_same(fast(inputs), copy.deepcopy(model)(inputs))
    count = len(folds)
    fast(x)
    assert count == len(folds)  # NumPy shares the weight now, and its hash has not changed
    assert_same(compiled(other, dynamic=False)(x), other(x))


def test_folded_weights_end_with_their_model():
    model = frozen_model()
    with torch.inference_mode():
        compiled(model)(torch.randn(1, 6, 5, 5))
    storages = [weakref.ref(each.untyped_storage()) for each in model.parameters()]
    del model
    torch.compiler.reset()
    gc.collect()
    assert not any(storage() for storage in storages)
