"""Tiny Llama models in GGUF files, and what they compute, in NumPy and f64.

The blocks are random bytes with small scales. They are decoded here one weight at a time, from
GGUF's own description, so that nothing is shared with examples/llama.
"""

import struct
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

EXAMPLE = Path(__file__).parent.parent / "examples" / "llama"
sys.path.append(str(EXAMPLE))

FLOATS = {"F32": (0, np.float32), "F16": (1, np.float16), "BF16": (30, ml_dtypes.bfloat16)}
# The type number, a block's weights and bytes, where its f16 scales lie, and a typical code.
BLOCKS = {
    "Q4_0": (2, 32, 18, [0], 5),
    "Q4_1": (3, 32, 20, [0, 2], 9),
    "Q5_0": (6, 32, 22, [0], 9),
    "Q5_1": (7, 32, 24, [0, 2], 18),
    "Q8_0": (8, 32, 34, [0], 70),
    "Q2_K": (10, 256, 84, [80, 82], 90),
    "Q3_K": (11, 256, 110, [108], 45),
    "Q4_K": (12, 256, 144, [0, 2], 300),
    "Q5_K": (13, 256, 176, [0, 2], 600),
    "Q6_K": (14, 256, 210, [208], 1300),
    "IQ4_NL": (20, 32, 18, [0], 70),
    "IQ4_XS": (23, 256, 136, [0], 1300),
}
LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
TYPES = {name: facts[0] for name, facts in (FLOATS | BLOCKS).items()}


