"""The numeric core and strict mode, through the command."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SUMS = ROOT / "tests" / "kernels" / "sums_of_products.tile"
SIGNATURES = dict(re.findall(r"^def (\w+)\((.*)\):", SUMS.read_text(), re.M))
# A section of the manual: its cause, its prose, and its kernel with the fix as a diff.
CAUSES = re.findall(
    r'^### "([^\n]*)"\n([^#`]*(?:`[^`]+`[^#`]*)*)```diff\n(.*?)```',
    (ROOT / "docs" / "strict.md").read_text(),
    re.M | re.S,
)
CONTRACTING = {
    "attention.tile:attention": "Hq=4 Hkv=2 D=8 Dv=8",
    "attention.tile:attention_window": "Hq=4 Hkv=2 D=8 Dv=8",
    "attention.tile:attention_packed": "Hq=4 Hkv=2 D=8 Dv=8",
    "attention.tile:attention_paged": "Hq=4 Hkv=2 D=8 Dv=8",
    "attention.tile:attention_blocks": "D=8 Dv=8",
    "attention.tile:attention_split": "Hq=4 Hkv=2 D=8 Dv=8",
    "attention_backward.tile:backward": "D=8 Dv=8",
    "conv.tile:conv2d": "",
    "fp8.tile:block_scaled": "",
    "gated.tile": "",
    "linear.tile": "",
    "matmul.tile": "",
    "matmul_core.tile": "",
    "paged_attention.tile": "Hq=4 Hkv=2 D=8",
    "quantised.tile:int4_matmul": "",
    "quantised.tile:int8_matmul": "",
    "tf32.tile:matmul_tf32": "",
}


def sizes(text):
    known = {"L": 3, "M": 19, "N": 37, "K": 67}
    return [f"{name}={size}" for name, size in known.items() if re.search(rf"\b{name}\b", text)]


def prepared(tilec, *arguments):
    """The text of the fastest form."""
    return tilec("emit", *arguments, "--stage", "prepared").stdout.split("otherwise:")[0]


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_spelling_reaches_the_core(tilec, name):
    types = ["T=f32", "T=f64", "T=i8", "T=i32", "T=u64"] if "T[" in SIGNATURES[name] else ["M=1"]
    for element in types:
        text = prepared(tilec, f"{SUMS}:{name}", element, "K=67", "--strict")
        assert " = mma " in text, element
        assert " reduce add " not in text


def check_spelling(tilec, name, *options):
    kernel = [f"{SUMS}:{name}", *sizes(SIGNATURES[name])]
    tilec("run", *kernel, *options, "--verify", "--strict")


@pytest.mark.parametrize("name", ["ikj", "kij", "broadcast_product", "lower_triangle"])
def test_a_spelling_is_right(tilec, name):
    check_spelling(tilec, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", SIGNATURES)
def test_every_spelling_is_right(tilec, name):
    check_spelling(tilec, name)
    check_spelling(tilec, name, "--math", "precise")
    if "T[" in SIGNATURES[name]:
        check_spelling(tilec, name, "T=i32")


def test_scalar_loops_are_planned_as_the_tiled_product_is(tilec, examples):
    def plan(kernel):
        (loop,) = tilec.json("explain", kernel, "M=1024", "N=1024", "K=1024")["loops"]
        (mma,) = loop["mmas"]
        return list(loop["tiles"].values()), loop["workspace_bytes"], mma["group"], mma["k_loop"]

    assert plan(f"{SUMS}:ijk") == plan(f"{SUMS}:jik_operands_swapped")
    assert plan(f"{SUMS}:ijk") == plan(examples / "matmul.tile")


def test_a_sum_in_memory_sees_its_own_stores_when_run_in_place(tilec):
    a = [[1, 2], [3, 4]]
    b = [[5, 6], [7, 8]]
    arguments = f"{SUMS}:kji_in_one_program", "T=i32", f"A={a}", f"B={b}", "C=A"
    for k in range(2):
        for j in range(2):
            for i in range(2):
                a[i][j] += a[i][k] * b[k][j]
    assert tilec.json("run", *arguments)["outputs"]["C"]["data"] == [*a[0], *a[1]]


def test_integer_products_wrap_exactly_at_64_bits(tilec):
    a = [[2**63 - 1, -(2**63), 0x123456789ABCDEF], [-1, 2**32, 2**32 - 1]]
    b = [[(-3) ** (39 - j) + k for j in range(20)] for k in range(3)]
    exact = [sum(row[k] * b[k][j] for k in range(3)) for row in a for j in range(20)]
    result = tilec.json("run", f"{SUMS}:ijk", "T=i64", f"A={a}", f"B={b}", "--strict")
    assert result["outputs"]["C"]["data"] == [(x + 2**63) % 2**64 - 2**63 for x in exact]


def test_strict_judges_only_the_prepared_ir(tilec, examples, tmp_path):
    kernel, off = examples / "matmul_core.tile", ["--numeric-core", "off"]
    for command in ["run", "n=4"], ["explain"], ["emit", "--stage", "prepared"]:
        message = tilec(command[0], kernel, *command[1:], *off, "--strict", status=1).stderr
        assert "matmul_core.tile:13:30: error:" in message
        assert "the numeric core was off" in message
    for stage in "ast", "ir":
        assert tilec("emit", kernel, "--stage", stage, *off, "--strict").stdout
    result = tilec.json("run", kernel, "n=4", "--target", "interp", *off, "--strict")
    assert result["outputs"]["Last"]["data"] == [1518]

    assert " mma " not in prepared(tilec, kernel, *off)
    stored = tmp_path / "prepared.json"
    stored.write_text(tilec("emit", kernel, "--stage", "prepared", "--json", *off).stdout)
    assert "matmul_core.tile:13:30:" in tilec("explain", stored, "--strict", status=1).stderr


def test_the_manual_shows_every_cause():
    source = (ROOT / "src" / "prep" / "strict.c").read_text()
    causes = set(re.findall(r'\[OBSTACLE_\w+\] =\s+\{"(.*?)"', source))
    assert causes == {cause for cause, _, _ in CAUSES} | {"the numeric core was off"}


@pytest.mark.parametrize(("cause", "prose", "diff"), CAUSES, ids=[cause for cause, _, _ in CAUSES])
def test_each_cause_in_the_manual_fails_and_its_fix_passes(tilec, tmp_path, cause, prose, diff):
    options = [*sizes(diff), "--strict", *(["--math", "precise"] if "precise" in prose else [])]
    before, after = tmp_path / "before.tile", tmp_path / "after.tile"
    for path, dropped in (before, "+"), (after, "-"):
        lines = diff.splitlines()
        path.write_text("".join(f"{line[1:]}\n" for line in lines if line[:1] != dropped))
    assert f"because {cause}\n" in tilec("run", before, *options, status=1).stderr
    assert " = mma " in prepared(tilec, after, *options)
    # One side may load an output that the other only adds to atomically.
    zeroed = [f"{name}=zeros" for name in re.findall(r"atomic_add\((\w+)", diff)]
    outputs = [
        tilec.json("run", path, *options, *zeroed, "--target", "interp")["outputs"]
        for path in (before, after)
    ]
    for name, output in outputs[0].items():
        assert outputs[1][name]["data"] == pytest.approx(output["data"], abs=0.02)


def test_the_list_holds_every_example_that_contracts(examples):
    written = {path.name for path in examples.glob("*.tile") if " @ " in path.read_text()}
    assert written <= {name.split(":")[0] for name in CONTRACTING}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTRACTING)
def test_the_examples_build_strictly(tilec, examples, tmp_path, name):
    arguments = [examples / name, *CONTRACTING[name].split(), "--strict"]
    assert " = mma " in prepared(tilec, *arguments)
    tilec("build", *arguments, "-o", tmp_path / "kernel.o")


@pytest.mark.slow
def test_the_microbenchmark_gives_the_known_answers(tilec):
    script = ROOT / "bench" / "matmul_core.py"
    options = ["--tilec", tilec.path, "--rounds", "1", "--float-size", "32"]
    done = subprocess.run(
        [sys.executable, script, *options], capture_output=True, text=True, check=True
    )
    rows = [line.split()[:4] for line in done.stdout.splitlines()[1:10]]
    assert rows == [
        [mode, n, answer, runs]
        for mode, runs in [("source", "1"), ("ir", "1"), ("prebuilt", "100")]
        for n, answer in [("4", "1518"), ("64", "172263"), ("256", "563456")]
    ]
