/* Loads, stores and atomics. A caller's tensor may lie at any address, so none assumes more
 * alignment than its node states. */
#include "emit/llvm/translate.h"

#include <string.h>

static unsigned alignment_of(const Node *node) {
    return node->count ? (unsigned)node->count : 1;
}

static LLVMValueRef vector_mask(const Translator *translator, LLVMValueRef mask, int lanes) {
    if (!mask)
        return LLVMConstAllOnes(translate_kind(translator, vector_kind(TYPE_BOOL, lanes)));
    bool vector = LLVMGetTypeKind(LLVMTypeOf(mask)) == LLVMVectorTypeKind;
    return vector ? mask : splat_lanes(translator, mask, lanes);
}

/* The masked intrinsics take (value,) pointer, alignment, mask (, fallback); from LLVM 22 on they
 * have no alignment operand. */
static LLVMValueRef call_masked(const Translator *translator, const char *name, Kind kind,
                                LLVMValueRef value, LLVMValueRef pointer, LLVMValueRef mask) {
    LLVMTypeRef overloads[] = {translate_kind(translator, kind), LLVMTypeOf(pointer)};
    LLVMTypeRef signature = LLVMIntrinsicGetType(
        translator->context, LLVMLookupIntrinsicID(name, strlen(name)), overloads, 2);
    LLVMValueRef arguments[4];
    int count = 0;
    if (value)
        arguments[count++] = value;
    arguments[count++] = pointer;
    if (LLVMCountParamTypes(signature) == 4)
        arguments[count++] = i32_constant(translator, 1);
    arguments[count++] = vector_mask(translator, mask, kind.lanes);
    if (!value)
        arguments[count++] = LLVMConstNull(overloads[0]);
    return call_intrinsic(translator, name, overloads, 2, arguments, count);
}

static LLVMValueRef plain_access(const Translator *translator, const Node *node, Kind kind,
                                 LLVMValueRef value) {
    LLVMValueRef pointer = operand_of(translator, node, 0);
    LLVMValueRef access =
        value ? LLVMBuildStore(translator->builder, value, pointer)
              : LLVMBuildLoad2(translator->builder, translate_kind(translator, kind), pointer, "");
    LLVMSetAlignment(access, alignment_of(node));
    return access;
}

/* What was loaded on whichever of two ways led here. */
static LLVMValueRef merge_loads(const Translator *translator, LLVMValueRef *results,
                                LLVMBasicBlockRef *ways) {
    LLVMValueRef merged = LLVMBuildPhi(translator->builder, LLVMTypeOf(results[0]), "");
    LLVMAddIncoming(merged, results, ways, 2);
    return merged;
}

static LLVMValueRef guarded_access(const Translator *translator, const Node *node, Kind kind,
                                   LLVMValueRef value, LLVMValueRef condition) {
    LLVMBuilderRef builder = translator->builder;
    LLVMBasicBlockRef ways[] = {LLVMGetInsertBlock(builder), add_block(translator, "inside")};
    LLVMBasicBlockRef after = add_block(translator, "");
    /* An index is usually inside, so that way should take no jump. */
    LLVMTypeRef flag = LLVMTypeOf(condition);
    LLVMValueRef expected[] = {condition, LLVMConstAllOnes(flag)};
    LLVMBuildCondBr(builder, call_intrinsic(translator, "llvm.expect", &flag, 1, expected, 2),
                    ways[1], after);
    LLVMPositionBuilderAtEnd(builder, ways[1]);
    LLVMValueRef results[] = {LLVMConstNull(translate_kind(translator, kind)),
                              plain_access(translator, node, kind, value)};
    LLVMBuildBr(builder, after);
    LLVMPositionBuilderAtEnd(builder, after);
    return value ? NULL : merge_loads(translator, results, ways);
}

static LLVMValueRef masked_access(const Translator *translator, const Node *node, Kind kind,
                                  LLVMValueRef value, LLVMValueRef mask) {
    return call_masked(translator, value ? "llvm.masked.store" : "llvm.masked.load", kind, value,
                       operand_of(translator, node, 0), mask);
}

