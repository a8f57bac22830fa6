"""The scratch memory of launches that a CUDA graph captures."""

import pytest

import tilec as package

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")

REVERSED = """
@kernel
def backwards(X: f32[N], Y: f32[N]):
    Copy = scratch(N, f32)
    for n in parallel(tiles(N)):
        Copy[n] += X[n]
    for n in parallel(tiles(N)):
        Y[n] = Copy[N - 1 - n]
"""


@pytest.mark.parametrize("length", [1 << 20, 5 << 20])
def test_graphs_that_run_at_once_have_their_own_scratch(tilec, length):
    tilec.require("cuda")
    kernel = package.loads(REVERSED).backwards
    x, y = torch.randn(2, 2, length, device="cuda")
    streams = [torch.cuda.Stream() for _ in x]
    kernel(x[0], y[0])
    for _ in range(3):  # later graphs take over from those that are gone
        graphs = [torch.cuda.CUDAGraph() for _ in x]
        for graph, given, result in zip(graphs, x, y):
            with torch.cuda.graph(graph):
                for _ in range(10):
                    kernel(given, result)
        x.normal_()
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert torch.equal(y, x.flip(1))
