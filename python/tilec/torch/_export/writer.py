"""Writes the kernel that is the model: it calls the generator's kernels in order.

Repeated layers become a loop over stacked weights where each layer can overwrite its input, and
otherwise calls of a helper.
"""

import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from tilec.torch._export.kernels import plain_kernels
from tilec.torch._export.layers import Column, Flow, Layers, find_layers
from tilec.torch._export.names import (
    Identifiers,
    common_words,
    own_words,
    prefix_words,
    result_name,
)
from tilec.torch._export.refusals import lacking
from tilec.torch._export.trace import Trace
from tilec.torch._generator import Launch, Program
from tilec.torch._generator.expression import TYPE_NAMES, Buffer
from tilec.torch._generator.index import Index, Shape, Symbol, hint, index_text
from tilec.torch._generator.loops import View

_WIDTH = 100
_INDENT = "    "
_OPENING = '''"""{title}, exported from PyTorch. Its weights are in {name}.safetensors.

    tilec run {name}.tile --weights {name}.safetensors {files}
    tilec build {name}.tile --weights {name}.safetensors {sizes}-o {name}.o
"""
'''
_SCALED = re.compile(r"math\.(trunc|floor)\((?P<ratio>[\d.]+)\*f64\((?P<size>[^()]*)\)\)")
_COPY = """@kernel
def {name}(X: T[M, N], Y: T[M, N]):
    for m, n in parallel(tiles(M), tiles(N)):
        Y[m, n] = X[m, n]
"""


class Written(NamedTuple):
    text: str
    weights: dict[str, list[View]]  # several are stacked along a new first axis
    example_sizes: dict[str, int]


class _Tensor(NamedTuple):
    text: str
    shape: Shape


def _wrapped(opening: str, parts: Sequence[str], closing: str, depth: int) -> list[str]:
    indent = _INDENT * depth
    whole = f"{indent}{opening}({', '.join(parts)}){closing}"
    if len(whole) <= _WIDTH:
        return [whole]
    lines = [f"{indent}{opening}("]
    for place, part in enumerate(parts):
        if not place or len(f"{lines[-1]} {part},") > _WIDTH:
            lines.append(f"{indent}{_INDENT}{part},")
        else:
            lines[-1] += f" {part},"
    return [*lines, f"{indent}){closing}"]


def _weight_name(view: View) -> str:
    return re.sub(r"_folded(_\d+)?", "", view.buffer.name)


def _whole_extents(kernel: str, count: int) -> set[str]:
    """The dimensions that a kernel learns from its first so many tensors."""
    shapes = re.findall(r"\[(.*?)\]", kernel.partition("):\n")[0])
    return {extent for shape in shapes[:count] for extent in shape.split(", ")}


def _chained(tests: Iterable[str]) -> list[str]:
    """With `n >= 1` and the `n <= 512` after it as one."""
    return re.sub(r"(?m)^(\w+) >= (\d+)\n\1 <= ", r"\2 <= \1 <= ", "\n".join(tests)).splitlines()


def write_model(name: str, title: str, traced: Trace, program: Program) -> Written:
    return _Writer(name, traced, program).file(re.sub(r"\W", "_", title, flags=re.ASCII))


