/* The half of tilec.h that binds arguments and runs code, wherever the code comes from: the
 * compiler, or a built object. Each of those puts a tilec_kernel first in a struct of its own. */
#ifndef TILEC_RUNTIME_LAUNCH_H
#define TILEC_RUNTIME_LAUNCH_H

#include "bind/arguments.h"
#include "runtime/place.h"

#include <stdatomic.h>

typedef struct Executable {
    Place place;
    EntryCode code;
    GpuCode *gpu_code;
    bool brief; /* it runs on the host, and ends within microseconds whatever its tensors hold */
    /* Stands in for the entry if that is NULL. */
    int32_t (*interpret)(Context *context, const struct Executable *self, const int64_t *words);
} Executable;

struct tilec_kernel {
    const Source *source;
    const Signature *signature;
    const Instance *fixed; /* NULL if the arguments decide it all */
    tilec_signature description;
    bool has_target; /* else the tensors' device decides */
    DLDeviceType target;
    int64_t threads;
    /* of its launches, for tilec_wait; zeroed before the first */
    _Alignas(8) _Atomic(DLDevice) last_gpu;
    atomic_uint_fast64_t
        stamp; /* its name in runtime/launch_cache.c, never used twice; zeroed at first */
    /* Code that is right for the arguments, which lie at `place`. It lives as long as the kernel.
     */
    const Executable *(*find_code)(Context *context, tilec_kernel *kernel,
                                   const Arguments *arguments, Place place);
    void (*destroy)(tilec_kernel *kernel);
    Context memory;
};

/* The arguments of a call to tilec.h, on their way through `guarded`. */
typedef struct {
    tilec_kernel *kernel;
    const tilec_argument *list;
    int count;
} Request;

/* Also makes the kernel's source the context's. */
void bind_request(Context *context, const Request *request, Purpose purpose, Arguments *arguments);
/* Where the programs run. Tensors must lie there, or on the host. */
DLDevice choose_device(Context *context, const tilec_kernel *kernel, const Arguments *arguments);
/* Fails unless the status is ENTRY_OK. */
void check_entry_status(Context *context, int32_t status);
/* The words for an interpreter. Inputs that need a copy get one in the context's memory. */
const int64_t *words_to_interpret(Context *context, const Arguments *arguments,
                                  const Hazard *hazards);
/* With `microseconds`, it also waits for a GPU. */
void run_executable(Context *context, const tilec_kernel *kernel, const Executable *executable,
                    const Arguments *arguments, const tilec_executor *executor, int64_t repeats,
                    double *microseconds);

#endif
