/* Tensors in .npy, .npz and .safetensors files. Files are untrusted: every size is checked before
 * it is used. Reading one tensor costs only that tensor's size, and never changes the file. */
#ifndef TILEC_TENSORFILE_TENSORFILE_H
#define TILEC_TENSORFILE_TENSORFILE_H

#include "base/text.h"
#include "tensorfile/tensor.h"

#include <stdio.h>

enum {
    NPY_HEADER_LIMIT = 1 << 20,
    INDEX_LIMIT = 1 << 24, /* bytes of a .safetensors header, or of an .npz's directory */
};

/* The format is told by the content. Without a `key`, a file of several tensors gives the one
 * called `name`. The caller releases the result. */
Tensor tensor_read(Context *context, const char *path, const char *key, const char *name);
/* The same, for a file that is already in memory; the result is a copy. */
Tensor tensor_parse(Context *context, const char *path, const void *bytes, size_t size,
                    const char *key);

/* These leave write errors on the stream. NumPy has no bf16, so .npy widens it to f32. */
void write_npy(Context *context, FILE *stream, const Tensor *tensor);
void write_safetensors(Context *context, FILE *stream, const Tensor *tensors,
                       const char *const *names, int count);

#endif
