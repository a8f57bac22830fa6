/* The layouts that DLPack 1.x adds for Python libraries, which older dlpack.h headers lack. */
#ifndef TILEC_EXTENSION_EXCHANGE_H
#define TILEC_EXTENSION_EXCHANGE_H

#include <dlpack/dlpack.h>

enum { EXCHANGE_MAJOR_VERSION = 1, EXCHANGE_READ_ONLY = 1, EXCHANGE_COPIED = 2 };

/* In a capsule named "dltensor_versioned". */
typedef struct VersionedTensor {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(struct VersionedTensor *self);
    uint64_t flags;
    DLTensor tensor;
} VersionedTensor;

/* In a capsule named "dlpack_exchange_api". A function that fails sets a Python exception. */
typedef struct {
    uint32_t major, minor;
    void *older_api;
    void *allocate, *export_owned, *import_owned;
    int (*view)(void *object, DLTensor *tensor); /* may be NULL */
    int (*current_stream)(DLDeviceType type, int32_t index, void **stream);
} ExchangeApi;

#endif
