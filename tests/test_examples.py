"""Every kernel in examples/ against its NumPy reference, on every target that this machine has."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import references as ref
import tilec

FOLDER = Path(__file__).parent.parent / "examples"
FLOATS = ("f32", "f16", "bf16", "f64")
TOLERANCES = {"float64": 1e-12, "float32": 5e-5, "float16": 4e-3, "bfloat16": 3e-2}
SHAPES = ("ragged", "single", "empty", "large")


@dataclass
class Example:
    """A kernel, its reference, and the reference's sizes for each of SHAPES."""

    name: str
    reference: Callable
    sizes: list
    types: tuple = FLOATS
    atomic: bool = False

    def job(self, shape, element):
        return self.reference(ref.Data(element), *self.sizes[SHAPES.index(shape)])


MATRICES = [(37, 71), (1, 1), (0, 5), (301, 1029)]
IMAGES = [(19, 71), (1, 1), (3, 0), (131, 517)]
PRODUCTS = [(19, 37, 71), (1, 1, 1), (3, 5, 0), (270, 263, 301)]
ROTATIONS = [(19, 3, 22), (1, 1, 2), (0, 2, 8), (300, 4, 64)]
HEADS = [
    (2, 6, 2, 19, 23, 20, 12),
    (1, 1, 1, 1, 1, 1, 1),
    (1, 2, 1, 0, 3, 8, 8),
    (1, 4, 2, 270, 300, 64, 64),
]
CLASSES = [(13, 301), (1, 1), (0, 5), (70, 5003)]
# fmt: off
EXAMPLES = [
    Example("add:add", ref.add, MATRICES, ("f32", "bf16", "u8", "i64")),
    Example("atomics:histogram", ref.histogram, [(1003, 7), (1, 1), (0, 3), (300_001, 100)],
            ("f32",), atomic=True),
    Example("atomics:embedding_bag_backward", ref.embedding_bag_backward,
            [(7, 19, 23, 5), (1, 1, 1, 1), (3, 4, 0, 2), (65, 300, 1000, 50)], atomic=True),
    Example("attention:attention", ref.attention,
            [(2, 6, 2, 19, 71, 20, 12), (1, 1, 1, 1, 1, 1, 1), (1, 2, 1, 3, 0, 8, 8),
             (1, 4, 2, 300, 270, 64, 64)]),
    Example("attention:attention", functools.partial(ref.attention, causal=False),
            [(1, 3, 3, 35, 21, 17, 33), (1, 8, 2, 1, 517, 80, 96), (1, 2, 1, 0, 3, 8, 8),
             (2, 2, 1, 130, 517, 32, 32)], ("f32",)),
    Example("attention_backward:forward", ref.attention_forward, HEADS, ("f32",)),
    Example("attention_backward:backward", ref.attention_backward, HEADS, ("f32",), atomic=True),
    Example("attention:attention_blocks", ref.attention,
            [(2, 6, 2, 5, 37, 20, 12), (1, 1, 1, 1, 1, 1, 1), (1, 2, 1, 3, 0, 8, 8),
             (1, 4, 2, 32, 300, 64, 64)], ("f32",)),
    Example("attention:attention_split", ref.attention_split,
            [(2, 6, 2, 71, 20, 12), (1, 1, 1, 1, 1, 1), (1, 2, 1, 0, 8, 8),
             (2, 8, 2, 2053, 64, 64)]),
    Example("conv:conv2d", ref.conv2d,
            [(2, 11, 9, 5, 3, 2, 7, 2, 1, 2), (1, 1, 1, 1, 1, 1, 1, 1, 0, 1),
             (1, 4, 4, 0, 3, 3, 2, 1, 0, 1), (2, 20, 21, 32, 3, 3, 40, 1, 1, 1)],
            (*FLOATS, "i32")),
    Example("conv:max_pool", ref.max_pool,
            [(2, 11, 9, 5, 3, 2, 1), (1, 1, 1, 1, 1, 1, 0), (0, 4, 4, 2, 3, 2, 1),
             (2, 57, 56, 67, 2, 2, 0)], (*FLOATS, "u8", "i64")),
    Example("cross_entropy:forward", ref.cross_entropy_forward, CLASSES),
    Example("cross_entropy:backward", ref.cross_entropy_backward, CLASSES),
    Example("dropout:dropout", ref.dropout,
            [(1003, 2**63 + 12345, 0.3), (1, 1, 0.0), (0, 1, 0.5), (40_001, 7, 0.5)]),
    Example("fp8:quantise_rows", ref.quantise_rows, MATRICES, ("bf16",)),
    Example("fp8:tensor_scaled", ref.tensor_scaled, PRODUCTS, ("f32",)),
    Example("fp8:row_scaled", ref.row_scaled, PRODUCTS, ("f32",)),
    Example("fp8:block_scaled", ref.block_scaled,
            [(19, 37, 71, 16), (1, 1, 1, 128), (3, 5, 0, 128), (270, 263, 301, 128)], ("f32",)),
    Example("fp8:weights_only", ref.weights_only, PRODUCTS, ("bf16",)),
    Example("gated:gated_linear", ref.gated_linear, PRODUCTS),
    Example("swiglu:swiglu", ref.swiglu, MATRICES, ("f32", "bf16")),
    Example("jacobi:heat", ref.heat, [(19, 71, 3), (1, 1, 2), (0, 5, 1), (131, 517, 8)], ("f32",)),
    Example("linear:linear_gelu", ref.linear_gelu, PRODUCTS),
    Example("matmul:matmul", ref.matmul, PRODUCTS, (*FLOATS, "i32")),
    Example("matmul_core:matmul_core", ref.matmul_core, [(37,), (1,), (0,), (256,)], ("i64",)),
    Example("median:network", ref.median_network, IMAGES, ("f32", "u8", "f16")),
    Example("median:sorting", ref.median_sorting, IMAGES, ("f32", "u8", "f16")),
    Example("norms:rms_norm", ref.rms_norm, MATRICES),
    Example("norms:layer_norm", ref.layer_norm, MATRICES),
    Example("paged_attention:decode", ref.paged_decode,
            [(6, 2, 20, 7, [23, 0, 14, 1]), (1, 1, 1, 1, [1]), (2, 1, 8, 4, []),
             (8, 2, 64, 16, [700, 33, 256])]),
    Example("quantised:int4_matmul", ref.int4_matmul,
            [(19, 37, 71, 8), (1, 1, 1, 2), (3, 5, 0, 8), (70, 263, 512, 64)]),
    Example("quantised:int8_matmul", ref.int8_matmul, PRODUCTS),
    Example("rope:half_split", ref.rope_half_split, ROTATIONS),
    Example("rope:interleaved", ref.rope_interleaved, ROTATIONS),
    Example("sobel:sobel", ref.sobel, IMAGES, ("u8",)),
    Example("softmax:softmax", ref.softmax, MATRICES),
    Example("tf32:linear_tf32", ref.linear_tf32, PRODUCTS, ("f32",)),
    Example("tf32:matmul_tf32", ref.matmul_tf32, PRODUCTS, ("f32",)),
]
# These differ from another in a few lines, and are left out of the sweeps over targets.
VARIANTS = [
    Example("attention:attention_window", ref.attention_window,
            [(2, 6, 2, 19, 71, 20, 12, 9), (1, 1, 1, 1, 1, 1, 1, 1), (1, 2, 1, 3, 0, 8, 8, 4),
             (1, 2, 2, 700, 730, 64, 64, 400)], ("bf16",)),
    Example("attention:attention_packed", ref.attention_packed,
            [(6, 2, 20, 12, [23, 0, 71, 1]), (1, 1, 1, 1, [1]), (2, 1, 8, 8, []),
             (4, 2, 64, 64, [300, 33, 512, 129])], ("bf16",)),
    Example("attention:attention_paged", ref.attention_paged,
            [(6, 2, 3, 20, 7, [23, 0, 14, 1]), (1, 1, 1, 1, 1, [1]), (2, 1, 2, 8, 4, []),
             (4, 2, 270, 64, 16, [700, 273, 256])], ("bf16",)),
]
# fmt: on


