"""Times forward and backward together, from the forward examples alone, beside PyTorch's.

On a GPU the type is bf16, and the time is the device's, unless --dispatch is given.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import tilec
import tilec.torch
from attention_backward_rows import TOLERANCE as ATTENTION_TOLERANCE
from contest import EXAMPLES, Contest, DeviceTimer, Entrant, Timer, check, host_timer

Row = tuple[str, list[Any], Callable[..., Any]]


def conv2d(x: Any, w: Any) -> Any:
    return functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1)).permute(0, 2, 3, 1)


def rope(x: Any, position: Any) -> Any:
    a, b = x.chunk(2, -1)
    pairs = torch.arange(a.shape[-1], device=x.device) / a.shape[-1]
    angle = position[:, None, None] * 10000.0**-pairs
    turned = [a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()]
    return torch.cat(turned, -1).to(x.dtype)


def layer(x: Any, w: Any, bias: Any) -> Any:
    return functional.gelu(functional.linear(x, w, bias))


def attention(q: Any, k: Any, v: Any) -> Any:
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def rows(on_gpu: bool) -> dict[str, Row]:
    """A tuple among the inputs is the shape of a float tensor."""
    n, images, logits = (4096, 256, 4096) if on_gpu else (1024, 4, 256)
    wide, square = (2 * n, n), (n, n)
    batch, heads, length = (4, 16, 4096) if on_gpu else (2, 8, 512)
    narrow_heads, wide_heads = (batch, heads, length, 64), (batch, heads, length, 128)
    key_heads = (batch, heads // 4, length, 128)
    return {
        "rms_norm": ("norms:rms_norm", [wide, (n,)], lambda x, g: functional.rms_norm(x, [n], g)),
        "layer_norm": (
            "norms:layer_norm",
            [wide, (n,), (n,)],
            lambda x, *rest: functional.layer_norm(x, [n], *rest),
        ),
        "softmax": ("softmax:softmax", [wide], lambda x: x.softmax(-1)),
        "cross_entropy": (
            "cross_entropy:forward",
            [(logits, 32000), torch.arange(logits)],
            lambda x, target: functional.cross_entropy(x.float(), target, reduction="none"),
        ),
        "swiglu": ("swiglu:swiglu", [wide, wide], lambda gate, up: functional.silu(gate) * up),
        "rope": ("rope:half_split", [(n, 16, 128), torch.arange(n).int()], rope),
        "matmul": ("matmul:matmul", [square, square], torch.matmul),
        "linear_gelu": ("linear:linear_gelu", [square, square, (n,)], layer),
        "conv2d": ("conv:conv2d", [(images, 34, 34, 64), (3, 3, 64, 64)], conv2d),
        "attention": ("attention:attention", [narrow_heads] * 3, attention),
        "attention_128": ("attention:attention", [wide_heads] * 3, attention),
        "attention_gqa": ("attention:attention", [wide_heads, key_heads, key_heads], attention),
        "small_layer": ("linear:linear_gelu", [(8, 64), (64, 64), (64,)], layer),
    }


def first_of(results: Any) -> Any:
    return results[0] if isinstance(results, tuple) else results


def step_of(function: Callable[..., Any], inputs: list[Any], incoming: Any) -> Entrant:
    """Its leaves are new each time, since autograd ties a leaf to a stream."""

    def step() -> tuple[Any, ...]:
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        y = first_of(function(*leaves))
        return y.detach(), *torch.autograd.grad(y, [x for x in leaves if x.requires_grad], incoming)

    return step


def expected_of(reference: Callable[..., Any], inputs: list[Any], incoming: Any) -> Any:
    """In a wider type, and with the key heads repeated, which spares PyTorch all the scores."""
    wide = torch.float32 if incoming.is_cuda else torch.float64

    def repeating(q: Any, *shared: Any) -> Any:
        return attention(q, *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in shared))

    widened = [x.to(wide) if x.is_floating_point() else x for x in inputs]
    return step_of(repeating if reference is attention else reference, widened, incoming.to(wide))()


def microseconds(steps: list[Entrant], timer: Timer) -> list[float]:
    """The least time of each, over several rounds in which they take turns."""
    counts = [max(1, int(0.01 / min(timer(step, 1) for _ in range(2)))) for step in steps]
    rounds = [[timer(step, n) / n for step, n in zip(steps, counts)] for _ in range(5)]
    return [1e6 * min(times) for times in zip(*rounds)]


def make_steps(name: str, row: Row, options: argparse.Namespace) -> dict[str, Entrant]:
    """Checks those that are tilec's."""
    source, shapes, reference = row
    on_gpu = options.device == "cuda"

    def kernel(file: str, kernel_name: str) -> Any:
        loaded = getattr(tilec.load(EXAMPLES / f"{file}.tile"), kernel_name)
        return loaded.options(threads=1) if options.one_thread else loaded

    torch.manual_seed(0)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    inputs = [
        torch.randn(x, dtype=dtype, device=options.device)
        if isinstance(x, tuple)
        else x.to(options.device)
        for x in shapes
    ]
    sizes = {"P": 32, "Q": 32} if name == "conv2d" else {}
    ours = functools.partial(kernel(*source.split(":")), **sizes)
    functions: dict[str, Callable[..., Any]] = {"tilec": ours}
    if reference is attention:
        pair = (kernel("attention_backward", each) for each in ("forward", "backward"))
        functions["by hand"] = tilec.torch.op(*pair)
    incoming = torch.randn_like(first_of(functions["tilec"](*inputs)))
    expected = expected_of(reference, inputs, incoming)
    tolerance = 1e-3 if not on_gpu else ATTENTION_TOLERANCE if reference is attention else 0.1
    for who, function in functions.items():
        step = step_of(function, inputs, incoming)
        check(f"{name}, {who},", step(), Contest(step, {}, expected, tolerance))
    functions["eager"] = reference
    if not options.eager:
        functions["compiled"] = torch.compile(reference, dynamic=False)
    steps = {who: step_of(function, inputs, incoming) for who, function in functions.items()}
    for step in steps.values():
        step()
    return steps


def choose_timer(options: argparse.Namespace) -> Timer:
    if options.device != "cuda":
        clock = time.thread_time if options.one_thread else time.perf_counter
        return functools.partial(host_timer, clock=clock)
    from gpu_rows import dispatch_timer  # which imports Triton

    return dispatch_timer if options.dispatch else DeviceTimer()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the rows to time; all by default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--eager", action="store_true", help="leave torch.compile out")
    parser.add_argument("--one-thread", action="store_true", help="and count only its CPU time")
    parser.add_argument("--dispatch", action="store_true", help="on a GPU, time the host too")
    options = parser.parse_args()
    if options.one_thread:
        torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    columns = ["tilec", "eager", "compiled", "by hand"]
    print(f"{'us':14}", *(f"{who:>9}" for who in columns))
    for name, row in rows(options.device == "cuda").items():
        if options.names and name not in options.names:
            continue
        steps = make_steps(name, row, options)
        times = dict(zip(steps, microseconds(list(steps.values()), choose_timer(options))))
        cells = (f"{times[who]:9.1f}" if who in times else " " * 9 for who in columns)
        print(f"{name:14}", *cells, flush=True)


if __name__ == "__main__":
    main()
