"""What the tests share: the command, a private cache, and the targets.

`tilec` is the command: `tilec("run", path, "M=4")` must succeed, `status=1` asks for another exit
status, and `tilec.json(...)` adds --json and parses what it prints. `target` runs a test once for
each way of running a kernel on this machine, as a list of options. A test marked `nvrtc` compiles
for CUDA, and needs no GPU.
"""

import ctypes.util
import functools
import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
COMMAND = Path(os.environ.get("TILEC", ROOT / "build" / "tilec")).resolve()
# The Python package of the same build or wheel; a sanitized build has none.
IN_A_WHEEL = (COMMAND.parent.parent / "__init__.py").exists()
PACKAGE = COMMAND.parents[2] if IN_A_WHEEL else COMMAND.parent / "python"
if not PACKAGE.is_dir():
    PACKAGE = ROOT / "build" / "python"
sys.path.insert(0, str(PACKAGE))

collect_ignore = ["wheel"]  # unless it is named: it needs `make wheel`

TARGETS = {
    "interp": ["--target", "interp"],
    "cpu-1": ["--target", "cpu", "--threads", "1"],
    "cpu-2": ["--target", "cpu", "--threads", "2"],
    "opencl": ["--target", "opencl"],
    "cuda": ["--target", "cuda"],
}

# Reasons for a skip that no installation can remove.
NEEDS_A_GPU = re.compile(r"^(?!.*no opencl).*(cuda|cupy|gpu)", re.IGNORECASE)
NEEDS_ANOTHER_MACHINE_OR_BUILD = re.compile(r"this CPU|x86|sanitized|NumPy 2")


def find_nvrtc():
    """The system's, or else the one that `scripts/setup cuda` installs, with ptxas beside it."""
    toolkit = Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13"
    if ctypes.util.find_library("nvrtc"):
        os.environ["PATH"] += f"{os.pathsep}{toolkit / 'bin'}"
        return True
    library = toolkit / "lib" / "libnvrtc.so.13"
    if library.exists():
        ctypes.CDLL(str(library))
        os.environ["PATH"] = f"{toolkit / 'bin'}{os.pathsep}{os.environ['PATH']}"
        folders = [os.environ.get("LD_LIBRARY_PATH"), str(library.parent)]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    return library.exists()


HAS_NVRTC = find_nvrtc()


def pytest_addoption(parser):
    parser.addoption(
        "--fail-on-skip", action="store_true", help="unless this machine cannot run it"
    )
    parser.addoption("--gpu", action="store_true", help="fail without a CUDA device")


def pytest_configure(config):
    config.addinivalue_line("markers", "nvrtc: compiles for CUDA, and needs no GPU")
    if config.getoption("gpu") and not (cuda := Command(COMMAND).targets["cuda"])["available"]:
        raise pytest.UsageError(f"the GPU tests need a CUDA device: {cuda['detail']}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("nvrtc") and not HAS_NVRTC:
        pytest.skip("no NVRTC")


def fail_if_needlessly_skipped(config, report):
    if not report.skipped or hasattr(report, "wasxfail") or not config.getoption("fail_on_skip"):
        return
    reason = report.longrepr[2]
    if NEEDS_ANOTHER_MACHINE_OR_BUILD.search(reason):
        return
    if (config.getoption("gpu") and "cupy" not in reason) or not NEEDS_A_GPU.search(reason):
        report.outcome, report.longrepr = "failed", f"this machine could run it. {reason}"


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    fail_if_needlessly_skipped(item.config, (yield).get_result())


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report(collector):
    fail_if_needlessly_skipped(collector.config, (yield).get_result())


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
            pytest.skip(f"no {target}: {self.targets[target]['detail']}")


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


@pytest.fixture(params=["cpu", "cuda"])
def device(request, tilec):
    """PyTorch's name for it."""
    tilec.require(request.param)
    return request.param


@pytest.fixture(params=TARGETS)
def target(request, tilec):
    options = TARGETS[request.param]
    tilec.require(options[1])
    return options
