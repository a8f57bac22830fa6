#include "target/target.h"

#include "base/text.h"

#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

enum { KIB = 1024, MIB = KIB * KIB };

#define X86_TRIPLE "x86_64-unknown-linux-gnu"

/* A processor lacks the first two of these, or the last ones of Arm's, unless a feature says
 * otherwise.
 */
static const MatrixUnit x86_units[] = {
    {"vdpbf16ps", TYPE_BF16, TYPE_BF16, TYPE_F32, .terms = 2, .rate = 2},
    {"vpdpbusd", TYPE_U8, TYPE_I8, TYPE_I32, .terms = 4, .rate = 4},
    {"pmaddubsw", TYPE_U8, TYPE_I8, TYPE_I16, .terms = 4, .rate = 2},
    {"pmaddwd", TYPE_I16, TYPE_I16, TYPE_I32, .terms = 2, .rate = 1},
};
static const MatrixUnit amx_units[] = {
    {"tdpbf16ps", TYPE_BF16, TYPE_BF16, TYPE_F32, .terms = 2, .rate = 1, .depth = 32},
    {"tdpbssd", TYPE_I8, TYPE_I8, TYPE_I32, .terms = 4, .rate = 2, .depth = 64},
    {"tdpbsud", TYPE_I8, TYPE_U8, TYPE_I32, .terms = 4, .rate = 2, .depth = 64},
    {"tdpbusd", TYPE_U8, TYPE_I8, TYPE_I32, .terms = 4, .rate = 2, .depth = 64},
    {"tdpbuud", TYPE_U8, TYPE_U8, TYPE_I32, .terms = 4, .rate = 2, .depth = 64},
};
static const MatrixUnit arm_units[] = {
    {"sdot", TYPE_I8, TYPE_I8, TYPE_I32, .terms = 4, .rate = 1},
    {"udot", TYPE_U8, TYPE_U8, TYPE_I32, .terms = 4, .rate = 1},
    {"usdot", TYPE_U8, TYPE_I8, TYPE_I32, .terms = 4, .rate = 1},
    {"bfdot", TYPE_BF16, TYPE_BF16, TYPE_F32, .terms = 2, .rate = 1},
};
static const MatrixUnit i8mm_units[] = {
    {"smmla", TYPE_I8, TYPE_I8, TYPE_I32, .terms = 8, .rate = 2, .rows = 2},
    {"ummla", TYPE_U8, TYPE_U8, TYPE_I32, .terms = 8, .rate = 2, .rows = 2},
    {"usmmla", TYPE_U8, TYPE_I8, TYPE_I32, .terms = 8, .rate = 2, .rows = 2},
};

static const Cpu cpus[] = {
    {.arch = "x86-64-v2",
     .isa = ISA_X86_64,
     .triple = X86_TRIPLE,
     .name = "x86-64-v2",
     .features = "",
     .vector_bytes = 16,
     .vector_registers = 16,
     .level1_bytes = 32 * KIB,
     .level2_bytes = 256 * KIB,
     .level3_bytes = 4 * MIB,
     .streams = 8},
    {.arch = "x86-64-v3",
     .isa = ISA_X86_64,
     .triple = X86_TRIPLE,
     .name = "x86-64-v3",
     .features = "",
     .vector_bytes = 32,
     .vector_registers = 16,
     .fma = true,
     .f16_conversion = true,
     .least_masked_bytes = 4,
     .level1_bytes = 32 * KIB,
     .level2_bytes = 512 * KIB,
     .level3_bytes = 8 * MIB,
     .streams = 8},
    {.arch = "x86-64-v4",
     .isa = ISA_X86_64,
     .triple = X86_TRIPLE,
     .name = "x86-64-v4",
     .features = "",
     .vector_bytes = 64,
     .vector_registers = 32,
     .fma = true,
     .f16_conversion = true,
     .least_masked_bytes = 1,
     .scatters = true,
     .scaling = true,
     .wide_multiply = true,
     .broadcasts = true,
     .level1_bytes = 32 * KIB,
     .level2_bytes = 1 * MIB,
     .level3_bytes = 16 * MIB,
     .streams = 8,
     .wants_prefetch = true},
    {.arch = "aarch64",
     .isa = ISA_AARCH64,
     .triple = "aarch64-unknown-linux-gnu",
     .name = "generic",
     .features = "+neon",
     .broadcasts = true,
     .vector_bytes = 16,
     .vector_registers = 32,
     .fma = true,
     .f16_conversion = true,
     .level1_bytes = 64 * KIB,
     .level2_bytes = 1 * MIB,
     .level3_bytes = 16 * MIB,
     .streams = 8,
     .wants_prefetch = true},
};

/* Processors that add features to one of those. */
static const struct {
    const char *arch, *base, *features;
    int64_t level1_bytes, level2_bytes;
} models[] = {
    {"znver4", "x86-64-v4", "+avx512vnni,+avx512vbmi,+avx512bf16,+sse4a", 32 * KIB, 1 * MIB},
    {"sapphirerapids", "x86-64-v4", "+avx512vnni,+avx512vbmi,+amx-tile,+amx-int8,+amx-bf16",
     48 * KIB, 2 * MIB},
    {"neoverse-n1", "aarch64", "+neon,+dotprod", 64 * KIB, 1 * MIB},
    {"neoverse-v2", "aarch64", "+neon,+dotprod,+i8mm,+bf16", 64 * KIB, 1 * MIB},
};

