"""The two operators that stand for a kernel in PyTorch's dispatcher.

An operator there either makes its outputs or writes its arguments, and only the first kind can have
a gradient. A kernel may be called in both ways, so it gets one of each.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._library.autograd import make_autograd_impl
from torch._library.custom_ops import CustomOpDef

from tilec._autograd import Error, no_gradient_message, prepare_join, refuse_tangents
from tilec._kernel import Kernel
from tilec._shapes import Parameter, Signature
from tilec._symbols import ELEMENT_TYPES

_DEVICES = ("CPU", "CUDA")


def _refuse(gradient: Any, message: str) -> Any:
    raise Error(message)


# torch.compile traces the backward pass before anyone asks for it. As an operator, a refusal waits
# until that pass is run, so that compiled inference works in grad mode.
refuse_gradient = torch.library.custom_op(
    "tilec::refuse_gradient",
    _refuse,
    mutates_args=(),
    schema="(Tensor gradient, str message) -> Tensor",
)
refuse_gradient.register_fake(lambda gradient, message: gradient.new_empty(()))


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _one_or_tuple(results: Iterable[Any]) -> Any:
    listed = tuple(results)
    return listed[0] if len(listed) == 1 else listed or None


def _dtype(name: str | None) -> Any:
    """None for a type variable."""
    return getattr(torch, ELEMENT_TYPES[name].long_name) if name in ELEMENT_TYPES else None


def cast_for_autocast(
    signature: Signature, named: dict[str, Any], device: str, usual: Any
) -> dict[str, Any]:
    """Float inputs take their declared type. A type variable takes the region's, unless an output
    that is given, or an f64 tensor, says otherwise. Eight bits need a scale, so nothing is cast to
    or from them."""
    floats = [
        (p, named[name])
        for name, p in signature.tensors.items()
        if isinstance(named.get(name), torch.Tensor) and named[name].is_floating_point()
    ]
    kept = {p.type: t.dtype for p, t in floats if p.output or t.itemsize in (1, 8)}
    cast = dict(named)
    for p, tensor in floats:
        dtype = _dtype(p.type) or kept.get(p.type, usual)
        eligible = tensor.device.type == device and tensor.itemsize in (2, 4) and dtype.itemsize > 1
        if eligible and not p.output and dtype.is_floating_point and p.type not in named:
            cast[p.name] = tensor.to(dtype)
    return cast


class Form:
    """It has a result for each output that is not optional: the tensor that it made, or an empty
    one if it was given that output."""

    def __init__(self, kernel: Kernel, signature: Signature, in_place: bool) -> None:
        self.kernel, self.signature, self.in_place = kernel, signature, in_place
        self.program = kernel._program()
        self.results = [p for p in signature.outputs.values() if not p.optional]
        self.autocast_types: dict[str, Any] = {}  # by device, in place of the region's own
        # May run a call that is being traced in another way; else it returns NotImplemented.
        self.reroute: Callable[[Sequence[Any]], Any] = lambda _: NotImplemented
        parameters, free = signature.parameters.values(), signature.free_dimensions
        self.required = [p.name for p in parameters if p.is_required and not p.output]
        if in_place:
            self.arguments = [*signature.parameters, *signature.dimensions]
        else:
            self.required += free
            optional = [p.name for p in parameters if not p.is_required and not p.output]
            self.arguments = self.required + optional

    def schema(self) -> str:
        # PyTorch 2.11 fails on a written argument that is left at its default.
        plain = [*self.required, *(self.signature.outputs if self.in_place else ())]
        last_plain = max(map(self.arguments.index, plain), default=-1)
        declarations = []
        for place, name in enumerate(self.arguments):
            kind = "Scalar" if name in self.signature.parameters else "SymInt"
            kind = "Tensor" if name in self.signature.inputs else kind
            kind = f"Tensor(a{place}!)" if name in self.signature.outputs else kind
            kind += "" if name in self.required else "?"
            declarations.append(f"{kind} {name}{'=None' if place > last_plain else ''}")
        return f"({', '.join(declarations)}) -> ({', '.join('Tensor' for _ in self.results)})"

    def register(self, definition: Any, name: str, autocast: bool) -> None:
        """Initialises `definition`, a CustomOpDef."""
        library, _, short_name = name.partition("::")
        CustomOpDef.__init__(definition, library, short_name, self.schema(), self._run)
        definition.register_kernel(None, self._run)
        definition.register_fake(self._make_fakes)
        self.definition, self.overload = definition, definition._opoverload
        self._usual_autograd = make_autograd_impl(self.overload, definition)
        for device in _DEVICES:
            definition._lib.impl(short_name, self._autograd, f"Autograd{device}", with_keyset=True)
            if autocast:
                cast = functools.partial(self._autocast, device)
                definition._lib.impl(short_name, cast, f"Autocast{device}")

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        return {name: value for name, value in zip(self.arguments, values) if value is not None}

    def _check_declarations(self) -> None:
        """A decorated kernel follows the constants that it names, but a traced graph cannot."""
        program = self.kernel._program()
        if program is not self.program and program.parameters != self.program.parameters:
            raise Error(
                f"the parameters of {self.signature.name} have changed since it became an operator"
                "\nhint: call tilec.torch.op again"
            )

    def _run(self, *values: Any) -> Any:
        self._check_declarations()
        named = self.named(values)
        with torch.no_grad():  # the graph has been seen to
            outputs = dict(zip(self.signature.outputs, as_tuple(self.kernel._launch(**named))))
        return _one_or_tuple(
            named[p.name].new_empty(0) if p.name in named else outputs[p.name] for p in self.results
        )

    def _tensors(self, named: Mapping[str, Any]) -> list[tuple[Parameter, Any]]:
        parameters = self.signature.parameters.values()
        return [(p, named[p.name]) for p in parameters if p.is_tensor and p.name in named]

    def _make_fakes(self, *values: Any) -> Any:
        self._check_declarations()
        named = self.named(values)
        sizes, tensors = self.signature.bind(named), self._tensors(named)
        types = {p.type: tensor.dtype for p, tensor in reversed(tensors)}
        has_f64 = any(not _dtype(name) and t == torch.float64 for name, t in types.items())
        unbound = torch.float64 if has_f64 else torch.float32
        return _one_or_tuple(
            tensors[0][1].new_empty(
                0 if p.name in named else sizes.shape(p),
                dtype=_dtype(p.type) or types.get(p.type, unbound),
            )
            for p in self.results
        )

    def _autograd(self, keys: Any, *values: Any) -> Any:
        """The usual kernel for custom operators drops tangents, and gradients through writes."""
        name, tensors = self.signature.name, self._tensors(self.named(values))
        refuse_tangents(name, (tensor for _, tensor in tensors))
        if not self.in_place:
            results = self.reroute(values)
            return self._usual_autograd(keys, *values) if results is NotImplemented else results
        inputs = {p.name: tensor for p, tensor in tensors if not p.output}
        outputs = {p.name: tensor for p, tensor in tensors if p.output}
        refuse = functools.partial(refuse_gradient, message=no_gradient_message(name))
        join = prepare_join(name, inputs, outputs, refuse)
        # Not under no_grad, or torch.compile would take the writes for ones that autograd ignores.
        with torch._C._AutoDispatchBelowAutograd():
            results = self.overload.redispatch(keys & torch._C._after_autograd_keyset, *values)
        if join:
            join(y for p, y in zip(self.results, as_tuple(results)) if p.name not in outputs)
        return results

    def _autocast(self, device: str, *values: Any) -> Any:
        kind = device.lower()
        usual = self.autocast_types.get(kind) or torch.get_autocast_dtype(kind)
        key = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, f"Autocast{device}"))
        with torch._C._ExcludeDispatchKeyGuard(key):
            named = cast_for_autocast(self.signature, self.named(values), kind, usual)
            return self.overload(*(named.get(name) for name in self.arguments))
