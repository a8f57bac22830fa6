#!/usr/bin/env python3
"""Times kernels as a user first writes them, with no sizes and no options, beside the fastest of
PyTorch, torch.compile, NumPy and Numba.

    bench/field/run.py                        every row, on one thread
    bench/field/run.py softmax thin           the rows whose titles contain either word
    bench/field/run.py --gpu --jobs 12        on the GPU; twelve processes compile, then take turns
    bench/field/run.py --layers               the layers of whole networks
    bench/field/run.py --spellings            scalar loops, windows and other spellings
    bench/field/run.py --sweep                against tilec's own alternatives, with no peer

The exit status is 1 if a result was wrong.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent.parent))
from peers import prepare_imports


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("words", nargs="*", help="run the rows whose titles contain any of these")
    add("--layers", dest="table", action="store_const", const="layers", default="field",
        help="the layers of whole networks, not the field")  # fmt: skip
    add("--spellings", dest="table", action="store_const", const="spellings",
        help="scalar loops, windows and other spellings, not the field")  # fmt: skip
    add("--gpu", action="store_true", help="on the GPU, in device time")
    add("--threads", type=int, default=1, help="of the CPU (default: 1)")
    add("--seconds", type=float, default=0.5, help="to spend on timing each row (default: 0.5)")
    add("--jobs", type=int, default=1, help="processes; they take turns at a GPU or at threads")
    add("--eager", action="store_true", help="leave out the peers that compile")
    add("--cpu-time", action="store_true", help="time by the process's clock, on a busy machine")
    add("--sweep", action="store_true", help="compare with tilec's own alternatives")
    add("--save", type=Path, metavar="FILE", help="write the results as JSON, for plot.py")
    add("--resume", action="store_true", help="keep the rows that FILE has, and run the others")
    arguments = parser.parse_args()
    if arguments.resume and not arguments.save:
        parser.error("--resume needs --save")
    return arguments


def prepare(arguments: argparse.Namespace, row: Any) -> Any:
    """The row's contest, with every entrant compiled and tilec's result checked."""
    from sweep import own_alternatives

    import contest

    entry = row.contest(not arguments.eager and not arguments.sweep)
    if arguments.cpu_time:
        entry.timer = partial(contest.host_timer, clock=time.process_time)
    if arguments.sweep:
        entry.peers = own_alternatives(row)
    for name, entrant in {"tilec": entry.ours, **entry.peers}.items():
        result = entrant()
        if name == "tilec" or arguments.sweep:
            contest.check(name, result, entry)
    entry.expected = None  # it is large
    return entry


def run_rows(
    arguments: argparse.Namespace, waiting: Any, ready: Any, turn: Any, results: Any
) -> None:
    """Prepares rows until none waits, and times them once every process has done so."""
    prepare_imports()
    import threadpoolctl
    import torch
    from rows import field_rows

    import contest

    rows = field_rows(arguments.gpu, arguments.words, arguments.table)
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    threadpoolctl.threadpool_limits(arguments.threads, "blas")
    warnings.filterwarnings("ignore", "Sparse")
    entries: dict[str, contest.Contest] = {}

    def time_entries() -> None:
        while entries:
            title, entry = entries.popitem()
            result = contest.race(entry, arguments.seconds)
            results.put({"row": title, **dataclasses.asdict(result)})

    takes_turns = arguments.jobs > 1 and (arguments.gpu or arguments.threads > 1)
    try:
        for number in iter(waiting.get, None):
            row = rows[number]
            try:
                entries[row.title] = prepare(arguments, row)
            except contest.FAILURES as error:
                results.put({"row": row.title, "error": str(error)})
            torch.cuda.empty_cache()  # for the other processes
            if not takes_turns:
                time_entries()
    finally:
        ready.wait()
    with turn:
        time_entries()


def run_in_processes(arguments: argparse.Namespace, numbers: list[int]) -> Iterator[dict[str, Any]]:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context, jobs = multiprocessing.get_context("spawn"), arguments.jobs
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        waiting, results = manager.Queue(), manager.Queue()
        for number in [*numbers, *[None] * jobs]:
            waiting.put(number)
        shared = waiting, manager.Barrier(jobs), manager.Lock(), results
        workers = [pool.submit(run_rows, arguments, *shared) for _ in range(jobs)]
        for worker in workers:
            worker.add_done_callback(lambda _: results.put(None))
        for _ in workers:
            yield from iter(results.get, None)
        for worker in workers:
            worker.result()


def main() -> int:
    arguments = parse_arguments()
    prepare_imports()
    from rows import field_rows

    rows = field_rows(arguments.gpu, arguments.words, arguments.table)
    if not rows:
        sys.exit("no row matches those words")
    resumes = arguments.resume and arguments.save.exists()
    results = [r for r in json.loads(arguments.save.read_text()) if "ratio" in r] if resumes else []
    done = {result["row"] for result in results}
    numbers = [number for number, row in enumerate(rows) if row.title not in done]
    places = {row.title: place for place, row in enumerate(rows)}
    for result in run_in_processes(arguments, numbers):
        results.append(result)
        if arguments.save:
            results.sort(key=lambda result: places.get(result["row"], len(places)))
            arguments.save.write_text(json.dumps(results, indent=0) + "\n")
        if "error" in result:
            print(f"{result['row']}: FAILED: {result['error']}", flush=True)
        elif not arguments.sweep or result["ratio"] > 1.2:
            times = f"{result['tilec_us']:11.2f}{result['peer_us']:11.2f} us"
            print(f"{result['row']:<48}{times}{result['ratio']:7.2f}  {result['peer']}", flush=True)
    timed = [result for result in results if "ratio" in result]
    if timed:
        mean = statistics.geometric_mean(result["ratio"] for result in timed)
        worst = max(timed, key=lambda result: result["ratio"])
        print(f"{len(timed)} rows: geometric mean {mean:.2f}")
        print(f"worst: {worst['ratio']:.2f}, {worst['row']}")
    return int(len(timed) < len(results))


if __name__ == "__main__":
    sys.exit(main())