def decode_weight(format, byte, halves, i):
    """Weight i of every block, where byte[k] is the k-th byte of each."""
    signed = byte - 256 * (byte > 127) if format in ("Q8_0", "Q6_K") else None
    if format == "Q8_0":
        return halves[0] * signed[2 + i]
    if format == "Q6_K":
        h, g, l = i // 128, i % 128 // 32, i % 32
        low = byte[64 * h + 32 * (g % 2) + l] // (1 if g < 2 else 16) % 16
        high = byte[128 + 32 * h + l] // 4**g % 4
        return halves[0] * signed[192 + i // 16] * (low + 16 * high - 32)
    if format in ("Q2_K", "Q3_K"):
        j, at = i // 16, 16 if format == "Q2_K" else 32
        code = byte[at + 32 * (i // 128) + i % 32] // 4 ** (i % 128 // 32) % 4
        if format == "Q2_K":
            return halves[0] * (byte[j] % 16) * code - halves[1] * (byte[j] // 16)
        scale = byte[96 + j % 8] // 16 ** (j // 8) % 16 + 16 * (
            byte[104 + j % 4] // 4 ** (j // 4) % 4
        )
        return halves[0] * (scale - 32) * (code + 4 * (byte[i % 32] // 2 ** (i // 32) % 2) - 4)
    if format == "IQ4_XS":
        j = i // 32
        scale = byte[4 + j // 2] // 16 ** (j % 2) % 16 + 16 * (byte[2 + j // 4] // 4 ** (j % 4) % 4)
        return (
            halves[0]
            * (scale - 32)
            * LEVELS[byte[8 + 16 * j + i % 16] // 16 ** (i % 32 // 16) % 16]
        )
    if format in ("Q4_K", "Q5_K"):
        j, six = i // 32, byte[4:16]
        code = byte[len(byte) - 128 + 32 * (j // 2) + i % 32] // 16 ** (j % 2) % 16
        if format == "Q5_K":
            code = code + 16 * (byte[16 + i % 32] // 2**j % 2)
        scale = six[j] % 64 if j < 4 else six[j + 4] % 16 + 16 * (six[j - 4] // 64)
        least = six[j + 4] % 64 if j < 4 else six[j + 4] // 16 + 16 * (six[j] // 64)
        return halves[0] * scale * code - halves[1] * least
    code, middle = byte[len(byte) - 16 + i % 16] // 16 ** (i // 16) % 16, 8
    if format == "IQ4_NL":
        return halves[0] * LEVELS[code]
    if format.startswith("Q5"):
        code, middle = code + 16 * (byte[len(byte) - 20 + i // 8] // 2 ** (i % 8) % 2), 16
    return halves[0] * code + halves[1] if format.endswith("1") else halves[0] * (code - middle)


def random_matrix(random, format, rows, columns):
    """As it is stored, with axes of rows, blocks and bytes; and its weights."""
    if format in FLOATS:
        stored = random.normal(0, columns**-0.5, (rows, 1, columns)).astype(FLOATS[format][1])
        return stored, stored[:, 0].astype(np.float64)
    _, count, size, places, typical = BLOCKS[format]
    stored = random.integers(0, 256, (rows, columns // count, size), np.uint8)
    halves = random.normal(0, columns**-0.5 / typical, (len(places), *stored.shape[:2], 1))
    halves[1:] *= 8
    halves = halves.astype(np.float16)
    for place, half in zip(places, halves):
        stored[..., place : place + 2] = half.view(np.uint8)
    byte = np.moveaxis(stored, -1, 0).astype(np.int16)
    weights = [decode_weight(format, byte, halves[..., 0].astype("f8"), i) for i in range(count)]
    return stored, np.stack(weights, -1).reshape(rows, columns)


def encode_value(value):
    """Its type number, and its bytes."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        kinds, parts = zip(*map(encode_value, value))
        return 9, struct.pack("<IQ", kinds[0], len(value)) + b"".join(parts)
    kind, code = {bool: (7, "?"), int: (5, "i"), float: (6, "f")}[type(value)]
    return kind, struct.pack(f"<{code}", value)


def gguf_bytes(metadata, tensors):
    """A tensor is its type number, its shape in weights, and what is stored."""
    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)), b""
    for key, value in metadata.items():
        kind, encoded = encode_value(value)
        header += encode_value(key)[1] + struct.pack("<I", kind) + encoded
    for name, (kind, shape, stored) in tensors.items():
        data += bytes(-len(data) % 32)
        header += encode_value(name)[1]
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, len(data))
        data += stored.tobytes()
    return header + bytes(-len(header) % 32) + data


class TinyModel:
    """`formats` are those of q, k, v, the output, gate, up, down, the embedding and any head."""

    def __init__(self, formats, width=64, hidden=96, heads=(4, 2, 16), turned=None, layers=2):
        self.random = np.random.default_rng(0)
        self.heads, self.key_heads, self.head_size = heads
        self.layers, self.vocabulary = layers, 300
        self.tensors, self.values = {}, {}
        self.metadata = {
            "general.architecture": "llama",
            "llama.block_count": layers,
            "llama.context_length": 400,
            "llama.embedding_length": width,
            "llama.feed_forward_length": hidden,
            "llama.attention.head_count": self.heads,
            "llama.attention.layer_norm_rms_epsilon": 2.0**-10,
        }
        if self.key_heads != self.heads:
            self.metadata["llama.attention.head_count_kv"] = self.key_heads
        if self.heads * self.head_size != width:
            self.metadata["llama.attention.key_length"] = self.head_size
        self.frequencies = 10000.0 ** (-np.arange(0, self.head_size, 2) / self.head_size)
        if turned:
            self.metadata["llama.rope.dimension_count"] = turned
            self.metadata["llama.rope.freq_base"] = 500.0
            self.metadata["llama.rope.scaling.factor"] = 2.0
            factors = self.add_vector("rope_freqs", turned // 2)
            self.frequencies = 500.0 ** (-np.arange(0, turned, 2) / turned) / factors / 2

        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        shapes = {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
        shapes |= {"attn_output": (width, queries), "ffn_gate": (hidden, width)}
        shapes |= {"ffn_up": (hidden, width), "ffn_down": (width, hidden)}
        formats = formats.split()
        for name, format in zip(["token_embd", "output"], formats[7:]):
            self.add_matrix(name, format, self.vocabulary, width)
        self.add_vector("output_norm", width)
        for layer in range(layers):
            self.add_vector(f"blk.{layer}.attn_norm", width)
            self.add_vector(f"blk.{layer}.ffn_norm", width)
            for (name, shape), format in zip(shapes.items(), formats):
                self.add_matrix(f"blk.{layer}.{name}", format, *shape)

    def add_vector(self, name, length):
        stored = self.values[name] = self.random.uniform(0.3, 1, length).astype(np.float32)
        self.tensors[f"{name}.weight"] = 0, (length,), stored
        return stored

    def add_matrix(self, name, format, *shape):
        stored, self.values[name] = random_matrix(self.random, format, *shape)
        self.tensors[f"{name}.weight"] = TYPES[format], shape, stored

    def save(self, path):
        path.write_bytes(gguf_bytes(self.metadata, self.tensors))
        return path

    def logits(self, tokens):
        """Those that follow each token."""
        values, count = self.values, len(tokens)
        turns = np.exp(1j * np.arange(count)[:, None] * self.frequencies)

        def normed(x, name):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 2.0**-10) * values[name]

        def heads(x, name, turn):
            y = (x @ values[name].T).reshape(count, -1, self.head_size).swapaxes(0, 1).copy()
            if turn:
                y.view(np.complex128)[..., : len(self.frequencies)] *= turns
            return y.repeat(self.heads // len(y), 0)

        x = values["token_embd"][tokens]
        for block in (f"blk.{layer}" for layer in range(self.layers)):
            y = normed(x, f"{block}.attn_norm")
            q, k, v = (heads(y, f"{block}.attn_{part}", part != "v") for part in "qkv")
            shares = np.exp(q @ k.swapaxes(1, 2) / self.head_size**0.5) * np.tri(count)
            mixed = shares / shares.sum(-1, keepdims=True) @ v
            x = x + mixed.swapaxes(0, 1).reshape(count, -1) @ values[f"{block}.attn_output"].T
            y = normed(x, f"{block}.ffn_norm")
            gate, up = y @ values[f"{block}.ffn_gate"].T, y @ values[f"{block}.ffn_up"].T
            x = x + gate / (1 + np.exp(-gate)) * up @ values[f"{block}.ffn_down"].T
        return normed(x, "output_norm") @ values.get("output", values["token_embd"]).T


def plain_model():
    """Tied, with as many key heads as heads, and nothing in the metadata that has a default."""
    return TinyModel("F32 " * 8, width=24, hidden=40, heads=(2, 2, 12), layers=1)


def mixed_model():
    """Untied, with shared key heads of a size of their own, of which a part turns."""
    return TinyModel("Q4_0 Q8_0 F16 Q5_0 BF16 Q4_1 Q8_0 Q5_1 Q4_0", heads=(6, 2, 16), turned=12)


def changed(metadata=(), tensors=()):
    """The bytes of the plain model with other entries. None removes one."""
    model = plain_model()
    both = (model.metadata | dict(metadata), model.tensors | dict(tensors))
    return gguf_bytes(*({k: v for k, v in each.items() if v is not None} for each in both))


def faulty_files():
    """Each with a part of its error."""
    whole, up, zeros = changed(), "blk.0.ffn_up.weight", np.zeros(4000, np.uint8)
    yield b"", "not a GGUF file"
    yield b"<!DOCTYPE html>" * 9, "not a GGUF file"
    yield whole[:4] + struct.pack("<I", 1) + whole[8:], "version"
    yield whole[:4] + struct.pack(">I", 3) + whole[8:], "big-endian"
    yield whole[:8] + struct.pack("<Q", 2**60) + whole[16:], "65536"
    yield whole[:300], "cut short or damaged"
    yield whole[:-1], "ffn_down"
    for key, value, error in [
        ("general.architecture", "gemma", "architecture is 'gemma'"),
        ("general.alignment", 0, "alignment"),
        ("split.count", 3, "llama-gguf-split"),
        ("llama.expert_count", 8, "mixture of experts"),
        ("llama.block_count", None, "has no llama.block_count"),
        ("llama.block_count", "one", "llama.block_count has the wrong type"),
        ("llama.block_count", 2**31 - 1, "has no tensor blk.1."),
        ("llama.attention.head_count", 0, "head_count is 0"),
        ("llama.attention.head_count_kv", 3, "cannot share 3 key heads"),
        ("llama.attention.key_length", 11, "11 channels"),
        ("llama.attention.value_length", 6, "differ in length"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "epsilon is nan"),
        ("llama.feed_forward_length", 41, "[41, 24]"),
        ("llama.rope.dimension_count", 14, "dimension_count is 14"),
        ("llama.rope.scaling.type", "yarn", "rope scaling is 'yarn'"),
        ("llama.rope.freq_base", 0.0, "not positive"),
    ]:
        yield changed({key: value}), error
    for name, tensor, error in [
        (up, None, f"has no tensor {up}"),
        (up, (999, (40, 24), zeros), "999"),
        (up, (8, (40, 24), zeros), "Q8_0"),
        ("output_norm.weight", (1, (24,), zeros), "is F16, not F32"),
        ("blk.0.attn_q.bias", (0, (24,), zeros), "'blk.0.attn_q.bias' is not supported"),
        ("rope_freqs.weight", (0, (6,), zeros), "not positive"),
    ]:
        yield changed(tensors={name: tensor}), error
