"""One pair of operators in place of PyTorch's three kinds of attention on CUDA.

Each of PyTorch's hands its backward operator a state that only it understands. The two here pass a
log-sum-exp, and for dropout a random *salt* for each query, from which both hash the same mask.
Their bodies run only where a kernel is refused; `lowerings/attention.py` has the kernels.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from tilec.torch._generator.index import hint
from tilec.torch._generator.sizes import Sizes

aten = torch.ops.aten

HEADS_INSIDE = (0, 2, 1, 3)  # the order in memory that the next projection reads
KEY_STEP = 0x9E3779B1 - 2**32
_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_OPTIONS = "Tensor? mask, Tensor? salts, float dropout, bool causal, float? scale"


def mixed(x: Any, shifted: Callable[[Any, int], Any]) -> Any:
    """A hash of 32-bit integers, whose high bits are the random ones. `shifted` is `>>` with zeros
    shifted in."""
    x = (x ^ shifted(x, 16)) * 0x21F0AAAD
    return (x ^ shifted(x, 15)) * 0x735A2D97


def least_kept(dropout: float) -> int:
    """A weight is dropped if its hash is below this."""
    return min(round(dropout * 2**32), 2**32 - 1) - 2**31


def kept_scale(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0.0


def _for_each_head(x: Any, q: Any) -> Any:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _scores(q: Any, k: Any, mask: Any, causal: bool, scale: float | None) -> Any:
    scores = _for_each_head(q, q) @ _for_each_head(k, q).mT * _scale(q, scale)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    later = torch.arange(k.shape[2], device=q.device) > _positions(q)[:, None]
    return scores.masked_fill(later, -math.inf) if causal else scores


def _positions(x: Any) -> Any:
    return torch.arange(x.shape[2], dtype=torch.int32, device=x.device)


def _scale(q: Any, scale: float | None) -> Any:
    return q.shape[3] ** -0.5 if scale is None else scale


def _dropped(x: Any, k: Any, salts: Any, dropout: float) -> Any:
    if not dropout:
        return x
    words = salts[..., None] + _positions(k) * KEY_STEP
    hashes = mixed(words, lambda word, bits: (word >> bits) & (2 ** (32 - bits) - 1))
    return x * (hashes >= least_kept(dropout)) * kept_scale(dropout)


def _empty(like: Any, depth: Any) -> Any:
    shape = (*like.shape[:3], depth)
    return torch.empty_permuted(shape, HEADS_INSIDE, dtype=like.dtype, device=like.device)


def _empty_results(q: Any, k: Any, v: Any, *_: Any) -> tuple[Any, Any]:
    wide = torch.promote_types(q.dtype, torch.float32)
    return _empty(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=wide)


def _empty_gradients(gradient: Any, q: Any, k: Any, v: Any, *_: Any) -> tuple[Any, ...]:
    return tuple(_empty(x, x.shape[3]) for x in (q, k, v))


def _attention(q: Any, k: Any, v: Any, *options: Any) -> tuple[Any, Any]:
    mask, salts, dropout, causal, scale = options
    scores = _scores(q, k, mask, causal, scale)
    logsumexp = scores.logsumexp(-1).nan_to_num(math.nan, math.inf, 0)
    weights = _dropped((scores - logsumexp[..., None]).exp(), k, salts, dropout)
    return _empty(q, v.shape[3]).copy_(weights @ _for_each_head(v, q)), logsumexp.contiguous()


def _weights_and_slopes(gradient: Any, q: Any, k: Any, v: Any, *rest: Any) -> tuple[Any, Any]:
    """What multiplies the values, and the gradient of the scores."""
    output, logsumexp, mask, salts, dropout, causal, scale = rest
    gradient = _for_each_head(gradient, q)
    weights = (_scores(q, k, mask, causal, scale) - logsumexp[..., None]).exp()
    pull = _dropped(gradient @ _for_each_head(v, q).mT, k, salts, dropout)
    slopes = weights * (pull - (gradient * output).sum(-1, keepdim=True))
    return _dropped(weights, k, salts, dropout), slopes


def _attention_backward(gradient: Any, q: Any, k: Any, v: Any, *rest: Any) -> tuple[Any, ...]:
    weights, slopes = _weights_and_slopes(gradient, q, k, v, *rest)
    slopes = slopes * _scale(q, rest[-1])
    pairs = (slopes, k), (slopes.mT, q), (weights.mT, gradient)
    return tuple(
        result.copy_((left @ _for_each_head(right, q)).unflatten(1, (result.shape[1], -1)).sum(2))
        for result, (left, right) in zip(_empty_gradients(gradient, q, k, v), pairs)
    )


attention = torch.library.custom_op(
    "tilec_backend::attention",
    _attention,
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_OPTIONS}) -> (Tensor, Tensor)",
)
attention_backward = torch.library.custom_op(
    "tilec_backend::attention_backward",
    _attention_backward,
    mutates_args=(),
    schema="(Tensor gradient, Tensor q, Tensor k, Tensor v, Tensor output, Tensor logsumexp, "
    f"{_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
attention.register_fake(_empty_results)
attention_backward.register_fake(_empty_gradients)


def draws_salts(node: Any) -> bool:
    """Whether the node draws nothing but the salts of attention's dropout."""
    is_draw = node.target is aten.randint.low
    return is_draw and any(user.target is attention._opoverload for user in node.users)


def _order(x: Any) -> list[int]:
    return sorted(range(x.ndim), key=lambda axis: -hint(Sizes().index(x.stride(axis))))


