"""Kernels as PyTorch custom operators, which autograd, autocast and the tracers understand."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._subclasses.fake_tensor import is_fake

from tilec._autograd import Error, is_jit_tracing
from tilec._core import VERSION
from tilec._gradients import backward_of, check_unchanged, signature_of
from tilec._kernel import Kernel
from tilec._operators import Form, as_tuple, refuse_gradient
from tilec._saving import OUTPUT, ROWS, choose_saving
from tilec._shapes import Signature

_made: dict[object, "Operator"] = {}  # by origin, so that unpickling registers nothing twice
_digests: dict[str, str] = {}  # of the text behind each name that a user chose


def op(kernel: Kernel, backward: Kernel | None = None, *, name: str | None = None) -> Any:
    """Registers an operator that takes the kernel's inputs and returns its outputs.

    A dimension that only outputs have becomes an argument, after those without a default. Given
    outputs too, in the kernel's own order or by name, the operator writes them in place.

    The gradient is derived, unless `backward` is given. Its parameters are matched by name. Each is
    an input, output or scalar of the kernel; or `DY`, the gradient of output `Y`; or `DX`, where it
    writes the gradient of input `X`.
    """
    made = _made[_origin(kernel, backward, name)] = Operator(kernel, backward, name)
    return made


def _origin(kernel: Kernel, backward: Kernel | None, name: str | None) -> object:
    return name, *((each._source, each._options) for each in (kernel, backward) if each)


def _restore(kernel: Kernel, backward: Kernel | None, name: str | None) -> Any:
    return _made.get(_origin(kernel, backward, name)) or op(kernel, backward, name=name)


def _digest(*kernels: Kernel | None) -> str:
    texts = [(each.__name__, each._text(), each._options) for each in kernels if each]
    return hashlib.sha256(repr((VERSION, texts)).encode()).hexdigest()[:16]


def _unused_name(wanted: str) -> str:
    names = itertools.chain([wanted], (f"{wanted}_{count}" for count in itertools.count(2)))
    return "tilec::" + next(name for name in names if not hasattr(torch.ops.tilec, name))


def _forget_older_graphs(name: str, digest: str) -> None:
    """PyTorch's caches know an operator only by its name. Ours hold a digest; a user's does not."""
    if _digests.get(name, digest) != digest:
        torch.compiler.reset()
    if _digests.get(name) != digest:
        _digests[name] = digest
        tags = torch.compiler.config.cache_key_tag
        torch.compiler.config.cache_key_tag = f"{tags} {name}={digest}"


class Operator(CustomOpDef):  # type: ignore[misc]
    """To PyTorch's tools, such as opcheck, it is the form in which the kernel is most at home: the
    one that writes in place if the kernel updates an output. A call takes whichever form fits."""

    def __init__(
        self, kernel: Kernel, backward: Kernel | None, name: str | None, backward_to: str = ""
    ) -> None:
        self.kernel, self._backward, self._chosen_name = kernel, backward, name
        signature = Signature(kernel.__name__, kernel._program())
        if not signature.outputs:
            raise Error(f"{kernel.__name__} needs an output to be an operator")
        if name and name.count("::") != 1:
            raise Error(f"an operator's name has the form library::name, unlike {name!r}")
        self._making, self._writing = Form(kernel, signature, False), Form(kernel, signature, True)
        gradient = _Gradient(self._making, backward) if backward else _Derived(self._making)
        self._updates = any(p.updated for p in signature.outputs.values())
        # torch.compile traces __call__, and plain lists and numbers are the easiest for it.
        self._outputs = list(signature.outputs)
        self._results = [p.name for p in self._making.results]
        self._least_axes = {
            p.name: len(p.extents) - p.leading_axes
            for p in signature.parameters.values()
            if p.extents is not None
        }

        digest = _digest(kernel, backward)
        if name:
            _forget_older_graphs(name, digest)
        writes_first = not backward and (self._updates or not signature.inputs)
        own = self._writing if writes_first else self._making
        for form in (self._making, self._writing):
            definition = self if form is own else CustomOpDef.__new__(CustomOpDef)
            wanted = f"{backward_to or kernel.__name__}_{digest}{'_' if form.in_place else ''}"
            chosen = name if name and form is own else _unused_name(wanted)
            form.register(definition, chosen, autocast=not backward_to)
        if self._results:
            self.register_autograd(gradient.differentiate, setup_context=gradient.save)
        if isinstance(gradient, _Derived) and not backward_to:
            self._making.reroute = gradient.run_saving

    def _in_kernels_order(self, values: Sequence[Any]) -> bool:
        """Whether the positional arguments count the outputs among them."""
        if len(values) > len(self._making.arguments):
            return True
        for value, usual, own in zip(values, self._making.arguments, self._writing.arguments):
            usual_is_tensor = usual in self._least_axes
            if own not in self._least_axes or (usual_is_tensor and usual in self._making.required):
                continue
            if isinstance(value, torch.Tensor) and not usual_is_tensor:
                if value.dim() > 0 or self._least_axes[own] == 0:
                    return True
            # Either reading fits, and an output that is updated is seldom meant to start as zeros.
            elif isinstance(value, (torch.Tensor, torch.fx.Proxy)) and self._updates:
                return True
        return False

    def _name_arguments(self, values: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        order = (self._writing if self._in_kernels_order(values) else self._making).arguments
        if len(values) > len(order):
            raise Error(f"{self._name} takes {len(order)} arguments, but was given {len(values)}")
        named = dict(zip(order, values))
        for name, value in keywords.items():
            if name in named:
                raise Error(f"{self._name} was given {name} twice")
            named[name] = value
        return {
            name: value if name in self._least_axes else _number(name, value)
            for name, value in named.items()
            if value is not None
        }

    def name_launch(self, values: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any] | None:
        """The arguments of a plain launch by name, or None if the operator cannot take them."""
        named = dict(zip(self._writing.arguments, values))
        count = len(values) + len(keywords)
        named.update(keywords)
        writes = any(named.get(name) is not None for name in self._outputs)
        form = self._writing if writes else self._making
        for name, value in named.items():
            is_tensor = isinstance(value, torch.Tensor)
            fits = name in form.arguments and (is_tensor or name not in self._least_axes)
            if value is not None and not fits:
                return None
        return named if len(named) == count else None

    def __call__(self, /, *values: Any, **keywords: Any) -> Any:
        named = self._name_arguments(values, keywords)
        form = self._writing if any(name in named for name in self._outputs) else self._making
        for name in named:
            if name not in form.arguments:
                raise Error(f"{self._name} has no argument {name}")
        for name in form.required:
            if name not in named:
                raise Error(f"{self._name} needs {name}")
        if not any(name in named for name in self._least_axes):
            raise Error(f"{self._name} needs a tensor")
        results = form.overload(*[named.get(name) for name in form.arguments])
        made = dict(zip(self._results, as_tuple(results)))
        outputs = [named[name] if name in named else made.get(name) for name in self._outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def register_autograd(self, /, *arguments: Any, **named: Any) -> None:
        self._making.reroute = lambda _: NotImplemented
        CustomOpDef.register_autograd(self._making.definition, *arguments, **named)

    def register_vmap(self, /, *arguments: Any, **named: Any) -> Any:
        return CustomOpDef.register_vmap(self._making.definition, *arguments, **named)

    def register_autocast(self, device_type: str, cast_inputs: Any) -> None:
        """Under autocast, type variables take this type in place of the region's."""
        for form in (self._making, self._writing):
            form.autocast_types[device_type] = cast_inputs

    def __deepcopy__(self, _: object) -> "Operator":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (self.kernel, self._backward, self._chosen_name)


