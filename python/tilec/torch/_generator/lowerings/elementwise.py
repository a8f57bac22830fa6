"""Elementwise operators, with PyTorch's promotion. Each computes 16-bit floats in `f32`, and rounds
its result as eager does."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from tilec.torch._generator.builder import Builder, Unsupported, Value
from tilec.torch._generator.expression import (
    Access,
    Expression,
    call,
    constant,
    cost,
    index_value,
    load,
    uniform,
    where,
    wide,
)
from tilec.torch._generator.index import (
    Variable,
    axes_of,
    ceil_divide,
    counter,
    product,
    unravel,
)
from tilec.torch._generator.lowerings.registry import fixed, lowers, number
from tilec.torch._generator.steps import Store

Function = Callable[..., Expression]


def elements(builder: Builder, operands: Sequence[Any], dtype: Any) -> list[Expression]:
    """The operands at one element of the result. A tensor is converted to `dtype` and then widened;
    a number, or a tensor with no axes, keeps what digits the wide type can hold."""
    shape = builder.result.shape
    all_frozen = all(each.frozen for each in operands if isinstance(each, Value))
    found = []
    for operand in operands:
        if not isinstance(operand, Value):
            found.append(number(operand, wide(dtype)))
            continue
        if not all_frozen and operand.frozen and cost(operand.element):
            operand = builder.store(operand)
        element = builder.broadcast(operand, shape).at(*axes_of(shape))
        found.append((element.to(dtype) if operand.rank else element).to(wide(dtype)))
    return found


def _result(builder: Builder, element: Expression) -> Value:
    return Value.of(builder.result.shape, lambda _: element.to(builder.result.dtype))


def _arithmetic(function: Function) -> Callable[..., Value]:
    """The lowering of an operator that computes in the type of its result."""

    def lowering(builder: Builder, *operands: Any) -> Value:
        return _result(builder, function(*elements(builder, operands, builder.result.dtype)))

    return lowering


def _comparison(function: Function) -> Callable[..., Value]:
    def lowering(builder: Builder, *operands: Any) -> Value:
        examples = map_arg(builder.node.args, lambda node: node.meta["val"])
        stand_ins = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
        examples = [stand_ins.get(type(each), each) for each in examples]
        dtype = torch.result_type(*examples) if len(examples) == 2 else examples[0].dtype
        common = torch.uint8 if dtype == torch.bool else dtype
        rounded = (x.to(dtype).to(wide(common)) for x in elements(builder, operands, dtype))
        return _result(builder, function(*rounded))

    return lowering


def _logical(symbol: str) -> Callable[..., Value]:
    def lowering(builder: Builder, *operands: Value) -> Value:
        return _result(builder, call(symbol, *elements(builder, operands, torch.bool)))

    return lowering


def _named(function: str) -> Function:
    return functools.partial(call, function)


def _on_floats(function: str, otherwise: Function) -> Function:
    return lambda x: call(function, x) if x.dtype.is_floating_point else otherwise(x)


def _never(_: Expression) -> Expression:
    return constant(False, torch.bool)


def _sign(x: Expression) -> Expression:
    return x if x.dtype == torch.bool else where(x > 0, 1, where(x < 0, constant(-1, x.dtype), 0))


def _power(base: Expression, exponent: Expression) -> Expression:
    if base.dtype == torch.bool:
        return base | ~exponent
    if exponent.kind == "constant" and base.dtype.is_floating_point:
        if abs(exponent.detail) == 0.5:
            return call("sqrt" if exponent.detail > 0 else "rsqrt", base)
        if exponent.detail in (2, 3):
            return base * base if exponent.detail == 2 else base * base * base
    return call("**", base, exponent)


def _ignoring_nan(extreme: str) -> Function:
    return lambda a, b: call(f"f{extreme}" if a.dtype.is_floating_point else f"{extreme}imum", a, b)


def _mish(x: Expression) -> Expression:
    """`x * tanh(log(1 + exp(x)))`, with one `exp`. Past 20 the `tanh` rounds to 1."""
    grown = call("exp", call("minimum", x, 20))
    square = grown * (grown + 2)
    return x * (square / (square + 2))


_SAME_NAME = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sigmoid erf
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh atan2 hypot minimum maximum"""
_ARITHMETIC: dict[str, Function] = {
    **{name: _named(name) for name in _SAME_NAME.split()},
    **{name: _on_floats(name, lambda x: x) for name in ("floor", "ceil", "trunc", "round")},
    "abs": _named("abs"),
    "neg": _named("negative"),
    "sign": _sign,
    "reciprocal": lambda x: 1 / x,
    "relu": lambda x: call("maximum", x, 0),
    "mish": _mish,
    "silu": lambda x: x * call("sigmoid", x),
    "fmin": _ignoring_nan("min"),
    "fmax": _ignoring_nan("max"),
    "mul.Tensor mul.Scalar": _named("*"),
    "div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar": _named("/"),
    "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar": _power,
    "copysign.Tensor copysign.Scalar": _named("copysign"),
    "bitwise_not": _named("~"),
    "bitwise_and.Tensor bitwise_and.Scalar": _named("&"),
    "bitwise_or.Tensor bitwise_or.Scalar": _named("|"),
    "bitwise_xor.Tensor bitwise_xor.Scalar": _named("^"),
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": _named("<<"),
    "__lshift__.Tensor __lshift__.Scalar": _named("<<"),
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": _named(">>"),
    "__rshift__.Tensor __rshift__.Scalar": _named(">>"),
}
_COMPARISONS: dict[str, Function] = {
    **{
        f"{name}.Tensor {name}.Scalar": _named(symbol)
        for name, symbol in zip(
            ["lt", "le", "gt", "ge", "eq", "ne"], ["<", "<=", ">", ">=", "==", "!="]
        )
    },
    "isnan": _on_floats("isnan", _never),
    "isinf": _on_floats("isinf", _never),
    "signbit": _on_floats("signbit", lambda x: x < 0),
}
for _names, _function in _ARITHMETIC.items():
    lowers(_names)(_arithmetic(_function))
