/* NVIDIA's run-time compiler. It needs neither a GPU nor a driver. */
#ifndef TILEC_RUNTIME_NVRTC_H
#define TILEC_RUNTIME_NVRTC_H

#include "base/context.h"

typedef enum { NVRTC_CUBIN, NVRTC_PTX } NvrtcOutput;

/* Where several are installed, these take the newest that a driver of `driver_version` (as in
 * GpuProperties; 0 for any) can load code from. */

/* As 1000 * major + 10 * minor; 0 if there is none. */
int nvrtc_version(Context *context, int driver_version);
/* The result lies in the context's memory, with a NUL after its `length` bytes. */
const char *nvrtc_compile(Context *context, int driver_version, const char *source,
                          const char *arch, NvrtcOutput output, size_t *length);

#endif
