"""Which operators PyTorch rewrites in simpler ones before a graph is lowered."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import (
    _core_aten_decompositions_post_autograd,
    core_aten_decompositions,
    get_decompositions,
)
from torch._decomp.decompositions import _grid_sampler_2d, pw_cast_for_opmath

from tilec.torch._generator.attention_operators import attention_decompositions, redirect_attention
from tilec.torch._generator.foreach import foreach_decompositions
from tilec.torch._generator.lowerings import LOWERINGS
from tilec.torch._generator.recurrent_cells import gru_cell, lstm_cell
from tilec.torch._generator.transformer_layers import encoder_layer, multi_head_attention

aten = torch.ops.aten

# Core operators that are better as their parts, which fuse with what is round them.
_ALSO = """
    _addmm_activation _batch_norm_with_update_functional _log_softmax
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _softmax addmv batch_norm_backward dist
    elu hardtanh leaky_relu narrow_copy native_batch_norm linalg_vector_norm
    permute_copy tril_indices triu_indices unbind_copy upsample_bicubic2d upsample_bilinear2d
    upsample_nearest2d upsample_trilinear3d view_copy
"""
# These would come out slower, or with other random numbers, than PyTorch's own.
_NEVER = "bernoulli isin _trilinear"
_CELLS = {torch.lstm_cell: lstm_cell, torch.gru_cell: gru_cell}


def redirect(captured: Any) -> None:
    """Replaces calls in one of Dynamo's graphs that have to be taken apart before autograd sees
    them."""
    for module in (each for each in captured.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in module.graph.nodes:
            if node.target is torch.nn.functional.scaled_dot_product_attention:
                redirect_attention(node)
            elif node.target in _CELLS and not node.kwargs:
                node.target = _CELLS[node.target]
            elif str(node.target) == "prims.fma.default":  # Inductor's, which may not be imported
                node.target = _multiply_add
        module.recompile()


def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    return a * b + c


@pw_cast_for_opmath
def _sampled(image: Any, grid: Any, *options: Any) -> Any:
    """With one set of indexes for all channels."""
    return _grid_sampler_2d(image, grid, *options, _expand_grid=False)


def _replication_backward(gradient: Any, x: Any, widths: Sequence[int]) -> Any:
    for axis, before in zip(reversed(range(x.ndim)), widths[::2]):
        places = torch.arange(gradient.shape[axis], device=x.device) - before
        zeros = gradient.new_zeros([*gradient.shape[:axis], *x.shape[axis:]])
        gradient = zeros.index_add(axis, places.clamp(0, x.shape[axis] - 1), gradient)
    return gradient


def _index_fill(x: Any, dim: int, index: Any, value: Any) -> Any:
    """PyTorch's own refuses negative indexes. In 2.11 it ends with a copy in place unless `x` is
    contiguous, and a graph may not have that."""
    index = torch.where(index < 0, index + (x.shape[dim] if x.ndim else 1), index)
    dense = x.clone(memory_format=torch.contiguous_format)
    return aten.copy.default(torch.empty_like(x), torch._refs.index_fill(dense, dim, index, value))


@functools.cache
def decompositions(composites: bool = False) -> dict[Any, Any]:
    """Tracing takes the composite operators apart anyway, and listing them is slow. An export keeps
    those that are not listed."""
    core = core_aten_decompositions if composites else _core_aten_decompositions_post_autograd
    table = dict(core())
    table |= get_decompositions([getattr(aten, name) for name in _ALSO.split()])
    table |= attention_decompositions() | foreach_decompositions()
    table[aten._native_multi_head_attention.default] = multi_head_attention
    table[aten._transformer_encoder_layer_fwd.default] = encoder_layer
    table[aten.grid_sampler_2d.default] = _sampled
    table[aten.index_fill.int_Scalar] = table[aten.index_fill.int_Tensor] = _index_fill
    for rank in "123":
        table[getattr(aten, f"replication_pad{rank}d_backward").default] = _replication_backward
    never = {getattr(aten, name) for name in _NEVER.split()}
    return {
        operator: function
        for operator, function in table.items()
        if operator not in LOWERINGS and getattr(operator, "overloadpacket", None) not in never
    }
