"""`tilec.torch.export`: a model as one `.tile` file and its weights.

model ─trace→ graph ─generator→ kernels and launches ─layers, writer→ a kernel that calls them
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tilec._kernel import loads
from tilec.torch._export.files import check_replaceable, write_files
from tilec.torch._export.refusals import refuse_all_but_launches
from tilec.torch._export.trace import Free, Trace, trace
from tilec.torch._export.writer import write_model
from tilec.torch._generator import Launch, Program, generate
from tilec.torch._generator.loops import View
from tilec.torch._runner import Runner, load_kernel


def export(
    model: Any,
    inputs: Any,
    folder: str | os.PathLike[str],
    *,
    name: str = "model",
    free: Free | None = None,
) -> Path:
    """Writes `NAME.tile` and `NAME.safetensors` into the folder, and returns the path of the first.

    `inputs` is an example: a tensor, a tuple of arguments, or a dict of keyword arguments. `free`
    names the axes whose sizes may change, as in `{"ids": {0: "batch", 1: "length"}}`. Without it,
    they are the first axis of each input, and all axes of one that has up to three, as far as the
    model allows. An operator that tilec lacks is a `tilec.Error` that names it."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"export takes a torch.nn.Module, not {type(model).__name__}")
    if not re.fullmatch(r"[A-Za-z]\w{0,99}", name, re.ASCII):
        raise ValueError(f"{name!r} cannot name a kernel: use a letter, then letters, digits and _")
    path = Path(folder, f"{name}.tile")
    check_replaceable(path)
    with torch.no_grad():
        traced = trace(model, inputs, free)
        program = generate(traced.module, traced.weights, traced.names)
        refuse_all_but_launches(program)
        written = write_model(name, type(model).__name__, traced, program)
        getattr(loads(written.text, path.name), name).emit("ir", **written.example_sizes)
        folded = _fold(traced, program)
    weights = {key: [folded[view] for view in views] for key, views in written.weights.items()}
    write_files(path, written.text, weights)
    return path


def _fold(traced: Trace, program: Program) -> Mapping[View, Any]:
    """Each weight as the kernels take it."""
    names = {launch.kernel for launch in program.folding}
    kernels = {name: load_kernel(program.kernels[name], ()) for name in names}
    placeholders = traced.module.graph.find_nodes(op="placeholder")
    runner = Runner(program, kernels, exact_inputs=True)
    tensors = runner.fold([traced.weights.get(node) for node in placeholders])
    launches = (step for step in program.steps if isinstance(step, Launch))
    views = (view for launch in launches for view in launch.tensors if view.buffer.frozen)
    return dict(zip(dict.fromkeys(views), tensors, strict=True))
