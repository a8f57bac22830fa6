/* Most of an online softmax's iterations hardly raise its maximum, yet finding that, and rescaling
 * the sums, is a third of their work. Where the maximum may lag (schedule/lagging_maxima.c), a warp
 * first tries the one that it has. Only if the weights come out large does it start again. */
#include "plan/group/planner.h"

static bool stays_in_registers(const Planner *planner, const Values *values) {
    for (int i = 0; i < values->count; i++) {
        const Tile *tile = planner->group->tiles[values->items[i]->id];
        if (tile && tile->buffer)
            return false;
    }
    return true;
}

bool is_private(const Planner *planner, const Op *op) {
    const GroupStep *step = step_of(planner, op);
    bool alone = !step->buffer && !step->ordered && !step->factors.count && !step->contraction &&
                 !opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT) && !is_sequential_loop(op) &&
                 !(step->thread_loop && step->thread_loop->buffers.count) &&
                 stays_in_registers(planner, &op->results);
    for (int side = 0; op->code == OP_IF && side < 2; side++) {
        const Op *yield = op->regions[side]->last;
        for (const Op *inner = op->regions[side]->first; inner != yield; inner = inner->next)
            alone &= is_private(planner, inner);
        for (int i = 0; i < yield->operands.count; i++) {
            const ThreadLoop *move = step_of(planner, yield)->moves[i];
            alone &= !move || !move->buffers.count;
        }
    }
    return alone;
}

/* Any exponential after the maximum but the decay, which has its shape. */
static bool is_weight(const Op *op, const Op *maximum) {
    return (op->code == OP_EXP || op->code == OP_EXP2) && maximum &&
           !same_shape(&result_of(op)->shape, &result_of(maximum)->shape);
}

void plan_speculation(Planner *planner, const Op *loop) {
    GroupStep *step = step_of(planner, loop);
    const Deferred *deferred = &step->deferred;
    if (!deferred->scale || !step->full_body || !stays_in_registers(planner, &loop->results) ||
        element_bytes(step_of(planner, deferred->mma)->contraction->unit->left) != 2)
        return;
    Speculation found = {0};
    int weights = 0, marks = 0;
    for (const Op *op = deferred->leader->next; op; op = op->next) {
        if (op != deferred->mma && !is_private(planner, op))
            return;
        weights += is_weight(op, found.maximum);
        marks += op->may_lag;
        if (op->may_lag)
            *(op->code == OP_REDUCE ? &found.reduction : &found.maximum) = op;
        if (step_of(planner, op)->stays_in_threads && operand(op, 0)->op &&
            is_weight(operand(op, 0)->op, found.maximum))
            found.sum = op;
    }
    /* The sum of the weights bounds them, but not a multiple of them. */
    const Value *left = step_of(planner, deferred->mma)->contraction->factors[0].source;
    bool bounded =
        found.sum && defined_by(left, OP_CONVERT) && operand(left->op, 0) == operand(found.sum, 0);
    if (weights != 1 || marks != 2 || !found.reduction || !found.maximum || !bounded ||
        result_of(found.maximum)->type != TYPE_F32 || is_scalar(result_of(found.maximum)) ||
        !reserve_fragments(planner, deferred->mma))
        return;
    found.top = operand(found.maximum, operand(found.maximum, 0)->op != NULL);
    step->speculation = found;
    plan_score_masks(planner, loop);
}
