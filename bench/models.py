"""Times whole models under torch.compile(backend="tilec"), beside eager PyTorch and Inductor.

    python bench/models.py [MODEL ...] [--threads 2] [--train] [--peers eager] [--profile]
    python bench/models.py [MODEL ...] --cold
    python bench/models.py [MODEL ...] --device cuda --dtype bfloat16 [--mode reduce-overhead]

The entrants take turns in one process, after tilec's output has been checked against eager's. A
ratio is the median over the turns of tilec's time over the fastest peer's. Inductor freezes its
weights for inference. With --cold each entrant has a process and empty caches of its own, for the
time of the first call and the peak memory.

On a GPU each entrant is captured in a CUDA graph, and timed by the device's clock. With --mode the
compiled ones make their own graphs, and a time is that of whole calls.
"""

import argparse
import collections
import copy
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config as inductor_config

import tilec
from model_zoo import MODELS
from tilec.torch._backend import backend

Step = Callable[[], Any]
CALLS_IN_A_TURN = 5  # on a GPU


def entrant(name: str, model: Any, inputs: Any, options: argparse.Namespace) -> Step:
    """A call of the model, or a forward and a backward pass."""
    if name != "eager":
        chosen = backend if name == "tilec" else name
        model = torch.compile(model, backend=chosen, mode=options.mode)

    def step() -> Any:
        inductor_config.freezing = name == "inductor" and not options.train  # Dynamo reads it too
        with torch.set_grad_enabled(options.train):
            output = model(*inputs)
            if options.train:
                output.backward(output.detach())
                model.zero_grad()
        return output.detach()

    return step


def captured(step: Step) -> Step:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda _owns_the_weights=step: graph.replay()  # type: ignore[misc]


def example(name: str, options: argparse.Namespace) -> tuple[Any, Any]:
    torch.manual_seed(0)
    with torch.device(options.device):
        model, inputs = MODELS[name](options.batch, options.tokens)
    dtype = getattr(torch, options.dtype)
    converted = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    return model.to(dtype).train(options.train), converted


def device_seconds(step: Step) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    start.record()
    for _ in range(CALLS_IN_A_TURN):
        step()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1e3 / CALLS_IN_A_TURN


def seconds(step: Step, options: argparse.Namespace) -> float:
    """One thread is timed by its own clock, which a busy machine disturbs less."""
    if options.device == "cuda":
        return device_seconds(step)
    clock = time.thread_time if options.threads == 1 else time.perf_counter
    start = clock()
    step()
    return clock() - start


def device_microseconds(step: Step) -> collections.Counter[str]:
    """A kernel may start before the last has ended, and then counts from that end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    kernels = [each for each in profiler.events() if each.device_type.name == "CUDA"]
    counts = collections.Counter(each.name for each in kernels)
    times, now = collections.Counter[str](), 0.0
    for each in sorted(kernels, key=lambda each: each.time_range.end):
        start, now = max(now, each.time_range.start), each.time_range.end
        times[f"{each.name[:70]} x {counts[each.name]}"] += round(now - start)
    return times


def host_microseconds(step: Step) -> collections.Counter[str]:
    for _ in range(2):
        with tilec.torch.report(timed=True) as report:
            step()
    times = collections.Counter[str]()
    for graph in report.graphs:
        for kernel, spent in report.seconds[graph].items():
            times[f"{graph.kind} {kernel} x {graph.launches.count(kernel)}"] += round(spent * 1e6)
    return times


def profile(step: Step, options: argparse.Namespace) -> None:
    """Prints the kernels that take longest."""
    times = (device_microseconds if options.device == "cuda" else host_microseconds)(step)
    for kernel, microseconds in times.most_common(12):
        print(f"  {microseconds / times.total():4.0%} {microseconds / 1e3:8.2f} ms  {kernel}")


def take_turns(steps: dict[str, Step], options: argparse.Namespace) -> list[dict[str, float]]:
    return [
        {each: seconds(step, options) for each, step in steps.items()} for _ in range(options.turns)
    ]


def contest(name: str, options: argparse.Namespace) -> float:
    torch.compiler.reset()
    model, inputs = example(name, options)
    steps = {each: entrant(each, copy.deepcopy(model), inputs, options) for each in options.peers}
    steps["tilec"] = entrant("tilec", model, inputs, options)
    with tilec.torch.report() as report:
        output = steps["tilec"]()
    if report.left_to_pytorch:
        print(report)
    if not options.train:  # dropout draws other numbers
        with torch.no_grad():
            expected = model(*inputs).float()
        error = ((output - expected).abs().max() / expected.abs().max()).item()
        assert error < (1e-4 if options.dtype == "float32" else 0.1), f"{name} is off by {error}"
    del output
    for each, step in steps.items():
        for _ in range(3 if options.mode else 1):  # the third call replays
            step()
        if options.device == "cuda" and (each == "eager" or not options.mode):
            steps[each] = captured(step)
    turns = take_turns(steps, options)
    medians = {each: statistics.median(turn[each] for turn in turns) for each in steps}
    peer = min(options.peers, key=medians.__getitem__)
    ratio = statistics.median(turn["tilec"] / turn[peer] for turn in turns)
    times = "  ".join(f"{each} {median * 1e3:.4g} ms" for each, median in medians.items())
    print(f"{name:10} {ratio:.2f}  {times}  left to PyTorch: {len(report.left_to_pytorch)}")
    if options.profile:
        profile(steps["tilec"], options)
    return ratio


def first_call(name: str, options: argparse.Namespace) -> None:
    """Prints the processor time of the first call, its compilers' included, and the peak memory."""
    step = entrant(options.alone, *example(name, options), options)
    start, wall = sum(os.times()[:4]), time.perf_counter()
    step()
    found = {"processor s": sum(os.times()[:4]) - start, "wall s": time.perf_counter() - wall}
    if options.device == "cuda":  # where Inductor's compilers outlive the call, and go uncounted
        torch.cuda.reset_peak_memory_stats()
        step()
        found = {"wall s": found["wall s"], "peak MB": torch.cuda.max_memory_allocated() / 2**20}
    else:
        step()
        found["peak MB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps(found))


def cold(name: str, options: argparse.Namespace) -> None:
    flags = [f"--{key}={getattr(options, key)}" for key in SHARED] + ["--train"] * options.train
    found = {}
    for each in ("tilec", "inductor"):
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | dict.fromkeys(CACHES, folder)
            if options.device == "cpu":
                environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
            command = [sys.executable, __file__, name, f"--alone={each}", *flags]
            printed = subprocess.check_output(command, env=environment, text=True)
        found[each] = json.loads(printed.splitlines()[-1])
    for measure, mine in found["tilec"].items():
        theirs = found["inductor"][measure]
        print(f"{name:10} {mine / theirs:.2f}  {measure}: tilec {mine:.1f}, inductor {theirs:.1f}")


CACHES = "TILEC_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR"
SHARED = {"batch": 1, "tokens": 128, "threads": 1, "dtype": "float32", "device": "cpu"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    for key, default in (SHARED | {"turns": 9}).items():
        parser.add_argument(f"--{key}", type=type(default), default=default)
    parser.add_argument("--peers", type=lambda text: text.split(","), default="eager,inductor")
    parser.add_argument("--mode", help="torch.compile's")
    for flag in ("--train", "--profile", "--cold"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.backends.cudnn.allow_tf32 = False
    names = options.models or (["bert", "gpt2"] if options.train else list(MODELS))
    if options.alone or options.cold:
        for name in names:
            (first_call if options.alone else cold)(name, options)
        return
    ratios = [contest(name, options) for name in names]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