/* Whether a feature list in the form of LLVM turns one on. */
static bool cpu_has_feature(const char *features, const char *feature) {
    size_t length = strlen(feature);
    for (const char *at = features; (at = strchr(at, '+')); at++)
        if (!strncmp(at + 1, feature, length) && (at[1 + length] == ',' || !at[1 + length]))
            return true;
    return false;
}

static MatrixUnits units_of(Isa isa, const char *features) {
    if (isa == ISA_AARCH64) {
        int later = cpu_has_feature(features, "i8mm") ? 1 + cpu_has_feature(features, "bf16") : 0;
        return (MatrixUnits){arm_units, cpu_has_feature(features, "dotprod") ? 2 + later : 0};
    }
    bool vnni = cpu_has_feature(features, "avx512vnni") || cpu_has_feature(features, "avxvnni");
    /* Only AMD's, which alone have SSE4A: Intel's vdpbf16ps is no faster than widening. */
    bool bf16 = cpu_has_feature(features, "avx512bf16") && cpu_has_feature(features, "sse4a");
    int lacking = !vnni ? 2 : !bf16;
    return (MatrixUnits){x86_units + lacking, COUNT_OF(x86_units) - lacking};
}

static void find_units(Cpu *cpu) {
    bool amx = cpu->vector_bytes == AMX_ROW_BYTES && cpu_has_feature(cpu->features, "amx-tile") &&
               cpu_has_feature(cpu->features, "amx-int8") &&
               cpu_has_feature(cpu->features, "amx-bf16");
    cpu->units = units_of(cpu->isa, cpu->features);
    cpu->squares = (MatrixUnits){i8mm_units,
                                 cpu_has_feature(cpu->features, "i8mm") ? COUNT_OF(i8mm_units) : 0};
    cpu->amx = (MatrixUnits){amx_units, amx ? COUNT_OF(amx_units) : 0};
}

Cpu cpu_without_amx(Context *context, Cpu cpu) {
    char *features = duplicate(context, cpu.features, strlen(cpu.features) + 1, 1);
    for (char *at = features; (at = strstr(at, "+amx-"));)
        *at = '-';
    cpu.features = features;
    find_units(&cpu);
    return cpu;
}

bool cpu_named(const char *arch, Cpu *cpu) {
    bool found = false;
    for (int i = 0; i < COUNT_OF(cpus) && !found; i++) {
        found = !strcmp(cpus[i].arch, arch);
        *cpu = cpus[i];
    }
    for (int i = 0; i < COUNT_OF(models) && !found; i++) {
        found = !strcmp(models[i].arch, arch) && cpu_named(models[i].base, cpu);
        cpu->arch = models[i].arch;
        cpu->features = models[i].features;
        cpu->level1_bytes = models[i].level1_bytes;
        cpu->level2_bytes = models[i].level2_bytes;
    }
    find_units(cpu);
    return found;
}

static const char *host_arch(const char *features) {
#if defined(__aarch64__)
    (void)features;
    return "aarch64";
#else
    if (cpu_has_feature(features, "avx512bw") && cpu_has_feature(features, "avx512vl") &&
        cpu_has_feature(features, "avx512dq"))
        return "x86-64-v4";
    bool v3 = cpu_has_feature(features, "avx2") && cpu_has_feature(features, "fma") &&
              cpu_has_feature(features, "f16c");
    return v3 ? "x86-64-v3" : "x86-64-v2";
#endif
}

static int64_t cache_bytes(int name, int64_t usual) {
    long bytes = sysconf(name);
    return bytes >= 16 * KIB ? bytes : usual;
}

Cpu host_cpu(Context *context, const char *name, const char *features) {
    Cpu cpu = {0};
    cpu_named(host_arch(features), &cpu);
    cpu.name = copy_string(context, name, strlen(name));
    cpu.features = copy_string(context, features, strlen(features));
#if defined(__aarch64__) /* LLVM leaves these to the processor's name */
    cpu.features = format_string(context, "%s%s%s%s", features,
                                 getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? ",+dotprod" : "",
                                 getauxval(AT_HWCAP2) & HWCAP2_I8MM ? ",+i8mm" : "",
                                 getauxval(AT_HWCAP2) & HWCAP2_BF16 ? ",+bf16" : "");
#endif
    find_units(&cpu);
    cpu.splits_vectors = !strcmp(name, "znver1");
    cpu.level1_bytes = cache_bytes(_SC_LEVEL1_DCACHE_SIZE, cpu.level1_bytes);
    /* The last cache is shared with cores that are not ours to count, but a core's part of it
     * grows with its own cache. */
    int64_t usual = cpu.level2_bytes;
    cpu.level2_bytes = cache_bytes(_SC_LEVEL2_CACHE_SIZE, usual);
    cpu.level3_bytes = cpu.level3_bytes / usual * cpu.level2_bytes;
    return cpu;
}
