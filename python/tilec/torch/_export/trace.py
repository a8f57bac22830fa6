"""Captures a model with `torch.export`, as a graph that the generator takes, and finds which sizes
are free and what the model assumes of them."""

import contextlib
import functools
import inspect
import re
import string
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.export import Dim
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tilec._core import Error
from tilec.torch._export.complex_numbers import in_real_numbers
from tilec.torch._export.conditions import condition_text, find_conditions
from tilec.torch._export.decompositions import export_decompositions
from tilec.torch._export.substitutes import Substitutes, plain_pooling_sizes

aten = torch.ops.aten
Free = Mapping[str, Mapping[int, str]]
_MOST_AXES_OF_A_SEQUENCE = 3  # an input with more is an image, whose kernels gain from fixed sizes
_SIZE_CHECKS = (
    aten._assert_scalar.default,
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range_for_size.default,
)


class Dimension(NamedTuple):
    name: str
    example: int


@dataclass
class Trace:
    module: Any  # its outputs are new row-major tensors
    names: dict[Any, str]  # of each placeholder
    weights: dict[Any, Any]  # by placeholder
    outputs: list[str]
    dimensions: dict[str, Dimension]  # by PyTorch's symbol
    conditions: list[str]  # on those symbols, in Python


class _Example:
    """The arguments of a call, of which the tensors have names."""

    def __init__(self, model: Any, inputs: Any) -> None:
        by_keyword = isinstance(inputs, Mapping)
        given = () if by_keyword else inputs if isinstance(inputs, tuple | list) else (inputs,)
        call = tuple(given), dict(inputs) if by_keyword else {}
        parameters = inspect.signature(model.forward).parameters
        usual = [
            name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD
        ]
        # A model from `transformers` would also return its cache, which is no tensor.
        caches = "use_cache" in parameters and getattr(
            getattr(model, "config", None), "use_cache", False
        )
        if caches and "use_cache" not in usual[: len(given)]:
            call[1].setdefault("use_cache", False)
        places, self._structure = pytree.tree_flatten_with_path(call)
        self.leaves = [leaf for _, leaf in places]
        self.names = []
        for (side, first, *rest), _ in places:
            word = _words([first])
            if side.idx == 0:
                word = usual[first.idx] if first.idx < len(usual) else f"input{first.idx}"
            self.names.append("_".join(filter(None, [word, _words(rest)])))

    def call(self, leaves: list[Any]) -> Any:
        return pytree.tree_unflatten(leaves, self._structure)


def _words(path: Any) -> str:
    return "_".join(re.findall(r"\w+", pytree.keystr(path)))


def _usual_axes(example: _Example) -> list[dict[int, str]]:
    tensors = [x for x in example.leaves if isinstance(x, torch.Tensor) and x.ndim]
    single = all(len(x) == 1 for x in tensors if x.ndim > 1)
    chosen: list[dict[int, str]] = []
    sizes: dict[str, list[int]] = {"batch": [], "sequence": []}  # equal ones get one name
    for leaf in example.leaves:
        shape = list(leaf.shape) if isinstance(leaf, torch.Tensor) else []
        count = len(shape) if len(shape) <= _MOST_AXES_OF_A_SEQUENCE else 1
        axes = {axis: "sequence" for axis in range(count) if shape[axis] > 1}
        if len(shape) > 1 and (shape[0] > 1 or single):
            axes[0] = "batch"
        for axis, word in sorted(axes.items()):
            if shape[axis] not in sizes[word]:
                sizes[word].append(shape[axis])
            axes[axis] += str(place + 1) if (place := sizes[word].index(shape[axis])) else ""
        chosen.append(axes)
    return chosen