def load(example):
    file, name = example.name.split(":")
    return getattr(tilec.load(FOLDER / f"{file}.tile"), name)


def run(kernel, job, **options):
    """The kernel's outputs by name, after checking that it left its inputs alone."""
    arguments = {name: np.copy(x) if np.ndim(x) else x for name, x in job.arguments.items()}
    start = {name: x.copy() for name, x in job.start.items()}
    results = kernel.options(**options)(**arguments, **start)
    for name, x in job.arguments.items():
        assert np.asarray(arguments[name]).tobytes() == np.asarray(x).tobytes(), name
    return dict(zip(job.expected, results if isinstance(results, tuple) else [results]))


def check(outputs, job):
    for name, expected in job.expected.items():
        actual, expected = outputs[name], ref.wide(expected)
        assert actual.shape == expected.shape, name
        tolerance = 0 if job.exact else TOLERANCES.get(actual.dtype.name, 0)
        typical = np.sqrt((expected**2).sum() / max(expected.size, 1))
        np.testing.assert_allclose(
            ref.wide(actual), expected, tolerance, tolerance * typical, False, name
        )


def need(target):
    if target not in tilec.targets():
        pytest.skip(f"this machine cannot run {target}")


def launches():
    """Each shape in the first type, then the other types. The quick run compiles each kernel once.

    The interpreter is too slow for the large shapes. PoCL compiles slowly, so OpenCL gets one
    launch of each kernel here, and another in the test of `precise`.
    """
    for example in EXAMPLES + VARIANTS:
        first, *others = example.types
        cases = [(shape, first) for shape in SHAPES] + [("ragged", other) for other in others]
        for target in ("interp", "cpu", "opencl", "cuda"):
            for shape, element in cases + [
                ("large", other) for other in others if target == "cuda"
            ]:
                plain = (shape, element) == ("ragged", first)
                if (target == "interp" and shape == "large") or (target == "opencl" and not plain):
                    continue
                if example in VARIANTS and (target == "opencl" or (target == "cpu" and not plain)):
                    continue
                quick = target == "interp" or (target == "cpu" and plain)
                marks = () if quick else pytest.mark.slow
                name = f"{example.name}-{target}-{shape}-{element}"
                yield pytest.param(example, target, shape, element, id=name, marks=marks)


