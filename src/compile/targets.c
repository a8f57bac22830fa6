#include "compile/targets.h"

#include "base/text.h"
#include "compile/gpu.h"
#include "compile/options.h"
#include "runtime/cores.h"
#include "runtime/features.h"
#include "runtime/status.h"

#include <string.h>

static Cpu usable_host_cpu(Context *context) {
    Cpu cpu = detect_host_cpu(context);
    return cpu.amx.count && !request_amx() ? cpu_without_amx(context, cpu) : cpu;
}

static Cpu choose_cpu(Context *context, const char *arch, bool to_run) {
    if (!arch)
        return usable_host_cpu(context);
    Cpu cpu;
    REQUIRE(context, cpu_named(arch, &cpu));
    const char *missing = !to_run               ? NULL
                          : cpu.isa != HOST_ISA ? "that instruction set"
                                                : missing_feature(cpu.name, cpu.features);
    if (missing)
        fail(context, FAULT_TARGET, NOWHERE, "emit, explain and build work for every arch",
             "this CPU cannot run code for %s: it lacks %s", arch, missing);
    return cpu;
}

static void open_gpu(Context *context, void *data) {
    Place *place = data;
    *place = open_place(context, place->id);
}

Target target_of_device(Context *context, DLDevice device, const char *arch, bool to_run,
                        GpuDevice **gpu) {
    *gpu = NULL;
    if (device.device_type == kDLCPU)
        return (Target){.device = DEVICE_CPU, .cpu = choose_cpu(context, arch, to_run)};
    Place place = {.id = device};
    if (to_run)
        open_gpu(context, &place);
    else if (!arch && !context_try(context, open_gpu, &place) && context->fault != FAULT_TARGET)
        fail_again(context);
    *gpu = place.device;
    Device kind = device.device_type == kDLCUDA     ? DEVICE_CUDA
                  : device.device_type == kDLOpenCL ? DEVICE_OPENCL
                                                    : DEVICE_METAL;
    /* A GPU's entry only counts and launches, so it may as well run on any host. */
    return (Target){.device = kind,
                    .cpu = choose_cpu(context, BASELINE_ARCH, false),
                    .gpu = choose_gpu(context, kind, arch, place.device)};
}

const char *tilec_target_name(int index) {
    static const char *const names[] = {
        [TARGET_CPU] = "cpu",       [TARGET_INTERP] = "interp", [TARGET_CUDA] = "cuda",
        [TARGET_OPENCL] = "opencl", [TARGET_METAL] = "metal",
    };
    return index >= 0 && index < COUNT_OF(names) ? names[index] : NULL;
}

static const char *describe_target(Context *context, TargetOption target) {
    if (target == TARGET_INTERP)
        return "the reference interpreter, on one thread";
    Place place = open_place(context, (DLDevice){target_device(target), 0});
    if (place.runtime)
        return place.runtime->describe(context, place.device);
    Cpu cpu = detect_host_cpu(context);
    int cores = usable_cores();
    return format_string(context, "%s (%s), %d-bit vectors, %d core%s, LLVM %s", cpu.name, cpu.arch,
                         8 * cpu.vector_bytes, cores, cores == 1 ? "" : "s", llvm_version());
}

typedef struct {
    const char *target;
    char *description;
} Probing;

static void probe(Context *context, void *data) {
    Probing *probing = data;
    Options options = default_options();
    set_option(context, &options, (tilec_option){"target", probing->target});
    const char *description = describe_target(context, options.target);
    probing->description = hand_over(context, description, strlen(description));
}

tilec_status tilec_probe(const char *target, char **description) {
    Probing probing = {.target = target};
    tilec_status status = guarded(probe, &probing);
    *description = probing.description;
    return status;
}