def _laid_out_as(x: Any, example: Any) -> Any:
    return _in_order(x, _order(example))


def _in_order(x: Any, order: Sequence[int]) -> Any:
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])


def _is_served(operator: Any, named: dict[str, Any]) -> bool:
    """Flash attention's causal mask ends at the last key, where the others start at the first."""
    q, k = named["query"], named["key"]
    if named.get("return_debug_mask") or q.is_nested or q.ndim != 4:
        return False
    is_square = statically_known_true(q.shape[2] == k.shape[2])
    return is_square or not named.get("is_causal") or "flash" not in operator.name()


def _forward(operator: Any, named: dict[str, Any], examples: list[Any]) -> list[Any]:
    q, k, v, dropout = named["query"], named["key"], named["value"], named.get("dropout_p", 0.0)
    salts = None
    if dropout:
        salts = torch.randint(-(2**31), 2**31, q.shape[:3], dtype=torch.int32, device=q.device)
    options = named.get("attn_bias"), salts, dropout, named.get("is_causal", False)
    output, sums = attention(q, k, v, *options, named.get("scale"))
    if "efficient" in operator.name() and named["compute_log_sumexp"]:
        sums = aten.constant_pad_nd(sums, [0, examples[1].shape[2] - q.shape[2]], math.inf)
    elif examples[1].ndim == 4:
        sums = sums[..., None]
    results = [_laid_out_as(output, examples[0]), sums]
    for returned, example in zip(operator._schema.returns[2:], examples[2:]):
        if returned.name in ("philox_seed", "rng_state") and dropout:
            results.append(salts)
        elif returned.name in ("max_q", "max_k"):
            results.append((q if returned.name == "max_q" else k).shape[2])
        else:
            results.append(None if example is None else q.new_empty(0))
    return results


def _backward(operator: Any, named: dict[str, Any], examples: list[Any]) -> Any:
    gradient, q, k, v = list(named.values())[:4]
    dropout, salts, mask = named["dropout_p"], named["philox_seed"], named.get("attn_bias")
    if dropout and salts.dtype != torch.int32:  # the forward operator ran in PyTorch
        return NotImplemented
    sums = named["logsumexp"].flatten(2)[..., : q.shape[2]]
    options = mask, salts if dropout else None, dropout, named.get("is_causal", False)
    arguments = gradient, q, k, v, named["out"], sums, *options, named.get("scale")
    results = [*map(_laid_out_as, attention_backward(*arguments), examples), *examples[3:]]
    if len(results) > 3 and results[3] is not None:
        results[3] = _weights_and_slopes(*arguments)[1].sum_to_size(named["attn_bias"].shape)
        results[3] = results[3].to(examples[3].dtype)
    return results


def _replaced(function: Callable[..., Any], operator: Any, *arguments: Any, **keywords: Any) -> Any:
    named = dict(zip((each.name for each in operator._schema.arguments), arguments)) | keywords
    if not _is_served(operator, named):
        return NotImplemented
    with _disable_current_modes():
        examples = operator(*arguments, **keywords)
    results = function(operator, named, list(examples))
    return results if results is NotImplemented else tuple(results)


def _redirected(dtype: Any, order: Sequence[int], /, *arguments: Any, **keywords: Any) -> Any:
    """Autograd knows the efficient kind's gradients, and it is then replaced like any other. Its
    log-sum-exp is not asked for, so that it need not be padded."""
    named = dict(zip(_PARAMETERS, arguments)) | keywords
    tensors, mask = [named[name] for name in _PARAMETERS[:3]], named.get("attn_mask")
    q, k, v = (x.to(dtype)[(None,) * (4 - x.ndim)] for x in tensors)
    if mask is not None and mask.is_floating_point() and torch.is_autocast_enabled("cuda"):
        mask = mask.to(dtype)
    options = named.get("dropout_p", 0.0), named.get("is_causal", False)
    output = aten._scaled_dot_product_efficient_attention(
        q, k, v, mask, False, *options, scale=named.get("scale")
    )[0]
    return _in_order(output[(0,) * (4 - len(order))], order)


def _can_redirect(node: Any) -> bool:
    named = dict(zip(_PARAMETERS, node.args)) | node.kwargs
    q, k, v = tensors = [named[name].meta["example_value"] for name in _PARAMETERS[:3]]
    if not all(x.is_cuda and not x.is_nested and x.ndim == q.ndim for x in tensors):
        return False
    if not 2 < q.ndim <= 4 or not all(isinstance(x, FakeTensor) for x in tensors):
        return False
    pairs = [*zip(q.shape[: -3 if named.get("enable_gqa") else -2], k.shape)]
    pairs += zip(k.shape[:-2], v.shape)
    is_empty = any(statically_known_true(x.numel() == 0) for x in tensors)
    return not is_empty and all(statically_known_true(a == b) for a, b in pairs)


def redirect_attention(node: Any) -> None:
    """Takes the choice of a kind from PyTorch, which would pad and convert masks, and for many
    would store all the scores."""
    if _can_redirect(node):
        example = node.meta["example_value"]
        node.target, node.args = _redirected, (example.dtype, _order(example), *node.args)


def attention_decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for kind in ("flash", "efficient", "cudnn"):
        for function, suffix in ((_forward, ""), (_backward, "_backward")):
            operator = getattr(aten, f"_scaled_dot_product_{kind}_attention{suffix}").default
            table[operator] = functools.partial(_replaced, function, operator)
    return table
