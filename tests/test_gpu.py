"""The GPU mappings, the printed source and the runtimes.

Plans and source need no GPU. Results are checked on OpenCL, which PoCL gives any machine, and on
CUDA where there is a card. test_cases.py and test_examples.py run their kernels on both as well.
"""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilec as package

KERNELS = Path(__file__).parent / "mappings.tile"
INDEPENDENT = "its elements are independent"
OVERWRITTEN = "a store may overwrite a load at another element"
NOT_ONE_TO_ONE = "an output index is not proved one-to-one"

# The kernel, its arguments, its mapping, and the start of the reason.
MAPPINGS = [
    ("add", "M=17 N=257", "element-grid", INDEPENDENT),
    ("add", "M=5 N=136 T=bf16 C=A", "element-grid", INDEPENDENT),
    ("add", "M=3 N=70 --math precise", "element-grid", INDEPENDENT),
    ("add", "M=1 N=127 --full-tile off", "element-grid", INDEPENDENT),
    ("add", "M=17 N=257 --element-grid reference", "thread", "element-grid is reference"),
    ("broadcasts", "M=7 N=48", "element-grid", INDEPENDENT),
    ("transpose", "M=44 N=67", "element-grid", INDEPENDENT),
    ("transpose", "M=45 N=67", "group", "it transposes rows that are not aligned"),
    ("stencil", "M=9 N=300", "element-grid", INDEPENDENT),
    ("exchange", "N=1003", "element-grid", INDEPENDENT),
    ("recurrence", "M=6 N=301", "element-grid", INDEPENDENT),
    ("regroup", "M=45", "element-grid", INDEPENDENT),
    ("quartile_gap", "M=45", "element-grid", INDEPENDENT),
    ("reverse_rows", "M=5 N=300", "element-grid", INDEPENDENT),
    ("reverse_rows", "M=5 N=300 Y=X", "group", OVERWRITTEN),
    ("bound_to_thread", "N=301", "thread", "it has an explicit bind"),
    ("bound_to_group", "N=301", "group", "it has an explicit bind"),
    ("scatter", "N=302", "group", NOT_ONE_TO_ONE),
    ("shifting_window", "M=70", "group", NOT_ONE_TO_ONE),
    ("two_shapes", "M=9 N=33", "group", "it stores over different axes"),
    ("rolling", "M=70", "group", "a tile that a loop or a branch changes"),
    ("tallies", "N=90001 B=5000", "group", "it has an atomic"),
    ("collatz", "N=301", "thread", "its programs hold only scalars"),
    ("large_snapshot", "M=70 N=3001", "thread", "it has an explicit bind"),
]
each_mapping = pytest.mark.parametrize(
    ("name", "arguments", "mapping", "reason"),
    MAPPINGS,
    ids=[f"{name} {arguments}" for name, arguments, _, _ in MAPPINGS],
)


@pytest.fixture(params=["opencl", "cuda"])
def gpu(request, tilec):
    tilec.require(request.param)
    return request.param


def write_kernel(folder, text):
    path = folder / "kernel.tile"
    path.write_text(text, encoding="utf-8")
    return path


@each_mapping
def test_explain_gives_the_mapping_and_why(tilec, name, arguments, mapping, reason):
    arch = ["--target", "cuda", "--arch", "sm_80"]
    (loop,) = tilec.json("explain", f"{KERNELS}:{name}", *arguments.split(), *arch)["loops"]
    assert (loop["mapping"], loop["reason"][: len(reason)]) == (mapping, reason)


@pytest.mark.slow
@each_mapping
def test_each_mapping_agrees_with_the_oracle(tilec, gpu, name, arguments, mapping, reason):
    tilec("run", f"{KERNELS}:{name}", *arguments.split(), "--target", gpu, "--verify")


@pytest.mark.parametrize(
    ("example", "sizes"),
    [
        ("sobel", ""),
        ("dropout", ""),
        ("jacobi", ""),
        ("median:network", ""),
        ("median:sorting", ""),
        ("conv:max_pool", ""),
        ("rope:half_split", ""),
        ("rope:interleaved", "D=64"),
    ],
)
def test_elementwise_examples_run_on_the_grid(tilec, examples, example, sizes):
    file, _, name = example.partition(":")
    path = f"{examples / file}.tile" + (f":{name}" if name else "")
    loops = tilec.json("explain", path, *sizes.split(), "--target", "metal")["loops"]
    assert {loop["mapping"] for loop in loops} == {"element-grid"}


