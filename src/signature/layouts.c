/* Binds where each tensor's elements lie. After this, no offset within a tensor overflows. */
#include "signature/binder.h"

#include "signature/dlpack.h"

#include <inttypes.h>
#include <stdlib.h>

static const char *name_of(const Binder *binder, int index) {
    return binder->signature->parameters[index].name;
}

static _Noreturn void refuse_size(Binder *binder, int index) {
    REFUSE(binder, NULL, "%s is too large: its size in bytes overflows", name_of(binder, index));
}

/* Returns whether the tensor is empty. */
static bool take_strides(Binder *binder, int index, const int64_t *given) {
    const Slice *slice = &binder->bound->slices[index];
    int64_t *extents = &binder->bound->words[slice->word + 1], *strides = extents + slice->rank;
    int64_t dense = 1;
    bool empty = false, overflow = false;
    int unit = -1, short_axis = -1;
    for (int axis = slice->rank - 1; axis >= 0; axis--) {
        strides[axis] = extents[axis] < 2 ? 0 : given ? given[axis] : dense;
        if (unit < 0 && strides[axis] == 1)
            unit = axis;
        if (short_axis < 0 && extents[axis] < 2)
            short_axis = axis;
        empty |= extents[axis] == 0;
        overflow |= __builtin_mul_overflow(dense, extents[axis] ? extents[axis] : 1, &dense);
    }
    if (unit < 0 && short_axis >= 0)
        strides[short_axis] = 1;
    if (overflow || __builtin_mul_overflow(dense, (int64_t)slice->element_bytes, &dense))
        refuse_size(binder, index);
    return empty;
}

static void measure_span(Binder *binder, int index) {
    Slice *slice = &binder->bound->slices[index];
    Strided tensor = tensor_argument(binder->bound, index);
    int64_t below = 0, above = slice->element_bytes, whole;
    bool overflow = false;
    for (int axis = 0; axis < tensor.rank; axis++) {
        int64_t reach;
        overflow |= __builtin_mul_overflow(tensor.extents[axis] - 1, tensor.strides[axis], &reach);
        overflow |= __builtin_mul_overflow(reach, (int64_t)slice->element_bytes, &reach);
        overflow |= reach < 0 ? __builtin_sub_overflow(below, reach, &below)
                              : __builtin_add_overflow(above, reach, &above);
    }
    overflow |= __builtin_add_overflow(below, above, &whole);
    overflow |= __builtin_sub_overflow((uintptr_t)tensor.data, below, &slice->low);
    overflow |= __builtin_add_overflow((uintptr_t)tensor.data, above, &slice->high);
    if (overflow)
        REFUSE(binder, NULL, "the strides of %s reach outside the address space",
               name_of(binder, index));
}

/* Each stride must exceed the reach of the axes whose strides are not larger. */
static void check_distinct_elements(Binder *binder, int index) {
    Strided tensor = tensor_argument(binder->bound, index);
    for (int axis = 0; axis < tensor.rank; axis++) {
        if (tensor.extents[axis] < 2)
            continue;
        int64_t stride = llabs(tensor.strides[axis]), reach = 0;
        for (int other = 0; other < tensor.rank; other++)
            if (other != axis && llabs(tensor.strides[other]) <= stride)
                reach += (tensor.extents[other] - 1) * llabs(tensor.strides[other]);
        if (stride <= reach)
            REFUSE(binder, "an output cannot be a broadcast or a sliding window; pass a copy",
                   "the elements of output %s may overlap: axis %d has length %" PRId64
                   " and stride %" PRId64,
                   name_of(binder, index), axis, tensor.extents[axis], tensor.strides[axis]);
    }
}

/* Pinned memory is the host's, and managed memory its GPU's. */
static DLDevice plain_device(DLDevice device) {
    if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost)
        return (DLDevice){kDLCPU, 0};
    if (device.device_type == kDLCUDAManaged)
        device.device_type = kDLCUDA;
    return device;
}

/* `first` is the first tensor given. */
static void bind_device(Binder *binder, int index, int first) {
    DLDevice device = plain_device(binder->given[index]->as.tensor->device);
    DLDevice *common = &binder->bound->device;
    if (device.device_type != kDLCPU && device.device_type != kDLCUDA &&
        device.device_type != kDLOpenCL)
        REFUSE(binder, NULL, "%s is on a device that tilec cannot use (DLPack device type %d)",
               name_of(binder, index), (int)device.device_type);
    if (index == first)
        *common = device;
    else if (device.device_type != common->device_type || device.device_id != common->device_id)
        REFUSE(binder, "move them to one device", "%s is on %s:%d, but %s is on %s:%d",
               name_of(binder, index), device_name(device.device_type), device.device_id,
               name_of(binder, first), device_name(common->device_type), common->device_id);
}

static void check_memory(Binder *binder, int index, bool empty) {
    const tilec_argument *given = binder->given[index];
    const Slice *slice = &binder->bound->slices[index];
    bool output = binder->signature->parameters[index].output;
    if (output && given->kind == TILEC_READ_ONLY_TENSOR)
        REFUSE(binder, NULL, "%s is read-only, but %s writes it", name_of(binder, index),
               binder->signature->name);
    if (empty)
        return;
    if (!given->as.tensor->data)
        REFUSE(binder, NULL, "%s has elements but no data", name_of(binder, index));
    /* A CPU reads at any address, which tensors mapped from files need. */
    bool misaligned = binder->bound->words[slice->word] & (slice->element_bytes - 1);
    if (misaligned && (output || binder->bound->device.device_type != kDLCPU))
        REFUSE(binder, "pass a copy", "the address of %s is not a multiple of its %d-byte elements",
               name_of(binder, index), slice->element_bytes);
    if (output)
        check_distinct_elements(binder, index);
}

void bind_layouts(Binder *binder) {
    Arguments *bound = binder->bound;
    bound->device = (DLDevice){kDLCPU, 0};
    int first = -1;
    for (int i = 0; i < binder->signature->parameter_count; i++) {
        const Slice *slice = &bound->slices[i];
        if (!slice->rank)
            continue;
        const DLTensor *tensor = slice->given ? binder->given[i]->as.tensor : NULL;
        bool empty = take_strides(binder, i, tensor ? tensor->strides : NULL);
        bound->words[slice->word] =
            tensor ? (int64_t)((uintptr_t)tensor->data + tensor->byte_offset) : 0;
        if (!tensor)
            continue;
        first = first < 0 ? i : first;
        bind_device(binder, i, first);
        if (!empty && tensor->data && binder->purpose != BIND_TO_RESOLVE)
            measure_span(binder, i);
        if (binder->purpose == BIND_TO_LAUNCH)
            check_memory(binder, i, empty);
    }
}
