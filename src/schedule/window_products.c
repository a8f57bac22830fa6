/* Prep contracts one axis of a product that is summed over several, and reduces the others. For a
 * product of matrices that keeps a sum for every tap. The other axes become loops instead, as in a
 * convolution that is written with them:
 *
 *     (X[b, :, y : y + 3, x : x + 3] * K[f]).sum()     to     for r in range(3):
 *                                                                 for s in range(3):
 *                                                                     acc += K[f, :, r, s] @ ...
 */
#include "prep/rewrite.h"
#include "schedule/conflicts.h"
#include "schedule/slicer.h"

/* The mma, if the operation sums it over known axes that both its factors have; or NULL. */
static const Op *summed_product(const Op *reduce) {
    const Op *mma = reduce->code == OP_REDUCE ? operand(reduce, 0)->op : NULL;
    if (!mma || reduce->combiner != OP_ADD || !is_matrix_product(mma) || has_taps(mma) ||
        !is_number(operand(mma, 2), 0))
        return NULL;
    for (uint32_t axes = reduce->reduced; axes; axes &= axes - 1) {
        int axis = __builtin_ctz(axes);
        if (result_of(mma)->shape.axes[axis].span || axis_role(mma, axis) != ROLE_BATCH)
            return NULL;
    }
    return mma;
}

/* `at` has a place on the reduced axes that are not among `axes`. */
static Value *build_taps(Builder *builder, const Op *mma, uint32_t axes, Value **at,
                         Value *running) {
    if (!axes) {
        Value *product = slice_tile(&(Slicer){builder, {0}}, result_of(mma), at);
        product->op->operands.items[2] = running;
        return product;
    }
    int axis = __builtin_ctz(axes);
    FoldingLoop loop =
        begin_folding_loop(builder, result_of(mma)->shape.axes[axis].length, running);
    at[axis] = loop.counter;
    return end_folding_loop(&loop,
                            build_taps(&loop.inside, mma, axes & (axes - 1), at, loop.running));
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with a loop over each axis of a window"};
    offered[1] = (Alternative){.description = "with a product for each of its elements"};
    EACH_OP(op, program->regions[0])
        if (!scheduler->options->precise && summed_product(op))
            return writes_are_final(scheduler, program);
    return false;
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    const Region *body = program->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        const Op *mma = summed_product(op);
        if (!mma)
            continue;
        stand_before(builder, op);
        const Value *sum = result_of(op);
        Value *zero = build_broadcast(builder, build_constant(builder, sum->type, 0), &sum->shape);
        forward_result(op, build_taps(builder, mma, op->reduced, (Value *[MAX_RANK]){0}, zero));
    }
}

const Rewrite loop_over_windows = {
    .name = "window-loops", .for_speed = true, .offer = offer, .apply = apply};
