"""`nn.LSTM`, `nn.GRU` and `nn.RNN` as loops over time. PyTorch would trace each step by itself, and
so fix the length of the sequence.

A layer is one product of all the inputs with their weights, and then the operator `recur`, which
does what has to go step by step.
"""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

from tilec.torch._generator.builder import Builder, Value
from tilec.torch._generator.expression import TYPE_NAMES, wide
from tilec.torch._generator.index import Shape, ceil_divide
from tilec.torch._generator.lowerings.registry import lowers
from tilec.torch._generator.steps import Call


class _Cell(NamedTuple):
    gates: int
    units: int  # of a program, whose gates together are one panel of the weights
    # From the input's share of each gate, `x`, and the last state's, `h`, to the next states.
    update: str


_CELLS = {
    "lstm": _Cell(
        4,
        16,
        """\
            kept = sigmoid(x[1] + h[1]) * States[1, last, b, n]
            cell = kept + sigmoid(x[0] + h[0]) * tanh(x[2] + h[2])
            States[0, t + 1, b, n] = sigmoid(x[3] + h[3]) * tanh(cell)
            States[1, t + 1, b, n] = cell""",
    ),
    "gru": _Cell(
        3,
        16,
        """\
            new = tanh(x[2] + sigmoid(x[0] + h[0]) * h[2])
            States[0, t + 1, b, n] = new + sigmoid(x[1] + h[1]) * (States[0, last, b, n] - new)""",
    ),
    "rnn_tanh": _Cell(1, 64, "            States[0, t + 1, b, n] = tanh(x[0] + h[0])"),
    "rnn_relu": _Cell(1, 64, "            States[0, t + 1, b, n] = maximum(x[0] + h[0], 0.0)"),
}
_KERNEL = """\
    for b, n in parallel(tiles(B), tiles({size})):
{start}
    for step in range(T):
        t, last = {times}
        for panel, b in parallel({panels}, tiles(B)):
            acc = {wide}(0.0)
            for k in tiles({size}):
                acc += States[0, last, b, k] @ Weight[panel, k, :]
            acc += Bias[panel, :]
            n = {units} * panel + arange({units})
            x = [X[t, b, {size} * gate + n] for gate in range({gates})]
            h = [acc[:, {units} * gate : {units} * (gate + 1)] for gate in range({gates})]
{update}"""


def _empty_states(x: Any, first: Any, *_: Any) -> Any:
    return x.new_empty(len(first), x.shape[0] + 2, *first[0].shape)


def _recur(x: Any, first: Any, weight: Any, bias: Any, cell: str, backwards: bool) -> Any:
    """The states after time t are at t + 1, and the first ones next to where the loop starts. The
    other end is not written. This body runs only where a trace is checked."""
    states, state = _empty_states(x, first), tuple(first)
    step, through = getattr(torch, f"{cell}_cell"), torch.eye(x.shape[-1], dtype=x.dtype)
    for t in range(len(x))[:: -1 if backwards else 1]:
        given = state if cell == "lstm" else state[0]
        found = step(x[t], given, through, weight, torch.zeros_like(bias), bias)
        state = found if cell == "lstm" else (found,)
        states[:, t + 1] = torch.stack(state)
    return states


_PARAMETERS = "Tensor x, Tensor[] first, Tensor weight, Tensor bias, str cell, bool backwards"
recur = torch.library.custom_op(
    "tilec_backend::recur", _recur, mutates_args=(), schema=f"({_PARAMETERS}) -> Tensor"
)
recur.register_fake(_empty_states)


def run_layers(cell: str, x: Any, firsts: Any, parameters: Any, *options: Any) -> Any:
    """Takes the arguments of `torch.lstm` and its like. None for those that it does not serve: a
    packed sequence, dropout, or projections."""
    has_bias, layers, dropout, training, bidirectional, batch_first = options
    directions, each = (False, True)[: 1 + bool(bidirectional)], 4 if has_bias is True else 2
    if not isinstance(has_bias, bool) or len(parameters) != layers * len(directions) * each:
        return None
    if training and dropout:
        return None
    x = x.transpose(0, 1) if batch_first else x
    lasts: list[Any] = []
    for _ in range(layers):
        outputs = []
        for backwards in directions:
            place = len(lasts)
            inward, weight, *biases = parameters[place * each : (place + 1) * each]
            input_bias, bias = biases or (None, torch.zeros_like(weight[:, 0]))
            first = [one[place] for one in (firsts if cell == "lstm" else [firsts])]
            gates = functional.linear(x.contiguous(), inward, input_bias)
            states = recur(gates, first, weight, bias, cell, backwards)
            outputs.append(states[0].narrow(0, 1, x.shape[0]))
            lasts.append(states.select(1, 1 if backwards else x.shape[0]))
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *torch.stack(lasts, 1)


def _in_panels(builder: Builder, weight: Value, cell: _Cell, size: int, label: str) -> Value:
    """The first axis, of gates and their units, is cut into panels, whose columns go last."""

    def element(at: Shape) -> Any:
        gate, unit = at[-1] // cell.units, at[0] * cell.units + at[-1] % cell.units
        return weight.at(gate * size + unit, *at[1:-1])

    shape = ceil_divide(size, cell.units), *weight.shape[1:], cell.gates * cell.units
    return builder.store(Value.of(shape, element), range(len(shape)), label)


@lowers("tilec_backend::recur")
def _lower(
    builder: Builder,
    x: Value,
    first: list[Value],
    weight: Value,
    bias: Value,
    name: str,
    backwards: bool,
) -> Value:
    cell, count, size, kind = _CELLS[name], len(first), weight.shape[1], TYPE_NAMES[x.dtype]
    assert isinstance(size, int)
    panels, width = ceil_divide(size, cell.units), cell.gates * cell.units
    given = (
        builder.store(x, range(3)),
        *(builder.store(state, range(2)) for state in first),
        _in_panels(builder, weight, cell, size, "Weight"),
        _in_panels(builder, bias, cell, size, "Bias"),
    )
    states = builder.buffer(builder.result.shape, x.dtype)
    names, start = ("Hidden", "Cell")[:count], "T + 1" if backwards else 0
    parameters = (
        f"X: {kind}[T, B, {cell.gates * size}]",
        *(f"{state}: {kind}[B, {size}]" for state in names),
        f"Weight: {kind}[{panels}, {size}, {width}]",
        f"Bias: {kind}[{panels}, {width}]",
        f"States: {kind}[{count}, T + 2, B, {size}]",
    )
    body = _KERNEL.format(
        **cell._asdict(),
        size=size,
        panels=panels,
        wide=TYPE_NAMES[wide(x.dtype)],
        start="\n".join(
            f"        States[{s}, {start}, b, n] = {state}[b, n]" for s, state in enumerate(names)
        ),
        times="T - 1 - step, T + 1 - step" if backwards else "step, step",
    )
    buffers = [*(value.buffer for value in given if value.buffer), states]
    tensors = [(buffer, range(len(buffer.shape))) for buffer in buffers]
    builder.steps.append(Call(name, parameters, body, tensors, {}, [builder.node]))
    return Value.stored(states)
