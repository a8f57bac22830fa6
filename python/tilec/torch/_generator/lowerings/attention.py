"""Scaled dot-product attention and its gradients. The scores are never stored: the forward kernel
keeps an online softmax, and the backward ones compute them again from the log-sum-exp."""

import math
from typing import Any, NamedTuple

import torch

from tilec.torch._generator.attention_operators import (
    HEADS_INSIDE,
    KEY_STEP,
    kept_scale,
    least_kept,
    mixed,
)
from tilec.torch._generator.builder import Builder, Unsupported, Value
from tilec.torch._generator.expression import (
    Access,
    Expression,
    attend,
    call,
    constant,
    dot,
    index_value,
    is_below,
    where,
    wide,
)
from tilec.torch._generator.index import Index, Variable, counter, only_variables
from tilec.torch._generator.lowerings.products import factor, product_result
from tilec.torch._generator.lowerings.reductions import reduced
from tilec.torch._generator.lowerings.registry import fixed, lowers, number
from tilec.torch._generator.steps import Store

_ALWAYS = constant(True, torch.bool)


class _Options(NamedTuple):
    mask: Value | None
    salts: Value | None
    dropout: float
    causal: bool
    scale: Any


class _Attention:
    def __init__(self, builder: Builder, q: Value, k: Value, v: Value, options: _Options) -> None:
        if any(x.rank != 4 or 0 in x.shape for x in (q, k, v)):
            raise Unsupported("its tensors are empty, or have not four axes")
        mask, self.salts, self.dropout, self.causal, scale = options
        if fixed(self.dropout) and not self.salts:
            raise Unsupported("it has dropout")
        self.q, self.k, self.v = (factor(builder, x, (2, 3)) for x in (q, k, v))
        self.mask, self.dtype = mask and builder.shared(mask), wide(q.dtype)
        self.group = q.shape[1] // k.shape[1]  # query heads to a key head
        depth = q.shape[3]
        if scale is None and not isinstance(depth, int):
            self.scale = call("rsqrt", number(depth, self.dtype))
        else:
            self.scale = number(1 / math.sqrt(depth) if scale is None else scale, self.dtype)  # type: ignore[arg-type]

    def keys_of(self, m: Index) -> Variable:
        """A loop over the keys that these queries may see."""
        n = Variable(self.k.shape[2], "n", "span")
        n.stops_with = m if self.causal and isinstance(m, Variable) else None
        return n

    def queries_of(self, n: Index) -> Variable:
        m = Variable(self.q.shape[2], "m", "span")
        m.starts_with = n if self.causal and isinstance(n, Variable) else None
        return m

    def visible(self, b: Index, h: Index, m: Index, n: Index) -> Expression:
        """Whether the mask lets a query see a key. Libraries often pass a causal mask as a
        tensor."""
        if self.mask is None or self.mask.shape[-2:-1] in ((), (1,)):
            return _ALWAYS
        mask = self.mask.at(b, h, m, n)
        if mask.kind == "where" and mask.operands[2] is constant(-math.inf, mask.dtype):
            return mask.operands[0]
        return mask if mask.dtype == torch.bool else call("!=", mask, -math.inf)

    def scores(self, b: Index, h: Index, m: Index, n: Index, by_key: bool = False) -> Expression:
        """A row of the product is a query's, or if `by_key` a key's."""
        d = counter(self.q.shape[3], "d", "whole")
        factors = self.q.at(b, h, m, d), self.k.at(b, h // self.group, n, d)
        scores = dot(only_variables([d]), *factors[:: -1 if by_key else 1]) * self.scale
        if self.mask is not None:
            mask = self.mask.at(b, h, m, n)
            is_flag = mask.dtype == torch.bool
            scores = where(mask, scores, -math.inf) if is_flag else scores + mask.to(self.dtype)
        return where(is_below(n, m + 1), scores, -math.inf) if self.causal else scores

    def kept(self, b: Index, h: Index, m: Index, n: Index) -> Expression:
        """Whether dropout leaves a weight."""
        if not (self.dropout and self.salts):
            return _ALWAYS
        word = self.salts.at(b, h, m) + index_value(n).to(torch.int32) * KEY_STEP
        hashed = mixed(word, lambda x, bits: call(">>", x, bits) & (2 ** (32 - bits) - 1))
        return call(">=", hashed, least_kept(self.dropout))


def _forward(builder: Builder, attention: _Attention) -> list[Value]:
    (batch, heads, queries, _), depth = attention.q.shape, attention.v.shape[3]
    b, h = counter(batch, "b", "scalar"), counter(heads, "h", "scalar")
    m, e = counter(queries, "m", "span"), counter(depth, "e", "whole")
    n = attention.keys_of(m)
    values = attention.v.at(b, h // attention.group, n, e)
    visible = attention.visible(b, h, m, n) if builder.on_cpu else _ALWAYS
    scores, kept = attention.scores(b, h, m, n), attention.kept(b, h, m, n)
    result, sums = attend(n, scores, values, visible, kept)
    result *= kept_scale(attention.dropout)
    output = builder.buffer((batch, heads, queries, depth), values.dtype, HEADS_INSIDE)
    order = HEADS_INSIDE[:3] if builder.on_cpu else None
    logsumexp = builder.buffer(output.shape[:3], attention.dtype, order)
    stores = [
        Store(Access(output, (b, h, m, e)), result.to(values.dtype)),
        Store(Access(logsumexp, (b, h, m)), sums),
    ]
    builder.add("product", (b, h, m, e), stores)
    return [Value.stored(output), Value.stored(logsumexp)]


def _backward(
    builder: Builder, attention: _Attention, gradient: Value, output: Value, logsumexp: Value
) -> list[Value]:
    q, k, v, group = attention.q, attention.k, attention.v, attention.group
    gradient, rescale = factor(builder, gradient, (2, 3)), kept_scale(attention.dropout)
    products = Value(output.shape, gradient.element.widened() * output.element.widened())
    mean = reduced(builder, "+", products, [3])

    def weights_and_slopes(
        b: Index, h: Index, m: Index, n: Index, by_key: bool
    ) -> tuple[Expression, Expression]:
        e, kept = counter(v.shape[3], "e", "whole"), attention.kept(b, h, m, n)
        weights = call("exp", attention.scores(b, h, m, n, by_key) - logsumexp.at(b, h, m))
        factors = gradient.at(b, h, m, e), v.at(b, h // group, n, e)
        pull = dot(only_variables([e]), *factors[:: -1 if by_key else 1])
        slopes = weights * (where(kept, pull * rescale, 0) - mean.at(b, h, m, 0))
        return where(kept, weights, 0).to(q.dtype), slopes.to(q.dtype)

    b, h = counter(q.shape[0], "b", "scalar"), counter(q.shape[1], "h", "scalar")
    d = counter(q.shape[3], "d", "whole")
    e = d if v.shape[3] == q.shape[3] else counter(v.shape[3], "e", "whole")
    m = counter(q.shape[2], "m", "span")
    n: Index = attention.keys_of(m)
    slopes = weights_and_slopes(b, h, m, n, by_key=False)[1]
    total = dot(only_variables([n]), slopes, k.at(b, h // group, n, d)) * attention.scale
    at = b, h, m, d
    of_q = product_result(builder, q.shape, at, at, total.to(q.dtype), HEADS_INSIDE)

    h, g = counter(k.shape[1], "h", "scalar"), counter(group, "g", "scalar")
    n = counter(k.shape[2], "n", "span")
    m = attention.queries_of(n)
    head, over = h * group + g, only_variables([g, m])
    weights, slopes = weights_and_slopes(b, head, m, n, by_key=not builder.on_cpu)
    of_k, of_v = (builder.buffer(x.shape, x.dtype, HEADS_INSIDE) for x in (k, v))
    for_keys = dot(over, slopes, q.at(b, head, m, d)) * attention.scale
    for_values = dot(over, weights, gradient.at(b, head, m, e)) * rescale
    stores = [
        Store(Access(of_k, (b, h, n, d)), for_keys.to(k.dtype)),
        Store(Access(of_v, (b, h, n, e)), for_values.to(v.dtype)),
    ]
    builder.add("product" if e is d else "closed", dict.fromkeys((b, h, n, d, e)), stores)
    return [of_q, Value.stored(of_k), Value.stored(of_v)]


@lowers("tilec_backend::attention")
def forward(builder: Builder, q: Value, k: Value, v: Value, *options: Any) -> list[Value]:
    return _forward(builder, _Attention(builder, q, k, v, _Options(*options)))


@lowers("tilec_backend::attention_backward")
def backward(
    builder: Builder, gradient: Value, q: Value, k: Value, v: Value, *rest: Any
) -> list[Value]:
    attention = _Attention(builder, q, k, v, _Options(*rest[2:]))
    return _backward(builder, attention, gradient, *rest[:2])


def _on_cpu(
    dropout_p: float = 0.0, is_causal: bool = False, attn_mask: Any = None, scale: Any = None
) -> _Options:
    return _Options(attn_mask, None, dropout_p, is_causal, scale)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def forward_on_cpu(builder: Builder, *arguments: Any, **named: Any) -> list[Value]:
    return forward(builder, *arguments[:3], *_on_cpu(*arguments[3:], **named))


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def backward_on_cpu(builder: Builder, *arguments: Any, **named: Any) -> list[Value]:
    return backward(builder, *arguments[:6], *_on_cpu(*arguments[6:], **named))
