/* Takes zero points out of a product of bytes, so that a GPU's matrix units can take it.
 *
 *     acc += (i32(A[m, k]) - zero) @ i32(B[n, k]).T
 *
 * The loop then multiplies the bytes alone. Each zero point multiplies the sums of the other
 * factor, which a loop of their own finds. Integers wrap, so the result is the same. */
#include "ir/clone.h"
#include "prep/rewrite.h"
#include "schedule/product_nest.h"
#include "schedule/units.h"

/* A factor that is `bytes`, or that plus or minus `offset`. */
typedef struct {
    Value *bytes, *offset;
    Opcode code;
    int byte_places[MAX_RANK], offset_places[MAX_RANK]; /* of their axes among the factor's */
} Shifted;

static bool is_widened_byte(const Value *value) {
    return defined_by(value, OP_CONVERT) && is_integer(operand(value->op, 0)->type) &&
           element_bytes(operand(value->op, 0)->type) == 1;
}

static bool find_shifted(const Op *mma, int side, Shifted *found) {
    Value *source = source_of_views(operand(mma, side), NULL, found->byte_places);
    found->bytes = source;
    found->offset = NULL;
    if (!source->op || !is_sum(source->op))
        return is_widened_byte(source);
    int first = source->op->code == OP_ADD && !is_widened_byte(operand(source->op, 0));
    found->code = source->op->code;
    found->bytes = operand(source->op, first);
    found->offset =
        source_of_views(operand(source->op, !first), found->byte_places, found->offset_places);
    for (int a = 0; a < found->offset->shape.rank; a++)
        if (found->offset_places[a] == result_of(mma)->shape.rank)
            return false;
    Bits bits;
    bool may_wrap = source->type != TYPE_I32 && !is_widened_byte(found->offset) &&
                    !(is_constant(found->offset, &bits) && bits + 256 <= 512);
    return !may_wrap && is_widened_byte(found->bytes) && !is_scalar(found->bytes) &&
           !defined_within(found->offset, mma->parent);
}

static Op *find_product(const Scheduler *scheduler, Op *loop, Shifted factors[2]) {
    const Gpu *gpu = scheduler->target->gpu;
    ProductNest nest;
    if (!gpu || !gpu->units.count || !find_product_nest(scheduler, loop, &nest) || nest.count > 1)
        return NULL;
    Op *mma = nest.product;
    bool suits = is_matrix_product(mma) && result_of(mma)->type == TYPE_I32 &&
                 is_signed(operand(mma, 0)->type) && element_bytes(operand(mma, 0)->type) > 1 &&
                 find_shifted(mma, 0, &factors[0]) && find_shifted(mma, 1, &factors[1]);
    return suits && (factors[0].offset || factors[1].offset) ? mma : NULL;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with zero points applied after the product"};
    offered[1] = (Alternative){.description = "with them applied to its factors"};
    EACH_OP(op, program->regions[0])
        if (find_product(scheduler, (Op *)op, (Shifted[2]){0}))
            return true;
    return false;
}

/* A copy of the product's loop that adds up one factor along the contracted axis. */
static Value *build_factor_sums(Builder builder, const Op *mma, int side) {
    Op *loop = mma->parent->owner;
    Shape shape = operand(mma, side)->shape;
    shape.rank--;
    stand_before(&builder, loop);
    Value *zero = build_broadcast(&builder, build_constant(&builder, TYPE_I32, 0), &shape);
    Copier copier = {.builder = &builder};
    Op *copy = copy_op(&copier, loop), *yield = copy->regions[0]->last;
    Value *sums = add_argument(&builder, copy->regions[0], TYPE_I32, &shape);
    stand_before(&builder, yield);
    Value *terms = build_convert(&builder, mapped_value(&copier, operand(mma, side)), TYPE_I32);
    Value *part = build_reduce(&builder, OP_ADD, terms, 1U << shape.rank, &shape);
    Value *next = build_binary(&builder, OP_ADD, sums, part);
    PUSH(builder.context, copy->operands, zero);
    PUSH(builder.context, yield->operands, next);
    return add_result(&builder, copy, TYPE_I32, &shape);
}

static void take_out_offset(Builder *builder, Op *mma, int side, const Shifted *factor) {
    Op *loop = mma->parent->owner;
    const Shape *shape = &result_of(mma)->shape;
    Value *sums = build_factor_sums(*builder, mma, !side);
    stand_before(builder, loop);
    Value *term = build_binary(builder, OP_MULTIPLY, build_broadcast(builder, sums, shape),
                               build_view(builder, build_convert(builder, factor->offset, TYPE_I32),
                                          shape, factor->offset_places));
    loop->operands.items[2] = build_binary(builder, factor->code, operand(loop, 2), term);
    stand_before(builder, mma);
    mma->operands.items[side] =
        build_view(builder, factor->bytes, &operand(mma, side)->shape, factor->byte_places);
}

static void apply(Scheduler *scheduler, Op *program) {
    for (Op *op = program->regions[0]->first; op; op = walk_next(program->regions[0], op)) {
        Shifted factors[2];
        Op *mma = find_product(scheduler, op, factors);
        for (int side = 0; mma && side < 2; side++)
            if (factors[side].offset)
                take_out_offset(&scheduler->builder, mma, side, &factors[side]);
    }
}

const Rewrite take_out_zero_points = {.name = "zero-points",
                                      .only_if_likely = true,
                                      .for_many_rows = true,
                                      .offer = offer,
                                      .apply = apply};
