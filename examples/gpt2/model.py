"""GPT-2 with a key-value cache, in which every operation on a tensor is a tilec kernel.

NumPy holds the tensors on the CPU, and PyTorch on a GPU. Neither computes anything.
"""

import json
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tilec

HERE = Path(__file__).resolve().parent


def model_file(model: str, name: str) -> Path:
    """A file of a model, which is a folder or a name on the Hugging Face hub."""
    if Path(model).is_dir():
        return Path(model) / name
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


def read_weights(path: Path) -> Iterator[tuple[str, Any]]:
    """One tensor at a time. The usual readers map the whole file, which doubles peak memory."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
        for name, entry in header.items():
            if not re.search(r"(wte|wpe|ln_.|c_\w+)\.(weight|bias)$", name):
                continue
            if entry["dtype"] != "F32":
                raise ValueError(f"{name} in {path} is {entry['dtype']}; this example needs F32")
            file.seek(start + entry["data_offsets"][0])
            tensor = np.fromfile(file, "<f4", math.prod(entry["shape"])).reshape(entry["shape"])
            yield name.removeprefix("transformer."), tensor


class GPT2:
    def __init__(self, model: str, device: str = "cpu", threads: int | None = None) -> None:
        config = json.loads(model_file(model, "config.json").read_text())
        if config["model_type"] != "gpt2" or config["activation_function"] != "gelu_new":
            raise ValueError(f"{model} is not a GPT-2 model")
        self.device = device
        self.heads, self.width = config["n_head"], config["n_embd"]
        self.limit, self.epsilon = config["n_positions"], config["layer_norm_epsilon"]

        self.weights = {}
        for name, tensor in read_weights(model_file(model, "model.safetensors")):
            # With a row for each output, decoding reads a matrix from start to end.
            stored = np.ascontiguousarray(tensor.T) if ".c_" in name else tensor
            self.weights[name] = self._place(stored)

        kernels = vars(tilec.load(HERE / "kernels.tile"))
        kernels["attention"] = tilec.load(HERE.parent / "attention.tile").attention
        kernels["layer_norm"] = tilec.load(HERE.parent / "norms.tile").layer_norm
        options = {"threads": threads} if threads else {}
        self.kernels = {name: kernel.options(**options) for name, kernel in kernels.items()}
        self.profile: defaultdict[str, float] | None = None  # gathers seconds by kernel, if set

        self.length = 0
        head = self.width // self.heads
        self.caches = [
            self._zeros(2, self.heads, self.limit, head) for _ in range(config["n_layer"])
        ]
        inner = self.weights["h.0.mlp.c_fc.bias"].shape[0]
        widths = self.width, self.width, 3 * self.width, inner
        self.activations = [self._zeros(self.limit, width) for width in widths]

    def _place(self, array: Any) -> Any:
        if self.device == "cpu":
            return array
        import torch

        return torch.from_numpy(array).to(self.device)

    def _zeros(self, *shape: int) -> Any:
        return self._place(np.zeros(shape, np.float32))

    def wait(self) -> None:
        if self.device != "cpu":
            import torch

            torch.cuda.synchronize(self.device)

    @property
    def compile_seconds(self) -> float:
        return float(sum(kernel.compile_seconds for kernel in self.kernels.values()))

    def _run(self, name: str, *arguments: object, **named: object) -> Any:
        kernel: Callable[..., Any] = self.kernels[name]
        if self.profile is None:
            return kernel(*arguments, **named)
        start, compiling = time.perf_counter(), self.compile_seconds
        result = kernel(*arguments, **named)
        self.wait()
        self.profile[name] += time.perf_counter() - start - (self.compile_seconds - compiling)
        return result

    def _layer(self, kernel: str, name: str, x: Any, y: Any, **named: object) -> None:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        self._run(kernel, x, weight, bias, y, **named)

    def _attend(self, qkv: Any, cache: Any, out: Any) -> None:
        count = qkv.shape[0]
        parts, end = qkv.reshape(count, 3, self.heads, -1), self.length + count
        self._run("remember", parts[:, 1:], cache[:, :, self.length : end])
        queries, mixed = parts[:, 0], out.reshape(count, self.heads, -1)
        queries, mixed = queries.swapaxes(0, 1)[None], mixed.swapaxes(0, 1)[None]
        self._run("attention", queries, cache[:1, :, :end], cache[1:, :, :end], mixed)

    def forward(self, tokens: Any, every_position: bool = False) -> Any:
        """Appends tokens to the sequence; returns the logits that follow the last, or each."""
        count, words = len(tokens), self.weights["wte.weight"]
        if not 0 < count <= self.limit - self.length:
            raise ValueError(f"a sequence has 1 to {self.limit} tokens, not {self.length + count}")
        if isinstance(tokens, Sequence):
            tokens = self._place(np.array(tokens, np.int64))
        x, y, qkv, inner = (activation[:count] for activation in self.activations)
        self._run("embed", tokens, words, self.weights["wpe.weight"][self.length :][:count], x)
        for layer, cache in enumerate(self.caches):
            self._layer("layer_norm", f"h.{layer}.ln_1", x, y, eps=self.epsilon)
            self._layer("linear", f"h.{layer}.attn.c_attn", y, qkv)
            self._attend(qkv, cache, y)
            self._layer("linear", f"h.{layer}.attn.c_proj", y, x, add=True)
            self._layer("layer_norm", f"h.{layer}.ln_2", x, y, eps=self.epsilon)
            self._layer("linear", f"h.{layer}.mlp.c_fc", y, inner, activate=True)
            self._layer("linear", f"h.{layer}.mlp.c_proj", inner, x, add=True)
        self.length += count
        if not every_position:
            x, y = x[-1:], y[-1:]
        self._layer("layer_norm", "ln_f", x, y, eps=self.epsilon)
        return self._run("unembed", y, words)

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        """Starts a new sequence, and yields the likeliest next token until the context is full."""
        self.length = 0
        tokens: Any = prompt
        while True:
            tokens = self._run("likeliest", self.forward(tokens))
            yield int(tokens[0])
            if self.length == self.limit:
                return
