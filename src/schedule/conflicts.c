#include "schedule/conflicts.h"

#include "prep/rewrite.h"

bool may_overlap(const Scheduler *scheduler, const Tensor *a, const Tensor *b) {
    int parameters = scheduler->builder.function->signature->parameter_count;
    return a == b ||
           (a->parameter >= 0 && b->parameter >= 0 &&
            scheduler->facts->overlaps[a->parameter * parameters + b->parameter] != OVERLAP_NONE);
}

bool conflicts_are_all(const Scheduler *scheduler, const Op *program, ConflictTest test,
                       const void *data) {
    const Region *body = program->regions[0];
    Analysis *analysis = NULL;
    EACH_OP(store, body) {
        for (const Op *op = body->first; op && store->code == OP_STORE; op = walk_next(body, op)) {
            if (op == store || !is_access(op) || !may_overlap(scheduler, store->tensor, op->tensor))
                continue;
            if (!analysis)
                analysis = analyse(scheduler->builder.context, scheduler->builder.function,
                                   scheduler->facts);
            bool apart = op->code == OP_STORE && op->tensor == store->tensor &&
                         disjoint_accesses(analysis, op, store);
            if (!apart && !(test && test(&(Conflict){analysis, store, op}, data)))
                return false;
        }
    }
    return true;
}

bool loads_what_is_replaced(const Conflict *conflict, const void *unused) {
    const Op *load = conflict->other, *store = conflict->store;
    (void)unused;
    return load->code == OP_LOAD && load->parent == store->parent &&
           order_of(conflict->analysis, load) < order_of(conflict->analysis, store) &&
           same_elements(conflict->analysis, load, store) && one_to_one(conflict->analysis, store);
}

bool writes_are_final(const Scheduler *scheduler, const Op *program) {
    return conflicts_are_all(scheduler, program, NULL, NULL);
}

static bool updates_in_body(const Conflict *conflict, const void *body) {
    return conflict->other->parent == body &&
           is_update(conflict->analysis, conflict->other, conflict->store);
}

bool only_updates(const Scheduler *scheduler, const Op *program) {
    return conflicts_are_all(scheduler, program, updates_in_body, program->regions[0]);
}

const int *uses_if_atomic(const Scheduler *scheduler, const Op *program) {
    EACH_OP(op, program->regions[0])
        if (op->code == OP_ATOMIC)
            return count_uses(scheduler->builder.context, scheduler->builder.function);
    return NULL;
}

bool is_unordered_atomic(const Op *op, const int *uses) {
    return op->code == OP_ATOMIC && !replaces_element(op) && !uses[result_of(op)->id] &&
           !is_narrow_float(op->tensor->type);
}

bool atomics_are_unseen(const Scheduler *scheduler, const Op *program) {
    const int *uses = uses_if_atomic(scheduler, program);
    EACH_OP(atomic, program->regions[0]) {
        if (atomic->code != OP_ATOMIC)
            continue;
        if (scheduler->options->precise || !is_unordered_atomic(atomic, uses))
            return false;
        EACH_OP(op, program->regions[0])
            if (is_access(op) && may_overlap(scheduler, op->tensor, atomic->tensor) &&
                (op->code != OP_ATOMIC || op->tensor != atomic->tensor ||
                 op->combiner != atomic->combiner))
                return false;
    }
    return true;
}

bool may_be_written(const Scheduler *scheduler, const Op *program, const Tensor *tensor) {
    EACH_OP(op, program->regions[0])
        if (opcode_has(op->code, WRITES_MEMORY) && may_overlap(scheduler, op->tensor, tensor))
            return true;
    return false;
}
