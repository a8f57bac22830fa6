"""What the back end's tests share. Without PyTorch, a file that imports this is skipped."""

import contextlib

import pytest

import tilec

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

on_cpu = pytest.mark.parametrize("device", ["cpu"])
on_cuda = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@pytest.fixture(autouse=True)
def fresh(device):
    torch.compiler.reset()
    torch.manual_seed(0)
    place = contextlib.nullcontext() if device == "cpu" else torch.device(device)
    with place, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def compiled(function, **options):
    return torch.compile(function, backend="tilec", fullgraph=True, **options)


def assert_same(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def agrees(function, *inputs, left=(), tolerance=1e-4, **options):
    """Gives the report of one call without gradients."""
    with torch.no_grad(), tilec.torch.report() as report:
        assert_same(compiled(function, **options)(*inputs), function(*inputs), tolerance)
    assert [each.operator for each in report.left_to_pytorch] == list(left), str(report)
    return report


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = (
            t.view(*t.shape[:2], -1, 8).transpose(1, 2)
            for t in self.qkv(self.norm(x)).split([32, 16, 16], -1)
        )
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return (x + self.out(seen.transpose(1, 2).flatten(2))).cumsum(1)[:, 1:] / x.shape[1] ** 0.5


def frozen_model():
    return nn.Sequential(nn.Conv2d(6, 40, 3), nn.BatchNorm2d(40)).eval()