@pytest.mark.parametrize(
    ("arguments", "gathered"),
    [
        ([], ["Count", "Sum", "Least"]),
        (["--math", "precise"], ["Count", "Least"]),
        (["N=9", "B=9", "Sum=[0,0,0,0,0,0,0,0,0]", "Least=Sum"], ["Count"]),
    ],
)
def test_atomics_gather_in_shared_memory_where_no_program_can_tell(tilec, arguments, gathered):
    (loop,) = tilec.json("explain", f"{KERNELS}:tallies", "--target", "cuda", *arguments)["loops"]
    assert [each["name"] for each in loop["snapshots"] if "atomics" in each["reason"]] == gathered


@pytest.mark.slow
def test_the_grid_takes_any_strides(gpu):
    add = package.load(KERNELS).add.options(target=gpu)
    a, b, c = np.random.default_rng(0).standard_normal((3, 140, 280), np.float32)
    before = c.copy()
    left, right = a[::-2, 1:141], np.broadcast_to(b[:70, 3:4], (70, 140))
    add(left, right, c[:, 5:215:3].T)
    before[:, 5:215:3] = (left + right).T
    np.testing.assert_array_equal(c, before)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", ["M=0 N=5", "M=5 N=0", "M=1 N=1"])
def test_the_grid_takes_empty_and_single_shapes(tilec, gpu, sizes):
    tilec("run", f"{KERNELS}:add", *sizes.split(), "--target", gpu, "--verify")


def test_too_little_memory_names_the_size_and_leaves_the_device_usable(gpu):
    kernel = package.load(KERNELS).large_scratch.options(target=gpu)
    with pytest.raises(package.Error, match=r"out of .* memory: 43980465111\d\d bytes"):
        kernel(n=2**40)
    assert kernel(n=1000).tolist() == [5]


FAILING_LAUNCHES = """
import os, sys, tilec
kernel = tilec.load(sys.argv[1]).large_scratch.options(target="cuda")
for os.environ["FAILING"] in ("launch", "allocate", "nothing"):
    try:
        kernel(n=16)
    except tilec.Error as error:
        print(error, file=sys.stderr)
"""


