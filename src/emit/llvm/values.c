/* Types, constants and arithmetic. */
#include "emit/llvm/translate.h"

#include <math.h>
#include <string.h>

static LLVMTypeRef element_type(const Translator *translator, ElementType type) {
    if (type == TYPE_F32)
        return LLVMFloatTypeInContext(translator->context);
    if (type == TYPE_F64)
        return LLVMDoubleTypeInContext(translator->context);
    return LLVMIntTypeInContext(translator->context,
                                type == TYPE_BOOL ? 1 : 8 * element_bytes(type));
}

static LLVMTypeRef with_lanes(LLVMTypeRef element, int lanes) {
    return lanes > 1 ? LLVMVectorType(element, lanes) : element;
}

LLVMTypeRef translate_kind(const Translator *translator, Kind kind) {
    if (!kind.lanes)
        return LLVMVoidTypeInContext(translator->context);
    if (kind.space)
        return LLVMPointerTypeInContext(translator->context, 0);
    return with_lanes(element_type(translator, kind.element), kind.lanes);
}

static LLVMTypeRef integers_like(const Translator *translator, Kind kind) {
    return translate_kind(translator,
                          vector_kind(integer_type(element_bytes(kind.element), true), kind.lanes));
}

static LLVMValueRef constant_of(const Translator *translator, Kind kind, Bits bits) {
    if (kind.space)
        return LLVMConstNull(translate_kind(translator, kind));
    unsigned width = kind.element == TYPE_BOOL ? 1 : 8 * element_bytes(kind.element);
    LLVMValueRef lanes[MAX_LANES];
    lanes[0] = LLVMConstInt(LLVMIntTypeInContext(translator->context, width),
                            bits & (UINT64_MAX >> (64 - width)), false);
    lanes[0] = LLVMConstBitCast(lanes[0], element_type(translator, kind.element));
    for (int lane = 1; lane < kind.lanes; lane++)
        lanes[lane] = lanes[0];
    return kind.lanes > 1 ? LLVMConstVector(lanes, kind.lanes) : lanes[0];
}

static LLVMValueRef translated(const Translator *translator, const Node *node) {
    if (node->code == LOOP_PARAMETER)
        return LLVMGetParam(translator->function, (unsigned)node->count);
    return node->code == LOOP_CONSTANT ? constant_of(translator, node->kind, node->bits)
                                       : translator->values[node->id];
}

LLVMValueRef operand_of(const Translator *translator, const Node *node, int index) {
    return index < node->operand_count ? translated(translator, node->operands[index]) : NULL;
}

LLVMValueRef i32_constant(const Translator *translator, int64_t value) {
    return constant_of(translator, scalar_kind(TYPE_I32), (Bits)value);
}

LLVMValueRef splat_lanes(const Translator *translator, LLVMValueRef scalar, int lanes) {
    LLVMValueRef nothing = LLVMGetPoison(LLVMVectorType(LLVMTypeOf(scalar), lanes));
    LLVMValueRef first = LLVMBuildInsertElement(translator->builder, nothing, scalar,
                                                i32_constant(translator, 0), "");
    return LLVMBuildShuffleVector(translator->builder, first, nothing,
                                  constant_of(translator, vector_kind(TYPE_I32, lanes), 0), "");
}

LLVMValueRef call_intrinsic(const Translator *translator, const char *name, LLVMTypeRef *overloads,
                            int overload_count, LLVMValueRef *arguments, int count) {
    LLVMValueRef function = LLVMGetIntrinsicDeclaration(
        translator->module, LLVMLookupIntrinsicID(name, strlen(name)), overloads, overload_count);
    return LLVMBuildCall2(translator->builder, LLVMGlobalGetValueType(function), function,
                          arguments, count, "");
}

/* An intrinsic that takes the node's operands, all of its result's type. */
static LLVMValueRef call_alike(const Translator *translator, const Node *node, const char *name) {
    LLVMTypeRef type = translate_kind(translator, node->kind);
    LLVMValueRef arguments[3];
    for (int i = 0; i < node->operand_count; i++)
        arguments[i] = operand_of(translator, node, i);
    return call_intrinsic(translator, name, &type, 1, arguments, node->operand_count);
}

