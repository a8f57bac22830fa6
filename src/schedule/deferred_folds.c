/* A reduction makes a group's threads wait for one another. Where a nest of loops only folds its
 * results into what it carries, it does not matter in which iteration a term arrives, so the
 * threads may keep their parts for a while (lower/group/reduce.c). This marks such reductions,
 * before the compensation of long sums hides them. */
#include "schedule/deferred_folds.h"
#include "prep/rewrite.h"

/* Whether the loop's value is read by nothing but the step that gives `next`, here and in each loop
 * round it. */
static bool only_passes_on(const int *uses, const Value *running, const Value *next) {
    const Op *loop = running->op ? NULL : running->region->owner;
    if (!loop || loop->code != OP_FOR || loop != next->op->parent->owner || !running->index ||
        loop->counters.items[0].step != 1 || !is_number(operand(loop->regions[0]->last, 0), 1) ||
        operand(loop->regions[0]->last, running->index) != next || uses[running->id] != 1 ||
        uses[next->id] != 1)
        return false;
    return loop->parent->owner->code == OP_PARALLEL ||
           only_passes_on(uses, operand(loop, 1 + running->index),
                          loop->results.items[running->index - 1]);
}

void mark_deferred_folds(Context *context, Function *function) {
    const int *uses = count_uses(context, function);
    for (Op *op = function->body->first; op; op = walk_next(function->body, op)) {
        if (op->code == OP_MMA && enclosing_program(op))
            op->may_defer = only_passes_on(uses, operand(op, 2), result_of(op));
        for (int side = 0; op->operands.count == 2 && side < 2; side++) {
            Value *term = operand(op, side);
            if (defined_by(term, OP_REDUCE) && term->op->combiner == op->code &&
                term->op->parent == op->parent && uses[term->id] == 1)
                term->op->may_defer = only_passes_on(uses, operand(op, !side), result_of(op));
        }
    }
}
