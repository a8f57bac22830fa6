"""What only a card has: CUDA graphs, streams, and errors that come late."""

import copy
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device", ["cuda"], indirect=True)]

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def fresh(device):
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def replayed(function, **options):
    return torch.compile(function, backend="tilec", mode="reduce-overhead", **options)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4)


def counting_replays(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replays.append(1) or replay(x))
    return replays


def with_folded_weights():
    return nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU()).cuda().eval()


def images(count=2):
    return torch.randn(count, 8, 9, 9, device="cuda")


@torch.no_grad()
def test_inference_is_replayed_at_each_size_and_sees_new_weights(monkeypatch):
    model, replays = with_folded_weights(), counting_replays(monkeypatch)
    fast, twin = replayed(model), copy.deepcopy(model)
    for _ in range(2):
        for count in (2, 2, 2, 3, 5, 3, 5, 3):
            x = images(count)
            assert_same(fast(x), twin(x))
        torch._foreach_mul_([model[0].weight.data], 2), model[1].running_mean.add_(1)
        twin.load_state_dict(model.state_dict())
    assert len(replays) >= 10


def test_training_is_replayed(monkeypatch):
    layers = nn.Embedding(50, 32), nn.LayerNorm(32), nn.Linear(32, 50), nn.BatchNorm1d(50)
    model, replays = nn.Sequential(*layers).cuda(), counting_replays(monkeypatch)
    twin = copy.deepcopy(model)
    runs = [(replayed(model), model), (twin, twin)]
    for _ in range(5):
        ids = torch.randint(50, (24,), device="cuda")
        for run, owner in runs:
            F.cross_entropy(run(ids), ids).backward()
            optimizer = torch.optim.SGD(owner.parameters(), 0.1)
            optimizer.step(), optimizer.zero_grad()
    assert_same(model.state_dict(), twin.state_dict())
    assert len(replays) >= 6


def test_each_replay_draws_another_mask():
    fast, x = replayed(lambda x: F.dropout(x, 0.5)), torch.ones(999, device="cuda")
    assert len({tuple(fast(x).tolist()) for _ in range(5)}) == 5


@pytest.mark.parametrize("is_static", [True, False])
def test_a_cache_is_written_in_place(is_static):
    def step(cache, place, new):
        return cache.index_copy_(0, place, new).sum(0)

    caches, fast = [torch.zeros(8, 4, device="cuda") for _ in range(2)], replayed(step)
    if is_static:
        torch._dynamo.mark_static_address(caches[0])
    for place in torch.arange(6, device="cuda")[:, None]:
        new = torch.randn(1, 4, device="cuda")
        assert_same(fast(caches[0], place.clone(), new), step(caches[1], place, new))
    assert_same(*caches)


def test_what_cannot_be_recorded_is_launched():
    def function(x, scale):
        return (x[x > 0] * 2).sum(), x * scale

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = replayed(function)
        for _ in range(4):
            inputs = torch.randn(20, device="cuda"), torch.randn(())
            assert_same(fast(*inputs), function(*inputs))


@torch.no_grad()
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_callers_own_graph_sees_new_inputs_and_weights(mode):
    model, x, graph = with_folded_weights(), images(), torch.cuda.CUDAGraph()
    fast = torch.compile(model, backend="tilec", mode=mode)
    fast(x)
    with torch.cuda.graph(graph):
        y = fast(x)
    for _ in range(2):
        x.normal_(), model.load_state_dict(with_folded_weights().state_dict())
        graph.replay()
        assert_same(y, model(x))


BAD_INDEX = """
import torch
table, ids = torch.ones(4, 3, device="cuda"), torch.tensor([0, 3], device="cuda")
fast = torch.compile(lambda table, ids: table[ids] * 2, backend="tilec", mode="reduce-overhead")
for _ in range(3):
    print(fast(table, ids).sum().item(), flush=True)
print(fast(table, ids + 1).sum().item())
"""


def test_a_bad_index_is_a_device_side_assert_before_the_result_is_read():
    done = subprocess.run([sys.executable, "-c", BAD_INDEX], capture_output=True, text=True)
    assert done.returncode and done.stdout.split() == ["12.0"] * 3
    assert "device-side assert" in done.stderr and "index out of range" in done.stderr
