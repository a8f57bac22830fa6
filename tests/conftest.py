"""What the tests share: the command, a private cache, and the targets.

`tilec` is the command: `tilec("run", path, "M=4")` must succeed, `status=1` asks for another exit
status, and `tilec.json(...)` adds --json and parses what it prints. `target` runs a test once for
each way of running a kernel on this machine, as a list of options.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
COMMAND = Path(os.environ.get("TILEC", ROOT / "build" / "tilec")).resolve()
# The Python package of the same build; a sanitized build has none.
PACKAGE = COMMAND.parent / "python"
if not PACKAGE.is_dir():
    PACKAGE = ROOT / "build" / "python"
sys.path.insert(0, str(PACKAGE))

TARGETS = {
    "interp": ["--target", "interp"],
    "cpu-1": ["--target", "cpu", "--threads", "1"],
    "cpu-2": ["--target", "cpu", "--threads", "2"],
    "opencl": ["--target", "opencl"],
    "cuda": ["--target", "cuda"],
}


class Command:
    def __init__(self, path):
        self.path = Path(path).resolve()

    def __call__(self, *arguments, status=0, env=None, timeout=120, **options):
        """`env` adds to the environment, and `status=None` accepts any exit status."""
        done = subprocess.run(
            [self.path, *map(str, arguments)],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
            timeout=timeout,
            check=False,
            **options,
        )
        assert status is None or done.returncode == status, (
            f"{' '.join(map(str, done.args))}\nexit status {done.returncode}\n{done.stderr}"
        )
        assert "Sanitizer" not in done.stderr, done.stderr  # whose exit status is 1 too
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    @functools.cached_property
    def targets(self):
        return {target["name"]: target for target in self.json("targets")["targets"]}

    def require(self, target):
        """Skips the test if this machine lacks a GPU target."""
        if target not in ("cpu", "interp") and not self.targets[target]["available"]:
            pytest.skip(self.targets[target]["detail"])


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEC_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", str(PACKAGE), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def tilec():
    return Command(COMMAND)


@pytest.fixture(scope="session")
def examples():
    return ROOT / "examples"


@pytest.fixture(params=TARGETS)
def target(request, tilec):
    options = TARGETS[request.param]
    tilec.require(options[1])
    return options
