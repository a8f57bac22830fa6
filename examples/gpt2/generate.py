#!/usr/bin/env python3
"""Continues a text with GPT-2, always taking the likeliest token."""

import argparse
import itertools
import sys
import time
from collections import defaultdict

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import tilec
from model import GPT2, model_file


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most to add")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--profile", action="store_true", help="say where the time goes")
    return parser.parse_args()


def generate(arguments: argparse.Namespace) -> None:
    tokenizer = Tokenizer.from_file(str(model_file(arguments.model, "tokenizer.json")))
    model = GPT2(arguments.model, arguments.device, arguments.threads)
    model.profile = defaultdict(float) if arguments.profile else None
    prompt, end = tokenizer.encode(arguments.prompt).ids, tokenizer.token_to_id("<|endoftext|>")
    decoder, count, start = DecodeStream(), 0, time.perf_counter()
    print(arguments.prompt, end="", flush=True)
    for token in itertools.islice(model.generate(prompt or [end]), arguments.tokens):
        if token == end:
            break
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
        count += 1
    print(flush=True)

    compiling = model.compile_seconds
    running = time.perf_counter() - start - compiling
    print(f"{count} tokens in {running:.2f} s, and {compiling:.2f} s compiling", file=sys.stderr)
    for name, seconds in sorted((model.profile or {}).items(), key=lambda item: -item[1]):
        print(f"  {name:<12}{seconds / running:6.1%}", file=sys.stderr)


if __name__ == "__main__":
    try:
        generate(parse_arguments())
    except (tilec.Error, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
