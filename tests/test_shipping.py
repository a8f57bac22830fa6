"""`build`: objects called from plain C, and executables, with no compiler at run time."""

import json
import platform
import re
import shutil
import subprocess

import numpy as np
import pytest

C_FLAGS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
LIBC_SYMBOLS = {"aligned_alloc", "free", "getauxval", "memcpy", "memmove", "memset"}
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")

PRELUDE = """
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include "kernel.h"
#define CHECK(claim) if (!(claim)) return printf("line %d: %s\\n", __LINE__, #claim), 1
"""

MATMUL_PROGRAM = """
typedef struct { void (*task)(void *, int64_t); void *data; } Job;
static void *second_task(void *job) { ((Job *)job)->task(((Job *)job)->data, 1); return NULL; }
static void on_two_threads(void *calls, void (*task)(void *, int64_t), void *data, int64_t count) {
    Job job = {task, data};
    pthread_t thread;
    *(int64_t *)calls += count;
    pthread_create(&thread, NULL, second_task, &job);
    task(data, 0);
    pthread_join(thread, NULL);
}

static float a[300 * 300], b[300 * 300], c[300 * 300];

static int multiplies(int m, int n, int k, int transposed, const tilec_executor *executor) {
    const int64_t columns[2] = {1, k};
    tilec_const_f32_2d left = {a, {m, k}, NULL}, right = {b, {k, n}, transposed ? columns : NULL};
    tilec_f32_2d product = {c, {m, n}, NULL};
    c[m * n] = -1;
    if (matmul_launch(&left, &right, &product, executor) != TILEC_BUILT_OK) return 0;
    for (int i = 0; i < m * n; i++) {
        float sum = 0;
        for (int j = 0; j < k; j++)
            sum += a[i / n * k + j] * b[transposed ? i % n * k + j : j * n + i % n];
        if (c[i] != sum) return 0;
    }
    return c[m * n] == -1;
}

int main(void) {
    for (int i = 0; i < 300 * 300; i++) a[i] = i % 7 - 3, b[i] = i % 11 - 5;
    CHECK(multiplies(37, 53, 29, 0, NULL) && multiplies(1, 1, 1, 0, NULL));
    CHECK(multiplies(5, 4, 0, 0, NULL) && multiplies(0, 4, 5, 0, NULL));
    CHECK(multiplies(37, 53, 29, 1, NULL));
    int64_t calls = 0;
    tilec_executor executor = {on_two_threads, &calls, 2, NULL};
    CHECK(multiplies(290, 299, 280, 0, &executor) && calls > 0);

    const int64_t repeated[2] = {0, 1}, vast[2] = {INT64_MAX, 1};
    tilec_const_f32_2d good = {a, {2, 2}, NULL}, wide = {a, {2, 3}, NULL};
    tilec_const_f32_2d absent = {NULL, {2, 2}, NULL}, far = {a, {2, 2}, vast};
    tilec_f32_2d out = {c, {2, 2}, NULL}, folded = {c, {2, 2}, repeated};
    CHECK(matmul_launch(&wide, &good, &out, NULL) == TILEC_BUILT_WRONG_SHAPE);
    CHECK(matmul_launch(NULL, &good, &out, NULL) == TILEC_BUILT_BAD_LAYOUT);
    CHECK(matmul_launch(&absent, &good, &out, NULL) == TILEC_BUILT_BAD_LAYOUT);
    CHECK(matmul_launch(&far, &good, &out, NULL) == TILEC_BUILT_BAD_LAYOUT);
    CHECK(matmul_launch(&good, &good, &folded, NULL) == TILEC_BUILT_OVERLAPPING_OUTPUT);
    good.shape[0] = out.shape[0] = -2;
    CHECK(matmul_launch(&good, &good, &out, NULL) == TILEC_BUILT_WRONG_SHAPE);
    return 0;
}
"""


