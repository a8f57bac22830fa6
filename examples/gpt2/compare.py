#!/usr/bin/env python3
"""Checks this GPT-2 against transformers', then times the two in turn on the same threads."""

import argparse
import inspect
import itertools
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from model import GPT2

Generate = Callable[[list[int]], Iterator[int]]
PREFILL, PROMPT, STEPS = 512, 32, 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--random", action="store_true", help="random weights of GPT-2's shapes")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5, help="of timing; 0 only checks")
    return parser.parse_args()


def greedy(peer: Any, prompt: list[int]) -> Iterator[int]:
    """A bare loop round the peer, which is faster than its own `generate`."""
    tokens, cache = torch.tensor([prompt], device=peer.device), None
    name = "cache" if "cache" in inspect.signature(peer.forward).parameters else "past_key_values"
    while True:
        output = peer(tokens, use_cache=True, logits_to_keep=1, **{name: cache})
        tokens, cache = output.logits.argmax(-1), getattr(output, name)
        yield int(tokens)


def check(ours: GPT2, peer: Any, prompt: list[int]) -> bool:
    """The logits of a prefill and of a cached step, and the greedy continuation."""
    expected = peer(torch.tensor([prompt], device=peer.device)).logits[0]
    ours.length = 0
    logits = [torch.as_tensor(ours.forward(part, True)) for part in (prompt[:-1], prompt[-1:])]
    distance = float((torch.cat(logits) - expected).abs().max())
    pairs = itertools.islice(zip(ours.generate(prompt), greedy(peer, prompt)), STEPS)
    same = all(a == b for a, b in pairs)
    print(f"logits within {distance:.1e}; greedy tokens {'the same' if same else 'DIFFER'}")
    return distance <= 1e-3 and same


def prefill(generate: Generate, text: list[int]) -> float:
    start = time.perf_counter()
    next(generate(text[:PREFILL]))
    return PREFILL / (time.perf_counter() - start)


def decode(generate: Generate, text: list[int]) -> float:
    tokens = generate(text[:PROMPT])
    next(tokens)
    start = time.perf_counter()
    count = len(list(itertools.islice(tokens, STEPS)))
    return count / (time.perf_counter() - start)


def race(ours: GPT2, peer: Any, text: list[int], rounds: int) -> None:
    entrants: list[Generate] = [ours.generate, lambda prompt: greedy(peer, prompt)]
    for job in (prefill, decode):
        _, *rates = [[job(entrant, text) for entrant in entrants] for _ in range(rounds + 1)]
        ratio = statistics.median(a / b for a, b in rates)
        a, b = (statistics.median(column) for column in zip(*rates))
        print(f"{job.__name__}: {a:.1f} tokens/s, transformers {b:.1f}, ratio {ratio:.2f}")

        ours.length = 0
        ours.forward(text[:PROMPT])
        profile = ours.profile = defaultdict[str, float](float)
        ours.forward(text[:PREFILL] if job is prefill else text[:1])
        ours.profile, total = None, sum(profile.values())
        shares = sorted(profile.items(), key=lambda item: -item[1])
        print("  " + ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in shares))


def main() -> int:
    arguments = parse_arguments()
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.random:
            transformers.GPT2LMHeadModel(transformers.GPT2Config()).save_pretrained(folder)
        model = folder if arguments.random else arguments.model
        ours = GPT2(model, arguments.device, arguments.threads)
        peer = transformers.GPT2LMHeadModel.from_pretrained(model).to(arguments.device).eval()
    text = torch.randint(peer.config.vocab_size, (PREFILL,)).tolist()
    right = check(ours, peer, text[:PROMPT])
    if arguments.rounds:
        race(ours, peer, text, arguments.rounds)
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())
