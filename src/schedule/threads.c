#include "schedule/threads.h"

#include "target/gpu.h"

/* For each multiprocessor. Fewer results will do where the terms are few. */
enum { FEWEST_RESULTS = 64, RESULTS_FOR_A_TERM = 4, MANY_RESULTS = 1024 };

bool is_short_selection(const Op *sort) {
    if (sort->code != OP_SORT)
        return false;
    EACH_OP(op, sort->parent)
        for (int i = 0; i < op->operands.count; i++)
            if (operand(op, i)->op == sort &&
                (op->code != OP_TAKE || !defined_by(index_operand(op, sort->index), OP_CONSTANT)))
                return false;
    int64_t length = result_of(sort)->shape.axes[sort->index].length;
    return length > 1 && length <= LONGEST_SELECTION;
}

const Formula *threads_suffice(const Scheduler *scheduler, const Formula *results,
                               const Formula *terms) {
    Context *context = scheduler->builder.context;
    const Formula *needed = formula_with(context, FORMULA_MULTIPLY, terms, RESULTS_FOR_A_TERM);
    needed = formula_with(context, FORMULA_MAXIMUM, needed, FEWEST_RESULTS);
    needed = formula_with(context, FORMULA_MINIMUM, needed, MANY_RESULTS);
    needed =
        formula_with(context, FORMULA_MULTIPLY, needed, scheduler->target->gpu->multiprocessors);
    return formula_of(context, FORMULA_LESS, needed, results);
}