def call(*command, status=0, **options):
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, timeout=120, check=False, **options
    )
    assert done.returncode == status, f"{command}\n{done.stdout}{done.stderr}"
    return done


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def run_program(folder, program, arch="native"):
    """Links C text with the kernel.o in the folder, and runs it."""
    (folder / "main.c").write_text(PRELUDE + program)
    files = [folder / "main.c", folder / "kernel.o", "-o", folder / "main", "-lpthread"]
    if arch.startswith(("aarch64", "neoverse")) and platform.machine() != "aarch64":
        require("aarch64-linux-gnu-gcc", "qemu-aarch64")
        call("aarch64-linux-gnu-gcc", *C_FLAGS, "-O1", "-static", *files)
        return call("qemu-aarch64", folder / "main")
    call("cc", *C_FLAGS, "-O1", *files)
    return call(folder / "main")


def build_source(tilec, folder, source, *arguments):
    (folder / "kernel.tile").write_text(source, encoding="utf-8")
    tilec("build", folder / "kernel.tile", *arguments, "-o", folder / "kernel.o")


@pytest.mark.parametrize("arch", ["native", pytest.param("x86-64-v2", marks=on_x86), "aarch64"])
def test_one_object_serves_every_size_and_refuses_the_rest(tilec, examples, tmp_path, arch):
    tilec("build", examples / "matmul.tile", "--arch", arch, "-o", tmp_path / "kernel.o")
    run_program(tmp_path, MATMUL_PROGRAM, arch)


def test_an_object_needs_only_libc_and_exports_one_function(tilec, examples, tmp_path):
    tilec(
        "build", examples / "attention.tile", "Hq=4", "Hkv=2", "D=8", "Dv=8", "-o", tmp_path / "a.o"
    )
    needed = set(call("nm", "-u", "-j", tmp_path / "a.o").stdout.split())
    assert needed <= LIBC_SYMBOLS
    exported = call("nm", "-g", "--defined-only", "-j", tmp_path / "a.o").stdout.split()
    assert exported == ["attention_launch"]
    assert "Built with T=f32 Hq=4 D=8 Hkv=2 Dv=8 causal=True" in (tmp_path / "a.h").read_text()


def test_overlapping_arguments_take_the_general_variant(tilec, tmp_path):
    source = """
@kernel
def flip(X: i32[N], Y: i32[N]):
    for _ in parallel(1):
        Y[:] = X[N - 1 - arange(N)]
"""
    build_source(tilec, tmp_path, source, "N=100")
    run_program(
        tmp_path,
        """
int main(void) {
    int32_t memory[200];
    for (int shift = 0; shift <= 100; shift++) {
        for (int i = 0; i < 200; i++) memory[i] = i;
        tilec_const_i32_1d x = {memory, {100}, NULL};
        tilec_i32_1d y = {memory + shift, {100}, NULL};
        CHECK(flip_launch(&x, &y, NULL) == 0);
        for (int i = 0; i < 100; i++) CHECK(y.data[i] == 99 - i);
        x.shape[0] = y.shape[0] = 99; /* it is pinned */
        CHECK(flip_launch(&x, &y, NULL) == TILEC_BUILT_WRONG_SHAPE);
    }
    return 0;
}""",
    )


