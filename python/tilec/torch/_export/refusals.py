"""The error for a model that needs what tilec lacks."""

from collections.abc import Iterable
from typing import Any

from tilec._core import Error
from tilec.torch._generator import Launch, Program
from tilec.torch._generator.steps import Alias, Fallback


def lacking(things: Iterable[str]) -> Exception:
    return Error("\n  ".join(["the model cannot be exported, as tilec lacks:", *things]))


def place_of(node: Any) -> str:
    """The module that calls it, to end a line with."""
    modules = list(node.meta.get("nn_module_stack", {}).values())
    return f" (in {modules[-1][0]})" if modules and modules[-1][0] else ""


def refuse_all_but_launches(program: Program) -> None:
    places: dict[str, str] = {}
    for step in program.steps:
        if isinstance(step, Fallback) and step.reason:
            places.setdefault(f"{step.node.target}: {step.reason}", place_of(step.node))
        elif not isinstance(step, Launch | Fallback | Alias):
            places["a random number: for dropout, call model.eval() first"] = ""
    # An operator that is left to PyTorch brings such views with it.
    if not places and any(isinstance(step, Alias) for step in program.steps):
        places["aten.as_strided.default: it needs PyTorch's own layout"] = ""
    if not places and any(isinstance(step, Fallback) for step in program.steps):
        places["a Python value that is computed from a tensor"] = ""
    if places:
        raise lacking(what + where for what, where in places.items())
