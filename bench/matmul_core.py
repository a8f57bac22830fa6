"""Times examples/matmul_core.tile in three modes, with compiler, link and kernel time apart.

The modes are a full compile from source, a compile from IR that was emitted once, and a prebuilt
executable that is run many times. Then the kernel alternates with the same job in plain C, and the
same scalar loops in f32 alternate with examples/matmul.tile. All of it runs on one thread.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent
KERNEL = ROOT / "examples" / "matmul_core.tile"
MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3}
ONE_THREAD = ("--threads", "1")
SHORT_BENCH = ("--samples", "7", "--sample-time", "15", "--json", *ONE_THREAD)
SCALAR_LOOPS = """\
@kernel
def loops(A: T[M, K], B: T[K, N], C: T[M, N]):
    for i, j in parallel(M, N):
        total = 0
        for k in range(K):
            total += A[i, k] * B[k, j]
        C[i, j] = total
"""


def call(*words: object) -> subprocess.CompletedProcess[str]:
    command = [str(word) for word in words]
    environment = {**os.environ, "TILEC_CACHE": "off"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done


def check(n: int, answer: int, who: str) -> None:
    wanted = sum(((n - 1) * n + k) % 97 * (3 * (k * n + n - 1) % 101) for k in range(n))
    if answer != wanted:
        sys.exit(f"{who} gave {answer} for n = {n}, not {wanted}")


def build(tilec: Path, source: Path, executable: Path) -> tuple[float, float]:
    """The compiler's and the linker's milliseconds."""
    trace = call(tilec, "build", source, "--strict", "--trace", "-o", executable).stderr
    stages = re.findall(r"^trace: (\S+) took ([\d.]+) ms$", trace, re.MULTILINE)
    link = sum(float(time) for stage, time in stages if stage == "link")
    return sum(float(time) for _, time in stages) - link, link


def run(executable: Path, n: int) -> tuple[int, float]:
    """The checked answer, and the milliseconds of a process's first and only launch."""
    done = call(executable, "run", f"n={n}", "--json", *ONE_THREAD)
    answer = json.loads(done.stdout)["outputs"]["Last"]["data"][0]
    check(n, answer, executable.name)
    *_, time, unit = done.stderr.split()
    return answer, float(time) * MILLISECONDS[unit]


def report_modes(tilec: Path, folder: Path, sizes: list[int], builds: int, runs: int) -> Path:
    """Prints a row for each mode and size, and returns the executable."""
    stored, executable = folder / "ir.json", folder / "matmul_core"
    stored.write_text(call(tilec, "emit", KERNEL, "--stage", "ir", "--json").stdout)
    print(
        f"{'mode':<10}{'n':>6}{'answer':>10}{'runs':>6}{'compiler':>13}{'link':>13}{'kernel':>13}"
    )
    for mode, source in ("source", KERNEL), ("ir", stored), ("prebuilt", None):
        costs, launches = [], []
        for _ in range(builds if source else runs):
            costs.append(build(tilec, source, executable) if source else (0.0, 0.0))
            launches.append([run(executable, n) for n in sizes])
        compiler, link = (median(times) for times in zip(*costs))
        for n, results in zip(sizes, zip(*launches)):
            kernel = median(time for _, time in results)
            print(
                f"{mode:<10}{n:>6}{results[0][0]:>10}{len(results):>6}"
                f"{compiler:>10.1f} ms{link:>10.1f} ms{kernel:>10.3f} ms"
            )
    return executable


def bench(*words: object) -> float:
    return float(json.loads(call(*words, *SHORT_BENCH).stdout)["median_us"])


def bench_peer(peer: Path, n: int) -> float:
    answer, *samples = call(peer, n).stdout.split()
    check(n, int(answer), "plain C")
    return median(map(float, samples))


def report_pair(
    title: str, ours: Callable[[], float], theirs: Callable[[], float], rounds: int
) -> None:
    """Visits the two as A B B A, and prints the median of the paired ratios with their range."""
    pairs = []
    for _ in range(rounds):
        first, second, third, fourth = ours(), theirs(), theirs(), ours()
        pairs += [(first, second), (fourth, third)]
    ratios = [a / b for a, b in pairs]
    a, b = (median(times) for times in zip(*pairs))
    print(
        f"{title}: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f});"
        f" {a:.1f} us against {b:.1f} us"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tilec", type=Path, default=ROOT / "build" / "tilec")
    parser.add_argument("--sizes", type=int, nargs="+", default=[4, 64, 256], metavar="N")
    parser.add_argument("--float-size", type=int, default=1024, metavar="N")
    parser.add_argument("--rounds", type=int, default=3, help="builds, and A B B A rounds")
    parser.add_argument("--runs", type=int, default=100, help="runs of the prebuilt executable")
    options = parser.parse_args()
    if min(*options.sizes, options.float_size, options.rounds, options.runs) < 1:
        parser.error("every number must be at least 1")
    if not options.tilec.is_file():
        parser.error(f"there is no {options.tilec}; run make first")
    tilec = options.tilec.resolve()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        executable = report_modes(tilec, folder, options.sizes, options.rounds, options.runs)
        peer, n = folder / "peer", max(options.sizes)
        call("gcc", "-O3", "-march=native", Path(__file__).with_suffix(".c"), "-o", peer)
        print()
        report_pair(
            f"n = {n}, tilec / plain C",
            lambda: bench(executable, "bench", f"n={n}"),
            lambda: bench_peer(peer, n),
            options.rounds,
        )
        loops = folder / "loops.tile"
        loops.write_text(SCALAR_LOOPS)
        cube = [f"{dimension}={options.float_size}" for dimension in "MNK"]
        report_pair(
            f"f32 at n = {options.float_size}, scalar loops / matmul.tile",
            lambda: bench(tilec, "bench", loops, *cube),
            lambda: bench(tilec, "bench", KERNEL.with_name("matmul.tile"), *cube),
            options.rounds,
        )


if __name__ == "__main__":
    main()