@pytest.mark.parametrize("arch", ["native", "aarch64"])
def test_an_object_copies_an_overlapped_input_and_reads_a_misaligned_one(tilec, tmp_path, arch):
    source = """
@kernel
def flip(X: i32[N], Y: i32[N]):
    for n in parallel(tiles(N, 8)):
        assert (X[n] >= 0).all()
        Y[n] = X[N - 1 - n]
"""
    build_source(tilec, tmp_path, source, "--arch", arch)
    program = """
#include <string.h>
int main(void) {
    int32_t memory[201];
    tilec_const_i32_1d x = {memory, {100}, NULL};
    tilec_i32_1d y = {memory, {100}, NULL};
    for (int shift = 0; shift <= 100; shift++) {
        for (int i = 0; i < 200; i++) memory[i] = i;
        y.data = memory + shift;
        CHECK(flip_launch(&x, &y, NULL) == 0);
        for (int i = 0; i < 100; i++) CHECK(y.data[i] == 99 - i);
    }
    memory[50] = -1;
    CHECK(flip_launch(&x, &y, NULL) == 5);
    memory[50] = 7;
    x.data = memmove((char *)memory + 1, memory, 400), y.data = memory + 101;
    CHECK(flip_launch(&x, &y, NULL) == 0 && y.data[49] == 7 && y.data[0] == 99);
    return 0;
}"""
    run_program(tmp_path, program, arch)


@on_x86
def test_an_object_ignores_the_floating_point_mode_of_its_threads(tilec, tmp_path):
    source = """
@kernel
def third(X: f32[N]):
    for n in parallel(tiles(N)):
        X[n] = X[n] / 3
"""
    build_source(tilec, tmp_path, source, "--math", "precise")
    program = """
#include <string.h>
#include <xmmintrin.h>
enum { FLUSH_AND_ROUND_UP = 0xDFC0, COUNT = 1 << 22 };
static void in_that_mode(void *calls, void (*task)(void *, int64_t), void *data, int64_t count) {
    for (int64_t w = 0; w < count; w++, ++*(int *)calls)
        _mm_setcsr(FLUSH_AND_ROUND_UP), task(data, w);
}
static union { float real; uint32_t bits; } x[COUNT];
int main(void) {
    int calls = 0;
    tilec_executor executor = {in_that_mode, &calls, 2, NULL};
    tilec_f32_1d tensor = {&x[0].real, {COUNT}, NULL};
    for (int threads = 0; threads < 2; threads++) {
        for (int i = 0; i < COUNT; i++) x[i].bits = 100;
        _mm_setcsr(FLUSH_AND_ROUND_UP);
        CHECK(third_launch(&tensor, threads ? &executor : NULL) == 0);
        CHECK((_mm_getcsr() & ~63u) == FLUSH_AND_ROUND_UP && calls == 2 * threads);
        for (int i = 0; i < COUNT; i++) CHECK(x[i].bits == 33);
    }
    return 0;
}"""
    run_program(tmp_path, program)


@on_x86
def test_an_object_returns_a_status_on_a_cpu_that_lacks_its_instructions(tilec, examples, tmp_path):
    require("qemu-x86_64")
    tilec("build", examples / "add.tile", "--arch", "x86-64-v3", "-o", tmp_path / "kernel.o")
    program = """
int main(void) {
    float a = 1, c = 0;
    tilec_const_f32_2d in = {&a, {1, 1}, NULL};
    tilec_f32_2d out = {&c, {1, 1}, NULL};
    int32_t status = add_launch(&in, &in, &out, NULL);
    printf("%s %g", status == TILEC_BUILT_WRONG_CPU ? "lacking" : status ? "failed" : "ran", c);
    return 0;
}"""
    (tmp_path / "main.c").write_text(PRELUDE + program)
    call("cc", *C_FLAGS, "main.c", "kernel.o", cwd=tmp_path)
    assert call("qemu-x86_64", "-cpu", "Nehalem", tmp_path / "a.out").stdout == "lacking 0"
    assert call("qemu-x86_64", "-cpu", "max", tmp_path / "a.out").stdout == "ran 2"


def test_only_a_header_that_build_wrote_is_replaced(tilec, examples, tmp_path):
    build = ("build", examples / "add.tile", "-o", tmp_path / "add.o")
    for mine in "/* mine */\n", "":
        (tmp_path / "add.h").write_text(mine)
        assert "which tilec did not write" in tilec(*build, status=1).stderr
        assert [path.read_text() for path in tmp_path.iterdir()] == [mine]
    (tmp_path / "add.h").unlink()
    tilec(*build)
    tilec(*build, "T=f64")
    assert "T=f64" in (tmp_path / "add.h").read_text()


