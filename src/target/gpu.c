#include "target/gpu.h"

#include "base/integer.h"
#include "target/options.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { KIB = 1024, MIB = 1024 * KIB };

/* From the figures in NVIDIA's PTX manual: left, right and sums. */
static const Fragment two_terms[] = {{{K1, K2, M0, M1, M2}, {K0, M3, K3}},
                                     {{K1, K2, N0, N1, N2}, {K0, K3}},
                                     {{N1, N2, M0, M1, M2}, {N0, M3}}};
static const Fragment four_terms[] = {{{K2, K3, M0, M1, M2}, {K0, K1, M3, K4}},
                                      {{K2, K3, N0, N1, N2}, {K0, K1, K4}},
                                      {{N1, N2, M0, M1, M2}, {N0, M3}}};

static const Fragment one_term[] = {{{K0, K1, M0, M1, M2}, {M3, K2}},
                                    {{K0, K1, N0, N1, N2}, {K2}},
                                    {{N1, N2, M0, M1, M2}, {N0, M3}}};
/* The same, with rows and terms numbered so that loads of 8 bytes meet in no bank. */
static const Fragment wide_term[] = {{{K1, K2, M2, M0, M1}, {M3, K0}},
                                     {{K1, K2, N0, N1, N2}, {K0}},
                                     {{N1, N2, M2, M0, M1}, {N0, M3}}};

/* Each architecture has a run of these rows. Factors of two types are also factors of the type that
 * holds both, so their rows come first. */
enum { FROM_WGMMA = 0, FROM_FP8 = 11, FROM_F16 = 15, BEFORE_F64 = 22, WITH_F64 = 23 };

/* clang-format off */
static const MatrixUnit cuda_units[] = {
    /* name      left         right        sum   terms rate    M  N   K threads shared transposes */
    [FROM_WGMMA] =
    {"wgmma",    TYPE_F8E4M3, TYPE_F8E5M2, TYPE_F32, 4, 4,     64, 8, 32, 128, true,  false, four_terms, 128},
    {"wgmma",    TYPE_F8E5M2, TYPE_F8E4M3, TYPE_F32, 4, 4,     64, 8, 32, 128, true,  false, four_terms, 128},
    {"wgmma",    TYPE_F8E4M3, TYPE_F8E4M3, TYPE_F32, 4, 4,     64, 8, 32, 128, true,  false, four_terms, 128},
    {"wgmma",    TYPE_F8E5M2, TYPE_F8E5M2, TYPE_F32, 4, 4,     64, 8, 32, 128, true,  false, four_terms, 128},
    {"wgmma",    TYPE_F16,    TYPE_F16,    TYPE_F32, 2, 2,     64, 8, 16, 128, true,  true,  two_terms,  0},
    {"wgmma",    TYPE_BF16,   TYPE_BF16,   TYPE_F32, 2, 2,     64, 8, 16, 128, true,  true,  two_terms,  0},
    {"wgmma",    TYPE_I8,     TYPE_U8,     TYPE_I32, 4, 4,     64, 8, 32, 128, true,  false, four_terms, 0},
    {"wgmma",    TYPE_U8,     TYPE_I8,     TYPE_I32, 4, 4,     64, 8, 32, 128, true,  false, four_terms, 0},
    {"wgmma",    TYPE_I8,     TYPE_I8,     TYPE_I32, 4, 4,     64, 8, 32, 128, true,  false, four_terms, 0},
    {"wgmma",    TYPE_U8,     TYPE_U8,     TYPE_I32, 4, 4,     64, 8, 32, 128, true,  false, four_terms, 0},
    {"wgmma",    TYPE_F32,    TYPE_F32,    TYPE_F32, 1, 1,     64, 8,  8, 128, true,  false, one_term,   0},
    [FROM_FP8] =
    {"mma.sync", TYPE_F8E4M3, TYPE_F8E5M2, TYPE_F32, 4, 1,     16, 8, 32,  32, false, false, four_terms, 32},
    {"mma.sync", TYPE_F8E5M2, TYPE_F8E4M3, TYPE_F32, 4, 1,     16, 8, 32,  32, false, false, four_terms, 32},
    {"mma.sync", TYPE_F8E4M3, TYPE_F8E4M3, TYPE_F32, 4, 1,     16, 8, 32,  32, false, false, four_terms, 32},
    {"mma.sync", TYPE_F8E5M2, TYPE_F8E5M2, TYPE_F32, 4, 1,     16, 8, 32,  32, false, false, four_terms, 32},
    [FROM_F16] =
    {"mma.sync", TYPE_F16,    TYPE_F16,    TYPE_F32, 2, 1,     16, 8, 16,  32, false, true,  two_terms,  0},
    {"mma.sync", TYPE_BF16,   TYPE_BF16,   TYPE_F32, 2, 1,     16, 8, 16,  32, false, true,  two_terms,  0},
    {"mma.sync", TYPE_I8,     TYPE_U8,     TYPE_I32, 4, 2,     16, 8, 32,  32, false, false, four_terms, 0},
    {"mma.sync", TYPE_U8,     TYPE_I8,     TYPE_I32, 4, 2,     16, 8, 32,  32, false, false, four_terms, 0},
    {"mma.sync", TYPE_I8,     TYPE_I8,     TYPE_I32, 4, 2,     16, 8, 32,  32, false, false, four_terms, 0},
    {"mma.sync", TYPE_U8,     TYPE_U8,     TYPE_I32, 4, 2,     16, 8, 32,  32, false, false, four_terms, 0},
    {"mma.sync", TYPE_F32,    TYPE_F32,    TYPE_F32, 1, 0.5,   16, 8,  8,  32, false, true,  one_term,   0},
    [BEFORE_F64] =
    {"mma.sync", TYPE_F64,    TYPE_F64,    TYPE_F64, 1, 0.125, 16, 8,  8,  32, false, true,  wide_term,  0},
};

