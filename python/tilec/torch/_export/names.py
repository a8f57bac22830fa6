"""Names from the model, for the tensors of an exported file."""

import itertools
import keyword
import re
from collections.abc import Iterable, Sequence

from tilec.torch._generator import Launch
from tilec.torch._generator.expression import TYPE_NAMES
from tilec.torch._generator.tiles import Names

_LONGEST = 200
_LONGEST_LOCAL = 24
_BUILT_IN = "kernel", "math", "max", "min", "range", "scratch"
_RESERVED = *keyword.kwlist, *TYPE_NAMES.values(), *_BUILT_IN


class Identifiers(Names):
    """Hands out names that are safe in a kernel's text, whatever the model calls its parts."""

    def __init__(self, reserved: Iterable[str]) -> None:
        super().__init__((*_RESERVED, *reserved))

    def like(self, wanted: str) -> str:
        name = re.sub(r"[\W_]+", "_", wanted, flags=re.ASCII).strip("_")[-_LONGEST:]
        name = name if name[:1].isalpha() else f"layer_{name}".rstrip("_")
        numbered = (f"{name}_{count}" for count in itertools.count(2))
        return self.new(next(x for x in itertools.chain([name], numbered) if x not in self._used))

    def local(self, wanted: str) -> str:
        """Without the outermost modules of a long name: the weights beside it show those."""
        parts = wanted.split(".")
        ends = [".".join(parts[at:]) for at, part in enumerate(parts) if not part.isdigit()]
        short = [end for end in ends if len(end) <= _LONGEST_LOCAL] or ends[-1:] or [wanted]
        return self.like(wanted if len(wanted) <= _LONGEST_LOCAL else short[0])


def result_name(launch: Launch) -> str:
    """After the module of the launch's product if it has one, or else of its last operator."""
    placed = [node for node in launch.origins if node.meta.get("nn_module_stack")]
    working = [node for node in placed if not getattr(node.target, "is_view", True)] or placed
    products = [node for node in working if re.search("mm|convolution|attention", node.name)]
    if not working:
        return launch.kernel.rpartition("_")[0]
    node = (products or working)[-1]
    path, kind = list(node.meta["nn_module_stack"].values())[-1]
    is_leaf = str(kind).startswith("torch.nn.modules") and "container" not in str(kind)
    has_weights = any(view.buffer.frozen for view in launch.tensors)
    operator = "attended" if "attention" in node.name else re.sub(r"_\d+$", "", node.name)
    return path if path and (is_leaf or has_weights) else f"{path}_{operator}"


def _around_number(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words of the first name before and after the one that tells it from the second."""
    first, second = (re.split(r"[\W_]+", name) for name in (names[0], names[1 % len(names)]))
    differ = (i for i, word in enumerate(first) if second[i : i + 1] != [word])
    place = next(differ, None)
    return ([], first) if place is None else (first[:place], first[place + 1 :])


def common_words(names: Sequence[str]) -> str:
    """One name for a tensor of each layer: theirs without the layer's number."""
    before, after = _around_number(names)
    return "_".join(before + after) or names[0]


def own_words(names: Sequence[str]) -> str:
    """The words after the layer's number."""
    return "_".join(_around_number(names)[1]) or common_words(names)


def prefix_words(names: Sequence[str]) -> str:
    """The words before the layer's number."""
    return "_".join(_around_number(names)[0])
