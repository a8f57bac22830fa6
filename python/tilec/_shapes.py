"""Output shapes from a kernel's declarations, for sizes that may be PyTorch's symbolic integers.

A real launch never comes here: the library binds and checks its arguments.
"""

import ast
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tilec._core import Error
from tilec._symbols import BUILTINS

_FUNCTIONS = {"__builtins__": {"cdiv": BUILTINS["cdiv"], "min": min, "max": max}}


class Parameter(NamedTuple):
    name: str
    output: bool
    type: str
    extents: list[ast.expr]  # none unless it is a tensor
    default: float | None


def _evaluate(expression: ast.expr, sizes: Mapping[str, Any]) -> Any:
    return eval(compile(ast.Expression(expression), "<extent>", "eval"), _FUNCTIONS, sizes)


def _parse(declaration: str, output: bool) -> Parameter:
    node: Any = ast.parse(f"def _({declaration}): pass").body[0]
    parameter, defaults = node.args.args[0], node.args.defaults
    named = {"inf": float("inf"), "nan": float("nan")}
    default = _evaluate(defaults[0], named) if defaults else None
    if not isinstance(parameter.annotation, ast.Subscript):
        return Parameter(parameter.arg, output, "", [], default)
    type_name, index = ast.unparse(parameter.annotation.value), parameter.annotation.slice
    extents = index.elts if isinstance(index, ast.Tuple) else [index]
    return Parameter(parameter.arg, output, type_name, extents, default)


def _names(extent: ast.expr) -> list[str]:
    names = (node.id for node in ast.walk(extent) if isinstance(node, ast.Name))
    return [name for name in names if name not in _FUNCTIONS["__builtins__"]]


def _is_linear(extent: ast.expr) -> bool:
    return not any(
        isinstance(node, ast.Call | ast.FloorDiv | ast.Mod | ast.Pow | ast.LShift | ast.RShift)
        for node in ast.walk(extent)
    )


class Signature:
    def __init__(self, name: str, declarations: Iterable[tuple[str, bool]]) -> None:
        self.name = name
        self.parameters = [_parse(*declaration) for declaration in declarations]
        self.inputs = {p.name: p for p in self.parameters if p.extents and not p.output}
        self.outputs = {p.name: p for p in self.parameters if p.output}
        numbers = {p.name for p in self.parameters if not p.extents}
        names = (name for p in self.parameters for extent in p.extents for name in _names(extent))
        self.dimensions = [name for name in dict.fromkeys(names) if name not in numbers]
        self._origins = self._find_origins(numbers)
        self.free_dimensions = [name for name in self.dimensions if name not in self._origins]

    def _find_origins(self, numbers: set[str]) -> dict[str, tuple[Parameter, int]]:
        """The input and axis from which each dimension follows, in an order fit for solving."""
        axes = [(p, axis) for p in self.inputs.values() for axis in range(len(p.extents))]
        axes.sort(key=lambda at: not isinstance(at[0].extents[at[1]], ast.Name))
        origins: dict[str, tuple[Parameter, int]] = {}
        for parameter, axis in axes * len(self.dimensions):
            extent = parameter.extents[axis]
            unknown = [
                name for name in _names(extent) if name not in origins and name not in numbers
            ]
            if len(unknown) == 1 and _is_linear(extent):
                origins[unknown[0]] = parameter, axis
        return origins

    def bind(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The value of every dimension, scalar and constant."""
        sizes = {p.name: p.default for p in self.parameters if p.default is not None}
        sizes |= {name: value for name, value in arguments.items() if name not in self.inputs}
        for name, (parameter, axis) in self._origins.items():
            shape = arguments[parameter.name].shape
            if len(shape) != len(parameter.extents):
                expected = len(parameter.extents)
                raise Error(
                    f"{parameter.name} of {self.name} needs {expected} axes, not {len(shape)}"
                )
            base, next_up = (_evaluate(parameter.extents[axis], sizes | {name: n}) for n in (0, 1))
            sizes[name] = (shape[axis] - base) // (next_up - base)
        return sizes

    def shape(self, parameter: Parameter, sizes: Mapping[str, Any]) -> list[Any]:
        return [_evaluate(extent, sizes) for extent in parameter.extents]
