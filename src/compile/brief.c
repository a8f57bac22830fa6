#include "compile/brief.h"

#include "schedule/counts.h"

#include <math.h>

enum { MOST_STEPS = 1 << 19, SEARCH_DEPTH = 6 };

static bool follows_from_sizes(const Value *value, int depth) {
    const Op *op = value->op;
    if (!op)
        return value->index < value->region->owner->counters.count;
    bool follows = op->code == OP_CONSTANT || op->code == OP_DIMENSION || op->code == OP_LENGTH ||
                   (depth && opcode_has(op->code, ELEMENTWISE));
    for (int i = 0; follows && i < op->operands.count; i++)
        follows = follows_from_sizes(operand(op, i), depth - 1);
    return follows;
}

/* Each index of a span counts as an iteration. */
static double most_repeats(const Estimator *estimator, const Op *op) {
    double repeats = op->code == OP_WHILE ? INFINITY : 1;
    int bounds = op->code == OP_SCRATCH ? op->operands.count : 2 * op->counters.count;
    for (int i = 0; i < bounds; i++)
        if (!follows_from_sizes(operand(op, i), SEARCH_DEPTH))
            return INFINITY;
    for (int i = 0; i < op->counters.count; i++)
        repeats *= fmax(count_formula(estimator, op, i)->number, 1);
    for (int i = 0; op->code == OP_SCRATCH && i < bounds; i++)
        repeats *= fmax(value_formula(estimator, operand(op, i))->number, 1);
    return repeats;
}

/* Operations on single elements. */
static double most_steps(const Estimator *estimator, const Region *region) {
    double steps = 0;
    for (const Op *op = region->first; op && steps <= MOST_STEPS; op = op->next) {
        double each = op->results.count ? (double)known_elements(&result_of(op)->shape) : 1;
        if (op->code == OP_MMA)
            each *= fmax((double)operand(op, 0)->shape.axes[result_of(op)->shape.rank].length, 1);
        for (int i = 0; i < 2 && op->regions[i]; i++)
            each += most_steps(estimator, op->regions[i]);
        steps += each * most_repeats(estimator, op);
    }
    return steps;
}

bool is_brief(Context *context, const Function *checked, const SizeClass *classes) {
    Estimator estimator = {context, checked, .most = true, .classes = classes};
    return most_steps(&estimator, checked->body) <= MOST_STEPS;
}
