#!/usr/bin/env python3
"""Times tilec beside the fastest of its peers, in one run, and prints each ratio beside its goal.

    bench/peers.py                                  every CPU row
    bench/peers.py matmul softmax                   the rows whose titles contain either word
    bench/peers.py matmul --shape 300x200x100       that kernel at a shape of your own
    bench/peers.py decode --option mma-cap=8        with an option for tilec
    bench/peers.py --gpu                            the GPU rows

The exit status is 1 if a result was wrong. A missed goal is only marked.
"""

import argparse
import ctypes
import dataclasses
import importlib
import json
import os
import re
import sys
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # of glibc's mallopt


def parse_shape(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in re.split("[x,]", text))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("words", nargs="*", help="run the rows whose titles contain any of these")
    add("--gpu", action="store_true", help="the GPU's rows in place of the CPU's")
    add("--list", action="store_true", help="print the titles and stop")
    add("--shape", type=parse_shape, action="append", help="in place of the rows' own shapes")
    add("--threads", type=int, help="in place of the rows' own thread counts")
    add("--option", action="append", default=[], metavar="NAME=VALUE", help="for tilec")
    add("--seconds", type=float, default=1.0, help="to spend on timing each row (default: 1)")
    add("--cpu-time", action="store_true", help="on one thread, leave out time lost to other work")
    add("--json", action="store_true", help="print an object for each row")
    return parser.parse_args()


def prepare_imports() -> None:
    # A forced core type would handicap NumPy, and a long spin would slow whoever runs next.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "22"
    # A peer's temporaries stay in the heap; otherwise every call may fault their pages in anew.
    for parameter, value in (M_TRIM_THRESHOLD, 1 << 30), (M_MMAP_THRESHOLD, 32 << 20):
        ctypes.CDLL(None).mallopt(parameter, value)
    built = Path(__file__).resolve().parent.parent / "build" / "python"
    if built.is_dir():
        sys.path.append(str(built))


def main() -> int:
    arguments = parse_arguments()
    prepare_imports()
    import contest

    table = importlib.import_module("gpu_rows" if arguments.gpu else "cpu_rows")
    rows = contest.choose_rows(table.ROWS, arguments.words, arguments.shape, arguments.threads)
    if not rows:
        sys.exit("no row matches those words and shapes; try --list")
    if arguments.list:
        print(*(row.title for row in rows), sep="\n")
        return 0
    options = dict(option.partition("=")[::2] for option in arguments.option)
    settings = contest.Settings(arguments.seconds, options, arguments.cpu_time)
    if not arguments.json:
        print(table.describe_machine(), contest.HEADING, sep="\n", flush=True)
    failed = False
    for row in rows:
        try:
            result = contest.run_row(row, settings)
        except contest.FAILURES as error:
            print(f"{row.title}: FAILED: {error}", file=sys.stderr, flush=True)
            failed = True
            continue
        record = {"row": row.title, "goal": row.goal, **dataclasses.asdict(result)}
        print(json.dumps(record) if arguments.json else contest.line(row, result), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
