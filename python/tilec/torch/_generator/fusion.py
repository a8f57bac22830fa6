"""Fuses loop nests, and drops the stores that nothing reads.

A nest joins one that it depends on, if each of its programs needs only what one program
there computes. Its variables are then written in that nest's, and its loads become that nest's
values. The two run where the earlier one stood if the later one's other inputs are ready there, or
else where the later one stood if nothing in between needs the earlier one.

On a GPU, products that share a factor join too, as those for queries, keys and values do.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from tilec.torch._generator.expression import Access, Expression, Rewriter, loads, walk
from tilec.torch._generator.index import (
    Index,
    Variable,
    coefficients,
    divisions,
    hint,
    product,
    ravel,
    slope,
    unravel,
    variables_of,
)
from tilec.torch._generator.steps import Fallback, Nest, Step, Store

_MOST_OPERATIONS = 160  # of a kernel
_MOST_TENSORS = 24
_MOST_PRODUCTS = 3
_MOST_PAIRED_TERMS = 2**30  # multiply-adds of each, which take a GPU a few launches' time

Renaming = dict[Variable, Index]


def prune(steps: Sequence[Step], wanted: Iterable[object]) -> list[Step]:
    """The steps, without the work that leads neither to `wanted` nor to an effect."""
    live, kept = set(wanted), []
    for step in reversed(steps):
        if isinstance(step, Nest):
            step.stores = [store for store in step.stores if store.place.buffer in live]
        has_effect = isinstance(step, Fallback) or (isinstance(step, Nest) and step.checks)
        if has_effect or live.intersection(step.writes):
            live.update(step.reads)
            kept.append(step)
    return kept[::-1]


def fuse(steps: Sequence[Step], last_round: bool = True) -> list[Step]:
    """Before the last round, a GPU's product takes no work that loads another tensor as large as
    its result. If a kernel over rows follows, it is better at that."""
    writers = Counter[object](buffer for step in steps for buffer in step.writes)
    fused: list[Step | None] = []  # a nest that has moved leaves a gap
    last_written: dict[object, int] = {}
    read: dict[object, int] = {}  # where, last
    barrier = -1  # the last step that gave a symbol its value
    partners = _partners(steps)
    for step in steps:
        place, reads = len(fused), step.reads
        if isinstance(step, Nest) and step.kind == "product" and not step.on_cpu:
            earliest = max(barrier, *(last_written.get(buffer, -1) for buffer in reads), -1)
            for candidate in {read[buffer] for buffer in reads if read.get(buffer, -1) > earliest}:
                host = fused[candidate]
                if isinstance(host, Nest) and _pair(host, step, (host, step) in partners):
                    place = candidate
                    break
        elif isinstance(step, Nest) and step.kind in ("map", "rows"):
            sources = sorted({last_written.get(buffer, -1) for buffer in reads}, reverse=True)
            earliest = max([barrier, *sources])
            for candidate in dict.fromkeys((*sources, len(fused) - 1)):
                host = fused[candidate] if candidate >= 0 else None
                if not isinstance(host, Nest):
                    continue
                if not last_round and _would_stream(host, step):
                    continue
                can_move = all(each not in read and writers[each] == 1 for each in host.writes)
                if (candidate >= earliest or can_move) and _absorb(host, step, writers):
                    reads = [buffer for buffer in reads if buffer not in host.writes]
                    if candidate >= earliest:
                        place = candidate
                    else:
                        fused[candidate], step = None, host
                    break
        if place == len(fused):
            fused.append(step)
        if isinstance(step, Fallback) and step.bindings:
            barrier = place
        read |= {buffer: max(place, read.get(buffer, -1)) for buffer in reads}
        for buffer in step.writes:
            last_written[buffer] = max(place, last_written.get(buffer, -1))
    return [step for step in fused if step]


def _would_stream(host: Nest, guest: Nest) -> bool:
    if host.kind != "product" or host.on_cpu:
        return False
    others = (each for each in loads(*guest.roots) if each.buffer not in host.writes)
    return any(variables_of(*each.at) >= {*guest.outer} for each in others)


def _partners(steps: Sequence[Step]) -> set[tuple[Nest, Nest]]:
    """The pairs of products whose results meet in elementwise work, as a gated layer's do."""
    pairs: set[tuple[Nest, Nest]] = set()
    made_by: dict[object, list[Nest]] = {}
    for step in steps:
        if isinstance(step, Nest) and step.kind == "product":
            made_by |= {buffer: [step] for buffer in step.writes}
        elif isinstance(step, Nest) and step.kind == "map":
            products = [*dict.fromkeys(x for buffer in step.reads for x in made_by.get(buffer, ()))]
            pairs.update(itertools.permutations(products, 2))
            made_by |= dict.fromkeys(step.writes, products if len(products) == 1 else [])
    return pairs


def _pair(host: Nest, guest: Nest, are_partners: bool) -> bool:
    """Makes one loop of two products of the same shape that share a factor, if that saves storing
    their results, or if they are so small that a launch counts."""
    ours, theirs = ([part for part in walk(*nest.roots) if part.bound] for nest in (host, guest))
    if host.kind != "product" or len(theirs) != 1 or not 0 < len(ours) < _MOST_PRODUCTS:
        return False
    if any(part.kind != "dot" or len(part.bound) != 1 for part in (*ours, *theirs)):
        return False
    old, new = (*guest.outer, *theirs[0].bound), (*host.outer, *ours[0].bound)
    if [(each.extent, each.style) for each in old] != [(each.extent, each.style) for each in new]:
        return False
    rewrite = Rewriter(dict(zip(old, new)))
    is_small = hint(product(each.extent for each in new)) <= _MOST_PAIRED_TERMS
    if not (is_small or are_partners) or {*rewrite(theirs[0]).operands}.isdisjoint(
        ours[0].operands
    ):
        return False
    host.stores += [Store(rewrite.access(x.place), rewrite(x.value)) for x in guest.stores]
    host.origins += [node for node in guest.origins if node not in host.origins]
    return True


