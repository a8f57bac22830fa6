/* What the compiler knows of the machine that it compiles for: a CPU's vectors, instructions and
 * caches, and perhaps a GPU. Other stages ask these fields, never a processor's name, so a new
 * kind of CPU is one row in cpu.c. */
#ifndef TILEC_TARGET_TARGET_H
#define TILEC_TARGET_TARGET_H

#include "base/context.h"
#include "target/matrix_unit.h"

typedef enum { DEVICE_CPU, DEVICE_CUDA, DEVICE_OPENCL, DEVICE_METAL } Device;
typedef enum { ISA_X86_64, ISA_AARCH64 } Isa;

/* The processor that runs the entry, and on DEVICE_CPU the programs. */
typedef struct {
    const char *arch; /* as the option names it */
    Isa isa;
    const char *triple, *name, *features; /* LLVM's */
    int vector_bytes, vector_registers;
    bool fma;
    bool f16_conversion;
    int least_masked_bytes; /* the narrowest element with masked loads and stores; 0 if none */
    bool scatters;          /* has an instruction for it */
    bool scaling;           /* multiplies a vector by powers of two in one instruction */
    bool wide_multiply;     /* multiplies vectors of 64-bit integers in one instruction */
    bool broadcasts;        /* an instruction can take one element for all lanes of an operand */
    bool splits_vectors;    /* it takes two cycles for each, so fewer sums side by side fill it */
    MatrixUnits units;      /* dot products, on whole vectors */
    MatrixUnits squares;    /* products of two rows by two columns, in one vector */
    MatrixUnits amx;        /* products of whole matrices, in registers of their own */
    int64_t level1_bytes, level2_bytes;
    int64_t level3_bytes; /* the part of the last cache that one core can count on */
    int streams;          /* rows that its prefetcher can follow at once */
    bool wants_prefetch;  /* a stream gains from prefetch instructions; on Zen 3 they slow it */
} Cpu;

enum { CPU_LINE_BYTES = 64 };               /* of its caches */
enum { AMX_ROWS = 16, AMX_ROW_BYTES = 64 }; /* of a register */

/* Whether it loads and stores vectors of such elements under a mask. */
static inline bool cpu_masks(const Cpu *cpu, int element_bytes) {
    return cpu->least_masked_bytes && element_bytes >= cpu->least_masked_bytes;
}

/* Whether it multiplies matrices of bytes much faster than by dot products. `plain` if they need no
 * unpacking, and their sums no scaling. */
static inline bool cpu_multiplies_matrices(const Cpu *cpu, int64_t rows, int64_t terms,
                                           bool plain) {
    return (cpu->amx.count || cpu->squares.count) && terms >= AMX_ROW_BYTES &&
           rows > (plain && cpu->amx.count ? 1 : AMX_ROWS);
}

typedef struct Gpu Gpu; /* target/gpu.h */

typedef struct {
    Device device;
    Cpu cpu;
    const Gpu *gpu; /* NULL on DEVICE_CPU */
} Target;

/* By the name that `--arch` takes. */
bool cpu_named(const char *arch, Cpu *cpu);
/* This machine, given LLVM's name and feature list for it. */
Cpu host_cpu(Context *context, const char *name, const char *features);
Cpu cpu_without_amx(Context *context, Cpu cpu);

#endif
