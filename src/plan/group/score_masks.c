/* An online softmax needs no second body for its masked and short tiles if all that masks do is
 * replace some of its scores. A branch then does that after the first product, and gives the
 * padding -inf, whose weight is 0. */
#include "plan/group/planner.h"

#include "prep/rewrite.h"

typedef enum { FAILS, HOLDS, VARIES } Outcome;

/* What a condition comes to where the loop's guards are taken for granted. It VARIES if it depends
 * on anything else. */
static Outcome granted_outcome(const GroupStep *loop, const Value *condition) {
    for (int i = 0; i < loop->guards.count; i++)
        if (loop->guards.items[i].value == condition)
            return loop->guards.items[i].holds ? HOLDS : FAILS;
    const Op *op = condition->op;
    if (!op ||
        (op->code != OP_VIEW && op->code != OP_NOT && op->code != OP_AND && op->code != OP_OR))
        return VARIES;
    Outcome first = granted_outcome(loop, operand(op, 0));
    Outcome last = op->operands.count > 1 ? granted_outcome(loop, operand(op, 1)) : first;
    if (first == VARIES || last == VARIES)
        return VARIES;
    if (op->code == OP_NOT)
        return first == HOLDS ? FAILS : HOLDS;
    return first == last ? first : op->code == OP_OR ? HOLDS : FAILS;
}

/* Whether the scores are the product, but where guards put constants in its place. */
static bool is_masked_product(const Planner *planner, const GroupStep *loop, const Value *scores) {
    while (defined_by(scores, OP_SELECT) && !planner->group->tiles[scores->id]) {
        Outcome outcome = granted_outcome(loop, operand(scores->op, 0));
        Bits fill;
        if (outcome == VARIES || !is_constant(operand(scores->op, outcome == HOLDS ? 2 : 1), &fill))
            return false;
        scores = operand(scores->op, outcome == HOLDS ? 1 : 2);
        if (uses_of(planner->plan->analysis, scores)->count > 1)
            return false;
    }
    return scores->op == loop->deferred.leader && is_number(operand(scores->op, 2), 0);
}

static bool varies_along(const Planner *planner, const Value *value, const Span *span) {
    return (varying_axes(planner->plan->analysis, value) & span_axes(&value->shape, span)) != 0;
}

/* Whether the operation's result is -inf where its first operand is. */
static bool passes_on_lowest(const Planner *planner, const Op *op, const Span *span) {
    bool scales = op->code == OP_MULTIPLY || op->code == OP_MULTIPLY_ADD;
    Bits factor;
    if (scales &&
        !(is_constant(operand(op, 1), &factor) && bits_to_double(factor, result_of(op)->type) > 0))
        return false;
    return (scales || op->code == OP_ADD || op->code == OP_SUBTRACT) &&
           !varies_along(planner, operand(op, op->operands.count - 1), span);
}

static bool touches_span(const Op *op, const Span *span) {
    for (int i = 0; i < op->operands.count; i++)
        if (span_axes(&operand(op, i)->shape, span))
            return true;
    return op->results.count && span_axes(&result_of(op)->shape, span);
}

/* Whether the threads take the tile's length into account only in these operations. */
static bool sees_length_only_in(const Planner *planner, const Op *loop, const bool *allowed) {
    const Span *span = loop->counters.items[0].span;
    EACH_OP(op, loop->regions[0]) {
        const GroupStep *step = step_of(planner, op);
        if (op->code == OP_LENGTH && op->span == span)
            return false;
        if (!allowed[op->id] && (step->thread_loop || !can_be_lazy(op)) && touches_span(op, span))
            return false;
        for (int i = 0; i < step->factors.count; i++)
            if (!is_produced(step->factors.items[i]) &&
                step->factors.items[i]->feed != FEED_REGISTERS)
                return false;
    }
    return true;
}

void plan_score_masks(Planner *planner, const Op *loop) {
    GroupStep *step = step_of(planner, loop);
    Speculation *speculation = &step->speculation;
    const Span *span = loop->counters.items[0].span;
    const Value *scores = operand(speculation->reduction, 0);
    const GroupMma *leader = step_of(planner, step->deferred.leader)->contraction;
    const GroupMma *last = step_of(planner, step->deferred.mma)->contraction;
    if (!span || !is_masked_product(planner, step, scores) ||
        planner->group->tiles[result_of(leader->op)->id]->buffer)
        return;
    for (int side = 0; side < 2; side++)
        if (!is_produced(&leader->factors[side]) &&
            span_axes(&leader->factors[side].source->shape, span))
            return;

    bool *allowed = NEW_ARRAY(planner->context, bool, planner->plan->function->op_count);
    const Op *weights = operand(speculation->sum, 0)->op;
    const Op *const softmax[] = {leader->op,       speculation->reduction,      weights,
                                 speculation->sum, last->factors[0].source->op, last->op};
    for (int i = 0; i < COUNT_OF(softmax); i++)
        allowed[softmax[i]->id] = true;
    for (const Value *value = operand(weights, 0); value != scores; value = operand(value->op, 0)) {
        if (!value->op || !passes_on_lowest(planner, value->op, span))
            return;
        allowed[value->op->id] = true;
    }
    if (sees_length_only_in(planner, loop, allowed))
        speculation->scores = scores;
}
