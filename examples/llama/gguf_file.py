"""Reads a GGUF file's metadata, and maps its tensors in place."""

import math
import mmap
import struct
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

Value = TypeVar("Value")


class Format(NamedTuple):
    name: str
    weights: int  # in a block
    size: int  # of a block, in bytes
    element: str = "uint8"


# By GGUF's type number, which is also how formats.tile knows them.
FORMATS = {
    0: Format("F32", 1, 4, "float32"),
    1: Format("F16", 1, 2, "float16"),
    30: Format("BF16", 1, 2, "bfloat16"),
    2: Format("Q4_0", 32, 18),
    3: Format("Q4_1", 32, 20),
    6: Format("Q5_0", 32, 22),
    7: Format("Q5_1", 32, 24),
    8: Format("Q8_0", 32, 34),
    10: Format("Q2_K", 256, 84),
    11: Format("Q3_K", 256, 110),
    12: Format("Q4_K", 256, 144),
    13: Format("Q5_K", 256, 176),
    14: Format("Q6_K", 256, 210),
    20: Format("IQ4_NL", 32, 18),
    23: Format("IQ4_XS", 256, 136),
}
UNSUPPORTED = {
    16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S", 29: "IQ1_M",
    34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4",
}  # fmt: skip
NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
STRING, ARRAY = 8, 9
MAX_HEADER, MAX_ENTRIES, MAX_NESTING = 256 << 20, 1 << 16, 8


class ModelError(ValueError):
    """The file is damaged, or holds what the engine cannot run."""


class Tensor(NamedTuple):
    format: int
    shape: tuple[int, ...]  # row-major, in weights
    offset: int


class Strings:
    """An array of strings, left in the file: a vocabulary's would take tens of megabytes."""

    def __init__(self, cursor: "Cursor", count: int) -> None:
        self.data, self.starts = cursor.data, array("I", [cursor.at])
        for _ in range(count):
            cursor.skip(cursor.number("Q"))
            self.starts.append(cursor.at)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int | np.integer) -> bytes:
        return self.data[self.starts[index] + 8 : self.starts[index + 1]]

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))


class Cursor:
    def __init__(self, data: mmap.mmap, at: int) -> None:
        self.data, self.at, self.end = data, at, min(len(data), MAX_HEADER)

    def skip(self, size: int) -> int:
        """Returns where the bytes start."""
        if size > self.end - self.at:
            limit = "the end of the file" if self.end < MAX_HEADER else "the limit of 256 MiB"
            raise ModelError(f"it is cut short or damaged: its header runs past {limit}")
        self.at += size
        return self.at - size

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.data, self.skip(struct.calcsize(code)))[0]

    def text(self) -> str:
        start = self.skip(self.number("Q"))
        return self.data[start : self.at].decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> object:
        if kind in NUMBERS:
            return self.number(NUMBERS[kind])
        if kind == STRING:
            return self.text()
        if kind != ARRAY or depth == MAX_NESTING:
            raise ModelError(f"its header has a value of no known type before byte {self.at}")
        kind, count = self.number("I"), self.number("Q")
        if kind in NUMBERS:
            element = np.dtype(f"<{NUMBERS[kind]}")
            return np.frombuffer(self.data, element, count, self.skip(count * element.itemsize))
        self.at = self.skip(count * 8)  # no element is shorter
        if kind == STRING:
            return Strings(self, count)
        return [self.value(kind, depth + 1) for _ in range(count)]


class GGUFFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, object] = {}
        self.tensors: dict[str, Tensor] = {}
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise self.error("it is not a GGUF file")
            self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        cursor = Cursor(self.data, 4)
        try:
            self._read_header(cursor)
        except ModelError as error:
            raise self.error(str(error)) from None
        self.alignment = self.get("general.alignment", int, 32)
        if self.alignment < 4 or self.alignment.bit_count() != 1:
            raise self.error(f"general.alignment is {self.alignment}, not a power of two from 4")
        self.start = -(-cursor.at // self.alignment) * self.alignment

    def _read_header(self, cursor: Cursor) -> None:
        version = cursor.number("I")
        if version not in (2, 3):
            what = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
            raise ModelError(f"it is {what}; little-endian GGUF 2 and 3 are supported")
        tensor_count, value_count = cursor.number("Q"), cursor.number("Q")
        if max(tensor_count, value_count) > MAX_ENTRIES:
            raise ModelError(f"its header claims more than {MAX_ENTRIES} tensors or values")
        for _ in range(value_count):
            key = cursor.text()
            self.metadata[key] = cursor.value(cursor.number("I"))
        for _ in range(tensor_count):
            name, rank = cursor.text(), cursor.number("I")
            if rank > 4:
                raise ModelError(f"tensor {name!r} has {rank} axes")
            if name in self.tensors:
                raise ModelError(f"it has two tensors named {name!r}")
            shape = tuple(reversed([cursor.number("Q") for _ in range(rank)]))
            self.tensors[name] = Tensor(cursor.number("I"), shape, cursor.number("Q"))

    def error(self, message: str) -> ModelError:
        return ModelError(f"{self.path}: {message}")

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        value = self.metadata.get(key, default)
        if value is None:
            raise self.error(f"it has no {key}")
        if not isinstance(value, kind):
            raise self.error(f"{key} has the wrong type")
        return value

    def entry(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise self.error(f"it has no tensor {name}")
        return self.tensors[name]

    def blocks(self, name: str, *shape: int) -> Any:
        """The tensor, which must have that shape, with its last axis as (blocks, their bytes).

        A row of floats is a single block.
        """
        tensor = self.entry(name)
        if tensor.format not in FORMATS:
            found = UNSUPPORTED.get(tensor.format, f"of type {tensor.format}")
            known = ", ".join(format.name for format in FORMATS.values())
            raise self.error(f"{name} is {found}; the supported formats are {known}")
        format = FORMATS[tensor.format]
        if tensor.shape != shape:
            raise self.error(f"{name} has shape {list(tensor.shape)}, not {list(shape)}")
        if shape[-1] % format.weights:
            raise self.error(f"the rows of {name} are not whole blocks of {format.name}")
        if tensor.offset % self.alignment:
            raise self.error(f"{name} is not aligned to {self.alignment} bytes")
        start, size = self.start + tensor.offset, math.prod(shape) // format.weights * format.size
        if start + size > len(self.data):
            raise self.error(f"it is cut short: {name} lies past the end of the file")
        if format.name == "BF16":
            import ml_dtypes  # noqa: F401 (it gives NumPy the type, and takes 8 MB)
        data = np.frombuffer(self.data, np.uint8, size, start).view(format.element)
        return data.reshape(
            *shape[:-1], shape[-1] // format.weights if format.weights > 1 else 1, -1
        )