/* Without an instruction for it, LLVM branches for each lane. Most masks have no idle one. */
static LLVMValueRef whole_or_masked_access(const Translator *translator, const Node *node,
                                           Kind kind, LLVMValueRef value, LLVMValueRef mask) {
    LLVMBuilderRef builder = translator->builder;
    LLVMTypeRef type = LLVMTypeOf(mask);
    LLVMBasicBlockRef ways[] = {add_block(translator, "whole"), add_block(translator, "ragged")};
    LLVMBasicBlockRef after = add_block(translator, "");
    LLVMBuildCondBr(builder,
                    call_intrinsic(translator, "llvm.vector.reduce.and", &type, 1, &mask, 1),
                    ways[0], ways[1]);
    LLVMValueRef results[2];
    for (int way = 0; way < 2; way++) {
        LLVMPositionBuilderAtEnd(builder, ways[way]);
        results[way] = way ? masked_access(translator, node, kind, value, mask)
                           : plain_access(translator, node, kind, value);
        LLVMBuildBr(builder, after);
    }
    LLVMPositionBuilderAtEnd(builder, after);
    return value ? NULL : merge_loads(translator, results, ways);
}

typedef struct {
    int first, count;
} LaneRun;

/* The lanes that a constant mask has set, if they follow one another; otherwise none. */
static LaneRun run_of_lanes(LLVMValueRef mask) {
    LaneRun run = {0, 0};
    for (int lane = 0; LLVMIsAConstantVector(mask) && lane < LLVMGetNumOperands(mask); lane++) {
        LLVMValueRef bit = LLVMGetOperand(mask, (unsigned)lane);
        run.first = run.count ? run.first : lane;
        if (!LLVMIsNull(bit) && (!LLVMIsAConstantInt(bit) || run.first + run.count++ != lane))
            return (LaneRun){0, 0};
    }
    return run;
}

/* LLVM cuts a vector of any length into plain accesses, which beat all masks but AVX-512's. */
static LLVMValueRef shorter_access(const Translator *translator, const Node *node, Kind kind,
                                   LLVMValueRef value, LaneRun run) {
    LLVMBuilderRef builder = translator->builder;
    LLVMTypeRef element = translate_kind(translator, scalar_kind(kind.element));
    LLVMValueRef first = i32_constant(translator, run.first);
    LLVMValueRef pointer =
        LLVMBuildGEP2(builder, element, operand_of(translator, node, 0), &first, 1, "");
    LLVMValueRef access =
        value
            ? LLVMBuildStore(builder, lanes_from(translator, value, run.first, run.count), pointer)
            : LLVMBuildLoad2(builder, LLVMVectorType(element, (unsigned)run.count), pointer, "");
    LLVMSetAlignment(access, 1);
    return value ? NULL : lanes_from(translator, access, -run.first, kind.lanes);
}

static LLVMValueRef consecutive_access(const Translator *translator, const Node *node) {
    bool stores = node->code == LOOP_STORE;
    Kind kind = stores ? node->operands[1]->kind : node->kind;
    LLVMValueRef value = stores ? operand_of(translator, node, 1) : NULL;
    LLVMValueRef mask = operand_of(translator, node, 1 + stores);
    if (!mask)
        return plain_access(translator, node, kind, value);
    if (node->operands[1 + stores]->kind.lanes == 1)
        return guarded_access(translator, node, kind, value, mask);
    if (translator->cpu->least_masked_bytes != 1 && run_of_lanes(mask).count)
        return shorter_access(translator, node, kind, value, run_of_lanes(mask));
    bool native = cpu_masks(translator->cpu, element_bytes(kind.element));
    return (native ? masked_access : whole_or_masked_access)(translator, node, kind, value, mask);
}

/* One lane of integers that are made of scalars and lane numbers alone, as a stride's; or NULL. */
static LLVMValueRef lane_by_itself(const Translator *translator, const Node *node, int lane,
                                   int depth) {
    LLVMTypeRef type = translate_kind(translator, scalar_kind(node->kind.element));
    if (node->code == LOOP_SPLAT)
        return operand_of(translator, node, 0);
    if (node->code == LOOP_LANE_INDEX || node->code == LOOP_CONSTANT)
        return LLVMConstInt(type, node->code == LOOP_CONSTANT ? node->bits : (Bits)lane, false);
    if (!depth || (node->code != LOOP_ADD && node->code != LOOP_MULTIPLY))
        return NULL;
    LLVMValueRef a = lane_by_itself(translator, node->operands[0], lane, depth - 1);
    LLVMValueRef b = a ? lane_by_itself(translator, node->operands[1], lane, depth - 1) : NULL;
    return b ? LLVMBuildBinOp(translator->builder, node->code == LOOP_ADD ? LLVMAdd : LLVMMul, a, b,
                              "")
             : NULL;
}

static LLVMValueRef address_of_lane(const Translator *translator, const Node *node,
                                    LLVMValueRef base, LLVMValueRef offsets, int lane) {
    LLVMValueRef offset = offsets == operand_of(translator, node, 1)
                              ? lane_by_itself(translator, node->operands[1], lane, 5)
                              : NULL;
    if (!offset)
        offset = LLVMBuildExtractElement(translator->builder, offsets,
                                         i32_constant(translator, lane), "");
    LLVMTypeRef element = translate_kind(translator, scalar_kind(node->operands[0]->kind.element));
    return LLVMBuildGEP2(translator->builder, element, base, &offset, 1, "");
}

