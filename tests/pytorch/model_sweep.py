"""Compiles the models of `architectures.py` with the back end, and compares with eager.

    python tests/pytorch/model_sweep.py [--device cuda] [--dtype bfloat16] [--autocast]
                                        [--train] [--dynamic] [--width 64] [NAME ...]

Eager in `float64` is the reference. A result is wrong if it is several times further from that than
eager's own in the same type. So now and then is a gradient whose forward pass has a near tie, as
between two pixels of a pooling window: try another --length before looking for a fault.
"""

import argparse
import copy
import sys

import torch
from architectures import ARCHITECTURES
from torch.utils._pytree import tree_leaves, tree_map_only

import tilec
from tilec.torch._backend import backend

TIMES_EAGERS_ERROR = 4
LEAST_TOLERANCE = 1e-5


def without_chance(model):
    """Dropout draws other numbers than eager's. As made, some layers silence their branches."""
    for layer in model.modules():
        for name, value in vars(layer).items():
            if isinstance(value, float) and ("drop" in name or name == "p"):
                setattr(layer, name, 0.0)
    for weight in model.parameters():
        if weight.numel() and weight.min() == weight.max():
            weight.data += 0.2 * torch.randn_like(weight)
    return model


def converted(inputs, device, dtype):
    def convert(x):
        return x.to(device, dtype if x.is_floating_point() else x.dtype)

    return tree_map_only(torch.Tensor, convert, inputs)


def outcome(model, run, inputs, options, autocast):
    """The outputs by name, and in training the gradients and the buffers."""
    dtype, draw = getattr(torch, options.dtype), torch.Generator(options.device).manual_seed(0)
    with torch.set_grad_enabled(options.train), torch.autocast(options.device, dtype, autocast):
        leaves = tree_leaves(run(**inputs))
    outputs = [y for y in leaves if isinstance(y, torch.Tensor) and y.is_floating_point()]
    found = {f"output {place}": y.detach() for place, y in enumerate(outputs)}
    if options.train:
        outputs, weights = [y for y in outputs if y.requires_grad], dict(model.named_parameters())
        weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        seeds = [torch.randn(y.shape, generator=draw, device=y.device).to(y) for y in outputs]
        gradients = torch.autograd.grad(outputs, [*weights.values()], seeds, materialize_grads=True)
        found |= dict(zip(weights, gradients)) | dict(model.named_buffers())
    return found


def faults(actual, eager, exact, dtype):
    """A gradient that is 0 but for rounding is measured against the others."""
    sizes = {name: x.double().square().mean().sqrt().item() for name, x in exact.items()}
    floor = sorted(sizes.values())[len(sizes) // 2] / 10
    for name, wanted in exact.items():
        if (actual[name].dtype, actual[name].shape) != (eager[name].dtype, eager[name].shape):
            yield f"{name} has another type or shape"
            continue
        ours, theirs = ((x[name].double() - wanted).square().mean().sqrt() for x in (actual, eager))
        allowed = TIMES_EAGERS_ERROR * theirs + max(torch.finfo(dtype).eps, LEAST_TOLERANCE) * max(
            sizes[name], floor
        )
        if not ours <= allowed and theirs.isfinite():
            yield f"{name} of size {sizes[name]:.2g} is off by {ours:.2g}; eager's by {theirs:.2g}"


def example(name, options):
    torch.manual_seed(0)
    model, make_inputs = ARCHITECTURES[name](options.width)
    dtype = torch.float32 if options.autocast else getattr(torch, options.dtype)
    model = without_chance(model).to(options.device, dtype).train(options.train)
    return model, lambda *sizes: converted(make_inputs(*sizes), options.device, dtype)


def check(name, options):
    """What is wrong, and the report."""
    torch.compiler.reset()
    model, make_inputs = example(name, options)
    plain, wide = copy.deepcopy(model), copy.deepcopy(model).double()
    if hasattr(wide, "set_experts_implementation"):  # the grouped product has no float64
        wide.set_experts_implementation("eager")
    compiled = torch.compile(model, backend=backend, dynamic=options.dynamic)
    sizes = [(options.batch, options.length), (options.batch + 1, options.length + 2)]
    wrong = []
    with tilec.torch.report() as report, torch.backends.cudnn.flags(True, allow_tf32=False):
        for inputs in (make_inputs(*each) for each in sizes[: 1 + options.dynamic]):
            eager = outcome(plain, plain, inputs, options, options.autocast)
            exact = outcome(
                wide, wide, converted(inputs, options.device, torch.float64), options, False
            )
            actual = outcome(model, compiled, inputs, options, options.autocast)
            wrong += faults(actual, eager, exact, getattr(torch, options.dtype))
    return wrong, report


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ARCHITECTURES))
    defaults = {"device": "cpu", "dtype": "float32", "width": 64, "batch": 3, "length": 10}
    for key, default in defaults.items():
        parser.add_argument(f"--{key}", type=type(default), default=default)
    for flag in ("--train", "--dynamic", "--autocast"):
        parser.add_argument(flag, action="store_true")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    options, failed = parse(sys.argv[1:]), False
    for name in options.names or ARCHITECTURES:
        wrong, report = check(name, options)
        print(f"{'wrong' if wrong else 'right':6}{name}", *wrong, report, sep="\n  ", flush=True)
        failed |= bool(wrong)
    sys.exit(failed)
