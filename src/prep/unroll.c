#include "ir/clone.h"
#include "prep/passes.h"
#include "prep/sums.h"

/* A loop is written out if it stays within MAX_UNROLLED operations. All loops together may add
 * GROWTH_BUDGET, which keeps compile time near linear in the kernel's length. */
enum { MAX_UNROLLED = 640, GROWTH_BUDGET = 8192, FEW_SLICES = 4 };

/* Whether copies of the operation would fuse with their neighbours. */
static bool fuses(const Op *op) {
    return (!op->regions[0] || op->code == OP_IF) && op->code != OP_MMA && op->code != OP_SORT &&
           op->code != OP_ARG_SORT && op->code != OP_PUT;
}

/* Whether a loop continues a sum that a longer loop around it carries. That one then makes the
 * better contraction, if the terms may be reordered. */
static bool within_long_sum(const Op *loop) {
    uint64_t trips;
    while (loop->results.count == 1 && !operand(loop, 2)->op) {
        const Op *outer = operand(loop, 2)->region->owner;
        if (outer != loop->parent->owner || outer->code != OP_FOR || outer->counters.items[0].span)
            return false;
        if (!constant_trips(outer, &trips) || trips > SHORT_TRIPS)
            return true;
        loop = outer;
    }
    return false;
}

/* The schedule picks which loop of such a nest to contract. */
static bool multiplies_matrices(const Op *product) {
    uint64_t left = directions_of(operand(product, 0)), right = directions_of(operand(product, 1));
    return left & ~right && right & ~left;
}

static bool is_for_numeric_core(const Builder *builder, Op *loop) {
    Dependents dependents = find_dependents(builder->context, loop, 0);
    const Op *product = find_summed_product(&dependents).product;
    return product &&
           (builder->function->precise || !within_long_sum(loop) || multiplies_matrices(product));
}

/* As for `Y[r::2]`: the loops of such slices then have the same bounds in every program, and each
 * stands where the schedule can share it out. */
static bool sizes_slices(const Builder *builder, Op *loop, uint64_t trips) {
    if (trips > FEW_SLICES || loop->results.count)
        return false;
    Dependents dependents = find_dependents(builder->context, loop, 0);
    bool sizes = false;
    EACH_OP(op, loop->regions[0]) {
        const Span *span = op->code == OP_FOR ? op->counters.items[0].span : NULL;
        if (!fuses(op) && (!span || is_users_span(span)))
            return false;
        sizes |= span && is_dependent(&dependents, operand(op, 1));
    }
    return sizes;
}

static bool worth_unrolling(const Builder *builder, Op *loop, uint64_t trips, int *budget) {
    if (trips <= 1)
        return true;
    if (trips > SHORT_TRIPS || !enclosing_program(loop))
        return false;
    int size = 0;
    bool slices = sizes_slices(builder, loop, trips);
    EACH_OP(op, loop->regions[0]) {
        size += op->code == OP_CONSTANT || op->code == OP_VIEW ? 0 : (int)trips;
        if ((!fuses(op) && !slices) || size > MAX_UNROLLED)
            return false;
    }
    if (size > *budget || is_for_numeric_core(builder, loop))
        return false;
    *budget -= size;
    return true;
}

static bool unroll_loop(Rewriter *rewriter, Op *loop) {
    uint64_t trips;
    Bits counter;
    if (loop->code != OP_FOR || !constant_trips(loop, &trips) ||
        !is_constant(operand(loop, 0), &counter) ||
        !worth_unrolling(&rewriter->builder, loop, trips, rewriter->state))
        return false;
    Builder *builder = &rewriter->builder;
    Region *body = loop->regions[0];
    Value **carried = loop->operands.items + 2;
    for (uint64_t trip = 0; trip < trips; trip++, counter += (Bits)loop->counters.items[0].step) {
        Copier copier = {.builder = builder};
        map_value(&copier, body->arguments.items[0], build_integer(builder, (int64_t)counter));
        for (int i = 0; i < loop->results.count; i++)
            map_value(&copier, body->arguments.items[1 + i], carried[i]);
        for (const Op *op = body->first; op != body->last; op = op->next)
            copy_op(&copier, op);
        for (int i = 0; i < loop->results.count; i++)
            carried[i] = mapped_value(&copier, operand(body->last, 1 + i));
    }
    for (int i = 0; i < loop->results.count; i++)
        replace_value(rewriter, loop->results.items[i], carried[i]);
    remove_op(loop);
    return true;
}

void unroll_short_loops(Prep *prep) {
    int budget = GROWTH_BUDGET;
    rewrite(prep->context, prep->function, NULL, unroll_loop, &budget);
}
