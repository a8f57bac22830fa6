/* A loop that multiplies often carries a sum of rows, as softmax's denominator. If nothing else
 * reads that, each thread carries its own part, and they add their parts once, after the loop. */
#include "plan/group/planner.h"

#include "ir/scalar.h"
#include "prep/rewrite.h"

static bool has_one_use(const Planner *planner, const Value *value) {
    return uses_of(planner->plan->analysis, value)->count == 1;
}

/* Whether it is exp(a - maximum(a, b)), in some base. A factor that could be infinite would make
 * NaN of a part that is 0. */
static bool is_decay(const Value *value) {
    const Op *power = behind_views(value, NULL)->op;
    bool exponential = power && (power->code == OP_EXP || power->code == OP_EXP2);
    const Op *gap = exponential ? operand(power, 0)->op : NULL;
    Bits bits;
    if (gap && gap->code == OP_MULTIPLY && is_constant(operand(gap, 1), &bits) &&
        bits_to_double(bits, value->type) > 0)
        gap = operand(gap, 0)->op;
    const Op *top = gap && gap->code == OP_SUBTRACT ? operand(gap, 1)->op : NULL;
    return top && top->code == OP_MAXIMUM &&
           (operand(top, 0) == operand(gap, 0) || operand(top, 1) == operand(gap, 0));
}

/* The term in carried + term, or carried * decay + term; or NULL. */
static const Value *added_term(const Op *sum, const Value *carried) {
    for (int side = 0; sum && side < 2; side++) {
        if (sum->code == OP_ADD && operand(sum, side) == carried)
            return operand(sum, !side);
        if (sum->code == OP_MULTIPLY_ADD && operand(sum, side) == carried &&
            is_decay(operand(sum, !side)))
            return operand(sum, 2);
    }
    return NULL;
}

static void find_late_sum(Planner *planner, const Op *loop, int index) {
    const Region *body = loop->regions[0];
    Tile *const *tiles = planner->group->tiles;
    const Value *carried = body->arguments.items[1 + index], *next = operand(body->last, 1 + index);
    const Value *term = added_term(next->op, carried);
    if (!term || !has_one_use(planner, carried) || !has_one_use(planner, next) || tiles[next->id])
        return;
    while (defined_by(term, OP_VIEW) && has_one_use(planner, term) && !tiles[term->id])
        term = operand(term->op, 0);
    if (!defined_by(term, OP_REDUCE) || term->op->combiner != OP_ADD || term->op->parent != body ||
        !has_one_use(planner, term) || is_scalar(term) || !is_float(term->type))
        return;
    GroupStep *step = step_of(planner, term->op);
    const Tile *tile = tiles[carried->id];
    if (step->in_order || step->buffer || tiles[term->id]->buffer || tile->buffer)
        return;
    uint32_t threads = threads_along(&step->thread_loop->layout, term->op->reduced);
    if (threads & ~copying_threads(&tile->layout))
        return;
    step->stays_in_threads = true;
    PUSH(planner->context, step_of(planner, loop)->late_sums, ((LateSum){tile, threads}));
}

void plan_late_sums(Planner *planner, const Op *loop) {
    for (int i = 0; planner->contractions.count && i < loop->results.count; i++)
        find_late_sum(planner, loop, i);
}

/* In a loop without products the threads keep any reduction's parts, which spares them its
 * barriers. An inner loop with other bounds in each round might not run in the last. */
void plan_deferred_fold(Planner *planner, const Op *fold) {
    GroupStep *step = step_of(planner, fold);
    const Tile *tile = planner->group->tiles[result_of(fold)->id];
    if (!fold->may_defer || !planner->folds || !planner->gpu->warp_size ||
        (tile && (!tile->in_registers || tile->buffer)) ||
        !threads_along(&step->thread_loop->layout, fold_of(fold).axes))
        return;
    const Op *nest = NULL;
    double trips = 1;
    for (const Op *loop = fold->parent->owner; runs_to_end(loop); loop = loop->parent->owner) {
        bool steady = true;
        for (const Op *inner = fold->parent->owner; inner != loop; inner = inner->parent->owner)
            steady &= !defined_within(operand(inner, 0), loop->regions[0]) &&
                      !defined_within(operand(inner, 1), loop->regions[0]);
        if (!steady || loop->counters.items[0].step != 1)
            break;
        nest = loop;
        trips *= expected_trips(planner->plan, loop, 0);
    }
    step->deferred_in = trips > 1 ? nest : NULL;
}