/* Beside a constant, as in a ReLU, one comparison is enough: a NaN fails it, and so is passed on. A
 * tie matters only to a zero, which must win it if it is the maximum's 0.0 or the minimum's -0.0.
 */
static LLVMValueRef extreme_with_constant(const Translator *translator, const Node *node,
                                          int side) {
    LLVMValueRef bound = operand_of(translator, node, side),
                 other = operand_of(translator, node, !side);
    double number = bits_to_double(node->operands[side]->bits, node->kind.element);
    bool least = node->code == LOOP_MINIMUM, wins_tie = number == 0 && !signbit(number) != least;
    LLVMRealPredicate wins = least      ? wins_tie ? LLVMRealOLE : LLVMRealOLT
                             : wins_tie ? LLVMRealOGE
                                        : LLVMRealOGT;
    return LLVMBuildSelect(translator->builder,
                           LLVMBuildFCmp(translator->builder, wins, bound, other, ""), bound, other,
                           "");
}

/* x86's instruction gives its second operand for a NaN or a tie, so it is run both ways round.
 * Their `or` is NaN if either is, and has the minimum's sign. Their `and` has the maximum's. */
static LLVMValueRef x86_extreme(const Translator *translator, const Node *node) {
    for (int side = 0; side < 2; side++)
        if (node->operands[side]->code == LOOP_CONSTANT &&
            !isnan(bits_to_double(node->operands[side]->bits, node->kind.element)))
            return extreme_with_constant(translator, node, side);
    LLVMBuilderRef builder = translator->builder;
    LLVMRealPredicate wins = node->code == LOOP_MINIMUM ? LLVMRealOLT : LLVMRealOGT;
    LLVMTypeRef integers = integers_like(translator, node->kind);
    LLVMValueRef ways[2];
    for (int i = 0; i < 2; i++) {
        LLVMValueRef a = operand_of(translator, node, i), b = operand_of(translator, node, !i);
        LLVMValueRef picked =
            LLVMBuildSelect(builder, LLVMBuildFCmp(builder, wins, a, b, ""), a, b, "");
        ways[i] = LLVMBuildBitCast(builder, picked, integers, "");
    }
    if (node->code == LOOP_MAXIMUM) {
        LLVMValueRef unordered =
            LLVMBuildFCmp(builder, LLVMRealUNO, operand_of(translator, node, 0),
                          operand_of(translator, node, 1), "");
        ways[0] = LLVMBuildAnd(builder, ways[0], ways[1], "");
        ways[1] = LLVMBuildSExt(builder, unordered, integers, "");
    }
    LLVMValueRef bits = LLVMBuildOr(builder, ways[0], ways[1], "");
    return LLVMBuildBitCast(builder, bits, translate_kind(translator, node->kind), "");
}

static LLVMValueRef extreme(const Translator *translator, const Node *node) {
    static const char *const names[][2] = {
        {"llvm.umax", "llvm.umin"}, {"llvm.smax", "llvm.smin"}, {"llvm.maximum", "llvm.minimum"}};
    ElementType type = node->kind.element;
    if (is_float(type) && translator->cpu->isa == ISA_X86_64)
        return x86_extreme(translator, node);
    return call_alike(translator, node,
                      names[is_float(type) ? 2 : is_signed(type)][node->code == LOOP_MINIMUM]);
}

static LLVMValueRef compare(const Translator *translator, const Node *node) {
    static const LLVMRealPredicate reals[] = {LLVMRealOEQ, LLVMRealUNE, LLVMRealOLT, LLVMRealOLE};
    static const LLVMIntPredicate integers[][4] = {{LLVMIntEQ, LLVMIntNE, LLVMIntULT, LLVMIntULE},
                                                   {LLVMIntEQ, LLVMIntNE, LLVMIntSLT, LLVMIntSLE}};
    Kind kind = node->operands[0]->kind;
    int which = (int)node->code - LOOP_EQUAL;
    LLVMValueRef a = operand_of(translator, node, 0), b = operand_of(translator, node, 1);
    if (is_float(kind.element) && !kind.space)
        return LLVMBuildFCmp(translator->builder, reals[which], a, b, "");
    return LLVMBuildICmp(translator->builder, integers[is_signed(kind.element)][which], a, b, "");
}