/* Each architecture's figures are those of its best-known card. They go by rising capability; of
 * two with the same, the later has more instructions. */
static const struct CudaArch {
    const char *arch;
    int capability, multiprocessors, multiprocessor_threads;
    int shared_kib, multiprocessor_shared_kib, level2_mib;
    Rates rates;
    int first_unit, end_unit;
} cuda_archs[] = {
    {"sm_75",   75,  40, 1024,  64,  64,   4, { 64,    0,  64, 24}, 0,          0},
    {"sm_80",   80, 108, 2048, 163, 164,  40, { 64, 1024, 128, 40}, FROM_F16,   WITH_F64},
    {"sm_86",   86,  82, 1536,  99, 100,   6, {128,  256, 128, 24}, FROM_F16,   BEFORE_F64},
    {"sm_87",   87,  16, 1536, 163, 164,   4, {128, 1024, 128, 24}, FROM_F16,   BEFORE_F64},
    {"sm_89",   89, 128, 1536,  99, 100,  72, {128,  256, 128, 24}, FROM_FP8,   BEFORE_F64},
    {"sm_90",   90, 132, 2048, 227, 228,  50, {128, 1024, 128, 40}, FROM_FP8,   WITH_F64},
    {"sm_90a",  90, 132, 2048, 227, 228,  50, {128, 1024, 128, 40}, FROM_WGMMA, WITH_F64},
    {"sm_100", 100, 148, 2048, 227, 228, 126, {128, 1024, 128, 40}, FROM_FP8,   WITH_F64},
    {"sm_103", 103, 148, 2048, 227, 228, 126, {128, 1024, 128, 40}, FROM_FP8,   BEFORE_F64},
    {"sm_110", 110,  20, 1536, 227, 228,  32, {128, 1024, 128, 24}, FROM_FP8,   BEFORE_F64},
    {"sm_120", 120, 170, 1536,  99, 100,  96, {128,  256, 128, 24}, FROM_FP8,   BEFORE_F64},
    {"sm_121", 121,  48, 1536,  99, 100,  24, {128,  256, 128, 24}, FROM_FP8,   BEFORE_F64},
};
/* clang-format on */

