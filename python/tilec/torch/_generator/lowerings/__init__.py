"""What each ATen operator computes, in terms of lazy values and loop nests.

A lowering takes the builder and then the operator's arguments, in which a tensor is a `Value`, a
symbolic integer an `Index` and any other symbolic number a `Formula`.
"""

from tilec.torch._generator.lowerings import (  # noqa: F401  (each registers its operators)
    attention,
    convolution,
    elementwise,
    indexing,
    norms,
    pooling,
    products,
    reductions,
    segments,
    shapes,
    sorting,
)
from tilec.torch._generator.lowerings.registry import LOWERINGS, lowering_of

__all__ = ["LOWERINGS", "lowering_of"]