def _absorb(host: Nest, guest: Nest, writers: Counter[object]) -> bool:
    if host.kind == "closed" or (host.kind == "product" and guest.kind == "rows"):
        return False
    roots = [*host.roots, *guest.roots]
    if len(walk(*roots)) > _MOST_OPERATIONS:
        return False
    if len({access.buffer for access in loads(*roots)}) > _MOST_TENSORS:
        return False
    written = set(host.writes)
    if any(writers[buffer] > 1 for buffer in written.intersection(guest.reads)):
        return False
    # An element that both touch tells how their loops correspond.
    anchors = [(each.place, each.place.offset) for each in host.stores if _is_whole(each.place)]
    if host.kind != "product":
        anchors += [(each, each.offset) for each in loads(*host.roots) if _digits(each)]
    pairs = [
        (mine, position)
        for mine in loads(*guest.roots)
        for theirs, position in anchors
        if mine.buffer is theirs.buffer
        and (writers[mine.buffer] <= 1 or mine.buffer not in written)
    ]
    pairs.sort(key=lambda pair: -hint(pair[0].buffer.size))
    return any(_join(host, guest, mine, position) for mine, position in pairs)


def _is_whole(place: Access) -> bool:
    """Whether a store, which never names an element twice, names them all."""
    return product(each.extent for each in variables_of(*place.at)) == place.buffer.size


def _digits(access: Access) -> list[Variable] | None:
    """The variables from the outermost in memory, if they run through the buffer exactly once."""
    steps = coefficients(access.offset)
    digits: list[Variable] = []
    stride: Index = 1
    while steps:
        atoms = next((atoms for atoms, step in steps.items() if step == stride), ())
        if len(atoms) != 1 or not isinstance(atoms[0], Variable):
            return None
        del steps[atoms]
        digits.insert(0, atoms[0])
        stride *= atoms[0].extent
    return digits if stride == access.buffer.size and not access.padded else None


def _spread(position: Index, variables: Sequence[Variable]) -> Renaming:
    return dict(zip(variables, unravel(position, [variable.extent for variable in variables])))


def _correspondence(host: Nest, guest: Nest, mine: Access, position: Index) -> Renaming | None:
    """Each of the guest's variables in terms of the host's, one to one."""
    digits = _digits(mine)
    if digits is None:
        return None
    renaming, covered = _spread(position, digits), variables_of(position)
    others = [variable for variable in (*guest.outer, *guest.inner) if variable not in renaming]
    if not others:
        return renaming if covered in ({*host.outer}, {*host.outer, *host.inner}) else None
    extents = [variable.extent for variable in host.inner]
    if covered != {*host.outer} or product(each.extent for each in others) != product(extents):
        return None
    return renaming | _spread(ravel(host.inner, extents), others)


def _fastest(accesses: Iterable[Access], variables: Sequence[Variable]) -> Variable | None:
    """The variable that runs along memory in the largest of the tensors."""
    for access in sorted(accesses, key=lambda access: -hint(access.buffer.size)):
        position = access.offset
        for variable in variables:
            if slope(position, variable) in (1, -1):
                return variable
    return None


def vector_variable(nest: Nest) -> Variable | None:
    """The variable along which a nest's vectors are likely to run."""
    if nest.kind == "product":
        return nest.outer[-1] if nest.outer else None
    accesses = [*(store.place for store in nest.stores), *loads(*nest.roots)]
    return _fastest(accesses, [*nest.inner, *nest.outer])


def _join(host: Nest, guest: Nest, mine: Access, position: Index) -> bool:
    renaming = _correspondence(host, guest, mine, position)
    if renaming is None:
        return False
    outer, inner, along = host.outer, host.inner, vector_variable(host)
    if guest.inner:
        reduced = variables_of(*(renaming[variable] for variable in guest.inner))
        kept = variables_of(*(renaming[variable] for variable in guest.outer))
        if not host.inner and along in reduced:
            outer = tuple(variable for variable in host.outer if variable not in reduced)
            inner = tuple(variable for variable in host.outer if variable in reduced)
        if reduced != {*inner} or kept != {*outer}:
            return False
    elif along not in inner and not variables_of(*renaming.values()).isdisjoint(inner):
        return False  # a pass down the columns would have few programs, and a long stride

    stored = {store.place.buffer: store for store in host.stores}

    def forward(access: Access) -> Expression | None:
        store = stored.get(access.buffer)
        same = store and not access.padded and store.place.offset == access.offset
        return store.value if store and same else None

    rewrite = Rewriter(renaming, forward)
    stores = [Store(rewrite.access(store.place), rewrite(store.value)) for store in guest.stores]
    known = set(loads(*host.roots))
    added = [each for each in loads(*(store.value for store in stores)) if each not in known]
    if any(access.buffer in stored for access in added):
        return False
    for access in (*added, *(store.place for store in stores)):
        if along in variables_of(*divisions(access.offset)):
            return False
    host.outer, host.inner = outer, inner
    host.kind = "rows" if inner else host.kind
    host.stores += stores
    host.origins += [node for node in guest.origins if node not in host.origins]
    return True
