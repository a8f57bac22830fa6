"""A study's peer: `torch.add(A, B, out=C)`, in dispatch time. Its argument is a request."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

GUARD_BYTES = 4096
GUARD_VALUE = 0xA5


class Guarded:
    """A copy of a tensor on a device, between guard bytes."""

    def __init__(self, original: torch.Tensor, device: str) -> None:
        self.original = original
        size = original.nbytes + 2 * GUARD_BYTES
        self.block = torch.full((size,), GUARD_VALUE, dtype=torch.uint8).to(device)
        self.tensor = self.block[GUARD_BYTES:-GUARD_BYTES].view(original.dtype).view(original.shape)
        self.tensor.copy_(original)

    def guards_intact(self) -> bool:
        block = self.block.cpu()
        return bool((torch.cat([block[:GUARD_BYTES], block[-GUARD_BYTES:]]) == GUARD_VALUE).all())

    def unchanged(self) -> bool:
        now, before = (tensor.view(torch.uint8) for tensor in (self.tensor.cpu(), self.original))
        return bool(torch.equal(now, before))


def launches_in(milliseconds: float, microseconds_each: float) -> int:
    return max(1, round(milliseconds * 1e3 / microseconds_each))


def warm_up(time_launches: Callable[[int], float], milliseconds: float) -> float:
    """Returns the least time of one launch."""
    least = time_launches(1)  # loads the kernel
    end = time.perf_counter() + milliseconds / 1e3
    repeats = 1
    while (left := end - time.perf_counter()) > 0:
        least = min(least, time_launches(repeats))
        repeats = min(2 * repeats, launches_in(left * 1e3, least))
    return least


def main() -> None:
    request = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
    if request["timed"] != "dispatch":
        sys.exit("this peer measures dispatch time only")
    device = request["options"].get("target", "cpu")
    a, b = (Guarded(torch.from_numpy(np.load(request["inputs"][x]["path"])), device) for x in "AB")
    c = Guarded(torch.zeros_like(a.original), device)

    def time_launches(repeats: int) -> float:
        add, left, right, out = torch.add, a.tensor, b.tensor, c.tensor
        start = time.perf_counter()
        for _ in range(repeats):
            add(left, right, out=out)
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / repeats

    repeats = launches_in(request["sample_ms"], warm_up(time_launches, request["warm_up_ms"]))
    samples = [time_launches(repeats) for _ in range(request["samples"])]
    np.save(request["outputs"]["C"]["path"], c.tensor.cpu().numpy())
    report = {
        "samples_us": samples,
        "repeats": repeats,
        "guards_intact": all(x.guards_intact() for x in (a, b, c)),
        "inputs_unchanged": a.unchanged() and b.unchanged(),
        "version": f"PyTorch {torch.__version__}",
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
