"""Plain launches in PyTorch's autograd, autocast and torch.func, through derived backward kernels.

The extension sends a launch here only if one of those has a say in it.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from tilec import _core
from tilec._autograd import Error, check_writable, is_tracing, refuse_tangents
from tilec._kernel import Kernel
from tilec._operators import as_tuple, cast_for_autocast
from tilec._saving import OUTPUT, ROWS, KeptOutput, choose_saving
from tilec._shapes import Signature

_is_transforming = torch._C._are_functorch_transforms_active
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor


class Backward:
    """The backward kernel for some of a kernel's tensors, and how its parameters match."""

    def __init__(self, kernel: Kernel, forward: Signature, wanted: tuple[str, ...]) -> None:
        self.kernel = kernel.grad(*wanted)
        theirs = list(signature_of(self.kernel).parameters.values())
        mine = list(forward.parameters.values())
        self.incoming = {p.name: q for p, q in zip(mine, theirs) if p.output}
        added = theirs[len(mine) :]
        self.gradients = dict(zip(wanted, (q for q in added if q.output)))
        self.before = {
            name: q.name
            for name in forward.outputs
            for q in added
            if not q.output and q.name.rstrip("_") == f"{name}_before"
        }

    def arguments(
        self, named: Mapping[str, Any], incoming: Mapping[str, Any], models: Mapping[str, Any]
    ) -> dict[str, Any]:
        """`named` is what the launch was given, and `models` its outputs' shapes and types."""
        given = dict(named)
        for name, parameter in self.incoming.items():
            before, gradient = given.pop(name, None), incoming.get(name)
            if before is not None and name in self.before:
                given[self.before[name]] = before
            if gradient is not None:
                given[parameter.name] = gradient.contiguous()
            elif name in models and (before is not None or not parameter.optional):
                like = next(each for each in incoming.values() if each is not None)
                given[parameter.name] = like.new_zeros(models[name][0], dtype=models[name][1])
        for name, parameter in self.gradients.items():
            if parameter.optional:
                given[parameter.name] = torch.zeros_like(named[name])
        return given


@functools.lru_cache(maxsize=1024)
def _signature(name: str, program: _core.Program) -> Signature:
    return Signature(name, program)


def signature_of(kernel: Kernel) -> Signature:
    return _signature(kernel.__name__, kernel._program())


@functools.lru_cache(maxsize=1024)
def backward_of(kernel: Kernel, forward: Signature, wanted: tuple[str, ...]) -> Backward:
    """`wanted` is in the order of the parameters."""
    return Backward(kernel, forward, wanted)


def check_unchanged(kernel: Kernel, program: _core.Program) -> None:
    if kernel._program() is not program:
        raise Error(
            f"cannot differentiate through {kernel.__name__}: a constant or a helper that it names "
            "has changed since the launch\nhint: pass such a value as a parameter"
        )


class _Call(NamedTuple):
    """A launch, but for its tensors. It writes none of them: a given output is copied first."""

    kernel: Kernel
    signature: Signature
    names: list[str]  # of the tensors, in the order of the parameters
    others: dict[str, Any]

    def run(self, tensors: Sequence[Any], save: int | str = 0) -> Any:
        named = dict(zip(self.names, tensors), **self.others)
        for name in self.signature.outputs:
            if name in named:
                named[name] = named[name].clone()
        return (self.kernel.options(save=save) if save else self.kernel)._launch(**named)


class _Opaque:
    """torch.func looks inside tuples, but not inside this."""

    def __init__(self, call: _Call) -> None:
        self.call = call


def _save(ctx: Any, call: _Call, tensors: Sequence[Any], results: Any) -> None:
    """`tensors` are the launch's, and then those that only the backward kernel reads."""
    ctx.call, ctx.program = call, call.kernel._program()
    ctx.save_for_backward(*tensors)
    if isinstance(results, tuple):
        outputs = zip(call.signature.outputs, results)
        ctx.models = {name: (y.shape, y.dtype) for name, y in outputs if y is not None}
        ctx.set_materialize_grads(False)
    else:
        ctx.models = {}


