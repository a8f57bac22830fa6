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

bool wants_private_copy(const Plan *plan, const Region *body, const Op *op,
                        const PrivateCopies *private_copies) {
    if (!is_blind(plan, op) || find_private_copy(private_copies, op->tensor))
        return false;
    if (plan->target->gpu ? op->tensor->rank != 1 || one_to_one(plan->analysis, op)
                          : !op->tensor->rank)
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