for _names, _function in _COMPARISONS.items():
    lowers(_names)(_comparison(_function))
for _names, _symbol in {"and": "&", "or": "|", "xor": "^", "not": "~"}.items():
    lowers(f"logical_{_names}")(_logical(_symbol))


@lowers("add.Tensor add.Scalar")
def add(builder: Builder, a: Any, b: Any, alpha: Any = 1) -> Value:
    return _arithmetic(lambda x, y, scale: x + y * scale)(builder, a, b, alpha)


@lowers("sub.Tensor sub.Scalar")
def subtract(builder: Builder, a: Any, b: Any, alpha: Any = 1) -> Value:
    return _arithmetic(lambda x, y, scale: x - y * scale)(builder, a, b, alpha)


def _dividing(builder: Builder, a: Any, b: Any, function: Function) -> Value:
    x, y = elements(builder, (a, b), builder.result.dtype)
    if not y.dtype.is_floating_point and builder.on_cpu and not (y.kind == "constant" and y.detail):
        builder.check(Value(builder.result.shape, call("!=", y, 0)), "ZeroDivisionError")
    return _result(builder, function(x, y))


@lowers("div.Tensor_mode div.Scalar_mode floor_divide floor_divide.Scalar")
def divide(builder: Builder, a: Any, b: Any, rounding_mode: str | None = "floor") -> Value:
    def truncated(x: Expression, y: Expression) -> Expression:
        if x.dtype.is_floating_point:
            return call("trunc", (x / y).to(builder.result.dtype).widened())
        return call("//", x - call("fmod", x, y), y)

    functions = {None: _named("/"), "floor": _named("//"), "trunc": truncated}
    return _dividing(builder, a, b, functions[rounding_mode])


