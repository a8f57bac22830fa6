/* Dot products and table lookups, which work on the parts of each lane; and AMX. */
#include "emit/llvm/translate.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    const char *unit;
    const char *intrinsics[3]; /* for vectors of 16, 32 and 64 bytes */

    bool overloaded; /* by the types of the sums and the factors */
} Printing;

/* LLVM joins pmaddwd and the sum where the CPU has vpdpwssd. */
static const Printing printings[] = {
    {.unit = "pmaddwd",
     {"llvm.x86.sse2.pmadd.wd", "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx512.pmaddw.d.512"}},
    {.unit = "pmaddubsw",
     {"llvm.x86.ssse3.pmadd.ub.sw.128", "llvm.x86.avx2.pmadd.ub.sw",
      "llvm.x86.avx512.pmaddubs.w.512"}},
    {.unit = "vpdpbusd",
     {"llvm.x86.avx512.vpdpbusd.128", "llvm.x86.avx512.vpdpbusd.256",
      "llvm.x86.avx512.vpdpbusd.512"}},
    {.unit = "vdpbf16ps", {[2] = "llvm.x86.avx512bf16.dpbf16ps.512"}},
    {"bfdot", {"llvm.aarch64.neon.bfdot"}, true},
    {"sdot", {"llvm.aarch64.neon.sdot"}, true},
    {"udot", {"llvm.aarch64.neon.udot"}, true},
    {"usdot", {"llvm.aarch64.neon.usdot"}, true},
    {"smmla", {"llvm.aarch64.neon.smmla"}, true},
    {"ummla", {"llvm.aarch64.neon.ummla"}, true},
    {"usmmla", {"llvm.aarch64.neon.usmmla"}, true},
};

/* The intrinsics' operand types differ among LLVM's versions, and some leave the adding to us. */
LLVMValueRef translate_dot(const Translator *translator, const Node *node) {
    LLVMBuilderRef builder = translator->builder;
    const Printing *printing = printings;
    while (strcmp(printing->unit, node->name) != 0)
        printing++;
    int lanes = node->kind.lanes;
    const char *name = printing->intrinsics[lanes / 8];
    LLVMTypeRef words = translate_kind(translator, node->kind);
    LLVMTypeRef overloads[] = {words, translate_kind(translator, vector_kind(TYPE_I8, 4 * lanes))};
    if (is_float(node->kind.element))
        overloads[1] = LLVMVectorType(LLVMBFloatTypeInContext(translator->context), 2 * lanes);
    int overload_count = printing->overloaded ? 2 : 0;
    LLVMTypeRef signature = LLVMIntrinsicGetType(
        translator->context, LLVMLookupIntrinsicID(name, strlen(name)), overloads, overload_count);
    LLVMTypeRef types[3];
    LLVMValueRef arguments[3];
    int count = (int)LLVMCountParamTypes(signature);
    LLVMGetParamTypes(signature, types);
    for (int i = 0; i < count; i++) /* the sum comes first */
        arguments[i] = LLVMBuildBitCast(
            builder, operand_of(translator, node, count == 3 ? (i + 2) % 3 : i), types[i], "");
    LLVMValueRef sums =
        call_intrinsic(translator, name, overloads, overload_count, arguments, count);
    if (count == 2) {
        LLVMValueRef start =
            LLVMBuildBitCast(builder, operand_of(translator, node, 2), LLVMTypeOf(sums), "");
        sums = LLVMBuildAdd(builder, sums, start, "");
    }
    return LLVMBuildBitCast(builder, sums, words, "");
}

LLVMValueRef translate_lookup(const Translator *translator, const Node *node) {
    static const char *const x86[] = {"llvm.x86.ssse3.pshuf.b.128", "llvm.x86.avx2.pshuf.b",
                                      "llvm.x86.avx512.pshuf.b.512"};
    LLVMTypeRef type = translate_kind(translator, node->kind);
    LLVMValueRef arguments[] = {operand_of(translator, node, 0), operand_of(translator, node, 1)};
    if (node->kind.element == TYPE_I32)
        return call_intrinsic(translator, "llvm.x86.avx512.permvar.si.512", NULL, 0, arguments, 2);
    bool arm = translator->cpu->isa == ISA_AARCH64;
    return call_intrinsic(translator, arm ? "llvm.aarch64.neon.tbl1" : x86[node->kind.lanes / 32],
                          &type, arm, arguments, 2);
}

/* These intrinsics name their registers, so LLVM neither allocates nor configures any. */
LLVMValueRef translate_amx(const Translator *translator, const Node *node) {
    Code code = node->code;
    char name[32];
    (void)snprintf(name, sizeof name, "llvm.x86.%s",
                   code == LOOP_AMX_SAVE        ? "sttilecfg"
                   : code == LOOP_AMX_CONFIGURE ? "ldtilecfg"
                   : code == LOOP_AMX_ZERO      ? "tilezero"
                   : code == LOOP_AMX_STORE     ? "tilestored64"
                   : code == LOOP_AMX_PRODUCT   ? translator->cpu->amx.items[node->bits].name
                   : node->bits                 ? "tileloaddt164"
                                                : "tileloadd64");
    LLVMValueRef arguments[3];
    int count = 0;
    if (code != LOOP_AMX_SAVE && code != LOOP_AMX_CONFIGURE)
        arguments[count++] =
            LLVMConstInt(LLVMInt8TypeInContext(translator->context), (uint64_t)node->count, false);
    for (int i = 0; i < node->operand_count; i++)
        arguments[count++] = operand_of(translator, node, i);
    return call_intrinsic(translator, name, NULL, 0, arguments, count);
}
