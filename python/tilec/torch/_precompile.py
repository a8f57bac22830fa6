"""Compiles a graph's kernels side by side, before its first call would compile them in turn."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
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


def _stand_ins(launch: Launch) -> list[Any]:
    """Tensors with the likely sizes and no memory. Only their addresses are looked at."""
    buffers = [*dict.fromkeys(view.buffer for view in launch.tensors)]
    tensors = []
    for view in launch.tensors:
        device, address = view.buffer.device, (1 + buffers.index(view.buffer)) * _APART
        tensor = torch.empty(0, dtype=view.buffer.dtype, device=device)
        tensors.append(tensor.set_(storage_at(address, _APART, device), 0, *_layout(view)))
    return tensors


def precompile(launches: Sequence[Launch], kernels: Mapping[str, Kernel]) -> list[Future[None]]:
    """Only starts, since Dynamo has its guards still to build. No kernel may have a target of its
    own, since it would copy its tensors there."""

    def prepare(launch: Launch) -> None:
        numbers = {name: hint(size) for name, size in launch.sizes.items()}
        numbers |= dict.fromkeys(launch.scalars, True)
        # If the launch itself fails in the same way, it will say why.
        with contextlib.suppress(Error, RuntimeError):
            kernels[launch.kernel]._program().prepare(*_stand_ins(launch), **numbers)

    distinct = {(each.kernel, *map(_layout, each.tensors)): each for each in launches}
    slowest_first = sorted(distinct.values(), key=lambda each: -len(kernels[each.kernel]._text()))
    threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
    started = [threads.submit(prepare, launch) for launch in slowest_first]
    threads.shutdown(wait=False)
    return started
