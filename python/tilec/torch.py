"""Kernels as PyTorch custom operators, which autograd and torch.compile understand."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tilec._core import Error
from tilec._kernel import Kernel
from tilec._shapes import Signature
from tilec._symbols import ELEMENT_TYPES

__all__ = ["op"]


def op(kernel: Kernel, backward: Kernel | None = None, *, name: str | None = None) -> Any:
    """Registers an operator that takes the kernel's inputs and returns its outputs.

    A dimension that only outputs have becomes an argument, after those without a default.

    The parameters of `backward` are matched by name. Each is an input, output or scalar of the
    kernel; or `DY`, the gradient of output `Y`; or `DX`, where it writes the gradient of input `X`.
    """
    forward = _Operator(kernel)
    gradient = _Gradient(forward, _Operator(backward)) if backward else None
    registered = forward.register(name)
    if gradient:
        gradient.attach(registered)
    return registered


def _unused_name(wanted: str) -> str:
    names = itertools.chain([wanted], (f"{wanted}_{count}" for count in itertools.count(2)))
    return "tilec::" + next(name for name in names if not hasattr(torch.ops.tilec, name))


class _Operator:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.signature = signature = Signature(kernel.__name__, kernel._program().parameters)
        if not signature.outputs or not signature.inputs:
            raise Error(f"{kernel.__name__} needs an input tensor and an output to be an operator")
        given = [p for p in signature.parameters if not p.output]
        required = [p.name for p in given if p.default is None] + signature.free_dimensions
        self.optional = [p.name for p in given if p.default is not None]
        self.arguments = required + self.optional

    def _schema(self) -> Iterator[str]:
        for name in self.arguments:
            if name in self.signature.inputs:
                yield f"Tensor {name}"
            elif name in self.signature.free_dimensions:
                yield f"SymInt {name}"
            else:
                yield f"Scalar? {name}=None" if name in self.optional else f"Scalar {name}"

    def register(self, name: str | None = None) -> Any:
        results = ", ".join("Tensor" for _ in self.signature.outputs)
        registered = torch.library.custom_op(
            name or _unused_name(self.kernel.__name__),
            self._run,
            mutates_args=(),
            schema=f"({', '.join(self._schema())}) -> ({results})",
        )
        registered.register_fake(self._make_outputs)
        return registered

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        return {name: value for name, value in zip(self.arguments, values) if value is not None}

    def _run(self, *values: Any) -> Any:
        return self.kernel(**self.named(values))

    def _make_outputs(self, *values: Any) -> Any:
        named = self.named(values)
        sizes = self.signature.bind(named)
        types = {p.type: named[name].dtype for name, p in reversed(self.signature.inputs.items())}
        model = named[next(iter(self.signature.inputs))]
        outputs = tuple(
            model.new_empty(self.signature.shape(output, sizes), dtype=_dtype(output.type, types))
            for output in self.signature.outputs.values()
        )
        return outputs[0] if len(outputs) == 1 else outputs


def _dtype(name: str, variables: Mapping[str, Any]) -> Any:
    if name in ELEMENT_TYPES:
        return getattr(torch, ELEMENT_TYPES[name].long_name)
    return variables.get(name, torch.float32)


class _Gradient:
    def __init__(self, forward: _Operator, backward: _Operator) -> None:
        self.forward, self.backward = forward, backward
        inputs, outputs = forward.signature.inputs, forward.signature.outputs
        self.tensors = [name for name in backward.arguments if name in inputs or name in outputs]
        self.incoming = [f"D{name}" for name in outputs]
        known = {*forward.arguments, *outputs, *self.incoming, *forward.signature.dimensions}
        strays = [name for name in backward.arguments if name not in known | set(backward.optional)]
        strays += [n for n in backward.signature.outputs if n[0] != "D" or n[1:] not in inputs]
        if strays:
            raise Error(
                f"{strays[0]} of {backward.kernel.__name__} matches nothing in "
                f"{forward.kernel.__name__}\nhint: name a parameter as the forward kernel does, "
                "or with a D in front for its gradient"
            )

    def attach(self, registered: Any) -> None:
        self.registered = self.backward.register()
        registered.register_autograd(self._differentiate, setup_context=self._save)

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        outputs = dict(zip(self.forward.signature.outputs, _as_tuple(output)))
        named = self.forward.named(inputs)
        ctx.save_for_backward(*((named | outputs)[name] for name in self.tensors))
        sizes = self.forward.signature.bind(named)
        ctx.numbers = {name: sizes[name] for name in self.backward.arguments if name in sizes}
        constant = [y for name, y in outputs.items() if f"D{name}" not in self.backward.arguments]
        ctx.mark_non_differentiable(*constant)

    def _differentiate(self, ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        known = ctx.numbers | dict(zip(self.incoming, incoming))
        known |= dict(zip(self.tensors, ctx.saved_tensors))
        results = self.registered(*(known.get(name) for name in self.backward.arguments))
        gradients = dict(zip(self.backward.signature.outputs, _as_tuple(results)))
        for name, needed in zip(self.forward.arguments, ctx.needs_input_grad):
            if needed and f"D{name}" not in gradients:
                raise Error(
                    f"{name} needs a gradient, but {self.backward.kernel.__name__} has no D{name}"
                )
        return tuple(gradients.get(f"D{name}") for name in self.forward.arguments)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
