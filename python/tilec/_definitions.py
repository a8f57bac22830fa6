"""Finds the text that a Python function was made from."""

import ast
import dis
import functools
import linecache
import os
import time
import warnings
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_STARTED = time.time()
_NAMING = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare}


class Definition(NamedTuple):
    file: str
    lines: tuple[str, ...]  # of the whole file, without their ends
    node: ast.FunctionDef


# By identity: code objects from different files, or with different comments, may be equal.
_found: dict[int, Definition | None] = {}


def find_definition(code: CodeType) -> Definition | None:
    """None if the text is gone. The answer for one code object never changes."""
    if id(code) not in _found:
        _found[id(code)] = _search(code)
        weakref.finalize(code, _found.pop, id(code), None)
    return _found[id(code)]


def _search(code: CodeType) -> Definition | None:
    """The file may have been edited since Python read it, so its text must compile to `code`."""
    file = code.co_filename
    remembered = "".join(linecache.getlines(file))
    linecache.checkcache(file)
    present = "".join(linecache.getlines(file))
    for text in (present, remembered):
        node, compiled = _functions(text).get((code.co_name, code.co_firstlineno), (None, None))
        if node is None:
            continue
        # In a file that is as it was, only a tool such as pytest can have changed the code.
        same = compiled is not None and _outline(compiled) == _outline(code)
        if same or (text is present and not _edited(file)):
            return Definition(file, tuple(text.split("\n")), node)
    return None


def _edited(file: str) -> bool:
    return os.path.exists(file) and os.path.getmtime(file) > _STARTED


def _outline(code: CodeType) -> list[str]:
    """The names, numbers and operators of the code, in order."""
    outline = []
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith(("BINARY_", "INPLACE_", "UNARY_", "LOAD_SMALL_INT")):
            outline.append(instruction.opname + instruction.argrepr)
        elif instruction.opcode in _NAMING and not isinstance(instruction.argval, CodeType):
            outline.append(repr(instruction.argval))
    return outline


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
