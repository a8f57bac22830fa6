"""Runs a Llama model with a key-value cache. Every operation on a tensor is in a tilec kernel.

NumPy holds the tensors on the CPU, and PyTorch on a GPU. Neither computes anything.
"""

import ctypes
import functools
import itertools
import mmap
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tilec
from tile_source import MAX_ROWS, MODEL_SIZES, kernel_source
from weights import Part, Weights

Sampling = tuple[float, float, int]  # the temperature, min_p and the seed


def release_compiler_memory() -> None:
    """Gives back the free heap, and the pages of the compiler's code, which return on demand."""
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, access = line.split()[:2]
        if access == b"r-xp" and b"/libtilec.so" in line:
            start, end = (int(each, 16) for each in addresses.split(b"-"))
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


class Engine:
    """Holds `sequences` sequences of up to `context` tokens. `options` are those of the kernels.

    With `exact`, activations and the cache stay in f32. Otherwise the cache is f16, and
    activations are rounded to 8 bits where they meet a quantised matrix.
    """

    def __init__(
        self,
        weights: Weights,
        context: int,
        sequences: int = 1,
        exact: bool = False,
        device: str = "cpu",
        **options: Any,
    ) -> None:
        self.weights, self.context, self.exact, self.device = weights, context, exact, device
        loaded = vars(tilec.loads(kernel_source()))
        self.kernels = {
            name: loaded[name].options(pin=sizes, **options) for name, sizes in MODEL_SIZES.items()
        }
        self.placed: dict[int, Any] = {}
        self.graphs: dict[Sampling, Any] = {}
        self.embed, self.unembed = self._bind(weights.embedding), self._bind(weights.head)
        self.layers = [(self._bind(first), self._bind(second)) for first, second in weights.layers]
        self.rope = self._place(weights.rope_divisors), weights.rope_base
        self.lengths = np.zeros(sequences, np.int32)
        shape = 2, len(self.layers), sequences, weights.key_heads, context, weights.head_size
        self.cache = self._zeros(shape, "float32" if exact else "float16")

    def _place(self, array: Any) -> Any:
        if self.device == "cpu":
            return array
        import torch

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            if array.dtype.name == "bfloat16":
                return torch.from_numpy(array.view(np.int16)).to(self.device).view(torch.bfloat16)
            return torch.from_numpy(array).to(self.device)

    def _zeros(self, shape: tuple[int, ...], element: str) -> Any:
        if self.device == "cpu":
            return np.zeros(shape, element)
        import torch

        return torch.zeros(shape, dtype=getattr(torch, element), device=self.device)

    def _empty(self, *shape: int) -> Any:
        return np.empty(shape, "float32") if self.device == "cpu" else self.rope[0].new_empty(shape)

    def _bind(self, part: Part) -> Callable[..., Any]:
        """The part's kernel, which still needs the arguments that are not the file's."""
        tensors = []
        for tensor in part.tensors:  # tied to the output, the embedding is placed once
            if (address := tensor.ctypes.data) not in self.placed:
                self.placed[address] = self._place(tensor)
            tensors.append(self.placed[address])
        fixed = {} if part.kernel == "embed" else {"eps": self.weights.epsilon, "exact": self.exact}
        return functools.partial(self.kernels[part.kernel], *tensors, **part.formats, **fixed)

    @property
    def compile_seconds(self) -> float:
        return float(sum(kernel.compile_seconds for kernel in self.kernels.values()))

    def _run(
        self, tokens: Any, start: Any, first: int, wanted: slice | None, layers: Sequence[int]
    ) -> Any:
        """Runs those layers on tokens[sequence, position], and gives the wanted rows' logits."""
        count, length = tokens.shape
        x = self._empty(count * length, self.weights.width)
        turns = self._empty(count, length, 2, self.weights.head_size)
        self.embed(tokens, start, *self.rope, x, turns)
        keys, values = self.cache[:, :, first : first + count]
        for layer in layers:
            attention, feed_forward = self.layers[layer]
            attention(x, start, turns, keys[layer], values[layer])
            if layer != len(self.layers) - 1:
                feed_forward(x)
        if wanted is None:
            return None
        x = x[wanted]  # nothing else reads what the last layer makes of the other rows
        self.layers[-1][1](x)
        return self.unembed(x, self._empty(len(x), self.weights.vocabulary))

    def _step(self, tokens: Any, first: int, wanted: slice | None, layers: Sequence[int]) -> Any:
        start = self.lengths[first : first + len(tokens)]
        logits = self._run(self._place(tokens), self._place(start), first, wanted, layers)
        start += tokens.shape[1]
        return logits

    def _steps(self, tokens: Any, first: int) -> list[Any]:
        """Cuts the tokens into parts of about one length, which the same code serves."""
        tokens = np.atleast_2d(tokens)
        count, length = tokens.shape
        if not 0 <= first < first + count <= len(self.lengths):
            raise ValueError(f"the engine has {len(self.lengths)} sequences")
        total = int(self.lengths[first : first + count].max()) + length
        if length == 0 or total > self.context:
            raise ValueError(f"a sequence has 1 to {self.context} tokens, not {total}")
        if not (tokens.min() >= 0 and tokens.max() < self.weights.vocabulary):
            raise ValueError(f"the model's tokens run from 0 to {self.weights.vocabulary - 1}")
        parts = -(-length // max(1, MAX_ROWS // count))
        cuts = [length * part // parts for part in range(parts + 1)]
        return [tokens[:, a:b].astype(np.int32, "C") for a, b in itertools.pairwise(cuts)]

    def forward(self, tokens: Any, first: int = 0, every_position: bool = False) -> Any:
        """Appends row i of `tokens` to sequence first + i.

        Returns the logits that follow each row's last token, on the device; or those that follow
        every position, as a NumPy array [sequence, position, token].
        """
        steps, layers = self._steps(tokens, first), range(len(self.layers))
        if every_position:
            shape = len(steps[0]), -1, self.weights.vocabulary
            logits = (self._step(step, first, slice(None), layers) for step in steps)
            return np.concatenate([to_host(part).reshape(shape) for part in logits], 1)
        for step in steps[:-1]:
            self._step(step, first, None, layers)
        length = steps[-1].shape[1]
        return self._step(steps[-1], first, slice(length - 1, None, length), layers)

    def _rehearse(self, prompt: Sequence[int], sampling: Sampling) -> None:
        """Compiles for the prompt and for decoding, by running a layer of each mix of formats.

        Few weights are in memory yet, so the compiler's own does not come on top of them all.
        """
        layers = reversed(list(enumerate(self.weights.layers)))
        distinct = {repr([part.formats for part in parts]): index for index, parts in layers}
        self.lengths[0] = 0
        step = self._steps(prompt, 0)[0]
        for tokens, wanted in [(step, None), (step[:, :1], slice(None))]:
            logits = self._step(tokens, 0, wanted, list(distinct.values()))
            if wanted:
                self.kernels["sample"](logits, *sampling, 0)
            self.lengths[0] = 0
            release_compiler_memory()

    def generate(
        self, prompt: Sequence[int], temperature: float = 0, min_p: float = 0.05, seed: int = 0
    ) -> Iterator[int]:
        """Starts the first sequence anew, and yields its tokens until the context is full."""
        sampling = temperature, min_p, seed
        self._rehearse(prompt, sampling)
        first = self._draw(prompt, sampling)
        decode = self.decode_by_graph if self.device.startswith("cuda") else self._decode
        for token in itertools.chain([first], decode(first, sampling)):
            if token < 0:
                raise self.weights.file.error("its logits are not numbers; the weights are damaged")
            yield token

    def _draw(self, tokens: Sequence[int], sampling: Sampling) -> int:
        logits = self.forward(tokens)
        return int(self.kernels["sample"](logits, *sampling, int(self.lengths[0]))[0])

    def _decode(self, token: int, sampling: Sampling) -> Iterator[int]:
        while self.lengths[0] < self.context:
            token = self._draw([token], sampling)
            yield token

    def decode_by_graph(self, token: int, sampling: Sampling) -> Iterator[int]:
        """Appends a token to the first sequence, and yields those that follow, on CUDA."""
        if self.lengths[0] == self.context:
            return
        if sampling not in self.graphs:
            from step_graph import StepGraph

            def step(tokens: Any, start: Any, recent: Any) -> None:
                logits = self._run(tokens[:, None], start, 0, slice(None), range(len(self.layers)))
                self.kernels["advance"](logits, *sampling, tokens, start, recent)

            self.graphs = {sampling: StepGraph(step, self.device, int(self.lengths[0]))}
        for drawn in self.graphs[sampling].run(token, int(self.lengths[0]), self.context):
            self.lengths[0] += 1
            yield drawn


def to_host(tensor: Any) -> Any:
    return tensor if isinstance(tensor, np.ndarray) else tensor.cpu().numpy()