def _named_axes(example: _Example, free: Free) -> list[dict[int, str]]:
    ranks = {
        n: x.ndim for n, x in zip(example.names, example.leaves) if isinstance(x, torch.Tensor)
    }
    for name, axes in free.items():
        if name not in ranks:
            raise ValueError(f"free names {name!r}, but the inputs are {', '.join(ranks)}")
        if not all(-ranks[name] <= axis < ranks[name] for axis in axes):
            raise ValueError(f"free names an axis that {name} lacks: it has {ranks[name]}")
    return [{a % ranks[n]: word for a, word in free.get(n, {}).items()} for n in example.names]


def _export(model: Any, example: _Example, axes: list[dict[int, str]]) -> tuple[Any, list[Any]]:
    """PyTorch takes a size of 1 for a constant, so a free one is traced as 2."""
    leaves, shapes = [], torch.export.ShapesCollection()
    for leaf, free in zip(example.leaves, axes):
        if isinstance(leaf, torch.Tensor):
            for axis in free:
                leaf = torch.cat([leaf, leaf], axis) if leaf.shape[axis] == 1 else leaf
            leaf = leaf.detach().clone(memory_format=torch.contiguous_format)
            shapes[leaf] = dict.fromkeys(free, Dim.AUTO)
        leaves.append(leaf)
    with Substitutes(), plain_pooling_sizes(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"The tensor attributes? \S*_flat_weights")  # of nn.RNN
        exported = torch.export.export(
            model, *example.call(leaves), dynamic_shapes=shapes, strict=False
        )
    with plain_pooling_sizes():
        return exported.run_decompositions(export_decompositions()), leaves


def _user_inputs(exported: Any) -> list[Any]:
    nodes = exported.graph.find_nodes(op="placeholder")
    specs = exported.graph_signature.input_specs
    return [node for node, spec in zip(nodes, specs) if spec.kind == InputKind.USER_INPUT]


def trace(model: Any, inputs: Any, free: Free | None) -> Trace:
    example = _Example(model, inputs)
    if free is not None:
        return _trace(model, example, _named_axes(example, free), chosen=True)
    axes = _usual_axes(example)
    longer = [
        {a: word for a, word in each.items() if x.shape[a] > 1}
        for x, each in zip(example.leaves, axes)
    ]
    if longer != axes:
        with contextlib.suppress(Exception):  # a batch of 1 stays 1 if the model takes no other
            return _trace(model, example, axes, chosen=False)
    return _trace(model, example, longer, chosen=False)


def _trace(model: Any, example: _Example, axes: list[dict[int, str]], chosen: bool) -> Trace:
    exported, leaves = _export(model, example, axes)
    signature, module = exported.graph_signature, exported.graph_module
    for spec in signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            raise Error(
                f"the model cannot be exported, as it changes {spec.target} in place\n"
                "hint: call model.eval() first; pass state in as an input, and return its new value"
            )
    names = dict(zip(_user_inputs(exported), example.names))
    stored, weights = {**exported.state_dict, **exported.constants}, {}
    for node, spec in zip(module.graph.find_nodes(op="placeholder"), signature.input_specs):
        if node not in names:
            names[node], weights[node] = spec.target, stored[spec.target].detach()
    places: dict[Any, list[tuple[int, int]]] = {}  # of each symbol's dimension: input and axis
    axes_by_name: dict[str, list[tuple[int, int]]] = {}
    dimensions: dict[str, Dimension] = {}
    for index, node in enumerate(_user_inputs(exported)):
        for axis, word in sorted(axes[index].items()):
            size, given = node.meta["val"].shape[axis], example.leaves[index].shape[axis]
            if isinstance(size, int) or size.node.expr.is_number:
                if chosen or given == 1:
                    where = f"axis {axis} of {example.names[index]}"
                    raise Error(f"{where} cannot be free: the model fixes its size")
            elif (symbol := size.node.expr).is_Symbol:
                environment = size.node.shape_env
                dimension = dimensions.setdefault(symbol.name, Dimension(word, given))
                places[symbol] = axes_by_name.setdefault(dimension.name, [])
                places[symbol].append((index, axis))
    agrees = functools.partial(_agrees, model, exported, example, leaves, places)
    conditions = find_conditions(environment, set(places), agrees) if places else []
    sizes = {symbol: dimensions[symbol.name].example for symbol in places}
    if not all(test.subs(sizes) for test in conditions):
        raise Error(
            "a size of 1 cannot be free in this model, which treats it apart from the others"
        )
    _drop_size_checks(module)
    module, names, weights = in_real_numbers(module, names, weights, export_decompositions())
    outputs = _own_outputs(module.graph, exported.call_spec.out_spec)
    for node in module.graph.nodes:
        node.meta["exported"] = True
        node.meta["replaceable"] = node in weights and weights[node].is_cpu
    texts = [*map(condition_text, conditions)]
    dimensions = dimensions if chosen else _renumbered(dimensions)
    return Trace(module, names, weights, outputs, dimensions, texts)


