"""Writes a nest as a kernel.

A value is written where it is first needed, and gets a name if it is needed again. Before a loop is
opened, whatever does not depend on it is written. The text depends only on what the nest computes,
so the layers of a model share their kernels.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from tilec.torch._generator.expression import (
    TYPE_NAMES,
    Access,
    Computed,
    Expression,
    identity,
    walk,
)
from tilec.torch._generator.index import (
    Atom,
    Index,
    Quotient,
    Remainder,
    Symbol,
    Variable,
    atoms_of,
    index_text,
    product,
    proves_ordered,
    replace,
    slope,
    terms,
    variables_of,
)
from tilec.torch._generator.loops import View, choose_styles, pixel_spans, view_of
from tilec.torch._generator.steps import Nest, Store
from tilec.torch._generator.tiles import PRECEDENCE, PRIMARY, UNARY, Names, Tile, binary

_WIDTH = 100
_LONGEST_TEXT = 56  # of a value without a name
_LONGEST_UNROLLED = 3
_ROUNDS_TO_INFINITY = torch.finfo(torch.float32).max * (1 + 2**-25)
_METHODS = {"+": "sum", "*": "prod", "maximum": "max", "minimum": "min"}
_ATOMICS = {"+": "atomic_add", "maximum": "atomic_max", "minimum": "atomic_min"}
_TOTALS = {"+": "total", "*": "product", "maximum": "top", "minimum": "least"}


class Source(NamedTuple):
    """A kernel without its name, and what a launch passes: tensors in order, the rest by name."""

    parameters: tuple[str, ...]
    body: str
    tensors: list[View]
    sizes: dict[str, Symbol]
    scalars: dict[str, str]  # Python's text for each


def definition(name: str, parameters: Sequence[str], body: str) -> str:
    lines = [f"def {name}("]
    for place, parameter in enumerate(parameters):
        parameter += "" if place == len(parameters) - 1 else ", "
        if place and len(lines[-1] + parameter) + 2 > _WIDTH:
            lines[-1:] = [lines[-1].rstrip(), " " * len(f"def {name}(")]
        lines[-1] += parameter
    lines[-1] += "):"
    return "\n".join(["@kernel", *lines, body, ""])


def write(nest: Nest) -> Source:
    return _Writer(nest).source()


class _Writer:
    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.styles, self.pixels = choose_styles(nest), pixel_spans(nest)
        self.parts = walk(*nest.roots)
        self.uses = Counter([*nest.roots, *(c for part in self.parts for c in part.children)])
        self.names = Names(())
        self.lines: list[str] = []
        self.scopes: list[dict[Expression, Tile]] = [{}]
        self.open = {variable for variable, style in self.styles.items() if style == "whole"}
        self.counters: dict[Variable, str] = {}
        self.carries: dict[Expression, str] = {}
        self.tensors: dict[View, str] = {}
        self.sizes: dict[Symbol, str] = {}
        self.scalars: dict[Expression, str] = {}

    def source(self) -> Source:
        nest = self.nest
        programs = [variable for variable in nest.outer if self.styles[variable] != "whole"]
        counters = ", ".join(map(self.counter, programs)) or "_"
        self.emit(f"for {counters} in parallel({', '.join(map(self.steps, programs)) or 1}):")
        self.scopes.append({})
        self.open.update(programs)
        for check in nest.checks:
            holds = self.typed(self.value(check.holds), torch.bool)
            test = f"{holds.operand()}.all()" if holds.axes else holds.text
            if check.flag:
                self.emit(f"if not {test if holds.axes else holds.operand()}:")
                self.emit(f"    atomic_min({self.element(Access(check.flag, ())).text}, 0)")
            else:
                self.emit(f'assert {test}, "{check.message}"')
        along = [
            s for s in nest.stores if not variables_of(*s.place.at) | s.value.free <= self.open
        ]
        if nest.kind == "closed" and nest.inner:
            along = nest.stores
        for part in self.parts if nest.overwrites else ():
            if part.kind == "load" and part.detail.buffer in nest.writes:
                self.scopes[-1][part] = self.named(self.value(part), *self.suggestions(part))
        for store in nest.stores:
            if store not in along:
                self.store(store)
        if along:
            for part in self.parts:
                if part.kind == "scan" and not part.free <= self.open:
                    self.carries[part] = self.start("carry", identity(part.detail, part.dtype)).text
            with self.loops(nest.inner, [store.value for store in along]):
                for store in along:
                    self.store(store)
        return self.signature()

    def signature(self) -> Source:
        views = sorted(self.tensors, key=lambda view: view.buffer in self.nest.writes)
        parameters = []
        for view in views:
            extents = ", ".join(map(self.size, view.shape)) or "()"
            parameters.append(f"{self.tensors[view]}: {TYPE_NAMES[view.buffer.dtype]}[{extents}]")
        dimensions = {atom for view in views for size in view.shape for atom in atoms_of(size)}
        parameters += [
            f"{name}: i64" for size, name in self.sizes.items() if size not in dimensions
        ]
        parameters += [f"{name}: {TYPE_NAMES[x.dtype]}" for x, name in self.scalars.items()]
        sizes = {name: size for size, name in self.sizes.items()}
        scalars = {name: scalar.detail for scalar, name in self.scalars.items()}
        return Source(tuple(parameters), "\n".join(self.lines), views, sizes, scalars)

    # Statements

    def emit(self, line: str) -> None:
        self.lines.append("    " * len(self.scopes) + line)

    def named(self, tile: Tile, *wanted: str) -> Tile:
        if tile.text.isidentifier() or tile.plain:
            return tile
        name = self.names.new(*wanted)
        self.emit(f"{name} = {tile.text}")
        return Tile(name, tile.axes)

    def start(self, name: str, first: Expression) -> Tile:
        return self.named(self.typed(self.value(first), first.dtype), name)

    def counter(self, variable: Variable) -> str:
        if variable not in self.counters:
            usual = "mnijl" if self.styles[variable] == "span" else "bhijl"
            usual = "rst" if variable in self.nest.inner else usual
            self.counters[variable] = self.names.new(*([variable.name] if variable.name else usual))
        return self.counters[variable]

    def steps(self, variable: Variable) -> str:
        """What the variable's loop runs over, in `parallel`."""
        extent = self.size(variable.extent)
        if self.styles[variable] == "scalar":
            return extent
        if variable.stops_with:
            extent = f"min({self.counter(variable.stops_with)}.stop, {extent})"
        if variable.starts_with:
            extent = f"range({self.counter(variable.starts_with)}.start, {extent})"
        return (
            f"tiles({extent}, {variable.tile_size})" if variable.tile_size else f"tiles({extent})"
        )

    @contextlib.contextmanager
    def loops(self, over: Sequence[Variable], body: Sequence[Expression]) -> Iterator[None]:
        looped = [variable for variable in over if self.styles[variable] != "whole"]
        looped.sort(key=lambda variable: self.styles[variable] == "span")
        if looped:
            self.hoist(body, set())
        for variable in looped:
            text = self.steps(variable)
            if self.styles[variable] == "scalar":
                short = isinstance(variable.extent, int) and variable.extent <= _LONGEST_UNROLLED
                is_window = self.nest.kind == "product" and all(p.kind != "dot" for p in self.parts)
                text = f"{'unroll' if short and is_window else 'range'}({text})"
            self.emit(f"for {self.counter(variable)} in {text}:")
            self.scopes.append({})
        self.open.update(looped)
        yield
        self.open.difference_update(looped)
        del self.scopes[len(self.scopes) - len(looped) :]

    def hoist(self, parts: Sequence[Expression], seen: set[Expression]) -> None:
        for part in parts:
            if part in seen or part.kind in ("index", "negative index"):
                continue
            seen.add(part)
            if part.free <= self.open:
                self.scopes[-1][part] = self.named(self.value(part), *self.suggestions(part))
            else:
                self.hoist(part.children, seen)

    def store(self, store: Store) -> None:
        value = self.value(store.value)
        place = self.element(store.place)
        text = value.aligned(place.axes).text
        if store.combine and not self.nest.on_cpu:
            self.emit(f"{_ATOMICS[store.combine]}({place.text}, {text})")
        else:
            self.update(place.text, store.combine, text)

    def update(self, place: str, combine: str, value: str) -> None:
        if combine in ("minimum", "maximum"):
            self.emit(f"{place} = {combine}({place}, {value})")
        else:
            self.emit(f"{place} {combine}= {value}")

    # Indexes

    def size(self, index: Index) -> str:
        return self.index(index, ()).text

    def tiled(self, *indexes: Index) -> tuple[Variable, ...]:
        """The axes of these indexes."""
        present = variables_of(*indexes)
        return tuple(v for v, style in self.styles.items() if v in present and style != "scalar")

    def index(self, index: Index, axes: tuple[Variable, ...], spans: bool = False) -> Tile:
        """The index as a tile that broadcasts against `axes`, or else as a span."""

        def text(atom: Atom) -> str | None:
            if isinstance(atom, Symbol):
                if atom not in self.sizes:
                    self.sizes[atom] = self.names.new("N", "M", "L", "K")
                return self.sizes[atom]
            if isinstance(atom, Computed):
                return self.typed(self.value(atom.value), torch.int64).aligned(axes).operand()
            if not isinstance(atom, Variable):
                return None
            style = self.styles.get(atom)
            if style is None:
                return atom.name
            if style == "whole":
                return Tile(f"arange({self.size(atom.extent)})", (atom,)).aligned(axes).text
            if style == "scalar" or spans:
                return self.counter(atom)
            return Tile(f"{self.counter(atom)}.index", (atom,)).aligned(axes).text

        written = index_text(index, text)
        simple = isinstance(index, Symbol | Variable | Computed) or written.isdigit()
        return Tile(written, axes, PRIMARY if simple else PRECEDENCE["+"], plain=not axes)

    def within_tiles(self, atom: Atom) -> Index | None:
        """Where a span's tiles have a given size, dividing by it needs only the tile's start."""
        if not isinstance(atom, Quotient | Remainder):
            return None
        span = atom.left
        if not isinstance(span, Variable) or span.tile_size != atom.right:
            return None
        start = Variable(span.extent, f"{self.counter(span)}.start")
        return Quotient(start, atom.right) if isinstance(atom, Quotient) else span - start

    def subscript(self, index: Index, extent: Index) -> str | None:
        """The index as a span or a slice, if it can be written as one."""
        (variable, *others), step = self.tiled(index), None
        if not others:
            step = slope(index, variable)
        if step is None:
            return None
        if self.styles[variable] == "span":
            return self.index(index, (), spans=True).text
        start = index - variable * step
        if start == 0 and step == 1 and variable.extent == extent:
            return ":"
        from_data = any(isinstance(atom, Computed) for atom in atoms_of(start))
        if step != 1 or from_data or not proves_ordered(0, start):
            return None
        gap = "" if isinstance(start, int) else " "
        return f"{self.size(start)}{gap}:{gap}{self.size(start + variable.extent)}"

    def element(self, access: Access) -> Tile:
        view, indexes = view_of(access, self.pixels)
        if view not in self.tensors:
            usual = "YZ" if access.buffer in self.nest.writes else "XABCDE"
            self.tensors[view] = self.names.new(
                *([access.buffer.label] if access.buffer.label else usual)
            )
        indexes = tuple(replace(index, self.within_tiles) for index in indexes)
        own = [self.tiled(index) for index in indexes]
        shared = Counter(variable for axes in own for variable in axes)
        texts = [
            self.subscript(index, extent) if axes and shared[axes[0]] == 1 else None
            for index, extent, axes in zip(indexes, view.shape, own)
        ]
        gathered = [place for place, axes in enumerate(own) if axes and texts[place] is None]
        if gathered:  # only scalars may stand between integer tiles
            gathered = [place for place in range(gathered[0], gathered[-1] + 1) if own[place]]
        common = self.tiled(*(indexes[place] for place in gathered))
        axes: list[Variable] = []
        for place, index in enumerate(indexes):
            if place in gathered:
                texts[place] = self.index(index, common).text
                axes += common if place == gathered[0] else ()
            else:
                texts[place] = texts[place] or self.size(index)
                axes += own[place]
        return Tile(f"{self.tensors[view]}[{', '.join(map(str, texts)) or '()'}]", tuple(axes))

    # Values

    def known(self, part: Expression) -> Tile | None:
        return next((scope[part] for scope in self.scopes if part in scope), None)

    def suggestions(self, part: Expression) -> Sequence[str]:
        if part.kind == "load" and part.detail.buffer.label:
            return [part.detail.buffer.label.lower()]
        return ["mask"] if part.dtype == torch.bool else "xyzuvw"

    def value(self, part: Expression) -> Tile:
        tile = self.known(part)
        if tile is None:
            tile = self.compute(part)
            if self.uses[part] > 1 or len(tile.text) > _LONGEST_TEXT:
                tile = self.named(tile, *self.suggestions(part))
            self.scopes[-1][part] = tile
        return tile

    def typed(self, tile: Tile, dtype: object) -> Tile:
        return Tile(f"{TYPE_NAMES[dtype]}({tile.text})", tile.axes) if tile.plain else tile

    def compute(self, part: Expression) -> Tile:
        if part.kind == "constant":
            return _literal(part)
        if part.kind == "scalar":
            return Tile(self.scalars.setdefault(part, self.names.new("number")))
        if part.kind == "index":
            return self.index(part.detail, self.tiled(part.detail))
        if part.kind == "negative index":
            return self.comparison(part.detail)
        if part.kind == "load":
            return self.element(part.detail)
        if part.kind == "scan":
            return self.scan(part)
        if part.kind == "random":
            (seed, position), draw = map(self.value, part.operands[:2]), part.operands[2].detail
            text = f"random({seed.text}, {position.text}, size={draw.extent})"
            return Tile(text, (*position.axes, draw))
        if part.bound:
            (self.accumulate if part.kind in ("reduce", "dot") else self.attend)(part)
            return self.scopes[-1][part]
        tiles = [self.value(operand) for operand in part.operands]
        if part.kind == "cast":
            return Tile(f"{TYPE_NAMES[part.dtype]}({tiles[0].text})", tiles[0].axes)
        if all(tile.plain for tile in tiles[part.kind == "where" :]) or part.kind in ("<<", ">>"):
            first = int(part.kind == "where")
            tiles[first] = self.typed(tiles[first], part.operands[first].dtype)
        return self.apply(part.kind, tiles)

    def apply(self, function: str, tiles: Sequence[Tile]) -> Tile:
        present = {axis for tile in tiles for axis in tile.axes}
        axes = next((t.axes for t in tiles if len(t.axes) == len(present)), self.tiled(*present))
        tiles = [tile.aligned(axes) for tile in tiles]
        if function in ("~", "negative"):
            return Tile(("~" if function == "~" else "-") + tiles[0].operand(), axes, UNARY)
        if function in PRECEDENCE:
            return binary(function, tiles[0], tiles[1], axes)
        return Tile(f"{function}({', '.join(tile.text for tile in tiles)})", axes)

    def comparison(self, index: Index) -> Tile:
        """`index < 0`, with no minus signs."""
        parts = terms(index).items()
        right = sum(product(atoms) * -factor for atoms, factor in parts if factor < 0)
        left, axes = index + right, self.tiled(index)
        return binary("<", self.index(left, axes), self.index(right, axes), axes)

    def spread(self, tile: Tile, over: Sequence[Variable], dtype: object) -> Tile:
        """The tile with an axis for each of these variables that is not a scalar."""
        missing = tuple(variable for variable in self.tiled(*over) if variable not in tile.axes)
        if not missing:
            return tile
        axes = tile.axes + missing
        lengths = (
            self.counter(v) if self.styles[v] == "span" else self.size(v.extent) for v in axes
        )
        text = self.typed(tile, dtype).aligned(axes).text
        return Tile(f"broadcast_to({text}, ({', '.join(lengths)},))", axes)

    def reduced(self, tile: Tile, combine: str, over: Sequence[Variable], dtype: object) -> Tile:
        tile = self.spread(tile, over, dtype)
        places = tuple(place - len(tile.axes) for place, v in enumerate(tile.axes) if v in over)
        if not places:
            return tile
        kept = tuple(axis for axis in tile.axes if axis not in over)
        method = _METHODS[combine]
        if dtype == torch.bool:
            method = "any" if combine == "maximum" else "all"
        argument = "" if not kept else places[0] if len(places) == 1 else places
        return Tile(f"{tile.operand()}.{method}({argument})", kept)

    def contracted(self, a: Tile, b: Tile, along: Variable, dtype: object) -> Tile:
        a, b = self.spread(a, [along], dtype), self.spread(b, [along], dtype)
        rows, columns = ([axis for axis in tile.axes if axis != along] for tile in (a, b))
        assert len(columns) <= 1 and not {*rows} & {*columns}
        left, right = a.aligned([*rows, along]), b.aligned([along, *columns])
        return binary("@", left, right, (*rows, *columns))

    def term(self, part: Expression) -> Tile:
        """What one round of a reduction's loops contributes."""
        tiles = [self.value(operand) for operand in part.operands]
        if part.kind == "dot":
            return self.contracted(tiles[0], tiles[1], part.bound[-1], part.operands[0].dtype)
        return self.reduced(tiles[0], part.detail, part.bound, part.dtype)

    def accumulate(self, first: Expression) -> None:
        """Writes a reduction, and in the same loops the others that are ready for them."""
        if self.open.issuperset(first.bound):
            self.scopes[-1][first] = self.named(self.term(first), _TOTALS.get(first.detail, "dots"))
            return
        self.hoist(first.operands, set())
        if self.known(first):  # it shared the loops of one of its own parts
            self.scopes[-1][first] = self.value(first)
            return

        def is_ready(part: Expression) -> bool:
            if part.kind != first.kind or {*part.bound} != {*first.bound} or self.known(part):
                return False
            inside = (
                each for each in walk(*part.operands) if each.bound and each.free <= self.open
            )
            return part.free <= self.open and all(map(self.known, inside))

        together = [part for part in self.parts if part is first or is_ready(part)]
        operands = [operand for part in together for operand in part.operands]
        self.hoist(operands, set())
        totals = {
            part: self.start(
                _TOTALS.get(part.detail, "acc"), identity(part.detail or "+", part.dtype)
            )
            for part in together
        }
        with self.loops(first.bound, operands):
            for part, total in totals.items():
                term = self.term(part)
                self.update(total.text, part.detail or "+", term.text)
                totals[part] = Tile(total.text, term.axes)
        self.scopes[-1].update(totals)

    def scan(self, part: Expression) -> Tile:
        tile = self.named(self.spread(self.value(part.operands[0]), part.bound, part.dtype), "x")
        running = Tile(
            f"{tile.text}.cum{_METHODS[part.detail]}({tile.axes.index(part.bound[0])})", tile.axes
        )
        if part not in self.carries:
            return running
        whole = self.reduced(tile, part.detail, part.bound, part.dtype)
        carry = self.carries[part]
        if whole.axes:
            self.emit(f"{carry} = {carry} + zeros_like({whole.text})")
        running = self.named(self.apply(part.detail, [Tile(carry, whole.axes), running]), "running")
        self.emit(f"{carry} {part.detail}= {whole.text}")
        return running

    def attend(self, first: Expression) -> None:
        """An online softmax, which gives both the weighted values and the log-sum-exp."""
        (key,), dtype = first.bound, first.dtype
        both = {part.kind: part for part in self.parts if part.bound == (key,)}
        weighted = both.get("attend")
        self.hoist((weighted or first).operands, set())
        top, total, acc, new_top, decay = map(
            self.names.new, ("top", "total", "acc", "new_top", "decay")
        )
        self.emit(f"{top}, {total}, {acc} = finfo({TYPE_NAMES[dtype]}).min, 0.0, 0.0")
        with self.loops([key], ()):
            if key in first.operands[1].free:
                self.emit(f"if not {self.value(first.operands[1]).operand()}.any():")
                self.emit("    continue")
            scores = self.spread(self.value(first.operands[0]), [key], dtype)
            rows = tuple(axis for axis in scores.axes if axis != key)
            scores = self.named(scores.aligned([*rows, key]), "scores")
            column = "[..., None]" if rows else ""
            self.emit(f"{new_top} = maximum({top}, {scores.text}.max(-1))")
            weights = self.named(
                Tile(f"exp({scores.text} - {new_top}{column})", scores.axes), "weights"
            )
            self.emit(f"{decay} = exp({top} - {new_top})")
            self.emit(f"{top}, {total} = {new_top}, {total} * {decay} + {weights.text}.sum(-1)")
            if weighted:
                values, kept = weighted.operands[2:]
                if kept.kind != "constant":
                    weights = self.apply("where", [self.value(kept), weights, Tile("0")])
                if values.dtype != dtype:
                    weights = Tile(f"{TYPE_NAMES[values.dtype]}({weights.text})", weights.axes)
                term = self.contracted(weights, self.value(values), key, values.dtype)
                self.emit(
                    f"{acc} = {acc} * {Tile(decay, rows).aligned(term.axes).text} + {term.text}"
                )
        if weighted:
            sums = Tile(total, rows).aligned(term.axes).text
            result = Tile(f"where({sums} == 0, 0, {acc} / {sums})", term.axes)
            self.scopes[-1][weighted] = self.named(result, "attended")
        if "logsumexp" in both:
            self.scopes[-1][both["logsumexp"]] = Tile(
                f"where({total} == 0, 0, {top} + log({total}))", rows
            )


def _literal(constant: Expression) -> Tile:
    number = constant.detail
    text = repr(number)
    if constant.dtype == torch.float32 and abs(number) > _ROUNDS_TO_INFINITY:
        text = repr(math.copysign(math.inf, number))
    return Tile(text, (), UNARY if text.startswith("-") else PRIMARY, plain=True)
