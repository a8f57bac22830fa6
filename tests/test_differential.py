"""Compiled code against the interpreter, on random kernels and on those that once failed."""

import subprocess
from pathlib import Path

import pytest

KEPT = sorted((Path(__file__).parent / "cases" / "differential").glob("*.tile"))


@pytest.fixture
def differential(tilec):
    """Gives how many cases were really compared."""

    def run(target, *arguments):
        tilec.require(target)
        program = tilec.path.parent / "tests" / "differential" / "differential"
        command = [program, "--target", target, "--seconds", "120", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return int(done.stdout.splitlines()[-1].split()[0])

    return run


@pytest.mark.parametrize(
    ("target", "count"),
    [
        ("cpu", 60),
        pytest.param("cpu", 400, marks=pytest.mark.slow),
        pytest.param("opencl", 40, marks=pytest.mark.slow),
        pytest.param("cuda", 40, marks=pytest.mark.slow),
    ],
)
def test_random_kernels(differential, target, count):
    assert differential(target, "--count", str(count), "--shrink", "100") >= 0.8 * count


@pytest.mark.parametrize("target", ["cpu", "opencl", "cuda"])
def test_kept_kernels(differential, target):
    paths = [path for path in KEPT if f"#: option target {target}\n" in path.read_text()]
    if not paths:
        pytest.skip("none was found on this target")
    assert differential(target, *paths) == len(paths)
