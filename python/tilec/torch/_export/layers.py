"""Finds a model's repeated layers: runs of launches that call the same kernels in the same order,
with the same flow of data, on other weights."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from tilec.torch._generator import Launch
from tilec.torch._generator.expression import Buffer

Column = tuple[Buffer, ...]  # what one argument of one launch is in each layer
_LEAST_SAVED_LINES = 2
_WORTH_OF_A_HELPER = 0.7  # beside a loop's, since each call takes lines too


@dataclass
class Layers:
    start: int  # among all launches
    layers: list[Sequence[Launch]]
    carried: dict[Column, Column]  # what a layer gets from the one before it, and where it hands on
    results: list[Column]  # what a layer makes that outlives it

    @property
    def stop(self) -> int:
        return self.start + sum(map(len, self.layers))

    def columns(self, place: int) -> list[Column]:
        """Of the launch at that place in a layer."""
        return list(zip(*([view.buffer for view in layer[place].tensors] for layer in self.layers)))


class Flow:
    """Where each buffer is used, by the places of the launches."""

    def __init__(self, launches: Sequence[Launch], parameters: Collection[Buffer]) -> None:
        self.launches, self.parameters = launches, parameters
        self.uses: dict[Buffer, list[int]] = defaultdict(list)
        for place, launch in enumerate(launches):
            for view in launch.tensors:
                self.uses[view.buffer].append(place)

    def match(self, start: int, length: int, count: int) -> Layers | None:
        bounds = [start + length * layer for layer in range(count + 1)]
        found = Layers(start, [self.launches[a:b] for a, b in zip(bounds, bounds[1:])], {}, [])
        every = dict.fromkeys(column for place in range(length) for column in found.columns(place))
        columns = [column for column in every if not all(buffer.frozen for buffer in column)]
        if any(len(set(layer)) < len(columns) for layer in zip(*columns)):
            return None
        written = {buffer for layer in found.layers for launch in layer for buffer in launch.writes}
        made = [column for column in columns if column[0] in written]
        for column in columns:
            if column in made or (len(set(column)) == 1 and column[0] not in written):
                continue
            source = next((each for each in made if each[:-1] == column[1:]), None)
            if source is None or column[0].frozen or self.uses[column[0]][0] > bounds[1]:
                return None
            found.carried[column] = source
        for column in made:
            handed = column in found.carried.values()
            for layer, buffer in enumerate(column):
                first, last = self.uses[buffer][0], self.uses[buffer][-1]
                reach = bounds[min(layer + 1 + handed, count)]
                outlives = last >= reach and layer < count - 1
                later = (self.launches[at] for at in self.uses[buffer] if at >= bounds[layer + 1])
                changed = any(buffer in launch.writes for launch in later)
                returned = buffer in self.parameters and not (handed and layer == count - 1)
                if returned or first < bounds[layer] or outlives or changed:
                    return None
            if handed or self.uses[column[-1]][-1] >= found.stop:
                found.results.append(column)
        return found

    def can_loop(self, layers: Layers) -> bool:
        """Whether each layer can write what it hands on over what it was given."""
        if len(set(layers.carried.values())) < max(len(layers.results), len(layers.carried)):
            return False
        for given, handed in layers.carried.items():
            if given[0] in self.parameters or self.uses[given[0]][-1] >= self.uses[handed[0]][0]:
                return False
        return True


def _candidates(launches: Sequence[Launch]) -> Iterator[tuple[int, int, int]]:
    """The start, the length and the count of runs that call the same kernels."""
    kinds: dict[object, int] = {}
    calls = [(each.kernel, *each.sizes.items(), *each.scalars.items()) for each in launches]
    numbers = [kinds.setdefault(call, len(kinds)) for call in calls]
    for length in range(1, len(numbers) // 2 + 1):
        agreeing = 0  # launches from `start` on that are as the one `length` later
        for start in reversed(range(len(numbers) - length)):
            agreeing = agreeing + 1 if numbers[start] == numbers[start + length] else 0
            for count in range(2, agreeing // length + 2):
                if (count - 1) * length >= _LEAST_SAVED_LINES:
                    yield start, length, count


def find_layers(flow: Flow) -> list[Layers]:
    """Those that save the most lines, in order."""
    found: list[Layers] = []
    runs = [
        ((1.0 - count) * length, False, start, length, count)
        for start, length, count in _candidates(flow.launches)
    ]
    heapq.heapify(runs)
    while runs:
        saved, put_back, start, length, count = heapq.heappop(runs)
        apart = all(start + length * count <= each.start or each.stop <= start for each in found)
        layers = flow.match(start, length, count) if apart else None
        if layers and (put_back or flow.can_loop(layers)):
            found.append(layers)
        elif layers and length > 1:  # a helper of one call would save nothing
            heapq.heappush(runs, (saved * _WORTH_OF_A_HELPER, True, start, length, count))
    return sorted(found, key=lambda layers: layers.start)