class _Writer:
    def __init__(self, name: str, traced: Trace, program: Program) -> None:
        self.name, self.traced = name, traced
        self.names = Identifiers((name, *program.kernels))
        self.tensors: dict[Buffer, _Tensor] = {}
        self.inputs = [x for x in program.inputs if isinstance(x, Buffer) and not x.frozen]
        words = [*(buffer.name for buffer in self.inputs), *traced.outputs]
        for buffer, word in zip((*self.inputs, *program.outputs), words, strict=True):
            self.tensors[buffer] = _Tensor(self.names.like(word), buffer.shape)
        self.parameters = dict(self.tensors)
        wanted = dict.fromkeys(dimension.name for dimension in traced.dimensions.values())
        given = {word: self.names.like(word) for word in wanted}
        self.dimensions = {symbol: given[each.name] for symbol, each in traced.dimensions.items()}
        self.kernels, self.launches = plain_kernels(program, self.dimensions, self.names)
        self.weights: dict[tuple[View, ...], str] = {}
        self.conditions = [*map(self.formula, traced.conditions)]
        self.helpers: list[str] = []
        self.flow = Flow(self.launches, self.parameters)
        self.repeats = find_layers(self.flow)
        loops = filter(self.flow.can_loop, self.repeats)
        self.overwritten = {given[0] for layers in loops for given in layers.carried}

    # Sizes and tensors

    def formula(self, text: str) -> str:
        text = text.replace("torch.sym_float", "f64").replace("torch._sym_sqrt", "math.sqrt")
        text = re.sub(r"(\.\d+?)0+\b", r"\1", text)
        return re.sub(r"\w+", lambda word: self.dimensions.get(word[0], word[0]), text)

    def size(self, index: Index) -> str:
        def named(atom: object) -> str | None:
            if not isinstance(atom, Symbol):
                return None
            text = self.formula(atom.formula)
            return text if text.isidentifier() else f"({text})"

        return index_text(index, named)

    def sizes(self, shape: Shape) -> str:
        return ", ".join(map(self.size, shape)) or "()"

    def declared(self, name: str, buffer: Buffer, shape: Shape) -> str:
        extents = _SCALED.sub(self.in_integers, self.sizes(shape))
        if re.search(r"\b(math\.\w+|f64|round)\(", extents):
            raise lacking([f"sizes that are computed in floats, as for {name}: leave them fixed"])
        return f"{name}: {TYPE_NAMES[buffer.dtype]}[{extents}]"

    def in_integers(self, scaled: re.Match[str]) -> str:
        """An extent takes no floats. A size at which they round another way is then refused."""
        ratio = Fraction(scaled["ratio"]).limit_denominator(1000)
        text = f"({scaled['size']}) * {ratio.numerator} // {ratio.denominator}"
        if ratio != float(scaled["ratio"]):
            self.conditions.append(f"{scaled[0]} == {text}")
        return text

    def weight(self, *views: View) -> str:
        if views not in self.weights:
            self.weights[views] = self.names.like(common_words([*map(_weight_name, views)]))
        return self.weights[views]

    def argument(self, view: View) -> str:
        if view.buffer.frozen:
            return self.weight(view)
        steps = [hint(step) for step, size in zip(view.strides, view.shape) if hint(size) > 1]
        assert steps == sorted(steps, reverse=True), f"a reshape cannot transpose {view}"
        text, shape = self.tensors[view.buffer]
        return text if shape == view.shape else f"{text}.reshape({self.sizes(view.shape)})"

    # Statements

    def call(self, launch: Launch, wanted: str, depth: int, weights: dict[int, str]) -> list[str]:
        """A kernel makes the outputs that are left out, if they are its last tensors."""
        views, lines = launch.tensors, []
        new = [v for v in views if not v.buffer.frozen and v.buffer not in self.tensors]
        outputs = [view for view in views if view.buffer in launch.writes]
        returned = new == outputs and len({view.buffer for view in new}) == len(new)
        for view in new:
            if view.buffer not in self.tensors:
                word = "hidden" if view.buffer in self.overwritten else wanted
                self.tensors[view.buffer] = _Tensor(self.names.local(word), view.shape)
                shape = f"({self.sizes(view.shape)},)" if view.shape else "()"
                kind = TYPE_NAMES[view.buffer.dtype]
                shape = shape.replace(",)", ")") if len(view.shape) > 1 else shape
                made = f"{self.tensors[view.buffer].text} = scratch({shape}, {kind})"
                lines += [] if returned else [_INDENT * depth + made]
        given = views[: len(views) - len(new)] if returned else views
        parts = [weights.get(place) or self.argument(view) for place, view in enumerate(given)]
        shown = _whole_extents(self.kernels[launch.kernel], len(given))
        parts += [f"{name}={self.size(x)}" for name, x in launch.sizes.items() if name not in shown]
        parts += [f"{name}={self.formula(text)}" for name, text in launch.scalars.items()]
        targets = ", ".join(self.tensors[view.buffer].text for view in new) if returned else ""
        opening = f"{targets} = {launch.kernel}" if targets else launch.kernel
        return lines + _wrapped(opening, parts, "", depth)

    def in_order(self, launches: Iterable[Launch]) -> list[str]:
        return [line for each in launches for line in self.call(each, result_name(each), 1, {})]

    def weights_of(self, layers: Layers, place: int) -> dict[int, tuple[View, ...]]:
        """Of the launch at that place in a layer, by the place of the argument."""
        columns = enumerate(zip(*(layer[place].tensors for layer in layers.layers)))
        return {at: views for at, views in columns if views[0].buffer.frozen}

    def layer_body(
        self, layers: Layers, depth: int, weights: dict[tuple[View, ...], str]
    ) -> list[str]:
        lines = []
        for place, launch in enumerate(layers.layers[0]):
            wanted = own_words([result_name(layer[place]) for layer in layers.layers])
            own = {at: weights[views] for at, views in self.weights_of(layers, place).items()}
            lines += self.call(launch, wanted, depth, own)
        return lines

    def all_weights(self, layers: Layers) -> list[tuple[View, ...]]:
        places = range(len(layers.layers[0]))
        return [*dict.fromkeys(x for at in places for x in self.weights_of(layers, at).values())]

    def loop(self, layers: Layers) -> list[str]:
        counter = self.names.like("layer")
        weights = {
            views: f"{self.weight(*views)}[{counter}]"
            if len(set(views)) > 1
            else self.weight(views[0])
            for views in self.all_weights(layers)
        }
        for given, handed in layers.carried.items():
            self.tensors[handed[0]] = self.tensors[handed[-1]] = self.tensors[given[0]]
        opening = f"{_INDENT}for {counter} in range({len(layers.layers)}):"
        return [opening, *self.layer_body(layers, 2, weights)]

    def helper(self, layers: Layers) -> list[str]:
        """Defines it, and gives its calls."""
        places = range(len(layers.layers[0]))
        ends = [result_name(layer[-1]) for layer in layers.layers]
        helper = self.names.like(f"{prefix_words(ends) or 'repeated'}_block")
        columns = dict.fromkeys(column for place in places for column in layers.columns(place))
        taken: list[Column] = [column for column in columns if column[0] in self.tensors]
        outer, outer_names = self.tensors, self.names
        self.names = Identifiers((self.name, helper, *self.kernels, *self.dimensions.values()))
        self.tensors = {}
        for column in taken:
            text, shape = outer[column[0]]
            word = "x" if column in layers.carried else text
            self.tensors[column[0]] = _Tensor(self.names.like(word), shape)
        weights = {
            views: self.names.like(own_words([*map(_weight_name, views)]))
            for views in self.all_weights(layers)
        }
        parameters = [*(tensor.text for tensor in self.tensors.values()), *weights.values()]
        body = self.layer_body(layers, 1, weights)
        results = [self.tensors[column[0]] for column in layers.results]
        body += [f"{_INDENT}return {', '.join(x.text for x in results)}"] if results else []
        used = set(re.findall(r"\w+", " ".join(body)))
        dimensions = [each for each in dict.fromkeys(self.dimensions.values()) if each in used]
        heading = _wrapped(f"def {helper}", [*parameters, *dimensions], ":", 0)
        self.helpers.append("\n".join([*heading, *body, ""]))
        shapes = [self.tensors[column[0]].shape for column in taken]
        self.tensors, self.names, lines = outer, outer_names, []
        for layer, end in enumerate(ends):
            parts = []
            for column, shape in zip(taken, shapes):
                text, has = outer[column[layer]]
                parts.append(text if has == shape else f"{text}.reshape({self.sizes(shape)})")
            parts += [self.weight(views[layer]) for views in weights]
            word = end.removesuffix(own_words(ends))
            for column, result in zip(layers.results, results):
                outer[column[layer]] = _Tensor(self.names.like(word), result.shape)
            targets = ", ".join(outer[column[layer]].text for column in layers.results)
            lines += _wrapped(
                f"{targets} = {helper}" if targets else helper, parts + dimensions, "", 1
            )
        return lines

    def copy_outputs(self, layers: Layers) -> list[str]:
        """Where the last layer's result is one of the model's."""
        lines = []
        for buffer in (column[-1] for column in layers.results if column[-1] in self.parameters):
            copy = self.names.like("copy")
            self.helpers.append(_COPY.format(name=copy))
            size = self.size(buffer.shape[-1] if buffer.shape else 1)
            both = (
                f"{x[buffer].text}.reshape(-1, {size})" for x in (self.tensors, self.parameters)
            )
            lines += _wrapped(copy, [*both], "", 1)
        return lines

    def body(self) -> list[str]:
        lines, done = [], 0
        for layers in self.repeats:
            lines += self.in_order(self.launches[done : layers.start])
            lines += self.loop(layers) if self.flow.can_loop(layers) else self.helper(layers)
            lines += self.copy_outputs(layers)
            done = layers.stop
        return lines + self.in_order(self.launches[done:])

    def file(self, title: str) -> Written:
        body = self.body()
        parameters = [
            self.declared(x.text, buffer, x.shape) for buffer, x in self.parameters.items()
        ]
        for views, name in self.weights.items():
            stacked = (len(views),) if len(views) > 1 else ()
            parameters.append(self.declared(name, views[0].buffer, (*stacked, *views[0].shape)))
        heading = ["@kernel", f"def {self.name}(", *(f"{_INDENT}{x}," for x in parameters), "):"]
        heading += [f"{_INDENT}assert {test}" for test in _chained(dict.fromkeys(self.conditions))]
        examples = {self.dimensions[s]: each.example for s, each in self.traced.dimensions.items()}
        opening = _OPENING.format(
            title=title,
            name=self.name,
            files=" ".join(f"{self.parameters[x].text}=FILE.npy" for x in self.inputs),
            sizes="".join(f"{name}={size} " for name, size in examples.items()),
        )
        parts = ["\n".join([*heading, *body, ""]), *self.helpers, *self.kernels.values()]
        imports = "\nimport math\n" if any("math." in part for part in parts) else ""
        weights = {name: list(views) for views, name in self.weights.items()}
        return Written("\n\n".join([opening + imports, *parts]), weights, examples)