@lowers("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def remainder(builder: Builder, a: Any, b: Any) -> Value:
    return _dividing(builder, a, b, _named("%"))


@lowers("fmod.Tensor fmod.Scalar")
def fmod(builder: Builder, a: Any, b: Any) -> Value:
    return _dividing(builder, a, b, _named("fmod"))


@lowers("clamp clamp.Tensor")
def clamp(builder: Builder, x: Value, min: Any = None, max: Any = None) -> Value:
    limits = {name: end for name, end in (("maximum", min), ("minimum", max)) if end is not None}
    result, *ends = elements(builder, (x, *limits.values()), builder.result.dtype)
    for name, end in zip(limits, ends):
        result = call(name, result, end)
    return _result(builder, result)


@lowers("where.self")
def select(builder: Builder, condition: Value, a: Value, b: Value) -> Value:
    dtype = builder.result.dtype
    (holds,), (x, y) = elements(builder, [condition], torch.bool), elements(builder, (a, b), dtype)
    return _result(builder, where(holds, x.to(dtype), y.to(dtype)))


@lowers("gelu")
def gelu(builder: Builder, value: Value, approximate: str = "none") -> Value:
    (x,) = elements(builder, [value], builder.result.dtype)
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 * u)
        return _result(
            builder, x * call("sigmoid", math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
        )
    return _result(builder, 0.5 * x * (1 + call("erf", x * math.sqrt(0.5))))


@lowers("_to_copy prims::convert_element_type clone lift_fresh_copy")
def convert(builder: Builder, x: Value, *_: Any, pin_memory: bool = False, **__: Any) -> Value:
    if pin_memory:
        raise Unsupported("its result is in pinned memory")
    return x if x.dtype == builder.result.dtype else _result(builder, x.element)


@lowers("copy")
def copy(builder: Builder, _: Value, source: Value, non_blocking: bool = False) -> Value:
    shape = builder.result.shape
    extra = [0] * (source.rank - len(shape))
    return _result(builder, builder.broadcast(source, shape).at(*extra, *axes_of(shape)))


def _filled(builder: Builder, fill: Any, options: dict[str, Any]) -> Value:
    if options.get("pin_memory"):
        raise Unsupported("its result is in pinned memory")
    return _result(builder, number(fill, builder.result.dtype))


@lowers("full full_like")
def full(builder: Builder, _: Any, fill_value: Any, **options: Any) -> Value:
    return _filled(builder, fill_value, options)


@lowers("scalar_tensor")
def scalar_tensor(builder: Builder, value: Any, **options: Any) -> Value:
    return _filled(builder, value, options)


@lowers("empty.memory_format empty_strided empty_permuted new_empty_strided")
def empty(builder: Builder, *_: Any, **options: Any) -> Value:
    return _filled(builder, 0, options)


@lowers("arange.start_step")
def arange(builder: Builder, start: Any, _: Any, step: Any = 1, **__: Any) -> Value:
    whole = not any(isinstance(x, float | tuple) for x in (start, step))
    exact = torch.float64 if builder.on_cpu else wide(builder.result.dtype)
    dtype = torch.int64 if whole or not builder.result.dtype.is_floating_point else exact
    position = index_value(axes_of(builder.result.shape)[0]).to(dtype)
    return _result(builder, position * number(step, dtype) + number(start, dtype))


@lowers("prims::iota")
def iota(builder: Builder, length: Any, *, start: Any, step: Any, **_: Any) -> Value:
    return arange(builder, start, length, step)


@lowers("native_dropout")
def dropout(builder: Builder, x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False or fixed(p) == 0 or 0 in x.shape:
        return x, Value(x.shape, constant(True, torch.bool))
    # Four numbers cost about as much as one.
    seed, order, fours = builder.seed(), x.memory_order(), ceil_divide(product(x.shape), 4)
    is_single = product(x.shape) == 1
    shape, order = ((4,), [0]) if is_single else (x.shape, order)
    flags = builder.buffer(shape, torch.bool, order)
    n, draw = counter(fours), Variable(4, style="whole")
    place = dict(zip(order, unravel(n * 4 + draw, [shape[axis] for axis in order])))
    at = tuple(place[axis] for axis in range(len(shape)))
    is_kept = call(">=", uniform(seed, n, draw), p)
    origins, builder.origins = builder.origins, [builder.node]
    builder.add("closed", (n, draw), [Store(Access(flags, at), is_kept)])
    builder.origins, flags.label = origins, "Kept"
    mask = Value(x.shape, load(flags, [0])) if is_single else Value.stored(flags)
    scaled = x.element.widened() * mask.element.to(wide(x.dtype)) * (1 / (1 - p) if p < 1 else 0)
    return Value(x.shape, scaled.to(x.dtype), tuple(origins)), mask


@lowers("_assert_async.msg")
def assertion(builder: Builder, holds: Value, message: str) -> None:
    inert = re.sub(r"[^\w .,:;()<=>+*/-]", " ", message, flags=re.ASCII)
    builder.check(holds.map(lambda element: element.to(torch.bool)), inert)
