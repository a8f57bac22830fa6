"""What a traced graph assumes of its free sizes.

PyTorch assumes that no size is 1, and often that one differs from some other number, only to choose
the strides of a result. Such a size is tried, and admitted if the graph agrees with the model.
"""

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

Agrees = Callable[[Mapping[Any, int]], bool]
_LARGEST_TRIED = 2048
_LARGEST_LOWERED = 4  # a least size, such as 3 where the model drops a token and so makes a 2


def find_conditions(environment: Any, symbols: set[Any], agrees: Agrees) -> list[Any]:
    """Also lowers the range of each symbol that may be less, so that the kernels serve it."""
    ranges = environment.var_to_range
    deferred = (x for checks in environment.deferred_runtime_asserts.values() for x in checks)
    tests = dict.fromkeys(environment.replace(x.expr) for x in (*environment.guards, *deferred))
    own = [test for test in tests if test.free_symbols and test.free_symbols <= symbols]
    needed = [test for test in own if not _is_implied(test, ranges)]
    firm = [test for test in needed if not isinstance(test, sympy.Ne)]
    firm += [symbol >= ranges[symbol].lower for symbol in symbols if ranges[symbol].lower > 2]
    traced = {symbol: int(environment.backed_var_to_val[symbol]) for symbol in symbols}
    needed = [test for test in needed if not _is_idle(test, firm, traced, agrees)]
    limits = []
    for symbol in sorted(symbols, key=str):
        least, most = ranges[symbol].lower, ranges[symbol].upper
        while 1 < least <= _LARGEST_LOWERED and agrees({symbol: int(least) - 1}):
            least -= 1
        ranges[symbol] = ValueRanges(least, most)
        limits.append(sympy.Ge(symbol, least, evaluate=False))
        limits += [sympy.Le(symbol, most, evaluate=False)] if most < 2**62 else []
    return limits + needed


def condition_text(test: Any) -> str:
    """In Python, without the brackets that it does not need."""
    return ast.unparse(ast.parse(PythonPrinter().doprint(test)))


def _is_implied(test: Any, ranges: Any) -> bool:
    try:
        return bool(bound_sympy(test, dict(ranges)).lower == sympy.true)
    except (AttributeError, KeyError, NotImplementedError):  # a function that it cannot bound
        return False


def _as_function(test: Any) -> Callable[[Mapping[Any, int]], bool]:
    """SymPy would take seconds to try every size."""
    code = compile(condition_text(test), "<condition>", "eval")

    def holds(sizes: Mapping[Any, int]) -> bool:
        try:
            return bool(eval(code, {"math": math}, {str(x): n for x, n in sizes.items()}))
        except ZeroDivisionError:
            return False

    return holds


def _is_idle(test: Any, others: Sequence[Any], traced: Mapping[Any, int], agrees: Agrees) -> bool:
    """Whether it rules out one value of a formula, at which the graph is right all the same. The
    least and the greatest size that give that value are tried, among those that `others` admit."""
    if not isinstance(test, sympy.Ne):
        return False
    holds, required = _as_function(test), [*map(_as_function, others)]
    for symbol in sorted(test.free_symbols, key=str):
        tried = ({**traced, symbol: size} for size in range(1, _LARGEST_TRIED + 1))
        found = [x[symbol] for x in tried if not holds(x) and all(each(x) for each in required)]
        if found:
            return all(agrees({symbol: size}) for size in {found[0], found[-1]})
    return False
