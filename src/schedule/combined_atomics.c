/* Elements of one atomic that go to the same place would wait for one another. Along an axis on
 * which no index changes they are combined first:
 *
 *     atomic_add(Total[0], X[n] ** 2)     to     atomic_add(Total[0], (X[n] ** 2).sum())
 */
#include "prep/rewrite.h"
#include "schedule/conflicts.h"

/* The axes along which it can combine its values. */
static uint32_t colliding_axes(const Op *op, const int *uses) {
    if (!is_unordered_atomic(op, uses) || op->combiner == OP_XOR)
        return 0;
    const Shape *shape = accessed_shape(op);
    uint32_t axes = (1U << shape->rank) - 1;
    for (int axis = 0; axis < op->tensor->rank; axis++)
        axes &= ~real_axes(index_operand(op, axis));
    return axes;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with atomics on one place combined first"};
    offered[1] = (Alternative){.description = "with each on its own"};
    const int *uses = scheduler->options->precise ? NULL : uses_if_atomic(scheduler, program);
    EACH_OP(op, program->regions[0])
        if (uses && colliding_axes(op, uses))
            return true;
    return false;
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    const int *uses = uses_if_atomic(scheduler, program);
    const Region *body = program->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        uint32_t axes = colliding_axes(op, uses);
        if (!axes)
            continue;
        stand_before(builder, op);
        int places[MAX_RANK];
        Shape rest = keep_axes(accessed_shape(op), ~axes, places);
        for (int i = 1; i < op->operands.count; i++)
            op->operands.items[i] = build_narrowed(builder, operand(op, i), ~axes);
        op->operands.items[0] = build_reduce(builder, op->combiner, operand(op, 0), axes, &rest);
        result_of(op)->shape = rest;
    }
}

const Rewrite combine_atomics = {
    .name = "combine-atomics", .for_speed = true, .offer = offer, .apply = apply};
