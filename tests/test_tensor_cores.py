"""What can be known of tensor cores without a GPU: plans, and what NVRTC and ptxas make of them."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
CUDA_BIN = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
PTXAS = shutil.which("ptxas") or shutil.which("ptxas", path=CUDA_BIN)
needs_ptxas = pytest.mark.skipif(not PTXAS, reason="no ptxas")

MATMUL = "matmul.tile M=4096 K=4096 N=4096"
ATTENTION = "attention.tile B=4 Hq=16 Hkv=16 Lq=4096 Lk=4096 D=128 Dv=128"
CONVOLUTION = "conv.tile:conv2d B=16 H=58 W=58 C=128 R=3 S=3 F=256 P=56 Q=56"


def command(tilec, verb, call, arch, *options):
    name, *arguments = call.split()
    return tilec(verb, EXAMPLES / name, *arguments, "--target", "cuda", "--arch", arch, *options)


INSTRUCTIONS = {
    "wgmma": r"wgmma\.mma_async",
    "left-in-registers": r"wgmma\.mma_async[^;]*\}, \{",
    "mma.sync": r"mma\.sync",
    "cp.async": r"cp\.async\.cg",
    "bulk-load": r"cp\.async\.bulk\.tensor\.\dd\.shared",
    "bulk-store": r"cp\.async\.bulk\.tensor\.\dd\.global",
    "evict-first": r"L2::evict_first",
    "ping-pong": r"bar\.arrive",
}
DECODING = "attention.tile:attention_split B=16 Hq=32 Hkv=8 Lk=8192 D=128 Dv=128"
PLANS = [
    (f"{MATMUL} T=bf16 --warps 8", "sm_90a", "wgmma bulk-load bulk-store"),
    (f"{MATMUL} T=f16", "sm_80", "mma.sync cp.async"),
    (f"{MATMUL} T=bf16", "sm_75", ""),
    ("matmul.tile M=4096 K=4096 N=512 T=f32", "sm_90a", "bulk-load"),
    (f"{MATMUL} T=bf16 --math precise", "sm_80", "cp.async"),
    ("matmul.tile M=16 K=4096 N=4096 T=bf16", "sm_90a", "wgmma bulk-load bulk-store evict-first"),
    ("quantised.tile:int8_matmul M=512 K=512 N=512", "sm_90a", "mma.sync bulk-load bulk-store"),
    (f"{ATTENTION} T=bf16", "sm_90a", "wgmma left-in-registers bulk-load bulk-store ping-pong"),
    (f"{ATTENTION} T=bf16", "sm_80", "mma.sync cp.async"),
    (f"{DECODING} T=bf16", "sm_90a", "mma.sync cp.async"),
    (f"{CONVOLUTION} T=bf16", "sm_90a", "wgmma bulk-load bulk-store"),
    (f"{CONVOLUTION} T=bf16", "sm_80", "mma.sync cp.async"),
]


def first_kernel(tilec, call, arch):
    source = command(tilec, "emit", call, arch, "--stage", "source").stdout
    return source.split("__global__")[1]


@pytest.mark.parametrize(("call", "arch", "expected"), PLANS)
def test_kernels_have_just_the_instructions_that_suit_them(tilec, call, arch, expected):
    source = first_kernel(tilec, call, arch)
    found = {name for name, pattern in INSTRUCTIONS.items() if re.search(pattern, source)}
    assert found == set(expected.split())


def test_only_an_aligned_factor_comes_by_bulk_copies(tilec):
    """A is loaded too few times to be worth copying first."""
    for depth, factors in (4096, ["A", "B"]), (4095, ["B"]):
        plan = command(tilec, "explain", f"matmul.tile M=8192 K={depth} N=128 T=bf16", "sm_90a")
        assert sorted(re.findall(r"factor (\w+) comes by bulk", plan.stdout)) == factors


def test_options_set_the_threads_the_stages_and_the_tiles(tilec):
    call = f"{MATMUL} T=bf16 --warps 4 --stages 2 --tile m=64,n=128,k=32"
    assert "__launch_bounds__(128," in first_kernel(tilec, call, "sm_80")
    (loop,) = json.loads(command(tilec, "explain", call, "sm_80", "--json").stdout)["loops"]
    held = {snapshot["name"]: snapshot["bytes"] for snapshot in loop["snapshots"]}
    assert (held["A"], held["B"]) == (2 * 64 * 32 * 2, 2 * 32 * 128 * 2)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_f32_never_uses_tensor_cores(tilec, arch):
    source = command(tilec, "emit", MATMUL, arch, "--stage", "source").stdout
    assert "fma(" in source
    assert not re.search(r"mma\.sync|wgmma|tf32", source)


def assemble(tilec, call, arch, folder):
    """Returns the PTX, and what ptxas says of it."""
    ptx = command(tilec, "emit", call, arch, "--stage", "asm").stdout
    (folder / "kernel.ptx").write_text(ptx)
    ptxas = [PTXAS, "--verbose", f"--gpu-name={arch}", "kernel.ptx"]
    done = subprocess.run(ptxas, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return ptx, done.stderr


@pytest.mark.nvrtc
@needs_ptxas
@pytest.mark.slow
@pytest.mark.parametrize(("arch", "instruction"), [("sm_80", "mma.sync"), ("sm_90a", "wgmma")])
@pytest.mark.parametrize("call", [MATMUL, ATTENTION])
def test_nothing_spills(tilec, tmp_path, call, arch, instruction):
    ptx, report = assemble(tilec, f"{call} T=bf16", arch, tmp_path)
    assert instruction in ptx
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}, report
    assert "Performance Loss" not in report


def every_example():
    """Each dimension that a tile's length may depend on is pinned, to a size that suits all."""
    sizes = {"D": 64, "Dv": 64, "Hq": 8, "Hkv": 2}
    for path in sorted(EXAMPLES.glob("*.tile")):
        for name, parameters in re.findall(r"@kernel\ndef (\w+)\((.*?)\):", path.read_text(), re.S):
            words = set(re.findall(r"\w+", parameters))
            given = [f"{word}={size}" for word, size in sizes.items() if word in words]
            given += ["T=bf16"] * ("T" in words)
            given += ["N=1000"] * (path.stem in ("softmax", "norms"))
            given += ["M=64", "K=128"] * (path.stem == "fp8") + ["N=64"] * (
                "f8e4m3[N" in parameters
            )
            yield pytest.param(" ".join([f"{path.name}:{name}", *given]), id=f"{path.stem}-{name}")


@pytest.mark.nvrtc
@needs_ptxas
@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("call", list(every_example()))
def test_every_example_compiles(tilec, tmp_path, call, arch):
    assert "Compiling entry function" in assemble(tilec, call, arch, tmp_path)[1]
