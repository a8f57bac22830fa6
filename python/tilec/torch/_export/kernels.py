"""Makes the generator's kernels plain to read. One that is a module of the model gets that
module's name. The model's sizes get their names too, and a product of them, such as the rows of all
sequences, is one dimension."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilec.torch._export.names import Identifiers
from tilec.torch._generator import Launch, Program
from tilec.torch._generator.index import Symbol
from tilec.torch._generator.source import definition


def _count(pattern: str, text: str) -> int:
    return len(re.findall(rf"\b{pattern}\b", text))


def _merged(text: str, launches: Sequence[Launch]) -> tuple[str, Sequence[Launch]]:
    """Where a dimension only ever comes with the same factor, it stands for their product."""
    for name in (name for name in launches[0].sizes if f"{name}: i64" not in text):
        factors = re.findall(rf"(?<![/%] )\b{name} \* (\w+)", text)
        if len(factors) < _count(name, text) or len(set(factors)) > 1:
            continue
        factor = factors[0]
        is_spent = factor in launches[0].sizes and _count(factor, text) == len(factors)
        if is_spent or factor.isdigit():
            shorter = []
            for launch in launches:
                sizes = dict(launch.sizes)
                sizes[name] *= sizes.pop(factor) if is_spent else int(factor)
                shorter.append(replace(launch, sizes=sizes))
            return _merged(re.sub(rf"\b{name} \* {factor}\b", name, text), shorter)
    return text, launches


def _named(
    text: str, launches: Sequence[Launch], names: Mapping[str, str]
) -> tuple[str, Sequence[Launch]]:
    """Where every call passes the same one of the model's sizes."""
    for old in launches[0].sizes:
        given = (launch.sizes[old] for launch in launches)
        new, *others = {names.get(x.formula) if isinstance(x, Symbol) else None for x in given}
        if new and not others and not _count(new, text):
            text = re.sub(rf"\b{old}\b", new, text)
            launches = [
                replace(each, sizes={new if k == old else k: x for k, x in each.sizes.items()})
                for each in launches
            ]
    return text, launches


def _rewrapped(name: str, text: str) -> str:
    heading, _, body = text.partition("):\n")
    parameters = re.split(r",\s+(?=\w+: )", heading.partition("(")[2])
    return definition(name, parameters, body.rstrip("\n"))


def _module_of(launch: Launch) -> tuple[str, str]:
    """The path and the class of the one module that all its work is from; or else empty."""
    stacks = (node.meta.get("nn_module_stack") for node in launch.origins)
    modules = {list(stack.values())[-1] if stack else ("", "") for stack in stacks}
    path, kind = modules.pop() if len(modules) == 1 and launch.writes else ("", "")
    return path, str(kind)


def _titled(name: str, launches: Sequence[Launch], counts: Counter[tuple[str, str]]) -> str:
    """As `llama_rms_norm_3` for `pow_mean_add_3`. PyTorch's own modules have telling operators."""
    modules = [module for module in map(_module_of, launches) if module[0]]
    kind, *others = {kind for _, kind in modules} or {"torch."}
    if others or kind.startswith("torch.") or any(counts[module] > 1 for module in modules):
        return name
    words = re.findall(r"[A-Z]+\d*(?![a-z])|[A-Za-z][a-z\d]*", kind.rpartition(".")[2])
    return "_".join([*words, name.rpartition("_")[2]]).lower() if words else name


def plain_kernels(
    program: Program, dimensions: Mapping[str, str], names: Identifiers
) -> tuple[dict[str, str], list[Launch]]:
    """The text of each kernel that the steps call, and those calls. `dimensions` has the
    model's, by PyTorch's symbols."""
    calls = [step for step in program.steps if isinstance(step, Launch)]
    kernels: dict[str, str] = {}
    changed: dict[Launch, Launch] = {}
    counts = Counter(map(_module_of, calls))
    for name in dict.fromkeys(call.kernel for call in calls):
        own = [call for call in calls if call.kernel == name]
        text, launches = _named(*_merged(program.kernels[name], own), dimensions)
        title = _titled(name, own, counts)
        title = name if title == name else names.like(title)
        kernels[title] = _rewrapped(title, text)
        changed.update((old, replace(new, kernel=title)) for old, new in zip(own, launches))
    return kernels, [changed[call] for call in calls]