BATCH = """
@kernel
def batch(X: f32[*B, N], Y: f32[*B, N], Total: f32[()], Bias: f32[N] = None, Spare: f32[K] = None):
    for b in parallel(tiles(B)):
        Y[b, :] = 2 * X[b, :] if Bias is None else X[b, :] + Bias[:]
        atomic_add(Total[()], X[b, :].sum())
"""


@pytest.mark.parametrize(
    ("given", "bias", "last"),
    [([], "", 8), (["Bias=random"], "&bias, ", 24)],
    ids=["none", "given"],
)
def test_an_object_takes_leading_axes_no_axes_and_optional_tensors(
    tilec, tmp_path, given, bias, last
):
    build_source(tilec, tmp_path, BATCH, "N=2", "--name", "chosen", *given)
    run_program(
        tmp_path,
        f"""
int main(void) {{
    float in[] = {{1, 2, 3, 4, 10, 20}}, out[4], sum = 0;
    tilec_const_f32_2d x = {{in, {{2, 2}}, NULL}};
    tilec_f32_2d y = {{out, {{2, 2}}, NULL}};
    tilec_f32_0d total = {{&sum}};
    {"tilec_const_f32_1d bias = {in + 4, {2}, NULL};" if given else ""}
    CHECK(chosen(&x, &y, &total, {bias}NULL) == 0 && out[3] == {last} && sum == 10);
    return 0;
}}""",
    )


def test_an_executable_rounds_as_the_library_does(tilec, tmp_path):
    """It holds a copy of the epilogue for each alternative, which is no reason not to fuse."""
    (tmp_path / "scaled.tile").write_text("""
@kernel
def scaled(X: f32[B, 4, 64], W: f32[64, 64], Y: f32[B, 4, 64]):
    for b, m in parallel(B, tiles(4)):
        Y[b, m, :] = X[b, m, :] @ W * W[1] + W[2]
""")
    inputs = "B=9", "X=random", "W=random"
    tilec("build", "scaled.tile", *inputs, "-o", "scaled", cwd=tmp_path)
    call("./scaled", "run", *inputs, "--out", "built", cwd=tmp_path)
    tilec("run", "scaled.tile", *inputs, "--out", "run", cwd=tmp_path)
    np.testing.assert_array_equal(*(np.load(tmp_path / way / "Y.npy") for way in ("built", "run")))


def test_an_executable_takes_them_too(tilec, tmp_path):
    (tmp_path / "batch.tile").write_text(BATCH)
    tilec("build", "batch.tile", "N=2", "Bias=random", "-o", "batch", cwd=tmp_path)
    x = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    for order in "CF":
        np.save(tmp_path / "x.npy", x.copy(order))
        call("./batch", "run", "X=x.npy", "Bias=[10,20]", "--out", ".", cwd=tmp_path)
        np.testing.assert_array_equal(np.load(tmp_path / "Y.npy"), x + np.array([10, 20]))
        assert np.load(tmp_path / "Total.npy").tolist() == 66
    done = call("./batch", "run", "X=x.npy", "Bias=[1,2]", "Spare=[1]", cwd=tmp_path, status=1)
    assert "Spare is given, but is None in this compiled kernel" in done.stderr


@pytest.mark.parametrize("name", ["free", "int", "2x", "a b", "size_t", "tilec_entry"])
def test_a_function_name_that_c_cannot_take_is_refused(tilec, examples, tmp_path, name):
    done = tilec("build", examples / "add.tile", "--name", name, "-o", tmp_path / "a.o", status=2)
    assert name in done.stderr
    assert not any(tmp_path.iterdir())


