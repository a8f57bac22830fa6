"""Compiles random chains of operators with the back end, and compares with eager.

    python tests/pytorch/program_sweep.py [--first 0] [--count 100] [--device cuda]

OpInfo tries each operator alone. These try what happens between them: views of views, fusion,
writes in place, and axes of length 1. A seed also chooses whether sizes are symbols, and whether
there is a frozen weight or a gradient. Values are small whole numbers, so that ties break alike.
"""

import argparse
import random
import sys

import torch
from operator_sweep import compare

import tilec
from tilec.torch._backend import backend

SIZES = 1, 1, 2, 3, 4, 6, 8, 17, 40
MOST_ELEMENTS, LARGEST_VALUE = 200_000, 1e6
# x and y are tensors, a and b axes of x, n the length of axis a, and i has indexes below n.
OPERATORS = """
    x + y; x * y; x - y.sum(); torch.maximum(x, y); torch.where(x > y, x, -y); x.relu(); x.abs() % 3
    x.clamp(-2, 2); x.float().double(); (x > 0).double(); torch.ones_like(x); x.tril({k})
    x + x.sum({a}, True); x - x.amax({a}, True); x * x.select({a}, 0).unsqueeze({a})
    x.transpose({a}, {b}); x.movedim({a}, {b}); x.flatten({a}); x.flatten(0, {a}); x.contiguous()
    x.unflatten({a}, ({d}, -1)); x.reshape({d}, -1); x.reshape(y.shape); x.unsqueeze({a})
    x.squeeze(); x.select({a}, -1); x.narrow({a}, {n} // 2, {n} - {n} // 2); x[..., {k}::{d}]
    x[{k}:]; x.flip({a}); x.roll({k}, {a}); x.chunk(2, {a})[-1]; x.unfold({a}, {d}, 2)
    x.diagonal(0, {a}, {b}); x.expand({d}, *x.shape); x.repeat_interleave({d}, {a}); x.tile({d}, 1)
    torch.cat([x, y], {a}); torch.cat([x, -x, x * 2], {a}); torch.stack([x, x * y], {a})
    F.pad(x, ({k}, {d}), value=1); F.pad(x, (1, 0, 0, 1), mode="replicate")
    x.sum({a}); x.sum(({a}, {b}), True); x.amax({a}); x.min({a}).values; x.argmax({a}).double()
    x.cumsum({a}); x.sort(dim={a}, stable=True).values; (x > 0).any({a}).double()
    x @ x.mT; x.mT @ x; x @ y; F.linear(x, y); torch.tensordot(x, x, ([{a}], [{a}]))
    x.index_select({a}, {i}); x[{i}]; x[..., {i}]; x.gather({a}, x.abs().long() % {n})
    x.index_add({a}, {i}, x.index_select({a}, {i})); x.scatter_add({a}, x.long() % {n}, x)
    x.index_fill({a}, {i}, 2); x.scatter_reduce({a}, x.long() % {n}, -x, "amax")
    x.index_put(({i},), x.new_ones(()), True); x.masked_fill(y > 0, 3)
    F.max_pool2d(x, 2, 1, 1); F.avg_pool2d(x, {d}, 2, divisor_override=1); F.unfold(x, 2)
    F.conv1d(x, x[:, :, :{d}], padding=1); F.conv2d(x, x[..., :{d}, :2], stride={d}, padding={k})
    F.conv2d(x, x[0, :, None, :2, :2], groups=x.shape[1]); F.interpolate(x, scale_factor={d})
    F.conv_transpose1d(x, x.transpose(0, 1)[..., :3], stride={d})
"""
# Their results are not whole, so they come last.
ENDINGS = "x; x.softmax({a}); x.mean({a}); F.layer_norm(x, x.shape[{a}:]); x.var({a}, correction=0)"
WRITES = """x.add_(y.clone()); x.mul_(2); x.select({a}, 0).zero_(); x.copy_(x.flip({a}))
    x.index_add_({a}, {i}, x.index_select({a}, {i})); x[{k}:].neg_(); x.index_fill_({a}, {i}, 1)"""


def forms(text):
    return [form.strip() for line in text.strip().splitlines() for form in line.split(";")]


