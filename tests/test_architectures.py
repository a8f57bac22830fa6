"""Every example as an object for each `--arch`, called from C and held to its NumPy reference."""

import platform
import re
from pathlib import Path

import numpy as np
import pytest

import references as ref
from test_examples import EXAMPLES, check
from test_shipping import LIBC_SYMBOLS, call, run_program

FLAGS = {
    "x86-64-v2": "sse4_2",
    "x86-64-v3": "avx2",
    "x86-64-v4": "avx512vl",
    "sapphirerapids": "amx_bf16",
}

HELPERS = """
static void *read_all(const char *path, size_t bytes) {
    void *data = malloc(bytes);
    FILE *file = fopen(path, "rb");
    if (!file || fread(data, 1, bytes, file) != bytes || fclose(file)) abort();
    return data;
}
static void write_all(const char *path, const void *data, size_t bytes) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, bytes, file) != bytes || fclose(file)) abort();
}
"""


def require_arch(arch):
    if arch in FLAGS and FLAGS[arch] not in Path("/proc/cpuinfo").read_text():
        pytest.skip(f"this CPU cannot run {arch}")


def write_caller(header, job, folder):
    """A C program that passes the job's arguments, and the outputs that it writes, as arrays."""
    before, passed, after, outputs = [], [], [], {}
    function, prototype = re.search(r"^int32_t (\w+)\((.*)", header, re.M | re.S).groups()
    for c_type, name, default in re.findall(r"\n +(.+), +/\* (\w+)(?:.* = (\S+))?", prototype):
        if not (tensor := re.match(r"const (tilec_(?:const_)?(\w+)_\dd)", c_type)):
            value = job.arguments.get(name, default)
            passed.append(f"{value}u" if c_type.startswith("u") else str(value))
            continue
        if name in job.expected:
            zeros = np.zeros(np.shape(job.expected[name]), ref.TYPES[tensor[2]])
            outputs[name] = job.start.get(name, zeros)
        array = outputs[name] if name in outputs else job.arguments[name]
        array.tofile(folder / name)
        file, shape = f'"{folder / name}"', ", ".join(map(str, array.shape))
        axes = f", {{{shape}}}, 0" if array.ndim else ""
        before.append(f"{tensor[1]} {name} = {{read_all({file}, {array.nbytes}){axes}}};")
        passed.append(f"&{name}")
        if name in outputs:
            after.append(f"write_all({file}, {name}.data, {array.nbytes});")
    body = [*before, f"CHECK({function}({', '.join(passed)}, NULL) == 0);", *after]
    return HELPERS + "int main(void) {\n" + "\n".join(body) + "\nreturn 0;\n}\n", outputs


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["aarch64", "x86-64-v2", "x86-64-v3"])
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_a_built_example_matches_its_reference(tilec, examples, tmp_path, example, arch):
    require_arch(arch)
    job = example.job("ragged", example.types[0])
    arguments = []
    for name, value in job.arguments.items():
        if np.ndim(value):
            np.save(tmp_path / f"{name}.npy", value)
        arguments.append(f"{name}={tmp_path / name}.npy" if np.ndim(value) else f"{name}={value}")
    kernel = examples / example.name.replace(":", ".tile:")
    tilec("build", kernel, *arguments, "--arch", arch, "-o", tmp_path / "kernel.o")
    assert set(call("nm", "-u", "-j", tmp_path / "kernel.o").stdout.split()) <= LIBC_SYMBOLS

    program, outputs = write_caller((tmp_path / "kernel.h").read_text(), job, tmp_path)
    run_program(tmp_path, program, arch)
    for name, array in outputs.items():
        outputs[name] = np.fromfile(tmp_path / name, array.dtype).reshape(array.shape)
    check(outputs, job)


@pytest.mark.parametrize("arch", FLAGS)
def test_run_takes_an_arch_that_this_cpu_has(tilec, examples, arch):
    require_arch(arch)
    sizes = ["M=19", "N=37", "K=71", "T=f16"]
    tilec("run", examples / "linear.tile", *sizes, "--arch", arch, "--verify")


def test_run_refuses_another_instruction_set(tilec, examples):
    arch = "x86-64-v2" if platform.machine() == "aarch64" else "aarch64"
    done = tilec("run", examples / "add.tile", "M=1", "N=1", "--arch", arch, status=1)
    assert f"this CPU cannot run code for {arch}" in done.stderr
