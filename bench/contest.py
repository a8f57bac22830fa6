"""One row of bench/peers.py: checks every entrant, picks the fastest peer, and times the pair.

A table is a module with ROWS and describe_machine().
"""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import tilec

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
GRAPH_CALLS = 8
HEADING = (
    f"{'row':<52}{'tilec us':>11}{'peer us':>11}{'ratio':>7} {'range':<12}{'goal':>5}      peer"
)

Entrant = Callable[[], Any]  # does the job once, and returns its result
Timer = Callable[[Entrant, int], float]  # the seconds that so many calls take


class WrongResult(Exception):
    pass


FAILURES = (WrongResult, tilec.Error)


def host_timer(
    entrant: Entrant, calls: int, clock: Callable[[], float] = time.perf_counter
) -> float:
    start = clock()
    for _ in range(calls):
        entrant()
    return clock() - start


class DeviceTimer:
    """Times a CUDA graph of calls by events, which leaves out the host's part of each launch."""

    def __init__(self) -> None:
        self.graph_of = functools.cache(self.capture)

    @staticmethod
    def capture(entrant: Entrant) -> Any:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(GRAPH_CALLS):
                entrant()
        return graph

    def __call__(self, entrant: Entrant, calls: int) -> float:
        graph, replays = self.graph_of(entrant), calls // GRAPH_CALLS + 1
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the device busy while the timed ones are queued
        start.record()
        for _ in range(replays):
            graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1e3 * calls / (replays * GRAPH_CALLS)


@dataclass(frozen=True)
class Settings:
    seconds: float
    options: Mapping[str, str]
    cpu_time: bool = False

    def kernel(self, file: str, name: str | None = None) -> tilec.Kernel:
        """An example, unchanged, with the options of the command line."""
        kernel: tilec.Kernel = getattr(tilec.load(EXAMPLES / f"{file}.tile"), name or file)
        return kernel.options(**self.options)


@dataclass
class Contest:
    ours: Entrant
    peers: Mapping[str, Entrant]
    expected: Any  # computed apart from the entrants, in a wider type
    tolerance: float = 5e-5  # of an element's magnitude plus the root mean square
    timer: Timer = host_timer


@dataclass
class Result:
    peer: str
    tilec_us: float
    peer_us: float
    ratio: float  # the median of the paired ratios
    range: tuple[float, float]


@dataclass(frozen=True)
class Row:
    """`make(settings, *shape)` gives a Contest, or a Result if it does its own timing."""

    name: str
    make: Callable[..., Contest | Result]
    shape: tuple[int, ...]
    goal: float | None  # the most that tilec's time may be, over the peer's
    threads: int = 1

    @property
    def title(self) -> str:
        threads = f" {self.threads} threads" if self.threads > 1 else ""
        return f"{self.name} {'x'.join(map(str, self.shape))}{threads}"


def choose_rows(
    rows: Sequence[Row],
    words: Sequence[str],
    shapes: Sequence[tuple[int, ...]] | None,
    threads: int | None,
) -> list[Row]:
    chosen = [row for row in rows if not words or any(word in row.title for word in words)]
    if shapes:
        kinds = {row.make: row for row in reversed(chosen)}
        chosen = [
            Row(row.name.split()[0], row.make, shape, None)
            for row in reversed(kinds.values())
            for shape in shapes
            if len(shape) == len(row.shape)
        ]
    if threads:
        chosen = [
            row if row.threads == threads else dataclasses.replace(row, threads=threads, goal=None)
            for row in chosen
        ]
    return list({row.title: row for row in chosen}.values())


def check(name: str, result: Any, contest: Contest) -> None:
    """A tuple that is expected holds several results."""
    expected = contest.expected
    if isinstance(expected, tuple):
        for part, wanted in zip(result, expected, strict=True):
            check(name, part, dataclasses.replace(contest, expected=wanted))
        return
    actual = torch.as_tensor(result).to(expected.dtype).reshape(expected.shape)
    scale = expected.abs() + expected.square().mean().sqrt()
    wrong = ~((actual - expected).abs() <= contest.tolerance * scale)
    if wrong.any():
        raise WrongResult(f"{name} has {int(wrong.sum())} wrong elements of {wrong.numel()}")


def visit(timer: Timer, entrant: Entrant, seconds: float) -> float:
    """The seconds of one call: after a warm-up, the median of up to five samples."""
    once = max(timer(entrant, 1), 1e-7)
    if once > seconds:  # too long for a cold cache to matter
        return once
    calls = int(seconds / 6 / once) + 1
    once = max(timer(entrant, calls) / calls, 1e-7)
    calls, samples = int(seconds / 6 / once) + 1, min(int(seconds / once) + 1, 5)
    return statistics.median(timer(entrant, calls) / calls for _ in range(samples))


def race(contest: Contest, seconds: float) -> Result:
    """Visits tilec, the peer, the peer and tilec, for at least three rounds."""
    timer, each = contest.timer, seconds / 40

    def best(entrant: Entrant) -> float:
        return min(visit(timer, entrant, each / 2) for _ in range(2))

    name = min(contest.peers, key=lambda name: best(contest.peers[name]))
    pairs: list[tuple[float, float]] = []
    end = time.perf_counter() + 0.8 * seconds
    while len(pairs) < 6 or time.perf_counter() < end:
        order = contest.ours, contest.peers[name], contest.peers[name], contest.ours
        first, second, third, fourth = (visit(timer, entrant, each) for entrant in order)
        pairs += [(first, second), (fourth, third)]
    ours, theirs = (statistics.median(times) * 1e6 for times in zip(*pairs))
    ratios = [a / b for a, b in pairs]
    return Result(name, ours, theirs, statistics.median(ratios), (min(ratios), max(ratios)))


def run_row(row: Row, settings: Settings) -> Result:
    """On PyTorch's tensors tilec uses PyTorch's threads, so one setting serves both."""
    torch.manual_seed(0)
    torch.set_num_threads(row.threads)
    with torch.no_grad():
        contest = row.make(settings, *row.shape)
        if isinstance(contest, Result):
            return contest
        if settings.cpu_time and row.threads == 1 and contest.timer is host_timer:
            contest.timer = functools.partial(host_timer, clock=time.process_time)
        for name, entrant in {"tilec": contest.ours, **contest.peers}.items():
            check(name, entrant(), contest)
        result = race(contest, settings.seconds)
        check("tilec", contest.ours(), contest)
        return result


def line(row: Row, result: Result) -> str:
    spread = f"{result.range[0]:.2f}-{result.range[1]:.2f}"
    goal = (
        ""
        if row.goal is None
        else f"{row.goal:5.2f} {'ok' if result.ratio <= row.goal else 'MISS'}"
    )
    times = f" {result.tilec_us:10.2f} {result.peer_us:10.2f} {result.ratio:6.3f}"
    return f"{row.title:<52}{times} {spread:<12}{goal:<11}{result.peer}"
