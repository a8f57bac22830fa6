"""Compiles a graph's kernels side by side, before its first call would compile them in turn."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from tilec._core import Error
from tilec._kernel import Kernel
from tilec.torch._generator import Launch
from tilec.torch._generator.index import hint
from tilec.torch._generator.loops import View
from tilec.torch._weights import storage_at

_MOST_THREADS = 16
_APART = 1 << 40  # bytes from one stand-in to the next


def _layout(view: View) -> tuple[tuple[int, ...], ...]:
    return tuple(map(hint, view.shape)), tuple(map(hint, view.strides))


def _stand_in(place: int, dtype: Any, device: Any, *layout: Sequence[int]) -> Any:
    """A tensor with no memory. Only its address is looked at."""
    storage = storage_at((1 + place) * _APART, _APART, device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, *layout)


def _stand_ins(launch: Launch) -> list[Any]:
    buffers = [*dict.fromkeys(view.buffer for view in launch.tensors)]
    return [
        _stand_in(buffers.index(view.buffer), view.buffer.dtype, view.buffer.device, *_layout(view))
        for view in launch.tensors
    ]


def _prepare(kernel: Kernel, tensors: Sequence[Any], numbers: Mapping[str, int]) -> None:
    """If the launch itself fails in the same way, it will say why."""
    with contextlib.suppress(Error, RuntimeError):
        kernel._program().prepare(*tensors, **numbers)


@functools.cache
def load_compilers(smallest: Kernel, device: Any) -> None:
    """LLVM and NVRTC are slow the first time, so they compile a kernel while the graph is traced.
    It takes one `f32`."""

    def prepare() -> None:
        _prepare(smallest, [_stand_in(0, torch.float32, device, [1], [1])], {})

    threading.Thread(target=prepare).start()


def precompile(launches: Sequence[Launch], kernels: Mapping[str, Kernel]) -> Callable[[], None]:
    """Only starts, since Dynamo has its guards still to build, and gives a function that waits. No
    kernel may have a target of its own, since it would copy its tensors there."""

    def prepare(launch: Launch) -> None:
        numbers = {name: hint(size) for name, size in launch.sizes.items()}
        numbers |= dict.fromkeys(launch.scalars, True)
        _prepare(kernels[launch.kernel], _stand_ins(launch), numbers)

    distinct = {(each.kernel, *map(_layout, each.tensors)): each for each in launches}
    slowest_first = sorted(distinct.values(), key=lambda each: -len(kernels[each.kernel]._text()))
    threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
    for launch in slowest_first:
        threads.submit(prepare, launch)
    return threads.shutdown
