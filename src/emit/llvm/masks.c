/* Rewrites the masked accesses that LLVM's x86 code generator is known to get wrong. It runs after
 * optimisation, which both makes such accesses and would undo the rewriting. */
#include "emit/llvm/translate.h"

#include "base/integer.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    LLVMValueRef pointer, mask;
    LLVMValueRef value; /* what is stored, or what a load gives in idle lanes */
    bool stores;
} Access;

/* The lane of a constant mask that is set, if it is the only one; else -1. */
static int single_lane(LLVMValueRef mask) {
    if (!LLVMIsAConstantVector(mask))
        return -1;
    int found = -1;
    for (int lane = 0; lane < LLVMGetNumOperands(mask); lane++) {
        LLVMValueRef bit = LLVMGetOperand(mask, (unsigned)lane);
        if (LLVMIsNull(bit) || LLVMIsUndef(bit))
            continue;
        if (found >= 0)
            return -1;
        found = lane;
    }
    return found;
}

/* LLVM 22 does this itself, but forgets there that the value was narrowed, and overwrites the bytes
 * after it. */
static LLVMValueRef store_lane(const Translator *translator, Access access, int lane) {
    LLVMBuilderRef builder = translator->builder;
    LLVMValueRef index = i32_constant(translator, lane);
    LLVMValueRef value = LLVMBuildExtractElement(builder, access.value, index, "");
    LLVMValueRef pointer = LLVMBuildGEP2(builder, LLVMTypeOf(value), access.pointer, &index, 1, "");
    LLVMValueRef store = LLVMBuildStore(builder, value, pointer);
    LLVMSetAlignment(store, 1);
    return store;
}

LLVMValueRef lanes_from(const Translator *translator, LLVMValueRef vector, int first, int count) {
    int lanes = (int)LLVMGetVectorSize(LLVMTypeOf(vector));
    if (first == 0 && count == lanes)
        return vector;
    LLVMValueRef picks[MAX_LANES];
    for (int i = 0; i < count; i++)
        picks[i] = i32_constant(translator, first + i < 0 ? lanes : smaller(first + i, lanes));
    return LLVMBuildShuffleVector(translator->builder, vector, LLVMConstNull(LLVMTypeOf(vector)),
                                  LLVMConstVector(picks, (unsigned)count), "");
}

/* AVX2 reads only the sign of each lane of a mask. Where LLVM 22 finds part of a mask constant it
 * keeps only that bit right, and then takes any lane that is not 0 as set. It leaves the
 * instruction's own intrinsics alone. */
static LLVMValueRef access_by_signs(const Translator *translator, Access access, int bytes) {
    LLVMBuilderRef builder = translator->builder;
    LLVMTypeRef type = LLVMTypeOf(access.value);
    int lanes = (int)LLVMGetVectorSize(type), each = (lanes * bytes > 16 ? 32 : 16) / bytes;
    LLVMTypeRef integer = LLVMIntTypeInContext(translator->context, 8 * (unsigned)bytes);
    LLVMTypeRef integers = LLVMVectorType(integer, (unsigned)lanes);
    LLVMValueRef signs = LLVMBuildSExt(builder, access.mask, integers, "");
    LLVMValueRef result =
        access.stores ? LLVMBuildBitCast(builder, access.value, integers, "") : NULL;
    char name[40];
    (void)snprintf(name, sizeof name, "llvm.x86.avx2.mask%s.%c%s", access.stores ? "store" : "load",
                   bytes == 4 ? 'd' : 'q', each * bytes == 32 ? ".256" : "");
    for (int first = 0; first < lanes; first += each) {
        LLVMValueRef index = i32_constant(translator, first);
        LLVMValueRef arguments[] = {LLVMBuildGEP2(builder, integer, access.pointer, &index, 1, ""),
                                    lanes_from(translator, signs, first, each),
                                    access.stores ? lanes_from(translator, result, first, each)
                                                  : NULL};
        LLVMValueRef part = call_intrinsic(translator, name, NULL, 0, arguments, 2 + access.stores);
        if (access.stores)
            continue;
        part = lanes_from(translator, part, -first, lanes);
        result = result ? LLVMBuildOr(builder, result, part, "") : part;
    }
    result = access.stores ? result : LLVMBuildBitCast(builder, result, type, "");
    if (access.stores || LLVMIsNull(access.value))
        return result;
    return LLVMBuildSelect(builder, access.mask, result, access.value, "");
}

/* With AVX-512, LLVM 22 folds a masked load into an instruction that has the same mask, and may
 * then take it out again without the mask. It folds nothing through a fence, which costs no
 * instruction. */
static LLVMValueRef fenced_load(const Translator *translator, LLVMValueRef call, int bytes) {
    LLVMBuilderRef builder = translator->builder;
    int lanes = (int)LLVMGetVectorSize(LLVMTypeOf(call)), words = (int)divide_up(lanes * bytes, 4);
    LLVMValueRef load = LLVMInstructionClone(call);
    LLVMInsertIntoBuilder(builder, load);
    LLVMValueRef padded = lanes_from(translator, load, 0, 4 * words / bytes);
    LLVMTypeRef floats =
        LLVMVectorType(LLVMFloatTypeInContext(translator->context), (unsigned)words);
    LLVMValueRef bits = LLVMBuildBitCast(builder, padded, floats, "");
    bits = call_intrinsic(translator, "llvm.arithmetic.fence", &floats, 1, &bits, 1);
    return lanes_from(translator, LLVMBuildBitCast(builder, bits, LLVMTypeOf(padded), ""), 0,
                      lanes);
}

/* For the operands' order see call_masked. */
static void repair(const Translator *translator, LLVMValueRef call, bool stores) {
    unsigned last = LLVMGetNumArgOperands(call) - 1;
    Access access = {.pointer = LLVMGetOperand(call, stores),
                     .mask = LLVMGetOperand(call, stores ? last : last - 1),
                     .value = LLVMGetOperand(call, stores ? 0 : last),
                     .stores = stores};
    int bytes = (int)LLVMStoreSizeOfType(LLVMGetModuleDataLayout(translator->module),
                                         LLVMGetElementType(LLVMTypeOf(access.value)));
    int lane = stores ? single_lane(access.mask) : -1;
    bool by_signs = translator->cpu->least_masked_bytes == 4 && bytes >= 4;
    LLVMPositionBuilderBefore(translator->builder, call);
    LLVMValueRef repaired = NULL;
    if (lane >= 0)
        repaired = store_lane(translator, access, lane);
    else if (by_signs && !LLVMIsConstant(access.mask))
        repaired = access_by_signs(translator, access, bytes);
    else if (!stores && translator->cpu->least_masked_bytes == 1)
        repaired = fenced_load(translator, call, bytes);
    if (!repaired)
        return;
    if (!stores)
        LLVMReplaceAllUsesWith(call, repaired);
    LLVMInstructionEraseFromParent(call);
}

static bool is_intrinsic(LLVMValueRef function, const char *name) {
    return LLVMGetIntrinsicID(function) == LLVMLookupIntrinsicID(name, strlen(name));
}

void repair_masked_accesses(const Translator *translator) {
    for (LLVMValueRef function = LLVMGetFirstFunction(translator->module); function;
         function = LLVMGetNextFunction(function)) {
        bool stores = is_intrinsic(function, "llvm.masked.store");
        if (!stores && !is_intrinsic(function, "llvm.masked.load"))
            continue;
        for (LLVMUseRef use = LLVMGetFirstUse(function), next; use; use = next) {
            next = LLVMGetNextUse(use);
            repair(translator, LLVMGetUser(use), stores);
        }
    }
}