/* For narrow elements, or before AVX-512, this beats both the instruction and LLVM's branch for
 * each lane. Idle lanes read the first element, which exists if any lane is live. */
static LLVMValueRef gather_by_lane(const Translator *translator, const Node *node) {
    LLVMBuilderRef builder = translator->builder;
    LLVMTypeRef element = translate_kind(translator, scalar_kind(node->kind.element));
    LLVMValueRef base = operand_of(translator, node, 0), offsets = operand_of(translator, node, 1);
    LLVMValueRef mask = operand_of(translator, node, 2);
    if (mask) {
        LLVMTypeRef bits =
            LLVMIntTypeInContext(translator->context, (unsigned)node->operands[2]->kind.lanes);
        LLVMValueRef any =
            LLVMBuildIsNotNull(builder, LLVMBuildBitCast(builder, mask, bits, ""), "");
        base = LLVMBuildSelect(
            builder, any, base,
            allocate_on_stack(translator, LLVMInt64TypeInContext(translator->context)), "");
        offsets = LLVMBuildSelect(builder, mask, offsets, LLVMConstNull(LLVMTypeOf(offsets)), "");
    }
    LLVMValueRef zeros = LLVMConstNull(translate_kind(translator, node->kind)), vector = zeros;
    for (int lane = 0; lane < node->kind.lanes; lane++) {
        LLVMValueRef place = i32_constant(translator, lane);
        LLVMValueRef load = LLVMBuildLoad2(
            builder, element, address_of_lane(translator, node, base, offsets, lane), "");
        LLVMSetAlignment(load, 1);
        vector = LLVMBuildInsertElement(builder, vector, load, place, "");
    }
    return mask ? LLVMBuildSelect(builder, mask, vector, zeros, "") : vector;
}

/* Idle lanes go to a word that means nothing, where LLVM would branch for each. */
static LLVMValueRef scatter_by_lane(const Translator *translator, const Node *node) {
    LLVMBuilderRef builder = translator->builder;
    LLVMValueRef mask = operand_of(translator, node, 3);
    LLVMValueRef nowhere =
        mask ? allocate_on_stack(translator, LLVMInt64TypeInContext(translator->context)) : NULL;
    int lanes = node->operands[2]->kind.lanes;
    for (int lane = 0; lane < lanes; lane++) {
        LLVMValueRef place = i32_constant(translator, lane);
        LLVMValueRef address = address_of_lane(translator, node, operand_of(translator, node, 0),
                                               operand_of(translator, node, 1), lane);
        if (mask) {
            LLVMValueRef live =
                LLVMBuildExtractElement(builder, vector_mask(translator, mask, lanes), place, "");
            address = LLVMBuildSelect(builder, live, address, nowhere, "");
        }
        LLVMValueRef value =
            LLVMBuildExtractElement(builder, operand_of(translator, node, 2), place, "");
        LLVMSetAlignment(LLVMBuildStore(builder, value, address), 1);
    }
    return NULL;
}

static LLVMValueRef scattered_access(const Translator *translator, const Node *node) {
    bool stores = node->code == LOOP_SCATTER;
    Kind kind = stores ? node->operands[2]->kind : node->kind;
    if (element_bytes(kind.element) < 4 || !translator->cpu->scatters)
        return stores ? scatter_by_lane(translator, node) : gather_by_lane(translator, node);
    LLVMValueRef offsets = operand_of(translator, node, 1);
    LLVMValueRef pointers =
        LLVMBuildGEP2(translator->builder, translate_kind(translator, scalar_kind(kind.element)),
                      operand_of(translator, node, 0), &offsets, 1, "");
    return call_masked(translator, stores ? "llvm.masked.scatter" : "llvm.masked.gather", kind,
                       stores ? operand_of(translator, node, 2) : NULL, pointers,
                       operand_of(translator, node, 2 + stores));
}

/* Swaps until nobody has come between. LLVM's own float minimum drops NaN, and it has no atomics
 * on vectors. */
