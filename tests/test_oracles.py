"""A seeded share of the random checks in tests/oracles."""

import subprocess
import sys
from pathlib import Path

import pytest


def totals(script, target, first, count):
    command = [sys.executable, Path(__file__).parent / "oracles" / script, "--target", target]
    command += ["--first", str(first), "--count", str(count)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    parts = [part.split(maxsplit=1) for part in done.stdout.splitlines()[-1].split(", ")]
    return {verdict: int(number) for number, verdict in parts}


@pytest.mark.parametrize(
    ("first", "count"), [(0, 20), pytest.param(20, 120, marks=pytest.mark.slow)]
)
def test_a_kernel_that_compiles_is_the_same_at_every_tile_size(first, count):
    found = totals("every_tile_size.py", "cpu", first, count)
    assert found["same"] + found["refused"] == count
    assert min(found["same"], found["refused"]) >= count // 4


@pytest.mark.parametrize(
    ("target", "first", "count"),
    [
        ("interp", 0, 40),
        pytest.param("cpu", 40, 40, marks=pytest.mark.slow),
        pytest.param("cpu", 2461, 1, marks=pytest.mark.slow),  # a maximum that is saved
        pytest.param("cuda", 80, 40, marks=pytest.mark.slow),
    ],
)
def test_derived_gradients_agree_with_finite_differences(tilec, target, first, count):
    tilec.require(target)
    assert totals("finite_differences.py", target, first, count)["same"] >= count // 2


@pytest.mark.parametrize(
    ("target", "first", "count"),
    [
        ("cpu", 0, 20),
        pytest.param("cpu", 20, 100, marks=pytest.mark.slow),
        pytest.param("opencl", 230, 10, marks=pytest.mark.slow),
        pytest.param("cuda", 230, 60, marks=pytest.mark.slow),
    ],
)
def test_random_kernels_agree_with_numpy(tilec, target, first, count):
    tilec.require(target)
    assert totals("against_numpy.py", target, first, count)["same"] == count
