/* A loop's guards (plan/group/guards.c): testing one for a whole tile, and for an element. */
#include "lower/group/state.h"

#include <stdlib.h>

Node *guard_fails(Group *group, const Guard *guard) {
    const Shape *shape = &guard->value->shape;
    Point corner = {.lanes = 1};
    for (int axis = 0; axis < shape->rank; axis++)
        corner.at[axis].node =
            (guard->holds ? guard->slopes[axis] > 0 : guard->slopes[axis] < 0)
                ? put_with(group->writer, LOOP_ADD, length_of(group, shape->axes[axis]), -1)
                : put_i32(group, 0);
    Node *holds = compute_element(group->lowering, guard->value, &corner).node;
    return guard->holds ? put_not(group->writer, holds) : holds;
}

/* A thread's elements lie at constant distances from its first. So the two sides are computed there
 * only, and each element compares a constant with their difference, in 32 bits. */
Lanes read_guard(Group *group, const Guard *guard, const Point *point) {
    Writer *writer = group->writer;
    if (group->granted)
        return uniform(put_bool(writer, guard->holds));
    const Op *op = guard->value->op;
    Point base = {.lanes = 1};
    int64_t gain = 0, step = 0;
    for (int axis = 0; axis < guard->value->shape.rank; axis++) {
        int64_t offset;
        if (point->at[axis].node->kind.lanes > 1)
            return compute_element(group->lowering, guard->value, point);
        base.at[axis].node = split_coordinate(group, point->at[axis].node, &offset);
        gain += guard->slopes[axis] * offset;
        step += guard->slopes[axis] * point->at[axis].step;
    }
    if (!point->regular || llabs(gain) + llabs(step) * point->lanes >= INT32_MAX)
        return compute_element(group->lowering, guard->value, point);
    Node *left = lower_element(group->lowering, operand(op, 0), &base).node;
    Node *right = lower_element(group->lowering, operand(op, 1), &base).node;
    Node *lead = put_binary(writer, LOOP_SUBTRACT, right, left);
    lead =
        put_with(writer, LOOP_MAXIMUM, put_with(writer, LOOP_MINIMUM, lead, INT32_MAX), INT32_MIN);
    return uniform(
        put_binary(writer, op->code == OP_LESS ? LOOP_LESS : LOOP_LESS_EQUAL,
                   settle(group->lowering, (Lanes){put_i32(group, gain), step}, point->lanes),
                   put_convert(writer, lead, TYPE_I32)));
}