static LLVMValueRef atomic_by_swapping(const Translator *translator, const Node *node) {
    LLVMBuilderRef builder = translator->builder;
    LLVMTypeRef floats = translate_kind(translator, node->kind);
    LLVMTypeRef integers = LLVMIntTypeInContext(
        translator->context, 8 * node->kind.lanes * element_bytes(node->kind.element));
    LLVMValueRef pointer = operand_of(translator, node, 0);
    LLVMValueRef seen[2] = {LLVMBuildLoad2(builder, integers, pointer, "")};
    if (node->kind.lanes == 1)
        LLVMSetOrdering(seen[0], LLVMAtomicOrderingMonotonic);
    else /* a torn guess only costs a round, and a wide atomic load costs a swap */
        LLVMSetVolatile(seen[0], true);
    LLVMBasicBlockRef ways[] = {LLVMGetInsertBlock(builder), add_block(translator, "swap")};
    LLVMBasicBlockRef after = add_block(translator, "");
    LLVMBuildBr(builder, ways[1]);
    LLVMPositionBuilderAtEnd(builder, ways[1]);
    LLVMValueRef expected = LLVMBuildPhi(builder, integers, "");
    LLVMValueRef old = translator->values[node->id] =
        LLVMBuildBitCast(builder, expected, floats, "");
    static const Code codes[] = {LOOP_ADD, LOOP_MINIMUM, LOOP_MAXIMUM};
    Node combined = {.code = codes[node->code - LOOP_ATOMIC_ADD],
                     .kind = node->kind,
                     .operand_count = 2,
                     .operands = (Node *[]){(Node *)node, node->operands[1]}};
    LLVMValueRef wanted =
        LLVMBuildBitCast(builder, translate_arithmetic(translator, &combined), integers, "");
    LLVMValueRef swap =
        LLVMBuildAtomicCmpXchg(builder, pointer, expected, wanted, LLVMAtomicOrderingMonotonic,
                               LLVMAtomicOrderingMonotonic, false);
    seen[1] = LLVMBuildExtractValue(builder, swap, 0, "");
    LLVMAddIncoming(expected, seen, ways, 2);
    LLVMBuildCondBr(builder, LLVMBuildExtractValue(builder, swap, 1, ""), after, ways[1]);
    LLVMPositionBuilderAtEnd(builder, after);
    return old;
}

static LLVMValueRef atomic(const Translator *translator, const Node *node) {
    /* In the order of codes.def, for unsigned and for signed integers. */
    static const LLVMAtomicRMWBinOp operations[][2] = {
        {LLVMAtomicRMWBinOpAdd, LLVMAtomicRMWBinOpAdd},
        {LLVMAtomicRMWBinOpUMin, LLVMAtomicRMWBinOpMin},
        {LLVMAtomicRMWBinOpUMax, LLVMAtomicRMWBinOpMax},
        {LLVMAtomicRMWBinOpAnd, LLVMAtomicRMWBinOpAnd},
        {LLVMAtomicRMWBinOpOr, LLVMAtomicRMWBinOpOr},
        {LLVMAtomicRMWBinOpXor, LLVMAtomicRMWBinOpXor},
        {LLVMAtomicRMWBinOpXchg, LLVMAtomicRMWBinOpXchg},
    };
    ElementType type = node->kind.element;
    if (is_float(type) && (node->code != LOOP_ATOMIC_ADD || node->kind.lanes > 1))
        return atomic_by_swapping(translator, node);
    LLVMAtomicRMWBinOp operation = is_float(type)
                                       ? LLVMAtomicRMWBinOpFAdd
                                       : operations[node->code - LOOP_ATOMIC_ADD][is_signed(type)];
    return LLVMBuildAtomicRMW(translator->builder, operation, operand_of(translator, node, 0),
                              operand_of(translator, node, 1), LLVMAtomicOrderingMonotonic, false);
}

static LLVMValueRef compare_exchange(const Translator *translator, const Node *node) {
    LLVMValueRef swap =
        LLVMBuildAtomicCmpXchg(translator->builder, operand_of(translator, node, 0),
                               operand_of(translator, node, 2), operand_of(translator, node, 1),
                               LLVMAtomicOrderingMonotonic, LLVMAtomicOrderingMonotonic, false);
    return LLVMBuildExtractValue(translator->builder, swap, 0, "");
}

static LLVMValueRef poll(const Translator *translator, const Node *node) {
    LLVMValueRef load = plain_access(translator, node, node->kind, NULL);
    LLVMSetAlignment(load, sizeof(int32_t));
    LLVMSetVolatile(load, true);
    return load;
}

LLVMValueRef translate_access(const Translator *translator, const Node *node) {
    if (node->code == LOOP_POLL)
        return poll(translator, node);
    if (node->code == LOOP_LOAD || node->code == LOOP_STORE)
        return consecutive_access(translator, node);
    if (node->code == LOOP_GATHER || node->code == LOOP_SCATTER)
        return scattered_access(translator, node);
    return (node->code == LOOP_COMPARE_EXCHANGE ? compare_exchange : atomic)(translator, node);
}