def test_scalars_extents_and_asserts(tilec, tmp_path):
    source = """
@kernel
def f(X: f32[2 * N + 1], Y: f64[cdiv(N, k) + N % k + (N >> 1) + k ** 2 + (1 << k)],
      k: i8, flag: bool, half: f16, wide: f64):
    assert k != 3
    for _ in parallel(1):
        Y[0] = where(flag, f64(half), wide) + k + N
"""
    build_source(tilec, tmp_path, source)
    run_program(
        tmp_path,
        """
int main(void) {
    float in[15] = {0};
    double out[32];
    tilec_const_f32_1d x = {in, {15}, NULL};
    tilec_f64_1d y = {out, {4 + 1 + 3 + 4 + 4}, NULL};
    CHECK(f_launch(&x, &y, 2, 7, 0x3800, 9, 7, NULL) == 0 && out[0] == 0.5 + 2 + 7);
    CHECK(f_launch(&x, &y, 2, 0, 0, 9, 6, NULL) == TILEC_BUILT_WRONG_SHAPE);
    CHECK(f_launch(&x, &y, 2, 0, 0, 9, INT64_MIN + 7, NULL) == TILEC_BUILT_WRONG_SHAPE);
    y.shape[0] = -3 - 1 + 3 + 4 + 0;
    CHECK(f_launch(&x, &y, -2, 0, 0, 9, 7, NULL) == 0 && out[0] == 9 - 2 + 7);
    y.shape[0] = 3 + 1 + 3 + 9 + 8;
    CHECK(f_launch(&x, &y, 3, 0, 0, 9, 7, NULL) == 5);
    return 0;
}""",
    )


@pytest.mark.parametrize("name", ["free", "int", "_exit", "größe"])
def test_names_are_inert_in_the_header(tilec, tmp_path, name):
    source = f"""
@kernel
def {name}(NULL: f32[EOF], register: f32[EOF], errno: f32, naïve=1):
    for double in parallel(tiles(EOF)):
        register[double] = NULL[double] * errno
"""
    build_source(tilec, tmp_path, source)
    (function,) = re.findall(r"^int32_t (\w+)\(", (tmp_path / "kernel.h").read_text(), re.M)
    run_program(
        tmp_path,
        f"""
int main(void) {{
    float in = 3, out;
    tilec_const_f32_1d x = {{&in, {{1}}, NULL}};
    tilec_f32_1d y = {{&out, {{1}}, NULL}};
    return {function}(&x, &y, 2, NULL) || out != 6;
}}""",
    )


def test_headers_go_together_and_into_cpp(tilec, examples, tmp_path):
    require("c++")
    tilec("build", examples / "add.tile", "-o", tmp_path / "add.o")
    tilec("build", examples / "sobel.tile", "-o", tmp_path / "sobel.o")
    (tmp_path / "main.cpp").write_text(
        '#include "add.h"\n#include <tilec.h>\n#include "sobel.h"\n'
        "int main() { return add_launch(0, 0, 0, 0) != sobel_launch(0, 0, 0); }\n"
    )
    flags = [*C_FLAGS[1:], "-I", examples.parent / "include"]
    call("c++", *flags, "main.cpp", "add.o", "sobel.o", cwd=tmp_path)
    call(tmp_path / "a.out")


