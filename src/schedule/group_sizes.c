/* The size of a group of packed weights may come with the launch, as in Scale[n, k // (K // G)].
 * Only a constant shows which weights share a scale, so each power of two compiles anew. */
#include "prep/rewrite.h"
#include "schedule/rewrites.h"
#include "schedule/whole_tiles.h"

enum { LARGEST_GROUP = 1024 };

/* Of a size, a quotient of two or an integer parameter, wherever that is above 0. Else NULL. */
static const Formula *size_formula(const Scheduler *scheduler, const Value *size) {
    const Estimator *estimator = &scheduler->typical;
    const Value *given = defined_by(size, OP_CONVERT) ? operand(size->op, 0) : size;
    if (defined_by(given, OP_SCALAR) && is_integer(given->type))
        return value_formula(estimator, given);
    if (!defined_by(size, OP_FLOOR_DIVIDE))
        return exact_formula(estimator, size);
    const Formula *groups = exact_formula(estimator, operand(size->op, 1));
    if (!groups || !exact_formula(estimator, operand(size->op, 0)))
        return NULL;
    Context *context = estimator->context;
    return formula_of(context, FORMULA_MULTIPLY, value_formula(estimator, size),
                      formula_of(context, FORMULA_LESS, formula_number(context, 0), groups));
}

/* What an operation in such a loop is likely to divide by; or 0. */
static int64_t likely_group(const Scheduler *scheduler, const Op *op) {
    if ((op->code != OP_FLOOR_DIVIDE && op->code != OP_MODULO) || !scheduler->likely_sizes ||
        result_of(op)->type != TYPE_I64 || op->parent->owner->code != OP_FOR)
        return 0;
    const Formula *size = size_formula(scheduler, operand(op, 1));
    if (!size || size->kind == FORMULA_NUMBER || !multiplies_codes(op->parent->owner))
        return 0;
    double likely = evaluate_formula(size, scheduler->likely_sizes);
    int64_t group = likely >= 2 && likely <= LARGEST_GROUP ? (int64_t)likely : 0;
    return group & (group - 1) ? 0 : group;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    offered[0] = (Alternative){.description = "with a known size for its groups of weights"};
    offered[1] = (Alternative){.description = "with groups of any size"};
    EACH_OP(op, program->regions[0]) {
        double group = (double)likely_group(scheduler, op);
        if (!group)
            continue;
        const Formula *size = size_formula(scheduler, operand(op, 1));
        offered[0].guard =
            formula_both(context, offered[0].guard, formula_within(context, size, group, group));
    }
    return offered[0].guard;
}

static void apply(Scheduler *scheduler, Op *program) {
    EACH_OP(op, program->regions[0]) {
        int64_t group = likely_group(scheduler, op);
        if (group)
            op->operands.items[1] = build_integer(&scheduler->builder, group);
    }
}

const Rewrite fix_group_sizes = {.name = "group-sizes",
                                 .for_speed = true,
                                 .only_if_likely = true,
                                 .offer = offer,
                                 .apply = apply};
