#include "plan/private_atomics.h"

bool is_blind(const Plan *plan, const Op *op) {
    return op->code == OP_ATOMIC && uses_of(plan->analysis, result_of(op))->count == 0;
}

/* Whether all that the loop does to the atomic's tensor is more of the same. */
static bool only_accumulates(const Plan *plan, const Region *body, const Op *atomic) {
    EACH_OP(op, body) {
        if (!is_access(op))
            continue;
        if (op->tensor == atomic->tensor
                ? !is_blind(plan, op) || op->combiner != atomic->combiner
                : tensor_overlap(plan->analysis, op->tensor, atomic->tensor) != OVERLAP_NONE)
            return false;
    }
    return true;
}

/* Whether an index depends on one of the parallel loop's counters, or may. */
static bool moves_with(const Value *index, const Value *counter, int depth) {
    if (!index->op || !depth || index->op->regions[0])
        return index == counter || index->op || index->region != counter->region;
    for (int i = 0; i < index->op->operands.count; i++)
        if (moves_with(operand(index->op, i), counter, depth - 1))
            return true;
    return false;
}

/* How many of the parallel loop's counters leave the atomic's places as they are. */
static int count_repeats(const Region *body, const Op *atomic) {
    enum { INDEX_DEPTH = 4 };
    int repeats = 0;
    for (int i = 0; i < body->arguments.count; i++) {
        bool moves = false;
        for (int axis = 0; axis < atomic->tensor->rank; axis++)
            moves |= moves_with(index_operand(atomic, axis), body->arguments.items[i], INDEX_DEPTH);
        repeats += !moves;
    }
    return repeats;
}

/* Within one program, or with the same places in many. */
static bool may_collide(const Plan *plan, const Region *body, const Op *atomic) {
    return (count_repeats(body, atomic) && !is_scalar(result_of(atomic))) ||
           !one_to_one(plan->analysis, atomic);
}

bool keeps_its_places(const Plan *plan, const Region *body, const Op *atomic) {
    EACH_OP(op, body)
        if (op != atomic && op->tensor == atomic->tensor && is_access(op))
            return false;
    return atomic->parent == body && count_repeats(body, atomic) == body->arguments.count &&
           one_to_one(plan->analysis, atomic);
}

bool wants_private_copy(const Plan *plan, const Region *body, const Op *op,
                        const PrivateCopies *private_copies) {
    if (!is_blind(plan, op) || find_private_copy(private_copies, op->tensor))
        return false;
    if (!op->tensor->rank || (plan->target->gpu && !may_collide(plan, body, op)))
        return false;
    if (replaces_element(op) || element_bytes(op->tensor->type) < 4)
        return false;
    /* Partial sums round differently from any one order of the terms. */
    bool regroups = op->combiner == OP_ADD && is_float(op->tensor->type);
    return !(regroups && plan->options->precise) && only_accumulates(plan, body, op);
}

const PrivateCopy *find_private_copy(const PrivateCopies *private_copies, const Tensor *tensor) {
    for (int i = 0; i < private_copies->count; i++)
        if (private_copies->items[i].tensor == tensor)
            return &private_copies->items[i];
    return NULL;
}