@pytest.mark.nvrtc
def test_a_failed_launch_names_its_cause_and_releases_its_memory(tmp_path):
    source, headers = KERNELS.parent / "cuda" / "driver.c", KERNELS.parent.parent / "src"
    wanted = re.findall(r"F\(\w+, +(cu\w+)", (headers / "runtime" / "cuda_api.h").read_text())
    rest = [
        f"-Wl,--defsym={name}=succeed" for name in wanted if f"{name}(" not in source.read_text()
    ]
    library = tmp_path / "libcuda.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-I", headers, source, *rest, "-o", library], check=True
    )
    search = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    done = subprocess.run(
        [sys.executable, "-c", FAILING_LAUNCHES, KERNELS],
        env={**os.environ, "LD_LIBRARY_PATH": search},
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stderr.splitlines() == [
        "driver: allocate",
        "driver: release",
        "CUDA could not launch a kernel: too many resources requested (unknown, 701)",
        "out of GPU memory: 64 bytes are needed, and 0 are free",
        *(f"driver: {call}" for call in ("allocate", "launch", "launch", "release")),
    ]


def test_a_missing_driver_is_named(tilec, examples, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "OCL_ICD_VENDORS": tmp_path, "OCL_ICD_FILENAMES": ""}
    for kind, cause in [("cuda", "CUDA"), ("opencl", "OpenCL")]:
        call = (examples / "add.tile", "M=2", "N=2", "--target", kind)
        assert cause in tilec("run", *call, env=hidden, status=1).stderr
        assert "k0_add(" in tilec("emit", *call, "--stage", "source", env=hidden).stdout


@pytest.mark.parametrize(
    ("body", "options", "line", "lack"),
    [
        ("Y[n] = f64(Y[n]) * 1.1", [], 4, "no f64"),
        ("atomic_add(Y[n], 1)", [], 4, "no atomics on i64"),
        ("Y[n] += 1", ["--math", "precise"], 3, "cannot promise precise math"),
    ],
)
def test_a_target_refuses_what_it_lacks(tilec, tmp_path, body, options, line, lack):
    head = "@kernel\ndef lacking(Y: i64[N]):\n    for n in parallel(tiles(N)):\n"
    path = write_kernel(tmp_path, f"{head}        {body}\n")
    error = tilec("explain", path, "--target", "metal", *options, status=1).stderr
    assert f"{path}:{line}:" in error
    assert lack in error
    tilec("explain", path, "--target", "cuda", *options)


def test_unknown_architectures_and_oversized_groups_are_refused(tilec):
    call = ("explain", f"{KERNELS}:add", "--target", "cuda")
    assert "sm_90a" in tilec(*call, "--arch", "sm_11", status=2).stderr
    assert "32" in tilec(*call, "--warps", "64", status=None).stderr


HOSTILE_NAMES = """
@kernel
def main(float: f32[int], threadIdx: f32[int], __global__: f32 = 2.0):
    for shared in parallel(tiles(int)):
        M_PI = float[shared] * __global__
        for barrier in range(int % 3):
            M_PI += barrier
        threadIdx[shared] = M_PI
"""


@pytest.mark.slow
def test_names_stay_inert(tilec, gpu, tmp_path):
    tilec("run", write_kernel(tmp_path, HOSTILE_NAMES), "int=11", "--target", gpu, "--verify")


def ptx(tilec, path, *arguments):
    options = ("--target", "cuda", "--arch", "sm_80", "--stage", "asm")
    return tilec("emit", path, *arguments, *options).stdout


@pytest.mark.nvrtc
def test_names_stay_inert_in_cuda(tilec, tmp_path):
    assert ".entry" in ptx(tilec, write_kernel(tmp_path, HOSTILE_NAMES))


@pytest.mark.nvrtc
@pytest.mark.parametrize("element", ["f32", "bf16", "i64"])
def test_only_aligned_rows_move_as_16_bytes(tilec, element):
    wide = re.compile(r"(ld|st)\.global\S*\.v(?:4\.[buf]32|2\.[buf]64)")
    assert wide.findall(ptx(tilec, f"{KERNELS}:add", "M=64", "N=512", f"T={element}")) == [
        "ld",
        "ld",
        "st",
    ]
    odd = ptx(tilec, f"{KERNELS}:add", "M=64", "N=513", f"T={element}").split(".entry")[1:]
    by_rows, as_one = sorted(wide.findall(kernel) for kernel in odd)
    assert (by_rows, as_one) == ([], ["ld", "ld", "st"])


@pytest.mark.nvrtc
def test_only_default_math_fuses(tilec):
    assert "fma.rn.f32" in ptx(tilec, f"{KERNELS}:stencil")
    precise = ptx(tilec, f"{KERNELS}:stencil", "--math", "precise")
    assert "mul.rn.f32" in precise  # without .rn, the assembler would be free to fuse
    assert not re.search(r"fma\.|(mul|add)\.f32", precise)


# Runs jacobi.tile's heat on device memory, or without a GPU prints the status of trying.
CUDA_HOST = r"""
#include "heat.h"
#include <dlfcn.h>
#include <stdio.h>

#define CALL(name, types, ...) ((int (*) types)dlsym(driver, name))(__VA_ARGS__)

int main(void) {
    float plate[9] = {0, 0, 0, 0, 8, 0, 0, 0, 0}, *device = plate;
    tilec_const_f32_2d in = {device, {0, 3}, NULL};
    tilec_f32_2d out = {device, {0, 3}, NULL};
    int status = heat_launch(&in, &out, 2, 0.125f, NULL); /* an empty launch makes the context */
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (status == TILEC_BUILT_OK) {
        CALL("cuMemAlloc_v2", (float **, size_t), &device, 2 * sizeof plate);
        CALL("cuMemcpyHtoD_v2", (void *, void *, size_t), device, plate, sizeof plate);
        in = (tilec_const_f32_2d){device, {3, 3}, NULL};
        out = (tilec_f32_2d){device + 9, {3, 3}, NULL};
        status = heat_launch(&in, &out, 2, 0.125f, NULL);
        CALL("cuMemcpyDtoH_v2", (void *, void *, size_t), plate, device + 9, sizeof plate);
    }
    printf("%d %g\n", status, plate[4]);
}
"""


@pytest.mark.nvrtc
def test_a_built_object_needs_only_libc_and_the_driver(tilec, examples, tmp_path):
    def output(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout.split()

    tilec("build", examples / "jacobi.tile", "--target", "cuda", "-o", tmp_path / "heat.o")
    needed = {name.decode() for name in output("nm", "--undefined-only", "-j", "heat.o")}
    assert {"dlopen", "dlsym"} <= needed
    assert all(
        hasattr(ctypes.CDLL("libc.so.6"), name) for name in needed - {"_GLOBAL_OFFSET_TABLE_"}
    )
    (tmp_path / "main.c").write_text(CUDA_HOST)
    output("cc", "-std=c99", "main.c", "heat.o", "-o", "main")
    has_card = tilec.targets["cuda"]["available"]
    assert output("./main") == ([b"0", b"2"] if has_card else [b"-2", b"8"])
