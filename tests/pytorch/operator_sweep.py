"""Compiles the samples of PyTorch's OpInfo database with the back end, and compares with eager.

    python tests/pytorch/operator_sweep.py [--samples 4] [--dtypes float32,int64] [--dynamic]
                                           [--gradients] [--seed 0] [--share 0.1]
                                           [--device cuda] [NAME ...]

An operator is *compiled* if kernels were launched for it and nothing was left to PyTorch. Any
operator must give eager's values, types, shapes and strides.
"""

import argparse
import random
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import tilec
from tilec.torch._backend import backend

# Their values are unspecified, or drawn from a generator that the back end uses in its own way.
UNCOMPARABLE = ("empty", "dropout", "resize_", "jiterator", "_attention_forward")
TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def name_of(info):
    return ".".join(filter(None, (info.name, info.variant_test_name)))


def operators():
    return [info for info in op_db if not any(word in info.name for word in UNCOMPARABLE)]


def tensors_in(values):
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def converted(values, old, new):
    return tree_map_only(torch.Tensor, lambda x: x.to(new) if x.dtype == old else x, values)


def outcome(function, calls, gradients):
    """The results of the calls, and then the gradients of their arguments."""
    torch.manual_seed(0)
    calls = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), calls)
    results = function(calls)
    outputs = [y for y in tensors_in(results) if y.requires_grad and not y.is_complex()]
    inputs = [x for x in tensors_in(calls) if x.requires_grad]
    if not (gradients and outputs):
        return results, []
    seeds = [torch.randn(y.shape).to(y.device, y.dtype) for y in outputs]
    found = torch.autograd.grad(outputs, inputs, seeds, allow_unused=True, materialize_grads=True)
    return results, list(found)


def compare(actual, expected, dtype, strides):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(wanted, torch.Tensor) or wanted.layout != torch.strided:
            continue
        if wanted.dtype == torch.complex32:
            got, wanted = got.cfloat(), wanted.cfloat()
        tolerance = max(TOLERANCES.get(each, 0) for each in (dtype, wanted.dtype))
        tolerance = 2e-4 if wanted.is_complex() else tolerance * wanted.is_floating_point()
        scale = wanted.detach().abs().nan_to_num(0, 0, 0).mean().item() if tolerance else 0
        margin = tolerance * (1 + scale) if wanted.numel() else 0
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=margin, equal_nan=True)
        if strides and wanted.numel():
            steps = zip(got.stride(), wanted.stride(), wanted.shape)
            assert all(a == b or size == 1 for a, b, size in steps), "the strides differ"


def fault(info, calls, dtype, options, compiler):
    """What is wrong with the compiled calls, if anything is."""

    def function(calls):
        return [info.op(*arguments, **keywords) for arguments, keywords in calls]

    expected = outcome(function, calls, options.gradients)
    torch.compiler.reset()
    compiled = torch.compile(function, backend=compiler, dynamic=options.dynamic)
    try:
        actual = outcome(compiled, calls, options.gradients)
        try:
            compare(actual[0], expected[0], dtype, strides=True)
        except AssertionError:
            if dtype not in (torch.float16, torch.bfloat16):
                raise
            # Some of eager's operators round each step to 16 bits.
            wide = outcome(function, converted(calls, dtype, torch.float32), gradients=False)
            compare(actual[0], converted(wide[0], torch.float32, dtype), dtype, strides=True)
        compare(actual[1], expected[1], dtype, strides=False)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def check(info, dtype, options):
    """One of "compiled", "views", "left" or "untraceable", or "wrong"; and the details. An operator
    is untraceable if it fails with no back end but PyTorch's tracing."""
    differentiable = options.gradients and info.supports_autograd and dtype.is_floating_point
    torch.manual_seed(options.seed)
    samples = list(info.sample_inputs(options.device, dtype, requires_grad=differentiable))
    chosen = random.Random(options.seed).sample(samples, min(len(samples), options.samples))
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in chosen]
    with tilec.torch.report() as report:
        found = fault(info, calls, dtype, options, backend)
    for call, sample in zip(calls, chosen) if found else ():
        found = fault(info, [call], dtype, options, backend)
        if found:
            theirs = fault(info, [call], dtype, options, "aot_eager")
            return "untraceable" if theirs else "wrong", f"{found[:900]}\n  {sample.summary()}"
    if refused := [left for left in report.left_to_pytorch if "refused" in left.reason]:
        return "wrong", refused[0].reason
    if report.left_to_pytorch or not report.graphs:
        return "left", ", ".join({f"{x.operator} ({x.reason})" for x in report.left_to_pytorch})
    return "compiled" if any(graph.launches for graph in report.graphs) else "views", ""


def sweep(infos, options):
    """Yields a name, a type, a verdict and details for each operator and type that it takes."""
    for info in infos:
        for dtype in (getattr(torch, name) for name in options.dtypes.split(",")):
            if dtype in info.supported_dtypes(options.device):
                with warnings.catch_warnings(), torch.backends.cudnn.flags(True, allow_tf32=False):
                    warnings.simplefilter("ignore")
                    yield name_of(info), dtype, *check(info, dtype, options)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="operators, as OpInfo names them")
    parser.add_argument("--samples", type=int, default=4, help="for each operator and type")
    parser.add_argument("--dtypes", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--share", type=float, default=1.0, help="of the operators")
    options = parser.parse_args(arguments)
    infos = [info for info in operators() if not options.names or name_of(info) in options.names]
    draw = random.Random(options.seed)
    return [info for info in infos if draw.random() < options.share], options


if __name__ == "__main__":
    counts = Counter()
    for name, dtype, verdict, details in sweep(*parse(sys.argv[1:])):
        counts[verdict] += 1
        print(f"{verdict:12}{name} {dtype} {details}", flush=True)
    print(dict(counts))
    sys.exit(counts["wrong"] > 0)