def statement(form, tensors, draw):
    """The form's text, for tensors that are mostly recent."""
    names = [*tensors]
    x, y = names[-1] if draw.random() < 0.6 else draw.choice(names), draw.choice(names)
    shape = tensors[x].shape or (1,)
    a, b = draw.randrange(len(shape)), draw.randrange(len(shape))
    i = draw.choice([f"ids % {shape[a]}", f"ids[:1] % {shape[a]}", "torch.zeros_like(ids)"])
    text = form.format(a=a, b=b, n=shape[a], i=i, k=draw.randrange(3), d=draw.randint(1, 3))
    return f"(lambda x, y: {text})({x}, {y})"


def is_usable(x):
    return x.dim() < 6 and 0 < x.numel() < MOST_ELEMENTS and x.abs().max() < LARGEST_VALUE


def write_program(inputs, draw, writes):
    """Each line is kept if eager takes it. That is tried on the CPU, which survives a bad index."""
    names = {"torch": torch, "F": torch.nn.functional, "ids": inputs[0]}
    tensors, lines = {"t0": inputs[1].clone(), "t1": inputs[2].clone()}, []
    length = draw.randint(4, 14)
    while len(lines) <= length:
        is_write = writes and draw.random() < 0.15
        choices = ENDINGS if len(lines) == length else WRITES if is_write else OPERATORS
        text = statement(draw.choice(forms(choices)), tensors, draw)
        try:
            result = eval(text, names | tensors)
            if choices is WRITES and 0 in result.stride():  # part of an expanded tensor
                return write_program(inputs, draw, writes)
        except (RuntimeError, IndexError, ValueError):
            continue
        if choices is WRITES or is_usable(result):
            lines.append(f"t{len(tensors)} = {text}")
            tensors[f"t{len(tensors)}"] = result
    returned = [name for name in [*tensors][2:-2] if draw.random() < 0.3] + [*tensors][-2:]
    return "\n    ".join(["def program(ids, t0, t1):", *lines, f"return {', '.join(returned)}"])


def outcome(run, inputs, mode):
    ids, x, y = (each.clone() for each in inputs)
    if mode == "gradients":
        results = run(ids, x.requires_grad_(), y.requires_grad_())
        total = sum(each.sin().sum() for each in results)
        return results, total.grad_fn and torch.autograd.grad(total, (x, y), materialize_grads=True)
    if mode == "weight":  # the second call finds it folded, unless the first has written it
        y = torch.nn.Parameter(y, requires_grad=False)
        run(ids, -x, y)
    return run(ids, x, y), x, y


def fault(text, inputs, compiler, dynamic, mode):
    names = {"torch": torch, "F": torch.nn.functional}
    exec(text, names)
    expected = outcome(names["program"], inputs, mode)
    torch.compiler.reset()
    compiled = torch.compile(names["program"], backend=compiler, dynamic=dynamic)
    try:
        with tilec.torch.report() as report:
            compare(outcome(compiled, inputs, mode), expected, torch.float64, strides=False)
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:900]}"
    return next((left.reason for left in report.left_to_pytorch if "refused" in left.reason), None)


def check(seed, device):
    """What is wrong, unless it is so with no back end but PyTorch's tracing."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = draw.choices(SIZES[:-2], k=draw.randrange(3)) + draw.choices(SIZES, k=2)
    shapes = shape, [size if draw.random() < 0.7 else 1 for size in shape]
    inputs = [torch.randint(99, [draw.choice(SIZES)])]
    inputs += [torch.randint(-3, 4, each).double() for each in shapes]
    dynamic, mode = draw.random() < 0.25, draw.choice(["plain", "weight", "gradients"])
    text = write_program(inputs, draw, writes=mode != "gradients")
    inputs = [x.to(device) for x in inputs]
    found = fault(text, inputs, backend, dynamic, mode)
    if found and not fault(text, inputs, "aot_eager", dynamic, mode):
        return f"seed {seed}, {shapes=}, {dynamic=}, {mode=}\n{text}\n{found}"
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for key, default in {"first": 0, "count": 100, "device": "cpu"}.items():
        parser.add_argument(f"--{key}", type=type(default), default=default)
    options, failures = parser.parse_args(), 0
    for seed in range(options.first, options.first + options.count):
        if found := check(seed, options.device):
            failures += 1
            print(found, flush=True)
    print(f"{failures} of {options.count} are wrong")
    sys.exit(failures > 0)