static LLVMValueRef convert(const Translator *translator, const Node *node) {
    LLVMBuilderRef builder = translator->builder;
    ElementType from = node->operands[0]->kind.element, to = node->kind.element;
    LLVMValueRef value = operand_of(translator, node, 0);
    LLVMTypeRef type = translate_kind(translator, node->kind);
    LLVMTypeRef halves = with_lanes(LLVMHalfTypeInContext(translator->context), node->kind.lanes);
    if (from == TYPE_F16)
        return LLVMBuildFPExt(builder, LLVMBuildBitCast(builder, value, halves, ""), type, "");
    if (to == TYPE_F16)
        return LLVMBuildBitCast(builder, LLVMBuildFPTrunc(builder, value, halves, ""), type, "");
    if (is_float(from) && is_float(to))
        return LLVMBuildFPCast(builder, value, type, "");
    if (is_float(from)) {
        value = LLVMBuildCast(builder, is_signed(to) ? LLVMFPToSI : LLVMFPToUI, value, type, "");
        return LLVMBuildFreeze(builder, value, "");
    }
    if (is_float(to))
        return LLVMBuildCast(builder, is_signed(from) ? LLVMSIToFP : LLVMUIToFP, value, type, "");
    return LLVMBuildIntCast2(builder, value, type, is_signed(from), "");
}

static LLVMValueRef bitcast(const Translator *translator, const Node *node) {
    bool from = node->operands[0]->kind.space, to = node->kind.space;
    LLVMOpcode cast = from == to ? LLVMBitCast : from ? LLVMPtrToInt : LLVMIntToPtr;
    return LLVMBuildCast(translator->builder, cast, operand_of(translator, node, 0),
                         translate_kind(translator, node->kind), "");
}

static LLVMValueRef lane_numbers(const Translator *translator, Kind kind, const Bits *numbers) {
    LLVMValueRef lanes[MAX_LANES];
    for (int lane = 0; lane < kind.lanes; lane++)
        lanes[lane] = constant_of(translator, scalar_kind(kind.element),
                                  numbers ? numbers[lane] : (Bits)lane);
    return LLVMConstVector(lanes, kind.lanes);
}

static LLVMValueRef vector_of(const Translator *translator, const Node *node) {
    LLVMValueRef vector = LLVMGetPoison(translate_kind(translator, node->kind));
    for (int lane = 0; lane < node->kind.lanes; lane++)
        vector =
            LLVMBuildInsertElement(translator->builder, vector, operand_of(translator, node, lane),
                                   i32_constant(translator, lane), "");
    return vector;
}

static LLVMValueRef any_lane(const Translator *translator, const Node *node) {
    LLVMValueRef mask = operand_of(translator, node, 0);
    LLVMTypeRef type = LLVMTypeOf(mask);
    return call_intrinsic(translator, "llvm.vector.reduce.or", &type, 1, &mask, 1);
}

static LLVMValueRef scale(const Translator *translator, const Node *node) {
    bool single = node->kind.element == TYPE_F32;
    enum { PRESENT_ROUNDING = 4 };
    LLVMValueRef arguments[] = {
        operand_of(translator, node, 0), operand_of(translator, node, 1),
        operand_of(translator, node, 0),
        LLVMConstAllOnes(LLVMIntTypeInContext(translator->context, node->kind.lanes)),
        i32_constant(translator, PRESENT_ROUNDING)};
    return call_intrinsic(translator,
                          single ? "llvm.x86.avx512.mask.scalef.ps.512"
                                 : "llvm.x86.avx512.mask.scalef.pd.512",
                          NULL, 0, arguments, COUNT_OF(arguments));
}