def _differentiate(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
    kernel, signature, names, others = ctx.call
    check_unchanged(kernel, ctx.program)
    needs = ctx.needs_input_grad[1:]
    if all(gradient is None for gradient in incoming):
        return (None,) * (1 + len(names))
    backward = backward_of(kernel, signature, tuple(k for k, need in zip(names, needs) if need))
    kept = ctx.saved_tensors
    named = dict(zip(names, kept), **others)
    given = backward.arguments(named, dict(zip(signature.outputs, incoming)), ctx.models)
    if torch.is_grad_enabled() or _is_transforming():
        results = _apply(backward.kernel, signature_of(backward.kernel), given)
    else:
        for name, parameter in backward.gradients.items():  # it writes all of each, so no zeros
            given[parameter.name] = named[name].new_empty(named[name].shape)
        launched, saved = backward.kernel, kept[len(names) :]
        if saved and not (ctx.output and ctx.output.has_changed()):
            launched = launched.options(save=ctx.saving)
            places = list(signature_of(launched).parameters)[len(signature.parameters) :]
            given.update(zip(places, saved))
        results = launched._launch(**given)
    gradients = iter(as_tuple(results))
    return None, *[next(gradients) if need else None for need in needs]


class KernelLaunch(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Any) -> Any:
        saving = ctx.saving = choose_saving(*call, tensors, ctx.needs_input_grad[1:])
        results, ctx.output = call.run(tensors, 0 if saving == OUTPUT else saving), None
        if isinstance(saving, str):
            results, _, *rows = results if saving == ROWS else (results, None)
            ctx.output = KeptOutput(results)
            tensors += (results.data, *rows)
        elif saving:
            tensors += results[-saving:]
            results = results[0] if len(results) == saving + 1 else results[:-saving]
        _save(ctx, call, tensors, results)
        return results

    backward = staticmethod(_differentiate)


class TransformedLaunch(torch.autograd.Function):  # type: ignore[misc]
    """The form that torch.func needs, which takes several times as long to apply."""

    @staticmethod
    def forward(opaque: _Opaque, *tensors: Any) -> Any:
        return opaque.call.run(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _save(ctx, inputs[0].call, inputs[1:], output)

    backward = staticmethod(_differentiate)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        name = ctx.call.signature.name
        raise Error(f"{name} has no forward-mode derivative, which jvp and jacfwd need")

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], opaque: _Opaque, *tensors: Any) -> Any:
        """One launch for each member of the batch."""
        if not info.batch_size:
            raise Error(f"cannot map {opaque.call.signature.name} over an empty batch")
        members = [
            [x] * info.batch_size if axis is None else x.unbind(axis)
            for x, axis in zip(tensors, axes[1:])
        ]
        results = [TransformedLaunch.apply(opaque, *member) for member in zip(*members)]
        if not isinstance(results[0], tuple):
            return torch.stack(results), 0
        stacked = tuple(None if ys[0] is None else torch.stack(ys) for ys in zip(*results))
        return stacked, tuple(None if y is None else 0 for y in stacked)


def _apply(kernel: Kernel, signature: Signature, named: dict[str, Any]) -> Any:
    names = [name for name in signature.tensors if isinstance(named.get(name), torch.Tensor)]
    tensors = [named.pop(name) for name in names]
    call = _Call(kernel, signature, names, named)
    if _is_transforming():
        return TransformedLaunch.apply(_Opaque(call), *tensors)
    return KernelLaunch.apply(call, *tensors)


def _shares_memory(output: str, tensors: Mapping[str, Any]) -> bool:
    if any(map(_is_wrapped, tensors.values())):
        return False
    address = tensors[output].untyped_storage().data_ptr()
    return any(x.untyped_storage().data_ptr() == address for k, x in tensors.items() if k != output)


def _apply_in_place(kernel: Kernel, signature: Signature, named: dict[str, Any]) -> Any:
    """Autograd follows a launch on copies of the given outputs, and then the copies back."""
    tensors = {k: x for k, x in named.items() if isinstance(x, torch.Tensor)}
    given = {name: tensors.get(name) for name in signature.outputs if name in named}
    if any(y is None or _shares_memory(name, tensors) for name, y in given.items()):
        return NotImplemented
    check_writable(signature.name, given)
    copies = {name: tensors[name].clone() for name in given}
    results = as_tuple(_apply(kernel, signature, named | copies))
    outputs = [
        tensors[name].copy_(y) if name in given else y
        for name, y in zip(signature.outputs, results)
    ]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def divert(kernel: Kernel, values: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """The launch's result, or NotImplemented if it is to go on as any other."""
    signature = signature_of(kernel)
    named = dict(zip(signature.parameters, values), **keywords)
    if len(named) != len(values) + len(keywords) or is_tracing() or not signature.outputs:
        return NotImplemented
    watched = in_place = False
    for name, value in list(named.items()):
        if value is None:
            del named[name]
        elif name in signature.tensors:
            in_place |= name in signature.outputs
            watched |= isinstance(value, torch.Tensor) and value.requires_grad
        elif isinstance(value, torch.Tensor):
            if value.requires_grad:  # a number has no gradient, which the usual way reports
                return NotImplemented
            named[name] = value.item() if value.dim() == 0 else value
    if forward_ad._current_level >= 0 and not _is_transforming():
        refuse_tangents(signature.name, (x for x in named.values() if isinstance(x, torch.Tensor)))
    casts = torch._C._is_any_autocast_enabled() and not in_place
    for device in ("cpu", "cuda") if casts else ():
        if torch.is_autocast_enabled(device):
            named = cast_for_autocast(signature, named, device, torch.get_autocast_dtype(device))
    if (watched and torch.is_grad_enabled()) or _is_transforming():
        return (_apply_in_place if in_place else _apply)(kernel, signature, named)
    return kernel._launch(**named) if casts else NotImplemented
