/* No matrix unit multiplies an f32 by a bf16, as in attention whose weights are not converted. But
 * three bf16 can add up to an f32, and three products on tensor cores beat one of multiply-adds. */
#include "prep/rewrite.h"
#include "schedule/rewrites.h"
#include "schedule/units.h"

#include <float.h>

enum { PARTS = 3 };

/* Of the factor whose values are all those of bf16, while the other's are not; or -1. */
static int narrow_side(const Scheduler *scheduler, const Op *op) {
    const Gpu *gpu = scheduler->target->gpu;
    if (!gpu || scheduler->options->precise || !is_matrix_product(op) ||
        operand(op, 0)->type != TYPE_F32 || result_of(op)->type != TYPE_F32 ||
        fastest_unit(gpu, op))
        return -1;
    bool has_unit = false;
    for (int i = 0; i < gpu->units.count; i++)
        has_unit |= gpu->units.items[i].left == TYPE_BF16;
    for (int side = 0; has_unit && side < 2; side++) {
        const Value *source = behind_views(operand(op, side), NULL);
        ElementType type = defined_by(source, OP_CONVERT) ? operand(source->op, 0)->type : TYPE_F32;
        if (type == TYPE_BF16 || element_bytes(type) == 1)
            return side;
    }
    return -1;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with its f32 factors as three bf16 each"};
    offered[1] = (Alternative){.description = "with those factors in f32"};
    EACH_OP(op, program->regions[0])
        if (narrow_side(scheduler, op) >= 0)
            return true;
    return false;
}

/* A bf16, as an f32, that is a little short of the value. What is left then has the value's sign
 * and is not 0, so an infinity in the other factor does not become NaN. */
static Value *leading_part(Builder *builder, Value *value) {
    Value *less =
        build_binary(builder, OP_MULTIPLY, value, build_float(builder, TYPE_F32, 1 - 0x1p-12));
    Value *bits = build_value(builder, OP_BITCAST, TYPE_U32, &value->shape, 1, &less);
    bits = build_binary(builder, OP_AND, bits, build_constant(builder, TYPE_U32, 0xffff0000));
    return build_value(builder, OP_BITCAST, TYPE_F32, &value->shape, 1, &bits);
}

/* The least comes first. It alone is infinite if the value is. */
static void build_parts(Builder *builder, Value *value, Value *parts[PARTS]) {
    Value *finite =
        build_binary(builder, OP_MINIMUM, value, build_float(builder, TYPE_F32, FLT_MAX));
    finite = build_binary(builder, OP_MAXIMUM, finite, build_float(builder, TYPE_F32, -FLT_MAX));
    parts[2] = leading_part(builder, finite);
    parts[1] = leading_part(builder, build_binary(builder, OP_SUBTRACT, finite, parts[2]));
    parts[0] = build_binary(builder, OP_SUBTRACT,
                            build_binary(builder, OP_SUBTRACT, value, parts[2]), parts[1]);
}

/* `tile` in bf16, viewed as the factor views its own source. */
static Value *as_factor(Builder *builder, const Value *factor, Value *tile) {
    if (!defined_by(factor, OP_VIEW))
        return build_convert(builder, tile, TYPE_BF16);
    return build_view(builder, as_factor(builder, operand(factor->op, 0), tile), &factor->shape,
                      factor->op->axes);
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Region *body = program->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        int narrow = narrow_side(scheduler, op);
        if (narrow < 0)
            continue;
        stand_before(builder, op);
        Value **operands = op->operands.items, *parts[PARTS], *wide = operands[!narrow];
        build_parts(builder, (Value *)behind_views(wide, NULL), parts);
        operands[narrow] = as_factor(builder, operands[narrow],
                                     operand(behind_views(operands[narrow], NULL)->op, 0));
        for (int i = 0; i < PARTS; i++) {
            operands[!narrow] = as_factor(builder, wide, parts[i]);
            if (i + 1 < PARTS)
                operands[2] =
                    build_value(builder, OP_MMA, TYPE_F32, &result_of(op)->shape, 3, operands);
        }
    }
}

const Rewrite take_factors_in_parts = {
    .name = "factor-parts", .for_speed = true, .offer = offer, .apply = apply};