static LLVMValueRef absolute(const Translator *translator, const Node *node) {
    if (is_float(node->kind.element))
        return call_alike(translator, node, "llvm.fabs");
    LLVMTypeRef type = translate_kind(translator, node->kind);
    LLVMValueRef arguments[] = {operand_of(translator, node, 0),
                                constant_of(translator, scalar_kind(TYPE_BOOL), false)};
    return call_intrinsic(translator, "llvm.abs", &type, 1, arguments, 2);
}

LLVMValueRef translate_arithmetic(const Translator *translator, const Node *node) {
    /* For unsigned integers, signed ones and floats. */
    static const LLVMOpcode instructions[LOOP_ANY + 1][3] = {
        [LOOP_ADD] = {LLVMAdd, LLVMAdd, LLVMFAdd},
        [LOOP_SUBTRACT] = {LLVMSub, LLVMSub, LLVMFSub},
        [LOOP_MULTIPLY] = {LLVMMul, LLVMMul, LLVMFMul},
        [LOOP_DIVIDE] = {LLVMUDiv, LLVMSDiv, LLVMFDiv},
        [LOOP_REMAINDER] = {LLVMURem, LLVMSRem},
        [LOOP_AND] = {LLVMAnd, LLVMAnd},
        [LOOP_OR] = {LLVMOr, LLVMOr},
        [LOOP_XOR] = {LLVMXor, LLVMXor},
        [LOOP_SHIFT_LEFT] = {LLVMShl, LLVMShl},
        [LOOP_SHIFT_RIGHT] = {LLVMLShr, LLVMAShr},
    };
    static const char *const intrinsics[LOOP_ANY + 1] = {
        [LOOP_FMA] = "llvm.fma",     [LOOP_FLOOR] = "llvm.floor",     [LOOP_CEIL] = "llvm.ceil",
        [LOOP_TRUNC] = "llvm.trunc", [LOOP_ROUND] = "llvm.nearbyint", [LOOP_SQRT] = "llvm.sqrt",
    };
    static LLVMValueRef (*const specials[LOOP_ANY + 1])(const Translator *, const Node *) = {
        [LOOP_ABS] = absolute,       [LOOP_MINIMUM] = extreme,   [LOOP_MAXIMUM] = extreme,
        [LOOP_EQUAL] = compare,      [LOOP_NOT_EQUAL] = compare, [LOOP_LESS] = compare,
        [LOOP_LESS_EQUAL] = compare, [LOOP_CONVERT] = convert,   [LOOP_BITCAST] = bitcast,
        [LOOP_VECTOR] = vector_of,   [LOOP_ANY] = any_lane,
    };
    LLVMBuilderRef builder = translator->builder;
    Code code = node->code;
    Kind kind = node->kind;
    if (code > LOOP_ANY)
        return scale(translator, node);
    if (specials[code])
        return specials[code](translator, node);
    if (intrinsics[code])
        return call_alike(translator, node, intrinsics[code]);
    LLVMValueRef a = operand_of(translator, node, 0), b = operand_of(translator, node, 1);
    if (instructions[code][0])
        return LLVMBuildBinOp(
            builder, instructions[code][is_float(kind.element) ? 2 : is_signed(kind.element)], a, b,
            "");
    if (code == LOOP_NEGATE)
        return (is_float(kind.element) ? LLVMBuildFNeg : LLVMBuildNeg)(builder, a, "");
    if (code == LOOP_SELECT)
        return LLVMBuildSelect(builder, a, b, operand_of(translator, node, 2), "");
    if (code == LOOP_SPLAT)
        return splat_lanes(translator, a, kind.lanes);
    if (code == LOOP_EXTRACT)
        return LLVMBuildExtractElement(builder, a, i32_constant(translator, node->count), "");
    if (code == LOOP_SHUFFLE)
        return LLVMBuildShuffleVector(
            builder, a, b, lane_numbers(translator, vector_kind(TYPE_I32, kind.lanes), node->data),
            "");
    return lane_numbers(translator, kind, NULL);
}
