"""Decoding on CUDA. A step is one graph, which feeds the token that it draws to the next.

Launching its kernels one by one would take the host longer than the card needs for them.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch


class StepGraph:
    def __init__(self, step: Callable[[Any, Any, Any], None], device: str, position: int) -> None:
        """`step(tokens, start, recent)` advances all three. It first runs once at that position."""
        self.device, self.graph = device, torch.cuda.CUDAGraph()
        self.state = torch.tensor([[0], [position]], dtype=torch.int32, device=device)
        self.recent = torch.zeros(1, 2, dtype=torch.int32, device=device)
        self.reading = torch.cuda.Stream(device)
        with torch.cuda.device(device):
            step(self.state[0], self.state[1], self.recent)  # compiles
            with torch.cuda.graph(self.graph):
                step(self.state[0], self.state[1], self.recent)

    def _start(self) -> Any:
        with torch.cuda.device(self.device):
            self.graph.replay()
            return torch.cuda.current_stream().record_event()

    def _read(self, position: int) -> int:
        with torch.cuda.stream(self.reading):
            return int(self.recent[0, position % 2])

    def run(self, token: int, start: int, stop: int) -> Iterator[int]:
        """Each step is queued before the last one's token is read, so the card never waits."""
        self.state.copy_(torch.tensor([[token], [start]]))
        running = self._start()
        for position in range(start, stop):
            queued = self._start() if position + 1 < stop else None
            running.synchronize()
            yield self._read(position)
            running = queued
