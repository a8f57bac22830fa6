"""PyTorch's symbolic numbers, as indexes and formulas."""

from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from tilec.torch._generator.expression import Buffer
from tilec.torch._generator.index import Index, Shape, Symbol, larger, product, smaller
from tilec.torch._generator.steps import Binding, Formula, Opaque

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_UNKNOWN_SIZE = 256  # the guess for a size that comes from data


class Sizes:
    """The symbols of one graph. Each is bound to the first input or result that shows its value."""

    def __init__(self) -> None:
        self._symbols: dict[Any, Symbol] = {}
        self._bound: set[Any] = set()

    def number(self, number: Any) -> Index | Formula:
        if isinstance(number, torch.SymFloat | torch.SymBool):
            dtype = torch.float64 if isinstance(number, torch.SymFloat) else torch.bool
            return Formula(PythonPrinter().doprint(number.node.expr), dtype)
        return self.index(number)

    def index(self, size: Any) -> Index:
        if isinstance(size, int):
            return size
        return self._convert(size.node.expr, size.node.shape_env)

    def shape(self, sizes: Any) -> Shape:
        return tuple(map(self.index, sizes))

    def are_known(self, example: Any) -> bool:
        """Whether the steps so far give every symbol of a tensor or a number its value."""
        return all(number.node.expr.free_symbols <= self._bound for number, _ in _numbers(example))

    def bind(self, example: Any, source: Buffer | Opaque) -> list[Binding]:
        bindings = []
        for number, path in _numbers(example):
            formula = number.node.expr
            if formula.is_Symbol and formula not in self._bound:
                self._bound.add(formula)
                bindings.append(Binding(self._symbol(formula, number.node.shape_env), source, path))
        return bindings

    def _symbol(self, formula: Any, environment: Any) -> Symbol:
        if formula not in self._symbols:
            example = formula.xreplace(environment.backed_var_to_val)
            likely = int(example) if example.is_Integer else _UNKNOWN_SIZE
            bounds = environment.bound_sympy(formula)  # a jagged tensor's ragged size has none
            floor = int(bounds.lower) if bounds is not None and bounds.lower.is_Integer else None
            self._symbols[formula] = Symbol(PythonPrinter().doprint(formula), likely, floor)
        return self._symbols[formula]

    def _convert(self, formula: Any, environment: Any) -> Index:
        if formula.is_Integer:
            return int(formula)
        kind = type(formula).__name__
        if not all(part.is_integer for part in formula.args):
            return self._symbol(formula, environment)
        parts = [self._convert(part, environment) for part in formula.args]
        if kind in ("Add", "Mul"):
            return sum(parts) if kind == "Add" else product(parts)
        if kind in ("Pow", "PowByNatural") and isinstance(parts[1], int) and parts[1] >= 0:
            return product([parts[0]] * parts[1])
        if kind in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
            return parts[0] // parts[1] if kind.endswith("Div") else parts[0] % parts[1]
        if kind in ("Min", "Max") and len(parts) == 2:
            return (smaller if kind == "Min" else larger)(*parts)
        return self._symbol(formula, environment)


def _numbers(example: Any) -> list[tuple[Any, str]]:
    """The symbolic numbers in a value, each with the Python text that gets it from the value."""
    found = [(example, "")]
    if isinstance(example, list | tuple):
        found = [(n, f"[{i}]{path}") for i, x in enumerate(example) for n, path in _numbers(x)]
    elif isinstance(example, torch.Tensor) and not example.is_nested:
        found = [(size, f".size({axis})") for axis, size in enumerate(example.shape)]
        if example.layout == torch.strided:
            found += [(step, f".stride({axis})") for axis, step in enumerate(example.stride())]
            found += [(example.storage_offset(), ".storage_offset()")]
    return [(number, path) for number, path in found if isinstance(number, SYMBOLIC)]
