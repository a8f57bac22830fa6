/* Tensors in .npy, .npz, .safetensors and .gguf files. Files are untrusted: every size is checked
 * before it is used. Reading one tensor costs only that tensor's size, and never changes the file.
 */
#ifndef TILEC_TENSORFILE_TENSORFILE_H
#define TILEC_TENSORFILE_TENSORFILE_H

#include "base/files.h"
#include "base/list.h"
#include "tensorfile/tensor.h"

enum {
    NPY_HEADER_LIMIT = 1 << 20,
    INDEX_LIMIT = 1 << 24, /* bytes of a .safetensors header, or of an .npz's directory */
};

/* The format is told by the content. Without a `key`, a file of several tensors gives the one
 * called `name`. The caller releases the result. */
HostTensor tensor_read(Context *context, const char *path, const char *key, const char *name);
/* The same, for a file that is already in memory; the result is a copy. */
HostTensor tensor_parse(Context *context, const char *path, const void *bytes, size_t size,
                        const char *key);

/* For many tensors of one file, whose header is then read once. It lasts as long as the context. */
typedef struct TensorFile TensorFile;
TensorFile *open_safetensors(Context *context, const char *path);
bool holds_tensor(const TensorFile *file, const char *key);
bool holds_nothing(const TensorFile *file);
HostTensor tensor_of_file(const TensorFile *file, const char *key);

typedef struct {
    LIST(const char *) names;
    LIST(HostTensor) tensors;
} NamedTensors;

/* For write_files, until which the tensors must last. A float that NumPy lacks is widened to f32.
 */
OutputFile npy_file(const char *path, const HostTensor *tensor);
OutputFile safetensors_file(const char *path, const NamedTensors *named);

#endif
