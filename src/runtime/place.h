/* Where programs run and tensors lie: the host, or one GPU. */
#ifndef TILEC_RUNTIME_PLACE_H
#define TILEC_RUNTIME_PLACE_H

#include "runtime/device.h"
#include "tilec.h"

typedef struct {
    DLDevice id;
    const GpuRuntime *runtime; /* NULL for the host */
    GpuDevice *device;
} Place;
#define HOST_PLACE ((Place){{kDLCPU, 0}, NULL, NULL})

enum { PLACE_ALIGNMENT = 256 };

/* A GPU is opened on first need, and stays open as long as the process. */
Place open_place(Context *context, DLDevice id);

void *place_allocate(Context *context, Place place, size_t bytes);
void place_release(Place place, void *memory);
void place_copy(Context *context, Place place, void *to, const void *from, size_t bytes,
                tilec_direction direction);

static inline bool same_device(DLDevice a, DLDevice b) {
    return a.device_type == b.device_type && a.device_id == b.device_id;
}

#endif
