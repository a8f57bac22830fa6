/* Loading code on an NVIDIA GPU and queueing its kernels: the Services of an entry on CUDA. The
 * library uses it through runtime/cuda.c, and objects carry it, so it is freestanding. All of it
 * works in the thread's current context. */
#ifndef TILEC_RUNTIME_CUDA_QUEUE_H
#define TILEC_RUNTIME_CUDA_QUEUE_H

#include "base/vendor.h"
#include "runtime/cuda_api.h"
#include "runtime/image.h"
#include "runtime/invoke.h"

typedef struct {
    CUDA_FUNCTIONS(VENDOR_MEMBER)
} Cuda;

struct CudaCard;

/* See runtime/cuda_capture.h. `take` gives NULL unless a graph gets the memory, and `give_back`
 * false unless it came from there. */
typedef struct {
    void *(*take)(const struct CudaCard *card, void *stream, size_t bytes);
    bool (*give_back)(const struct CudaCard *card, void *memory);
} GraphMemory;

/* One context of one device. */
typedef struct CudaCard {
    Cuda cuda;
    int ordinal, driver_version, multiprocessors;
    void *pool;                /* NULL where the device has no stream-ordered memory */
    GraphMemory *graph_memory; /* or NULL */
} CudaCard;

typedef struct {
    void *function;
    KernelRecord record;
} CudaKernel;

/* As `succeeds`, for an allocation. */
bool cuda_allocates(Failure *failure, const Cuda *cuda, int status, size_t bytes);

/* Returns NULL, or why there is no driver. */
const char *load_cuda(Cuda *cuda);
/* Fills in all but `cuda`, `ordinal` and `graph_memory`. */
bool prepare_card(CudaCard *card, Failure *failure);
/* `kernels` has room for the image's. A module that was loaded is set even after a failure. */
bool load_cuda_kernels(const Cuda *cuda, const Image *image, void **module, CudaKernel *kernels,
                       Failure *failure);
void unload_cuda_module(const Cuda *cuda, void *module);

/* As GpuRuntime's new_assert_word and take_assert. */
bool map_assert_word(const Cuda *cuda, AssertWord *word, Failure *failure);
int32_t take_cuda_assert(const Cuda *cuda, const AssertWord *word, void *stream);

/* Only queues, so a graph can capture it, unless the kernel reads a tensor outside its programs. */
int32_t queue_on_cuda(const CudaCard *card, const CudaKernel *kernels, const Invocation *invocation,
                      void *stream, Failure *failure);

#endif
