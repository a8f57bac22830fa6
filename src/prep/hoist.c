/* No operation fails, so one may run ahead of a loop that turns out not to. Only scalars leave a
 * parallel loop, and only what is free leaves a branch. */
#include "prep/passes.h"

static bool depends_on(const Op *op, const Region *region) {
    const Shape *shape = &result_of(op)->shape;
    for (int axis = 0; axis < shape->rank; axis++)
        if (shape->axes[axis].span && shape->axes[axis].span->loop == region->owner)
            return true;
    for (int i = 0; i < op->operands.count; i++)
        if (home_region(operand(op, i)) == region)
            return true;
    if (op->code == OP_LENGTH)
        return op->span->loop == region->owner;
    return op->code == OP_EXTENT && op->tensor->scratch && op->tensor->scratch->parent == region;
}

/* `written` says for each alias class whether the region writes it. */
static bool may_leave(const Op *op, const Region *region, const bool *written) {
    if (op->results.count != 1 || op->regions[0] || opcode_has(op->code, WRITES_MEMORY) ||
        depends_on(op, region))
        return false;
    Opcode owner = region->owner->code;
    if (owner == OP_IF)
        return !op->operands.count && is_scalar(result_of(op));
    if (owner == OP_PARALLEL)
        return is_scalar(result_of(op)) && op->code != OP_LOAD;
    return op->code != OP_LOAD || !written[alias_class(op->tensor)];
}

static bool hoist_from(Rewriter *rewriter, Op *owner) {
    if (!owner->regions[0] || owner->code == OP_SCAN)
        return false;
    bool *written = rewriter->state;
    for (int i = 0; i <= rewriter->builder.function->tensors.count; i++)
        written[i] = false;
    for (int i = 0; i < 2 && owner->regions[i]; i++) {
        Region *region = owner->regions[i];
        for (const Op *op = region->first; op; op = walk_next(region, op))
            if (opcode_has(op->code, WRITES_MEMORY))
                written[alias_class(op->tensor)] = true;
        for (Op *op = region->first, *next; op; op = next) {
            next = op->next;
            if (may_leave(op, region, written)) {
                remove_op(op);
                insert_op(&rewriter->builder, op);
            }
        }
    }
    return false;
}

void hoist_invariants(Context *context, Function *function) {
    rewrite(context, function, NULL, hoist_from,
            NEW_ARRAY(context, bool, 1 + function->tensors.count));
}