@pytest.mark.parametrize(("example", "target", "shape", "element"), list(launches()))
def test_example_matches_its_reference(example, target, shape, element):
    need(target)
    kernel, job = load(example), example.job(shape, element)
    outputs = run(kernel, job, target=target, threads=1)
    check(outputs, job)
    if target == "cpu":
        check(run(kernel, job, target=target, threads=2), job)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "opencl", "cuda"])
@pytest.mark.parametrize("example", [e for e in EXAMPLES if not e.atomic], ids=lambda e: e.name)
def test_precise_gives_the_interpreters_bits(example, target):
    need(target)
    kernel, job = load(example), example.job("ragged", example.types[0])
    expected = run(kernel, job, target="interp", math="precise")
    check(expected, job)
    for name, actual in run(kernel, job, target=target, math="precise").items():
        bits = f"u{actual.itemsize}"
        np.testing.assert_array_equal(actual.view(bits), expected[name].view(bits), name)


def test_every_kernel_has_a_reference():
    kernels = {
        f"{path.stem}:{name}" for path in FOLDER.glob("*.tile") for name in vars(tilec.load(path))
    }
    assert kernels == {example.name for example in EXAMPLES + VARIANTS}


def test_the_philox_reference_gives_the_known_answer():
    assert ref.philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
