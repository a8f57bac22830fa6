#include "compile/gpu.h"

#include "base/integer.h"
#include "base/text.h"
#include "emit/source.h"
#include "runtime/image.h"
#include "runtime/nvrtc.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

_Static_assert((int)MAX_MAP_RANK == (int)MAP_RECORD_RANK, "a record holds any tensor map");

static void fit_to_device(Context *context, Gpu *gpu, GpuDevice *device, bool arch_named) {
    bool cuda = gpu->device == DEVICE_CUDA;
    const GpuProperties *card = (cuda ? &cuda_runtime : &opencl_runtime)->properties(device);
    if (cuda && !arch_named && !gpu_with_capability(card->capability, gpu))
        FAIL(context, FAULT_TARGET, "this GPU is sm_%d, and tilec needs sm_75 or later",
             card->capability);
    gpu->multiprocessors = card->multiprocessors;
    gpu->max_threads = (int)smaller(gpu->max_threads, card->max_threads);
    gpu->shared_bytes = smaller(gpu->shared_bytes, card->shared_bytes);
    gpu->f64 = card->f64;
    gpu->wide_atomics = card->wide_atomics;
    gpu->exact = card->exact;
}

const Gpu *choose_gpu(Context *context, Device kind, const char *arch, GpuDevice *device) {
    Gpu *gpu = NEW(context, Gpu);
    if (!gpu_named(kind, arch, gpu))
        fail(context, FAULT_USAGE, NOWHERE,
             format_string(context, "it has %s", gpu_arch_names(kind)),
             "this target has no architecture '%s'", arch);
    if (device)
        fit_to_device(context, gpu, device, arch != NULL);
    return gpu;
}

/* It limits which NVRTC may compile. 0 if the code is not for a CUDA device at hand. */
static int driver_version(const Target *target, GpuDevice *device) {
    return device && target->device == DEVICE_CUDA ? cuda_runtime.properties(device)->driver_version
                                                   : 0;
}

/* The architecture's name stands for all that fit_to_device leaves alone. */
const char *gpu_identity(Context *context, const Target *target, GpuDevice *device) {
    const Gpu *gpu = target->gpu;
    return format_string(
        context, "%s %d %d %" PRId64 " %d%d%d image %d nvrtc %d", gpu->arch, gpu->multiprocessors,
        gpu->max_threads, gpu->shared_bytes, gpu->f64, gpu->wide_atomics, gpu->exact, IMAGE_VERSION,
        gpu->device == DEVICE_CUDA ? nvrtc_version(context, driver_version(target, device)) : 0);
}

const char *gpu_source(Context *context, const Unit *unit, const Target *target, bool precise,
                       bool json) {
    if (json)
        FAIL(context, FAULT_USAGE, "only Metal's source has a JSON form");
    return emit_source(context, unit, target->gpu, precise);
}

const char *gpu_assembly(Context *context, const Unit *unit, const Target *target, bool precise) {
    if (target->device != DEVICE_CUDA)
        fail(context, FAULT_USAGE, NOWHERE, "use --stage source",
             "%s has no assembly: its driver compiles the source", target->gpu->arch);
    size_t length;
    return nvrtc_compile(context, 0, emit_source(context, unit, target->gpu, precise),
                         target->gpu->arch, NVRTC_PTX, &length);
}

static WordSource word_source(Context *context, const Node *node) {
    if (node->code == LOOP_CONSTANT)
        return (WordSource){.word = -1, .constant = (int64_t)node->bits};
    REQUIRE(context, node->code == LOOP_PARAMETER);
    return (WordSource){.word = node->count};
}

static void record_map(Context *context, const TensorMap *map, MapRecord *record) {
    record->element_bytes = element_bytes(map->element);
    record->mantissa_bits = map->element == TYPE_F32    ? 23
                            : map->element == TYPE_F16  ? 10
                            : map->element == TYPE_BF16 ? 7
                                                        : 0;
    record->rank = map->rank;
    record->swizzle_bytes = map->swizzle_bytes;
    record->rounds = map->rounds;
    record->address = word_source(context, map->address);
    record->rows = map->rows ? word_source(context, map->rows) : (WordSource){-1, map->box[1]};
    for (int axis = 0; axis < map->rank; axis++) {
        record->box[axis] = (uint32_t)map->box[axis];
        record->steps[axis] = (uint32_t)map->steps[axis];
        record->extents[axis] = word_source(context, map->extents[axis]);
        if (axis > 0)
            record->strides[axis] = word_source(context, map->strides[axis]);
    }
}

static const KernelRecord *record_kernel(Context *context, const Unit *unit, const Gpu *gpu,
                                         int number) {
    const Routine *kernel = unit->kernels.items[number];
    if (kernel->parameters.count > MAX_KERNEL_PARAMETERS)
        fail(context, FAULT_TARGET, NOWHERE, "split it into several parallel loops",
             "a parallel loop uses %d addresses, sizes, strides and scalars, and a GPU launch "
             "takes %d",
             kernel->parameters.count, MAX_KERNEL_PARAMETERS);
    REQUIRE(context, kernel->tensor_maps.count <= MAX_KERNEL_MAPS);
    KernelRecord *record = NEW(context, KernelRecord);
    snprintf(record->name, sizeof record->name, "%s", source_kernel_name(context, unit, number));
    record->threads = kernel->threads;
    record->shared_bytes = (int32_t)kernel->shared_bytes;
    record->parameter_count = kernel->parameters.count;
    record->early_launch = gpu->early_launch;
    record->map_count = kernel->tensor_maps.count;
    for (int i = 0; i < kernel->parameters.count; i++) {
        Kind kind = kernel->parameters.items[i]->kind;
        record->parameter_bytes[i] = kind.space ? 0 : (uint8_t)element_bytes(kind.element);
    }
    for (int i = 0; i < kernel->tensor_maps.count; i++)
        record_map(context, &kernel->tensor_maps.items[i], &record->maps[i]);
    return record;
}

Bytes compile_gpu_image(Context *context, const Unit *unit, const Target *target, bool precise,
                        GpuDevice *device) {
    if (target->device == DEVICE_METAL)
        fail(context, FAULT_TARGET, NOWHERE, "use `emit --stage source`, with --json for a host",
             "tilec does not compile or run Metal itself");
    Text records = {.context = context};
    for (int i = 0; i < unit->kernels.count; i++)
        text_append(&records, (const char *)record_kernel(context, unit, target->gpu, i),
                    sizeof(KernelRecord));

    const char *code = emit_source(context, unit, target->gpu, precise);
    size_t code_bytes = strlen(code) + 1;
    if (target->device == DEVICE_CUDA)
        code = nvrtc_compile(context, driver_version(target, device), code, target->gpu->arch,
                             NVRTC_CUBIN, &code_bytes);

    ImageHeader header = {IMAGE_VERSION, (uint32_t)unit->kernels.count, code_bytes};
    Text image = {.context = context};
    text_append(&image, (const char *)&header, sizeof header);
    text_append(&image, records.data, records.length);
    text_append(&image, code, code_bytes);
    return (Bytes){image.data, image.length};
}
