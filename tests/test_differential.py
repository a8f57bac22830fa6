"""Compiled code against the interpreter, on random kernels and on those that once failed."""

import platform
import subprocess
from pathlib import Path

import pytest

KEPT = sorted((Path(__file__).parent / "cases" / "differential").glob("*.tile"))


@pytest.fixture
def differential(tilec):
    """Gives how many cases had each verdict."""

    def run(*arguments, name="differential"):
        program = tilec.path.parent / "tests" / "differential" / name
        command = [program, "--seconds", "120", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        totals = [part.split() for part in done.stdout.splitlines()[-1].split(", ")]
        return {verdict: int(count) for count, verdict in totals}

    return run


@pytest.mark.parametrize(
    ("target", "count"),
    [
        ("cpu", 60),
        pytest.param("cpu", 240, marks=pytest.mark.slow),
        pytest.param("opencl", 24, marks=pytest.mark.slow),
        pytest.param("cuda", 40, marks=pytest.mark.slow),
    ],
)
def test_random_kernels(tilec, differential, target, count):
    tilec.require(target)
    totals = differential("--target", target, "--count", str(count), "--shrink", "100")
    assert totals["same"] == count
    assert totals["skipped"] + totals["refused"] <= count // 2


@pytest.mark.parametrize("count", [5, pytest.param(60, marks=pytest.mark.slow)])
def test_random_formats(differential, count):
    totals = differential("--formats", "--count", str(count), "--shrink", "100")
    assert totals["same"] == count
    assert totals["skipped"] + totals["refused"] <= count // 2


@pytest.mark.parametrize(
    ("subject", "target", "count"),
    [
        pytest.param("whole", "cpu", 8, marks=pytest.mark.slow),
        ("whole", "cuda", 20),
        ("products", "cuda", 30),
    ],
)
def test_random_products(tilec, differential, subject, target, count):
    tilec.require(target)
    options = [f"--{subject}", "--target", target, "--count", str(count), "--shrink", "100"]
    assert differential(*options)["same"] == count


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is emulated on x86 alone")
@pytest.mark.parametrize("count", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_random_products_with_amx(differential, count):
    options = ["--products", "--count", str(count), "--shrink", "100"]
    assert differential(*options, name="differential_amx")["same"] == count


@pytest.mark.parametrize("machine", ["cuda --arch sm_80", "cuda --arch sm_90a", "metal"])
def test_random_kernels_are_lowered_without_a_device(differential, machine):
    """Only Metal may refuse any, for the types and the precise math that it lacks."""
    options = ["--target", *machine.split(), "--stage", "source"]
    kept, drawn = differential(*options, *KEPT), differential(*options, "--count", "200")
    assert kept["same"] + kept["refused"] == len(KEPT)
    assert drawn["same"] == 200 and drawn["skipped"] <= 50
    assert (
        drawn["refused"] <= 70 if machine == "metal" else kept["refused"] == drawn["refused"] == 0
    )


@pytest.mark.nvrtc
def test_kept_kernels_are_assembled_without_a_device(differential):
    options = ["--target", "cuda", "--arch", "sm_90a", "--stage", "object"]
    assert differential(*options, *KEPT)["same"] == len(KEPT)


@pytest.mark.parametrize("target", ["cpu", "opencl", "cuda"])
def test_kept_kernels(tilec, differential, target):
    tilec.require(target)
    assert differential("--target", target, *KEPT)["same"] == len(KEPT)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the cases name x86 architectures")
def test_kept_kernels_on_the_architecture_that_failed(differential):
    cases = [path for path in KEPT if "#: option arch x86" in path.read_text()]
    assert differential(*cases)["same"] == len(cases) > 0
