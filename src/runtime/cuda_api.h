/* The part of the CUDA driver's interface that tilec uses, declared here so that building needs no
 * toolkit. Handles are `void *`, device addresses 64 bits, and a result of 0 is success. */
#ifndef TILEC_RUNTIME_CUDA_API_H
#define TILEC_RUNTIME_CUDA_API_H

#include <stddef.h>
#include <stdint.h>

#define CUDA_LIBRARY "libcuda.so.1"

enum {
    CUDA_INVALID_VALUE = 1,
    CUDA_OUT_OF_MEMORY = 2,
    CUDA_NOT_WHILE_CAPTURING = 900,

    CUDA_DEVICE_MAX_THREADS = 1,
    CUDA_DEVICE_MULTIPROCESSORS = 16,
    CUDA_DEVICE_MAJOR = 75,
    CUDA_DEVICE_MINOR = 76,
    CUDA_DEVICE_MAX_SHARED_BYTES = 97,
    CUDA_FUNCTION_MAX_SHARED_BYTES = 8,
    CUDA_POOL_RELEASE_THRESHOLD = 4,
    CUDA_ALLOCATION_PINNED = 1,
    CUDA_LOCATION_DEVICE = 1,
    CUDA_CAPTURING = 1,
    CUDA_CAPTURE_RELAXED = 2,
    CUDA_USER_OBJECT_UNORDERED = 1,
    CUDA_USER_OBJECT_MOVED = 1,
    CUDA_HOST_PORTABLE_MAPPED = 3,
    CUDA_LAUNCH_EARLY = 6,
    CUDA_FIRST_TO_CAPTURE_EARLY_LAUNCHES = 12030,
    /* A miss of the copy engine fetches this much, unless the tensor's rows start off the lines of
     * the cache: there it was measured to cost up to 15%. */
    CUDA_PROMOTE_256_BYTES = 3,
    CUDA_LINE_BYTES = 128,
};

typedef struct {
    int allocation_type, handle_types, location_type, device;
    uint64_t reserved[9];
} CudaPoolProperties;

typedef struct {
    int64_t name, value[8];
} CudaLaunchAttribute;

typedef struct {
    uint32_t groups[3], threads[3], shared_bytes;
    void *stream;
    const CudaLaunchAttribute *attributes;
    uint32_t attribute_count;
} CudaLaunch;

typedef struct {
    _Alignas(128) uint64_t opaque[16];
} CudaTensorMap;

/* A tensor map of this type rounds what it loads. */
enum { CUDA_MAP_TF32 = 11 };

/* Only f16, f32 and bf16 are added otherwise than the unsigned integers of their width. */
static inline int cuda_map_type(int element_bytes, int mantissa_bits) {
    if (mantissa_bits)
        return mantissa_bits == 10 ? 6 : mantissa_bits == 23 ? 7 : 9;
    return element_bytes == 8 ? 4 : element_bytes / 2;
}

static inline int cuda_map_swizzle(int swizzle_bytes) {
    return swizzle_bytes == 128 ? 3 : swizzle_bytes / 32;
}

