"""The text of the kernels, for the engine and for the C program alike."""

from pathlib import Path

HERE = Path(__file__).resolve().parent
MAX_ROWS = 256  # of a step; a longer prompt goes in parts, which bounds the activations' memory
# The dimensions that a model settles. Pinned, they let the compiler plan for their exact sizes.
MODEL_SIZES = {
    "embed": ["E", "B", "Bytes", "D"],
    "attention": ["E", "Nq", "Nk", "H", "D", "Bq", "Sq", "Bk", "Sk", "Bv", "Sv", "Bo", "So"],
    "feed_forward": ["E", "F", "Bg", "Sg", "Bu", "Su", "Bd", "Sd"],
    "unembed": ["E", "B", "Bytes"],
    "sample": [],
    "advance": [],
}


def kernel_source() -> str:
    return "\n\n".join((HERE / name).read_text() for name in ("formats.tile", "model.tile"))
