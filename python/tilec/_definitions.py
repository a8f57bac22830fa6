"""Finds the text that a Python function was made from."""

import ast
import functools
import linecache
import os
import sys
import time
import warnings
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

_STARTED = time.time()


class Definition(NamedTuple):
    file: str
    lines: tuple[str, ...]  # of the whole file, without their ends
    node: ast.FunctionDef


# By identity: code objects from different files, or with different comments, may be equal.
_found: dict[int, Definition | None] = {}


def find_definition(function: FunctionType) -> Definition | None:
    """None if the text is gone. The answer for one code object never changes."""
    code = function.__code__
    if id(code) not in _found:
        _found[id(code)] = _search(code, function.__globals__)
        weakref.finalize(code, _found.pop, id(code), None)
    return _found[id(code)]


def _search(code: CodeType, module: dict[str, object]) -> Definition | None:
    for text, certain in _candidates(code, module):
        node, compiled = _functions(text).get((code.co_name, code.co_firstlineno), (None, None))
        if node and (certain or (compiled and _essence(compiled) == _essence(code))):
            return Definition(code.co_filename, tuple(text.split("\n")), node)
    return None


def _candidates(code: CodeType, module: dict[str, object]) -> Iterator[tuple[str, bool]]:
    """Texts that may hold the function, and whether each is certainly the one that Python read.

    The others must compile to the same code. That is no test for all, since tools such as pytest
    rewrite code as they import it.
    """
    file = code.co_filename
    if file == "<string>":  # python -c, or exec
        yield from ((argument, False) for argument in sys.orig_argv)
        return
    remembered = "".join(linecache.getlines(file, module))
    linecache.checkcache(file)
    yield "".join(linecache.getlines(file, module)), not _edited(file)
    yield remembered, False
    if typed_at_prompt := getattr(linecache, "_getlines_from_code", None):  # from Python 3.13
        yield "".join(typed_at_prompt(code)), False


def _edited(file: str) -> bool:
    return os.path.exists(file) and os.path.getmtime(file) > _STARTED


def _essence(code: CodeType) -> object:
    """All that the code does, without where it came from."""
    constants = [_essence(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)


@functools.lru_cache(maxsize=16)
def _functions(text: str) -> dict[tuple[str, int], tuple[ast.FunctionDef, CodeType | None]]:
    """Each function in the text with its code, by name and first line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
            module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}
    codes = {(code.co_name, code.co_firstlineno): code for code in _nested_code(module)}
    functions = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            key = node.name, min([node.lineno] + [d.lineno for d in node.decorator_list])
            functions[key] = node, codes.get(key)
    return functions