/* clang-format off */
#define CUDA_FUNCTIONS(F)                                                                          \
    F(init,               cuInit,                       int, (unsigned))                           \
    F(version,            cuDriverGetVersion,           int, (int *))                              \
    F(error_name,         cuGetErrorName,               int, (int, const char **))                 \
    F(error_text,         cuGetErrorString,             int, (int, const char **))                 \
    F(device_count,       cuDeviceGetCount,             int, (int *))                              \
    F(device_at,          cuDeviceGet,                  int, (int *, int))                         \
    F(device_name,        cuDeviceGetName,              int, (char *, int, int))                   \
    F(device_attribute,   cuDeviceGetAttribute,         int, (int *, int, int))                    \
    F(device_memory,      cuDeviceTotalMem_v2,          int, (size_t *, int))                      \
    F(retain_context,     cuDevicePrimaryCtxRetain,     int, (void **, int))                       \
    F(release_context,    cuDevicePrimaryCtxRelease_v2, int, (int))                                \
    F(current_context,    cuCtxGetCurrent,              int, (void **))                            \
    F(set_context,        cuCtxSetCurrent,              int, (void *))                             \
    F(context_id,         cuCtxGetId,                   int, (void *, uint64_t *))                 \
    F(context_device,     cuCtxGetDevice,               int, (int *))                              \
    F(push_context,       cuCtxPushCurrent_v2,          int, (void *))                             \
    F(pop_context,        cuCtxPopCurrent_v2,           int, (void **))                            \
    F(free_memory,        cuMemGetInfo_v2,              int, (size_t *, size_t *))                 \
    F(allocate,           cuMemAlloc_v2,                int, (void **, size_t))                    \
    F(release,            cuMemFree_v2,                 int, (void *))                             \
    F(allocate_on_host,   cuMemHostAlloc,               int, (void **, size_t, unsigned))          \
    F(copy_to_device,     cuMemcpyHtoD_v2,              int, (void *, const void *, size_t))       \
    F(copy_to_host,       cuMemcpyDtoH_v2,              int, (void *, const void *, size_t))       \
    F(create_pool,        cuMemPoolCreate,              int, (void **, const CudaPoolProperties *))\
    F(destroy_pool,       cuMemPoolDestroy,             int, (void *))                             \
    F(set_pool_attribute, cuMemPoolSetAttribute,        int, (void *, int, void *))                \
    F(allocate_in_order,  cuMemAllocFromPoolAsync,      int, (void **, size_t, void *, void *))    \
    F(release_in_order,   cuMemFreeAsync,               int, (void *, void *))                     \
    F(fill_in_order,      cuMemsetD8Async,              int, (void *, uint8_t, size_t, void *))    \
    F(copy_in_order,      cuMemcpyDtoDAsync_v2,         int, (void *, const void *, size_t, void *))\
    F(fetch_in_order,     cuMemcpyDtoHAsync_v2,         int, (void *, const void *, size_t, void *))\
    F(wait,               cuStreamSynchronize,          int, (void *))                             \
    F(wait_for_all,       cuCtxSynchronize,             int, (void))                               \
    F(is_capturing,       cuStreamIsCapturing,          int, (void *, int *))                      \
    F(swap_capture_mode,  cuThreadExchangeStreamCaptureMode, int, (int *))                         \
    F(describe_capture,   cuStreamGetCaptureInfo_v2,    int, (void *, int *, uint64_t *, void **,  \
                                                              void *, size_t *))                   \
    F(create_user_object, cuUserObjectCreate,           int, (void **, void *, void (*)(void *),   \
                                                              unsigned, unsigned))                 \
    F(give_user_object,   cuGraphRetainUserObject,      int, (void *, void *, unsigned, unsigned)) \
    F(create_event,       cuEventCreate,                int, (void **, unsigned))                  \
    F(destroy_event,      cuEventDestroy_v2,            int, (void *))                             \
    F(record_event,       cuEventRecord,                int, (void *, void *))                     \
    F(wait_for_event,     cuEventSynchronize,           int, (void *))                             \
    F(elapsed,            cuEventElapsedTime,           int, (float *, void *, void *))            \
    F(load_module,        cuModuleLoadData,             int, (void **, const void *))              \
    F(unload_module,      cuModuleUnload,               int, (void *))                             \
    F(module_function,    cuModuleGetFunction,          int, (void **, void *, const char *))      \
    F(set_function_attribute, cuFuncSetAttribute,       int, (void *, int, int))                   \
    F(launch,             cuLaunchKernelEx,             int, (const CudaLaunch *, void *,          \
                                                              const void **, void **))             \
    F(encode_map,         cuTensorMapEncodeTiled,       int, (CudaTensorMap *, int, uint32_t,      \
                                                              void *, const uint64_t *,            \
                                                              const uint64_t *, const uint32_t *,  \
                                                              const uint32_t *, int, int, int, int))
/* clang-format on */

#endif