def _number(name: str, value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.dim() > 0:
        return value
    watched = torch.autograd.forward_ad.unpack_dual(value).tangent is not None
    if watched or is_jit_tracing() or (value.requires_grad and torch.is_grad_enabled()):
        raise Error(
            f"{name} is a number, which neither a gradient nor a trace can follow\n"
            f"hint: declare it as a tensor with no axes, {name}: f32[()]"
        )
    return value.item()


@functools.cache
def _backward_operator(kernel: Kernel, forward: str) -> Operator:
    """The tensors that it gets have their types already, wherever backward() is called. It is named
    after the forward operator, because that is all by which PyTorch's disk cache finds a graph."""
    return Operator(kernel, None, None, backward_to=forward)


class _Derived:
    """The backward pass of the form that makes its outputs, by the derived kernel."""

    def __init__(self, forward: Form) -> None:
        self.forward = forward

    def run_saving(self, values: Sequence[Any]) -> Any:
        """In a graph that torch.compile traces, an operator that saves values takes its place."""
        form, named = self.forward, self.forward.named(values)
        tensors = {name: named.pop(name) for name in form.signature.tensors if name in named}
        needs = [x.requires_grad for x in tensors.values()]
        traced = any(map(is_fake, tensors.values())) and torch.compiler.is_compiling()
        plain = torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active()
        if not (traced and plain and any(needs)) or len(form.results) < len(form.signature.outputs):
            return NotImplemented
        saving = choose_saving(
            form.kernel, form.signature, [*tensors], named, [*tensors.values()], needs
        )
        return (
            _SavingCall.apply(*values, (self, saving))
            if saving and saving != OUTPUT
            else NotImplemented
        )

    def save(
        self,
        ctx: Any,
        inputs: Sequence[Any],
        output: Any,
        saving: int | str = 0,
        kept: Sequence[Any] = (),
    ) -> None:
        """`kept` are the values of the parameters that the option `save` adds."""
        named, tensors = self.forward.named(inputs), self.forward.signature.tensors
        ctx.saving = saving
        ctx.program = self.forward.kernel._program()
        ctx.saved = [name for name in tensors if name in named]
        ctx.save_for_backward(*(named[name] for name in ctx.saved), *kept)
        ctx.numbers = {k: v for k, v in named.items() if k in self.forward.signature.parameters}
        for name in ctx.saved:
            del ctx.numbers[name]
        outputs = zip(self.forward.results, as_tuple(output))
        ctx.models = {p.name: (y.shape, y.dtype) for p, y in outputs}
        # A backward graph from the disk cache is not traced again, but needs its operator.
        if any(is_fake(named[name]) for name in ctx.saved):
            with contextlib.suppress(Error):  # differentiate() raises it, if it is ever called
                self._derive(ctx)

    def _derive(self, ctx: Any) -> tuple[tuple[str, ...], Any, Operator]:
        form = self.forward
        needs = dict(zip(form.arguments, ctx.needs_input_grad))
        wanted = tuple(name for name in ctx.saved if needs.get(name))
        backward = backward_of(form.kernel, form.signature, wanted)
        kernel = backward.kernel.options(save=ctx.saving) if ctx.saving else backward.kernel
        return wanted, backward, _backward_operator(kernel, form.definition._name)

    def differentiate(self, ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        form = self.forward
        check_unchanged(form.kernel, ctx.program)
        wanted, backward, operator = self._derive(ctx)
        named = ctx.numbers | dict(zip(ctx.saved, ctx.saved_tensors))
        gradients = {p.name: gradient for p, gradient in zip(form.results, incoming)}
        given = backward.arguments(named, gradients, ctx.models)
        places = list(signature_of(operator.kernel).parameters)[len(form.signature.parameters) :]
        given.update(zip(places, ctx.saved_tensors[len(ctx.saved) :]))
        results = dict(zip(wanted, as_tuple(operator(**given))))
        return tuple(results.get(name) for name in form.arguments)


class _SavingCall(torch.autograd.Function):  # type: ignore[misc]
    """Takes an operator's arguments, and then its _Derived and the option `save`."""

    @staticmethod
    def forward(ctx: Any, *values: Any) -> Any:
        values, (ctx.derived, saving) = values[:-1], values[-1]
        form = ctx.derived.forward
        operator = _backward_operator(form.kernel.options(save=saving), form.definition._name)
        results = operator(**form.named(values))
        outputs, kept = results[: len(form.results)], results[len(form.results) :]
        ctx.derived.save(
            ctx, values, outputs, saving, (*outputs, *kept[1:]) if saving == ROWS else kept
        )
        return outputs if len(outputs) > 1 else outputs[0]

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        return *ctx.derived.differentiate(ctx, *incoming), None


class _Gradient:
    """The same by a kernel that the user wrote. What that cannot give, it refuses."""

    def __init__(self, forward: Form, backward: Kernel) -> None:
        self.forward, self.backward = forward, backward
        mine, theirs = forward.signature, Signature(backward.__name__, backward._program())
        takes = Form(backward, theirs, in_place=False)
        known = {*mine.parameters, *mine.dimensions, *(f"D{name}" for name in mine.outputs)}
        strays = [name for name in takes.required if name not in known]
        strays += [name for name in theirs.outputs if name[0] != "D" or name[1:] not in mine.inputs]
        if strays:
            raise Error(
                f"{strays[0]} of {theirs.name} matches nothing in {mine.name}\nhint: name a "
                "parameter as the forward kernel does, or with a D in front for its gradient"
            )
        self.takes = takes.arguments
        self.gives = {name: p.optional for name, p in theirs.outputs.items()}
        self.operator = _backward_operator(backward, mine.name)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        signature, named = self.forward.signature, self.forward.named(inputs)
        outputs = {p.name: y for p, y in zip(self.forward.results, as_tuple(output))}
        ctx.models = {k: (v.shape, v.dtype) for k, v in named.items() if k in signature.inputs}
        ctx.saved = [name for name in self.takes if name in ctx.models or name in outputs]
        ctx.save_for_backward(*((named | outputs)[name] for name in ctx.saved))
        numbers = signature.bind(named).numbers
        ctx.numbers = {name: numbers[name] for name in self.takes if name in numbers}
        ctx.mark_non_differentiable(*(y for k, y in outputs.items() if f"D{k}" not in self.takes))

    def differentiate(self, ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        arguments = self.forward.arguments
        needed = [name for name, needs in zip(arguments, ctx.needs_input_grad) if needs]
        gradients = self._launch(ctx, incoming, needed)
        for name in needed:
            if f"D{name}" not in gradients:
                shape, dtype = ctx.models[name]
                refusal = refuse_gradient(incoming[0], self._missing(name))
                gradients[f"D{name}"] = refusal.to(dtype).expand(shape)
        return tuple(gradients[f"D{name}"] if name in needed else None for name in arguments)

    def _launch(self, ctx: Any, incoming: Sequence[Any], needed: list[str]) -> dict[str, Any]:
        known = ctx.numbers | dict(zip(ctx.saved, ctx.saved_tensors))
        known |= {f"D{p.name}": gradient for p, gradient in zip(self.forward.results, incoming)}
        given = {name: known[name] for name in self.takes if name in known}
        for name in needed:
            if self.gives.get(f"D{name}"):
                shape, dtype = ctx.models[name]
                given[f"D{name}"] = incoming[0].new_zeros(shape, dtype=dtype)
        return dict(zip(self.gives, as_tuple(self.operator(**given))))

    def _missing(self, name: str) -> str:
        return f"{name} needs a gradient, but {self.backward.__name__} has no D{name}"
