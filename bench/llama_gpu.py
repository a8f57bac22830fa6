#!/usr/bin/env python3
"""Times examples/llama on CUDA, against the card's bandwidth.

A token of one sequence reads every weight once, so its bytes over its time are a share of what the
card can deliver. That is measured in the same run, as the faster of PyTorch's copy and sum.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples" / "llama"))

from engine import Engine
from gguf_file import FORMATS, GGUFFile, Tensor
from weights import Weights

NUMBERS = {format.name: number for number, format in FORMATS.items()}
# Those of Llama 3.2 1B.
WIDTH, HIDDEN, HEADS, KEY_HEADS, LAYERS, VOCABULARY = 2048, 8192, 32, 8, 16, 128256
STEPS, PREFILL, GOAL = 128, 512, 0.6


class RandomModel(GGUFFile):
    """A model of 1.2 billion weights in memory. Q4_K_M has some matrices in Q6_K."""

    def __init__(self, name: str) -> None:
        self.path, self.start, self.alignment, self.tensors = Path(name), 0, 32, {}
        self.metadata = {
            "general.architecture": "llama",
            "llama.block_count": LAYERS,
            "llama.context_length": 1 << 17,
            "llama.embedding_length": WIDTH,
            "llama.feed_forward_length": HIDDEN,
            "llama.attention.head_count": HEADS,
            "llama.attention.head_count_kv": KEY_HEADS,
            "llama.attention.layer_norm_rms_epsilon": 1e-5,
        }
        usual, fine = ("Q4_K", "Q6_K") if name == "Q4_K_M" else (name, name)
        keys = WIDTH // HEADS * KEY_HEADS
        self.size = 0
        for norm in ["output", *(f"blk.{i}.{n}" for i in range(LAYERS) for n in ("attn", "ffn"))]:
            self._add(f"{norm}_norm", "F32", WIDTH)
        gains = self.size
        self._add("token_embd", fine, VOCABULARY, WIDTH)
        for layer in range(LAYERS):
            add, mixed = partial(self._add, prefix=f"blk.{layer}."), fine if layer % 2 else usual
            add("attn_q", usual, WIDTH, WIDTH)
            add("attn_k", usual, keys, WIDTH)
            add("attn_v", mixed, keys, WIDTH)
            add("attn_output", usual, WIDTH, WIDTH)
            add("ffn_gate", usual, HIDDEN, WIDTH)
            add("ffn_up", usual, HIDDEN, WIDTH)
            add("ffn_down", mixed, WIDTH, HIDDEN)
        # Without these two bits of each byte, every float is small.
        pattern = np.random.default_rng(0).integers(0, 256, 1 << 24, np.uint8) & 0x9F
        data: Any = np.resize(pattern, self.size)
        data[:gains].view(np.float32)[:] = 1
        self.data = data

    def _add(self, name: str, format: str, *shape: int, prefix: str = "") -> None:
        self.tensors[f"{prefix}{name}.weight"] = Tensor(NUMBERS[format], shape, self.size)
        block = FORMATS[NUMBERS[format]]
        self.size += math.prod(shape) // block.weights * block.size


def seconds(work: Callable[[], object], rounds: int = 5) -> float:
    """The least by the host's clock, with the wait for the card."""
    times = []
    for _ in range(rounds + 1):  # the first compiles
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def bandwidth() -> float:
    """In bytes a second."""
    source, calls = torch.rand(1 << 28, device="cuda"), 10
    target = torch.empty_like(source)
    copying = seconds(lambda: [target.copy_(source) for _ in range(calls)])
    summing = seconds(lambda: [source.sum() for _ in range(calls)])
    return float(calls * source.nbytes / min(copying / 2, summing))


def token_bytes(weights: Weights) -> int:
    parts = [weights.head, *(part for layer in weights.layers for part in layer)]
    return sum(tensor.nbytes for part in parts for tensor in part.tensors)


def token_seconds(engine: Engine, depth: int) -> float:
    """From the first token to the last, each read by the host as it is drawn, as in the command."""
    engine.lengths[0] = depth
    times = [time.perf_counter() for _ in engine.decode_by_graph(0, (0, 0, 0))]
    return (times[-1] - times[0]) / (len(times) - 1)


def prefill(engine: Engine) -> None:
    engine.lengths[0] = 0
    engine.forward(np.arange(PREFILL) % engine.weights.vocabulary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=["BF16"], help="GGUF files, or formats for random weights")
    add("--depths", nargs="+", type=int, default=[0, 2048], help="tokens in the cache beforehand")
    arguments = parser.parse_args()
    rate = bandwidth()
    print(f"{torch.cuda.get_device_name()} delivers {rate / 1e9:.0f} GB/s")
    for model in arguments.models:
        known = model in NUMBERS or model == "Q4_K_M"
        weights = Weights(RandomModel(model) if known else GGUFFile(Path(model)))
        name = Path(model).stem
        for depth in arguments.depths:
            engine = Engine(weights, depth + STEPS, device="cuda")
            each = min(token_seconds(engine, depth) for _ in range(3))
            share = token_bytes(weights) / each / rate
            goal = f" (goal {GOAL:.0%})" if model == "BF16" and not depth else ""
            speed = f"{1 / each:.0f} tokens a second, {share:.1%} of the bandwidth{goal}"
            print(f"{name:<8} decoding after {depth}: {speed}", flush=True)
        engine = Engine(weights, PREFILL, device="cuda")
        speed = f"{PREFILL / seconds(partial(prefill, engine)):.0f} tokens a second"
        print(f"{name:<8} prefill of {PREFILL}: {speed}", flush=True)


if __name__ == "__main__":
    main()
