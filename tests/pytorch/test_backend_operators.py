"""A seeded share of operator_sweep.py and of program_sweep.py."""

import pytest

pytestmark = pytest.mark.slow

pytest.importorskip("torch")
operator_sweep = pytest.importorskip("operator_sweep")
program_sweep = pytest.importorskip("program_sweep")


@pytest.mark.parametrize(
    "arguments",
    [
        "--seed 1 --share 0.05",
        "--seed 2 --share 0.02 --dtypes bfloat16,int32,bool",
        "--seed 3 --share 0.02 --gradients --dynamic",
    ],
)
def test_operators_agree_with_eager(arguments, device):
    arguments += f" --device {device}"
    results = list(operator_sweep.sweep(*operator_sweep.parse(f"--samples 2 {arguments}".split())))
    assert not [result for result in results if result[2] == "wrong"]
    assert sum(result[2] == "compiled" for result in results) > len(results) / 3


def test_the_sweep_notices_a_wrong_lowering(monkeypatch):
    from tilec.torch._generator.lowerings import LOWERINGS

    aten = operator_sweep.torch.ops.aten
    monkeypatch.setitem(LOWERINGS, aten.sin.default, LOWERINGS[aten.tanh.default])
    ((_, _, verdict, _),) = operator_sweep.sweep(*operator_sweep.parse(["sin"]))
    assert verdict == "wrong"


def test_a_random_program_agrees_with_eager_until_a_lowering_is_wrong(device, monkeypatch):
    from tilec.torch._generator.lowerings import LOWERINGS

    assert program_sweep.check(3, device) is None
    aten = operator_sweep.torch.ops.aten
    monkeypatch.setitem(LOWERINGS, aten.mul.Tensor, LOWERINGS[aten.sub.Tensor])
    assert "not close" in program_sweep.check(3, device)