@pytest.fixture(scope="module")
def softmax(tilec, examples, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    name = "@$(touch x); -o 'é"  # inert in the linker's command
    tilec("build", examples / "softmax.tile", "N=5", "-o", name, cwd=folder)
    assert [path.name for path in folder.iterdir()] == [name]
    return folder / name


def test_an_executable_runs_and_benches_without_the_compiler(softmax, tmp_path):
    assert not re.search("LLVM|tilec", call("readelf", "-d", softmax).stdout)
    x = np.random.default_rng(0).normal(size=(7, 5)).astype(np.float32)
    np.save(tmp_path / "x.npy", np.asfortranarray(x))
    call(softmax, "run", f"X={tmp_path}/x.npy", "--out", tmp_path / "out", "--threads", "2")
    expected = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    np.testing.assert_allclose(np.load(tmp_path / "out" / "Y.npy"), expected, rtol=1e-5)
    assert json.loads(call(softmax, "bench", "M=3", "--json").stdout)["median_us"] > 0


def test_an_executable_refuses_what_it_was_not_built_for(softmax):
    stderr = call(softmax, "run", "X=[[1,2]]", status=1).stderr
    assert "X has length 2 on axis 1, but N is 5 in this compiled kernel" in stderr
    assert "T is given as f64, but is f32" in call(softmax, "run", "M=1", "T=f64", status=1).stderr
    call(softmax, "run", "M=1", "--verify", status=2)


@on_x86
def test_an_executable_says_what_the_cpu_lacks(tilec, examples, tmp_path):
    require("qemu-x86_64")
    for arch in "x86-64-v2", "x86-64-v3":
        tilec("build", examples / "add.tile", "--arch", arch, "-o", tmp_path / arch)
    if "libasan" in call("readelf", "-d", tmp_path / arch).stdout:
        pytest.skip("qemu cannot run a sanitized program")
    old_cpu = ["qemu-x86_64", "-cpu", "Nehalem"]
    arguments = ["run", "A=[[1,2]]", "B=[[3,4]]", "--json"]
    done = call(*old_cpu, tmp_path / "x86-64-v2", *arguments)
    assert json.loads(done.stdout)["outputs"]["C"]["data"] == [4, 6]
    done = call(*old_cpu, tmp_path / "x86-64-v3", *arguments, status=1)
    assert "this CPU lacks avx, which add needs: it was built for x86-64-v3" in done.stderr


def test_a_failed_build_leaves_nothing_and_harms_nothing(tilec, examples, tmp_path):
    source = shutil.copy(examples / "add.tile", tmp_path)
    (tmp_path / "old").write_text("kept")
    (tmp_path / "out.h").mkdir()
    before = sorted(tmp_path.iterdir())
    assert "kernel's own file" in tilec("build", source, "-o", source, status=2).stderr
    assert "not a plain file" in tilec("build", source, "-o", tmp_path / "out.o", status=1).stderr
    assert "No such file" in tilec("build", source, "-o", tmp_path / "no" / "a.o", status=1).stderr
    tilec("build", examples / "softmax.tile", "-o", tmp_path / "old", status=1)
    assert sorted(tmp_path.iterdir()) == before
    assert (tmp_path / "old").read_text() == "kept"


def first_program(page):
    return re.search(r"```c\n(.*?)```", page.read_text(), re.S)[1]


def test_the_manuals_object_example(tilec, examples, tmp_path):
    (tmp_path / "main.c").write_text(first_program(examples.parent / "docs" / "shipping.md"))
    tilec("build", examples / "matmul.tile", "-o", tmp_path / "matmul.o")
    call("cc", *C_FLAGS, "main.c", "matmul.o", cwd=tmp_path)
    call(tmp_path / "a.out")


def test_the_library_exports_its_header_and_runs_the_manuals_example(tilec, examples, tmp_path):
    root, library = examples.parent, tilec.path.parent / "libtilec.so"
    declared = re.findall(r"\b(tilec_\w+)\(", (root / "include" / "tilec.h").read_text())
    assert set(call("nm", "-D", "--defined-only", "-j", library).stdout.split()) == set(declared)
    if "san" in " ".join(re.findall(r"lib\w+", call("readelf", "-d", tilec.path).stdout)):
        pytest.skip("a plain program cannot load a sanitized library")
    (tmp_path / "main.c").write_text(first_program(root / "docs" / "c.md"))
    flags = ["-I", root / "include", f"-Wl,-rpath,{library.parent}"]
    call("cc", *C_FLAGS, *flags, "main.c", library, cwd=tmp_path)
    assert call(tmp_path / "a.out").stdout == "10 20 30\n"
