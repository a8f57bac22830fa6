/* A launch reads and writes memory behind PyTorch's back, and tilec/_autograd.py keeps autograd
 * and the tracers informed. Most launches give it nothing to do but bump the versions of their
 * outputs. This file picks those out and serves them without running Python code. */
#ifndef TILEC_EXTENSION_PYTORCH_H
#define TILEC_EXTENSION_PYTORCH_H

#include "arguments.h"

/* find_pytorch(path, tensor, tensor._cdata, types, keys) looks in the loaded library at `path` for
 * what this needs. `types` pairs each element type's name with the function that gives its code.
 * Without it, every launch goes through Python. */
PyObject *find_pytorch(PyObject *module, PyObject *values);

/* Fills in slot->tensor, if the slot's is a plain one. Sets no exception. */
bool view_plain_tensor(Slot *slot);
/* A small output, in a fraction of the time of torch.zeros. NULL, with no exception set,
 * leaves it to that. */
PyObject *make_plain_output(const Slot *like, const tilec_shape *shape, bool clear);

/* Before a launch: refuses one that PyTorch would get wrong. Otherwise returns what
 * record_launch needs. */
PyObject *admit_launch(const Arguments *arguments);
/* After a launch that may have written: bumps the versions of the outputs, and puts them into the
 * autograd graph. */
bool record_launch(const Arguments *arguments, PyObject *admission);
/* Whether autograd, autocast or a tracer may have a say in a launch. */
bool concerns_pytorch(const Arguments *arguments);

#endif
