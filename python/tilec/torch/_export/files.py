"""Writes an exported model's two files, and replaces only what an earlier export wrote."""

import hashlib
import json
import struct
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch

from tilec.torch._generator.expression import TYPE_NAMES

_ALIGNMENT = 64  # a cache line: the weights are used where they are mapped
_SOURCE_KEY = "tilec_source_sha256"
_LONGEST_HEADER = 2**24


def _recorded_digest(weights: Path) -> Any:
    with weights.open("rb") as file:
        try:
            (length,) = struct.unpack("<Q", file.read(8))
            return json.loads(file.read(min(length, _LONGEST_HEADER)))["__metadata__"][_SOURCE_KEY]
        except (struct.error, ValueError, LookupError, TypeError):
            return None


def check_replaceable(source: Path) -> None:
    weights = source.with_suffix(".safetensors")
    digest = _recorded_digest(weights) if weights.exists() else None
    advice = "move it away, or choose another folder or name"
    if weights.exists() and digest is None:
        raise FileExistsError(f"{weights} was not written by an export: {advice}")
    if source.exists() and hashlib.sha256(source.read_bytes()).hexdigest() != digest:
        raise FileExistsError(f"{source} is not as an export left it: {advice}")


def _write_safetensors(file: BinaryIO, weights: Mapping[str, Sequence[Any]], digest: str) -> None:
    """The format allows no gaps, so the tensors that keep the next one aligned go first."""
    sizes = {name: sum(part.nbytes for part in parts) for name, parts in weights.items()}
    order = sorted(weights, key=lambda name: -min(sizes[name] & -sizes[name], _ALIGNMENT))
    header: dict[str, Any] = {"__metadata__": {_SOURCE_KEY: digest}}
    start = 0
    for name in order:
        first, *others = weights[name]
        header[name] = {
            "dtype": TYPE_NAMES[first.dtype].upper().replace("F8", "F8_"),
            "shape": [1 + len(others), *first.shape] if others else [*first.shape],
            "data_offsets": [start, start + sizes[name]],
        }
        start += sizes[name]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    file.write(struct.pack("<Q", len(text)) + text)
    for part in (part for name in order for part in weights[name]):
        file.write(part.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)


def write_files(source: Path, text: str, weights: Mapping[str, Sequence[Any]]) -> None:
    """Neither takes its name until both are whole, so a program may have the old weights mapped."""
    source.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=source.parent, prefix=".export") as folder:
        drafts = Path(folder, source.with_suffix(".safetensors").name), Path(folder, source.name)
        with drafts[0].open("wb") as file:
            _write_safetensors(file, weights, hashlib.sha256(text.encode()).hexdigest())
        drafts[1].write_bytes(text.encode())
        for draft in drafts:
            draft.replace(source.with_name(draft.name))
