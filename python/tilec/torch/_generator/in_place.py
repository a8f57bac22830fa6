"""Lets the kernel that computes an input's new value store it over the old one, as an optimiser's
step does. Otherwise it goes to a buffer of its own, which PyTorch then copies."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from tilec.torch._generator.builder import same_strides
from tilec.torch._generator.expression import Access, Buffer, Expression, Rewriter, load, loads
from tilec.torch._generator.steps import Nest, Step, Store


def update_in_place(
    steps: Sequence[Step], updates: Mapping[Buffer, Buffer], outputs: Sequence[Any]
) -> list[Any]:
    """`updates` has the output that is to replace each of some inputs. Gives the outputs, in which
    an input that has been overwritten stands for its new value."""
    readers: defaultdict[object, list[int]] = defaultdict(list)
    writers: defaultdict[object, list[int]] = defaultdict(list)
    for place, step in enumerate(steps):
        for table, buffers in ((readers, step.reads), (writers, step.writes)):
            for buffer in dict.fromkeys(buffers):
                table[buffer].append(place)
    returned = Counter(each for each in outputs if isinstance(each, Buffer))
    homes: dict[Buffer, Buffer] = {}
    for old, new in updates.items():
        if returned[old] or returned[new] != 1 or writers[old] or len(writers[new]) != 1:
            continue
        (place,) = writers[new]
        users = [steps[each] for each in (place, *readers[old], *readers[new])]
        nests = [step for step in users if isinstance(step, Nest)]  # others may keep a view
        is_last = max(readers[old], default=place) <= place
        if nests == users and is_last and _can_overwrite(nests[0], old, new):
            homes[new] = old
            for nest in nests:
                _replace(nest, new, old)
            nests[0].overwrites = True
    return [homes.get(each, each) if isinstance(each, Buffer) else each for each in outputs]


def _can_overwrite(nest: Nest, old: Buffer, new: Buffer) -> bool:
    """Whether the nest reads no old element but the one that it replaces."""
    if nest.kind != "map" or (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    places = {store.place.offset for store in nest.stores if store.place.buffer is new}
    read = {access.offset for access in loads(*nest.roots) if access.buffer is old}
    return same_strides(old, new.strides) and len(places) == 1 and read <= places


def _replace(nest: Nest, buffer: Buffer, by: Buffer) -> None:
    def moved(access: Access) -> Access:
        return access._replace(buffer=by) if access.buffer is buffer else access

    def forward(access: Access) -> Expression | None:
        return load(*moved(access)) if access.buffer is buffer else None

    rewrite = Rewriter({}, forward)
    nest.checks = [check._replace(holds=rewrite(check.holds)) for check in nest.checks]
    nest.stores = [
        Store(moved(rewrite.access(place)), rewrite(value), combine)
        for place, value, combine in nest.stores
    ]
