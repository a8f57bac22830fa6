"""Chooses what a launch in PyTorch's autograd keeps for its backward kernel: the option `save`."""

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from tilec._core import Error
from tilec._kernel import Kernel
from tilec._shapes import Signature
from tilec._symbols import ELEMENT_TYPES

OUTPUT, ROWS = "output", "rows"
_MOST_PRODUCTS = 2
_WORTH_SAVING = 1 << 14  # elements of an input; below that, computing again costs less


class KeptOutput:
    """Notices a write to an output, after which the backward kernel computes it again.

    Autograd gets the output's `.data`, which counts its writes apart, so it does not refuse them.
    """

    def __init__(self, output: Any) -> None:
        self.watched = output.detach()
        self.watched.data = output.new_empty(0)  # keeps the count of writes, and frees the memory
        self.version = self.watched._version

    def has_changed(self) -> bool:
        return bool(self.watched._version != self.version)


def _likely(number: Any) -> Any:
    """The value that a traced size has in this call, without a guard on it; else 0."""
    return (number.node.hint or 0) if hasattr(number, "node") else number


def _describe(
    signature: Signature, tensors: dict[str, Any], others: Mapping[str, Any]
) -> dict[str, Any]:
    """Names a launch's sizes and types, since its tensors may be fake."""
    shapes = {k: SimpleNamespace(shape=[*map(_likely, x.shape)]) for k, x in tensors.items()}
    named = signature.bind(shapes | {k: _likely(number) for k, number in others.items()}).numbers
    for name, tensor in tensors.items():
        parameter = signature.tensors[name]
        if parameter.type not in ELEMENT_TYPES:
            named[str(parameter.type)] = tensor.dtype
        if parameter.optional:
            named[name] = True
    return named


def _count_read(
    kernel: Kernel, signature: Signature, wanted: list[str], named: dict[str, Any], save: int | str
) -> int:
    """How many of the parameters that `save` adds the backward kernel needs."""
    saving = kernel.options(save=save)
    added = [fields[0] for fields in saving._program().parameters[len(signature.parameters) :]]
    text = saving.grad(*wanted).emit("ir", **named)
    return max((i + 1 for i, name in enumerate(added) if f"load {name}[" in text), default=0)


@functools.lru_cache(maxsize=1024)
def _choices(_: Signature) -> dict[tuple[Any, ...], int | str]:
    return {}


def choose_saving(
    kernel: Kernel,
    signature: Signature,
    names: Sequence[str],
    others: Mapping[str, Any],
    tensors: Sequence[Any],
    needs: Sequence[bool],
) -> int | str:
    """A count of values, OUTPUT or ROWS. Any choice gives the right gradients, so one that is
    made for some constants and sizes serves the rest."""
    if not any(_likely(x.numel()) >= _WORTH_SAVING for x in tensors):
        return 0
    choices, key = _choices(signature), (*names, *(x.dtype for x in tensors), *needs)
    if key in choices:
        return choices[key]
    if {"save", "grad"} & dict(kernel._options).keys() or signature.outputs.keys() & set(names):
        return 0
    wanted = [name for name, need in zip(names, needs) if need]
    try:
        named = _describe(signature, dict(zip(names, tensors)), others)
        read = functools.partial(_count_read, kernel, signature, wanted, named)
        choice: int | str = read(_MOST_PRODUCTS)
        if not choice and len(signature.outputs) == 1:
            choice = next((save for save in (ROWS, OUTPUT) if read(save)), 0)
    except (
        Error,
        ArithmeticError,
    ):  # the plain launch, or its backward pass, reports what is wrong
        return 0
    return choices.setdefault(key, choice)
