"""`explain` counts a loop's bytes and operations and names what holds it above that floor, and
`bench` sets them against the machine's measured limit."""

from pathlib import Path

import pytest

SOURCE = """
@kernel
def product(A: T[M, K], B: T[K, N], C: T[M, N]):
    for m, n in parallel(tiles(M), tiles(N)):
        acc = 0
        for k in tiles(K):
            acc += A[m, k] @ B[k, n]
        C[m, n] = acc


@kernel
def lookup(Table: f32[V], Ids: i32[N], Y: f32[N]):
    for n in parallel(tiles(N, 64)):
        Y[n] = Table[Ids[n]]


@kernel
def rows(Start: i64[M + 1], X: f32[E], Y: f32[M]):
    for i in parallel(M):
        Y[i] = sum(X[e] for e in range(Start[i], Start[i + 1]))
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "k.tile").write_text(SOURCE)
    return tmp_path / "k.tile"


def floor(tilec, *call):
    (loop,) = tilec.json("explain", *call)["loops"]
    return loop["floor"]


def test_counts_in_the_real_sizes(tilec, source):
    call = f"{source}:product", "M=1001", "N=700", "K=333"
    cpu = floor(tilec, *call, "T=f32", "--threads", "1")
    assert cpu["bytes_read"] == pytest.approx(4 * 333 * 1701)
    assert cpu["bytes_written"] == pytest.approx(4 * 1001 * 700)
    assert cpu["operations"] == pytest.approx(1001 * 700 * 333)
    assert (cpu["bound"], cpu["guessed"], cpu["held_by"]) == ("operations", False, [])
    assert floor(tilec, *call, "T=f32", "--threads", "4")["cycles"] == pytest.approx(
        cpu["cycles"] / 4, abs=1
    )
    gpu = floor(tilec, *call[:2], "N=704", "K=320", "T=bf16", "--target=cuda", "--arch=sm_90a")
    assert gpu["matrix_operations"] == pytest.approx(1001 * 704 * 320)


@pytest.mark.parametrize("target", [("--threads", "8"), ("--target", "cuda", "--arch", "sm_80")])
def test_names_what_holds_a_loop_back(tilec, source, target):
    call = f"{source}:lookup", "V=100000", *target
    few, many = floor(tilec, *call, "N=100"), floor(tilec, *call, "N=10000000")
    assert [each["kind"] for each in few["held_by"]] == ["idle", "gather", "check"]
    assert [each["kind"] for each in many["held_by"]] == ["gather", "check"]
    assert (few["bound"], few["bytes_read"]) == ("bytes", 800)
    text = tilec("explain", *call, "N=100").stdout
    assert "line 14: a bounds check remains on axis 0 of Table" in text


def test_counts_that_data_decides_are_marked(tilec, source):
    assert floor(tilec, f"{source}:rows", "M=100", "E=1000")["guessed"]


def test_bench_gives_its_share_of_the_limit(tilec, source):
    quick = "--samples=1", "--warm-up=0", "--sample-time=0", "--threads=1"
    report = tilec.json("bench", f"{source}:lookup", "V=5000", "N=4096", *quick)
    limit = report["limit"]
    assert (limit["bound"], limit["amount"]) == ("bytes", 3 * 4 * 4096)
    assert limit["share"] == pytest.approx(
        limit["amount"] / limit["peak_per_second"] * 1e6 / report["median_us"]
    )
    text = tilec("bench", f"{source}:product", "M=200", "N=200", "K=200", "T=f32", *quick).stdout
    assert "% of the machine's measured limit" in text


@pytest.mark.parametrize(
    ("call", "sizes", "kind"),
    [
        ("recurrences.tile:two_steps_back", "M=64 N=5000", "serial"),
        ("recurrences.tile:spread_below_top", "M=900 N=50257", "reread"),
        ("recurrences.tile:spread_below_top", "M=132 N=8", "launch"),
        ("shapes.tile:tally", "M=4000 N=777", "atomic"),
        ("shapes.tile:scan_rows", "M=900 N=200000", "memory"),
    ],
)
def test_names_what_holds_a_gpu_back(tilec, call, sizes, kind):
    kernel = f"{Path(__file__).parent}/kernels/{call}"
    found = floor(tilec, kernel, *sizes.split(), "--target", "cuda", "--arch", "sm_90a")
    assert kind in [each["kind"] for each in found["held_by"]]