static Gpu cuda_gpu(const struct CudaArch *arch) {
    Gpu gpu = {
        .device = DEVICE_CUDA,
        .capability = arch->capability,
        .warp_size = 32,
        .max_threads = 1024,
        .multiprocessors = arch->multiprocessors,
        .thread_registers = 255,
        .multiprocessor_registers = 64 * KIB,
        .multiprocessor_threads = arch->multiprocessor_threads,
        .shared_bytes = arch->shared_kib * KIB,
        .multiprocessor_shared_bytes = arch->multiprocessor_shared_kib * KIB,
        .private_bytes = 4 * KIB,
        .level2_bytes = arch->level2_mib * MIB,
        .f64 = true,
        .fma = true,
        .exact = true,
        .wide_atomics = true,
        .adds_atomically = {[TYPE_F16] = true, [TYPE_BF16] = arch->capability >= 90},
        .converts = {[TYPE_F16] = true,
                     [TYPE_BF16] = arch->capability >= 80,
                     [TYPE_F8E4M3] = arch->capability >= 89,
                     [TYPE_F8E5M2] = arch->capability >= 89},
        .widens_to_f16[TYPE_F8E4M3] = arch->capability >= 89,
        .converts_pairs = arch->capability >= 80,
        .fast_math = true,
        .reads_chunks = true,
        .interruptible = true,
        .early_launch = arch->capability >= 90,
        .rates = arch->rates,
        .units = {cuda_units + arch->first_unit, arch->end_unit - arch->first_unit},
        .tall_f64_unit = arch->capability >= 90,
        .async_copy = arch->capability >= 80,
        .moves_registers = strchr(arch->arch, 'a') != NULL,
        .tensor_copy = arch->capability >= 90,
        .copies_to_group = arch->capability >= 100,
    };
    snprintf(gpu.arch, sizeof gpu.arch, "%s", arch->arch);
    return gpu;
}

/* What nearly every OpenCL GPU has. Opening a device corrects it from the driver's answers. */
static const Gpu opencl_gpu = {
    .device = DEVICE_OPENCL,
    .arch = "opencl",
    .max_threads = 256,
    .multiprocessors = 32,
    .thread_registers = 128,
    .multiprocessor_registers = 64 * KIB,
    .multiprocessor_threads = 2048,
    .shared_bytes = 32 * KIB,
    .multiprocessor_shared_bytes = 64 * KIB,
    .private_bytes = 4 * KIB,
    .level2_bytes = 4 * MIB,
    .rates = {128, 0, 128, 40},
    .f64 = true,
    .fma = true,
    .exact = true,
    .wide_atomics = true,
    .converts[TYPE_F16] = true,
};

static const Gpu metal_gpu = {
    .device = DEVICE_METAL,
    .arch = "metal",
    .max_threads = 256,
    .multiprocessors = 16,
    .thread_registers = 128,
    .multiprocessor_registers = 48 * KIB,
    .multiprocessor_threads = 1024,
    .shared_bytes = 32 * KIB,
    .multiprocessor_shared_bytes = 64 * KIB,
    .private_bytes = 4 * KIB,
    .level2_bytes = 8 * MIB,
    .rates = {128, 0, 128, 40},
    .fma = true,
    .converts[TYPE_F16] = true,
};

bool gpu_named(Device device, const char *arch, Gpu *gpu) {
    if (device == DEVICE_OPENCL || device == DEVICE_METAL) {
        *gpu = device == DEVICE_OPENCL ? opencl_gpu : metal_gpu;
        return !arch || strcmp(arch, gpu->arch) == 0;
    }
    for (int i = 0; device == DEVICE_CUDA && i < COUNT_OF(cuda_archs); i++) {
        if (strcmp(arch ? arch : "sm_80", cuda_archs[i].arch) == 0) {
            *gpu = cuda_gpu(&cuda_archs[i]);
            return true;
        }
    }
    return false;
}

const char *gpu_arch_names(Device device) {
    if (device == DEVICE_CUDA)
        return "sm_75, sm_80, sm_86, sm_87, sm_89, sm_90, sm_90a, sm_100, sm_103, sm_110, sm_120 "
               "and sm_121";
    return device == DEVICE_OPENCL ? opencl_gpu.arch : metal_gpu.arch;
}

bool gpu_with_capability(int capability, Gpu *gpu) {
    for (int i = COUNT_OF(cuda_archs) - 1; i >= 0; i--) {
        /* A card that the table lacks has its predecessor's portable instructions. */
        bool portable = !strchr(cuda_archs[i].arch, 'a');
        if (cuda_archs[i].capability > capability ||
            (cuda_archs[i].capability < capability && !portable))
            continue;
        *gpu = cuda_gpu(&cuda_archs[i]);
        gpu->capability = capability;
        snprintf(gpu->arch, sizeof gpu->arch, "sm_%d%s", capability, portable ? "" : "a");
        return true;
    }
    return false;
}

int group_threads(Context *context, const Gpu *gpu, int64_t warps, int usual) {
    enum { WARP_THREADS = 32 };
    if (warps == OPTION_AUTO)
        return (int)smaller(usual, gpu->max_threads);
    if (warps > gpu->max_threads / WARP_THREADS)
        FAIL(context, FAULT_TARGET, "a group on %s has at most %d warps, not %" PRId64, gpu->arch,
             gpu->max_threads / WARP_THREADS, warps);
    return (int)warps * WARP_THREADS;
}
