"""Keeps what is folded from a graph's weights for as long as they do not change.

A tensor's version counter misses writes through `.data`, which is how much code updates weights. So
each weight's storage is also marked copy-on-write, with no second owner. Whatever asks PyTorch for
a pointer to write through clears the mark, and nothing is copied. Memory that PyTorch does not own,
such as a mapped file's or NumPy's, takes no mark, and is read and hashed at each call instead.

A GPU's weights cannot be watched: the `_foreach` operators and the fused optimisers write through
pointers that they took for reading, and a CUDA graph's replay asks for none. So each call folds.
"""

import contextlib
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import torch

from tilec._kernel import loads

_is_marked, _address = torch._C._is_cow_tensor, torch._C._data_address
_version = operator.attrgetter("_version")
_SIDE_STREAMS = 8
_lock = threading.RLock()
# How often each storage has been marked. Graphs share weights, and one may mark again what it finds
# cleared before another has looked.
_markings: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()

# Each word is mixed with its place, one to one, so a change to a single word always shows.
_hash = loads("""
@kernel
def hash_words(X: T[N], Total: i64[1]):
    for _ in parallel(1):
        total = 0
        for n in tiles(N):
            x = (u32(X[n]) ^ u32(n.index) * 0x9E3779B1) * 0x85EBCA6B
            total += ((x ^ x >> 15) * 0xC2B2AE35).sum()
        Total[0] = total
""").hash_words


def is_worth_folding(tensor: Any) -> bool:
    """Hashing a matrix would take longer than any layout of it can save."""
    return bool(tensor.is_cuda or (tensor.is_cpu and (_can_mark(tensor) or tensor.dim() != 2)))


def _can_mark(tensor: Any) -> bool:
    storage = tensor.untyped_storage()
    return bool(storage.resizable() and not storage.is_shared())


def _identity(tensor: Any) -> tuple[int, int, int]:
    version = 0 if tensor.is_inference() else tensor._version
    return _address(tensor), tensor.storage_offset(), version


class _Marks:
    """Watches all of a graph's marked weights at once, since each call pays for looking."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._markings = [_markings.setdefault(each.untyped_storage(), [0]) for each in tensors]
        for tensor, count in zip(tensors, self._markings):
            if not _is_marked(tensor):
                count[0] += 1
                torch._lazy_clone(tensor.detach())
        self._versioned = [not tensor.is_inference() for tensor in tensors]
        self._seen = self._state(tensors)

    def _state(self, tensors: Sequence[Any]) -> list[int]:
        return [
            *itertools.chain.from_iterable(self._markings),
            *map(_address, tensors),
            *map(torch.Tensor.storage_offset, tensors),
            *map(_version, itertools.compress(tensors, self._versioned)),
        ]

    def holds(self, tensors: Sequence[Any]) -> bool:
        return all(map(_is_marked, tensors)) and self._state(tensors) == self._seen


class _Hash:
    def __init__(self, tensor: Any) -> None:
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        span = tensor.detach().as_strided([reach + 1 if tensor.numel() else 0], [1])
        self._words = span.view({1: torch.int8, 2: torch.int16}.get(span.itemsize, torch.int32))
        self._identity, self._total = _identity(tensor), self._read()

    def _read(self) -> int:
        total = numpy.empty(1, numpy.int64)
        _hash._launch(self._words, total)
        return int(total[0])

    def holds(self, tensor: Any) -> bool:
        return _identity(tensor) == self._identity and self._read() == self._total


class _Fold:
    """What was made of one set of weights."""

    def __init__(self, weights: Sequence[Any], fold: Callable[[], list[Any]]) -> None:
        self._marked = [*map(_can_mark, weights)]
        self._marks = _Marks([*itertools.compress(weights, self._marked)])
        self._hashes = {at: _Hash(x) for at, x in enumerate(weights) if not self._marked[at]}
        self.tensors = fold()
        self.ends: list[Any] = []

    def holds(self, weights: Sequence[Any]) -> bool:
        if not self._marks.holds([*itertools.compress(weights, self._marked)]):
            return False
        return all(hashed.holds(weights[at]) for at, hashed in self._hashes.items())


class FoldedWeights:
    """The results of `fold` for each set of a CPU's weights, since modules of one class share a
    graph."""

    def __init__(self, places: Sequence[int], fold: Callable[..., list[Any]]) -> None:
        self._places, self._fold = places, fold
        self._kept: dict[tuple[int, ...], _Fold] = {}

    def _fold_now(self, arguments: Sequence[Any]) -> list[Any]:
        readable = list(arguments)
        for place in self._places:
            readable[place] = _unwatched(arguments[place])
        return self._fold(readable)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        weights = [*map(arguments.__getitem__, self._places)]
        key, table = tuple(map(id, weights)), self._kept
        kept = table.get(key)
        if kept and kept.holds(weights):
            return kept.tensors
        del kept
        with _lock, torch.inference_mode(False), torch.no_grad():
            table.pop(key, None)
            kept = table[key] = _Fold(weights, lambda: self._fold_now(arguments))
            kept.ends = [weakref.ref(weight, lambda _: table.pop(key, None)) for weight in weights]
        return kept.tensors


def fold_on_gpu(fold: Callable[..., list[Any]], arguments: Sequence[Any]) -> list[Any]:
    """In a CUDA graph, the many small kernels run side by side."""
    if not torch.cuda.is_current_stream_capturing():
        return fold(arguments)
    with _side_streams() as enter:
        return fold(arguments, enter)


@contextlib.contextmanager
def _side_streams() -> Iterator[Callable[[int], None]]:
    """Gives a function that moves to a chain's stream. All are joined at the end."""
    main = torch.cuda.current_stream()
    streams: list[Any] = []
    places: dict[int, int] = {}

    def enter(chain: int) -> None:
        place = places.setdefault(chain, len(places) % _SIDE_STREAMS)
        if place == len(streams):
            streams.append(torch.cuda.Stream())
            streams[place].wait_stream(main)
        torch.cuda.set_stream(streams[place])

    try:
        yield enter
    finally:
        torch.cuda.set_stream(main)
        for stream in streams:
            main.wait_stream(stream)


def storage_at(address: int, size: int, device: Any) -> Any:
    """It does not own the bytes."""
    return torch._C._construct_storage_from_data_pointer(address, device, size)


def _unwatched(tensor: Any) -> Any:
    """The same memory under a storage of its own, which a kernel can take and leave the mark."""
    storage = tensor.untyped_storage()
    other = storage_at(_address(tensor), storage.nbytes(), tensor.device)
    other.owner = storage
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(other, *layout)