def _renumbered(dimensions: Mapping[str, Dimension]) -> dict[str, Dimension]:
    """Without the gaps that are left by sizes which the model fixes."""
    counts, names = Counter[str](), {}
    for name in dict.fromkeys(each.name for each in dimensions.values()):
        counts[word := name.rstrip(string.digits)] += 1
        names[name] = f"{word}{counts[word]}" if counts[word] > 1 else word
    return {symbol: each._replace(name=names[each.name]) for symbol, each in dimensions.items()}


def _agrees(
    model: Any,
    exported: Any,
    example: _Example,
    leaves: list[Any],
    places: Mapping[Any, list[tuple[int, int]]],
    sizes: Mapping[Any, int],
) -> bool:
    """Whether the graph gives what the model does, with these sizes for some of the symbols."""
    leaves = list(leaves)
    for symbol, size in sizes.items():
        for index, axis in places[symbol]:
            kept = torch.arange(size, device=leaves[index].device) % leaves[index].shape[axis]
            leaves[index] = leaves[index].index_select(axis, kept)
    arguments, keywords = example.call(leaves)
    stored, given = {**exported.state_dict, **exported.constants}, iter(leaves)
    specs = exported.graph_signature.input_specs
    flat = [next(given) if x.kind == InputKind.USER_INPUT else stored[x.target] for x in specs]
    try:
        traced = exported.graph_module(*flat)
        with Substitutes():
            wanted = model(*arguments, **keywords)
        for ours, theirs in zip(traced, pytree.tree_leaves(wanted), strict=True):
            if isinstance(theirs, torch.Tensor):
                share = (
                    max(1e-3, 8 * torch.finfo(theirs.dtype).eps)
                    if theirs.is_floating_point()
                    else 0
                )
                scale = (
                    float(theirs.double().nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
                )
                torch.testing.assert_close(ours, theirs, rtol=0, atol=share * scale, equal_nan=True)
    except Exception:
        return False
    return True


def _drop_size_checks(module: Any) -> None:
    """`conditions` has those on the inputs' sizes, and no size that depends on data is exported."""
    for node in list(module.graph.nodes):
        if node.target in _SIZE_CHECKS:
            module.graph.erase_node(node)
    module.graph.eliminate_dead_code()


def _own_outputs(graph: Any, structure: Any) -> list[str]:
    """Makes each tensor that the graph returns a new one, drops all else, and gives their names."""
    (output,) = graph.find_nodes(op="output")
    results = pytree.tree_unflatten(output.args[0], structure)
    copies, names = [], []
    for path, node in pytree.tree_flatten_with_path(results)[0]:
        value = node.meta.get("val") if isinstance(node, torch.fx.Node) else None
        if not isinstance(value, torch.Tensor):
            continue
        row_major = {"memory_format": torch.contiguous_format}
        with graph.inserting_before(output), value.fake_mode:
            copies.append(graph.call_function(aten.clone.default, (node,), row_major))
            copies[-1].meta = {**node.meta, "val": value.clone(**row_major)}
        word = _words(path)
        names.append(word if word[:1].isalpha() else f"output{word}")
    if not copies:
        raise Error("the model cannot be exported, as it returns no tensor")
    output.args = (tuple(copies),)
    return names
