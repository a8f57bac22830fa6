"""The back end's entry: its name, its options and its report, and what it leaves to PyTorch."""

import subprocess
import sys

import pytest
from compiling import agrees, assert_same, compiled, frozen_model, nn, on_cpu, torch
from compiling import fresh as fresh

import tilec

pytestmark = pytest.mark.slow


@on_cpu
def test_it_is_found_by_name_with_no_import():
    program = "import torch; print(torch.compile(lambda x: x + 1, backend='tilec')(torch.ones(1)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "tensor([2.])\n"


def test_options():
    x = torch.randn(1, 6, 5, 5)
    assert "def fold" in agrees(frozen_model(), x).source
    assert (
        "def fold"
        not in agrees(frozen_model(), x, options={"freeze": False, "math": "precise"}).source
    )
    with pytest.raises(Exception, match="no-such"):
        compiled(torch.sin, options={"no_such": 1})(x)


def test_the_first_launches_find_their_kernels_compiled(monkeypatch):
    from tilec.torch import _backend

    seconds, precompile = {}, _backend.precompile

    def noting(launches, kernels):
        before = {kernel: kernel.compile_seconds for kernel in kernels.values()}
        precompile(launches, kernels)()
        seconds.update({kernel: kernel.compile_seconds for kernel in before})
        assert all(seconds[kernel] > before[kernel] for kernel in before)

    monkeypatch.setattr(_backend, "precompile", noting)
    agrees(lambda x: (x @ x.T).softmax(1) * x.shape[0] ** 0.5, torch.randn(37, 21), dynamic=True)
    assert len(seconds) > 1 and all(kernel.compile_seconds == s for kernel, s in seconds.items())


def test_a_missing_operator_runs_in_pytorch_and_is_reported():
    def function(x):
        return torch.linalg.inv(x.exp() + 4 * torch.eye(4, device=x.device)).T * 2, torch.fft.rfft(
            x
        ).abs() + 1

    with tilec.torch.report() as report:
        x = torch.rand(4, 4)
        assert_same(compiled(function)(x), function(x))
    assert "aten.linalg_inv_ex.default: tilec has no lowering for it" in str(report)
    assert "aten.abs.default: a tensor of torch.complex64" in str(report)
    assert "exp(" in report.source


def test_a_kernel_past_a_limit_is_left_to_pytorch():
    x, order = torch.randn([2] * 10), [*reversed(range(10))]
    report = agrees(lambda x: x + x.permute(order), x, left=["aten.add.Tensor"])
    assert "refused" in report.left_to_pytorch[0].reason


def test_a_users_kernel_and_a_checkpoint_in_one_model(examples):
    softmax, layer = tilec.load(examples / "softmax.tile").softmax, nn.Linear(8, 8)

    def function(x):
        hidden = torch.utils.checkpoint.checkpoint(
            lambda x: layer(x).tanh(), x, use_reentrant=False
        )
        return (softmax(hidden) * x).sum()

    x = torch.randn(3, 8)
    gradients = [
        torch.autograd.grad(run(x), layer.weight) for run in (compiled(function), function)
    ]
    assert_same(*gradients)
