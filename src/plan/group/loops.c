/* The loops inside a program. */
#include "plan/group/planner.h"

#include "prep/rewrite.h"

static void plan_full_body(Planner *planner, const Op *loop) {
    const Region *body = loop->regions[0];
    FullTile option = planner->plan->options->full_tile;
    const Span *span = loop->counters.items[0].span;
    if (!runs_to_end(loop) || (!span && planner->contractions.count < 2) ||
        option == FULL_TILE_OFF || (option == FULL_TILE_AUTO && !planner->gpu->warp_size))
        return;
    bool masks = false;
    EACH_OP(op, body) {
        if (is_sequential_loop(op))
            return;
        const GroupStep *step = step_of(planner, op);
        bool scale = op->code == OP_LOAD && step_of(planner, loop)->adds_parts &&
                     !span_axes(&result_of(op)->shape, span);
        masks |= step->thread_loop && !step->contraction && !scale;
        for (int i = 0; i < step->factors.count; i++)
            masks |= step->factors.items[i]->feed <= FEED_THREADS &&
                     step->factors.items[i]->feed != FEED_SHARED;
    }
    if (masks)
        find_guards(planner, loop);
    /* A range has no short tile, so only its guards make a difference. */
    step_of(planner, loop)->full_body =
        span ? masks || option == FULL_TILE_ON : step_of(planner, loop)->guards.count > 0;
}

/* Whether it adds onto a tile that the loop carries in the same registers, from stages alone. */
static bool adds_in_place(const Planner *planner, const Op *loop, const Op *op) {
    const GroupMma *contraction = step_of(planner, op)->contraction;
    if (!reads_shared(contraction) || contraction->part_columns)
        return false;
    const Value *sums = operand(op, 2), *result = result_of(op);
    const Tile *carried = planner->group->tiles[sums->id], *own = planner->group->tiles[result->id];
    bool staged = true;
    for (int side = 0; side < 2; side++) {
        const Factor *factor = &contraction->factors[side];
        staged &= factor->feed == FEED_BULK || factor->feed == FEED_SHARED ||
                  (factor->buffer && factor->place != op) || factor->feed == FEED_GATHER;
    }
    return staged && !sums->op && sums->region == loop->regions[0] &&
           operand(loop->regions[0]->last, sums->index) == result &&
           uses_of(planner->plan->analysis, sums)->count == 1 &&
           uses_of(planner->plan->analysis, result)->count == 1 && carried->in_registers &&
           !carried->buffer && !own->buffer;
}

static bool can_chain(const Planner *planner, const Op *loop) {
    const GroupStep *step = step_of(planner, loop);
    int products = 0;
    EACH_OP(op, loop->regions[0]) {
        bool adds = adds_in_place(planner, loop, op);
        if (!adds && (step_of(planner, op)->thread_loop || op->regions[0] ||
                      (op->code != OP_YIELD && !op->results.count)))
            return false;
        products += adds;
    }
    return step->feeds && !step->full_body && !step->copies.count &&
           products == loop->results.count && planner->plan->options->stages != 1;
}

static bool adds_parts(const Planner *planner, const Op *loop) {
    bool all = step_of(planner, loop)->feeds && loop->results.count &&
               loop->results.count == planner->contractions.count;
    for (int i = 0; all && i < planner->contractions.count; i++) {
        const GroupMma *each = planner->contractions.items[i];
        const Tile *sums = planner->group->tiles[loop->results.items[i]->id];
        all = each->part_columns && each->op->parent->owner == loop && sums && sums->in_registers &&
              same_shape(&sums->value->shape, &result_of(each->op)->shape);
    }
    return all;
}

/* Whether the outer loop's sums go through the inner one, and can stay in their registers. */
static bool hands_down(const Planner *planner, const Op *outer, const Op *inner) {
    const Region *body = outer->regions[0];
    bool hands = inner->results.count == outer->results.count;
    for (int i = 0; hands && i < outer->results.count; i++) {
        const Tile *own = planner->group->tiles[outer->results.items[i]->id];
        const Tile *handed = planner->group->tiles[inner->results.items[i]->id];
        hands = operand(inner, 2 + i) == body->arguments.items[1 + i] &&
                operand(body->last, 1 + i) == inner->results.items[i] && own->in_registers &&
                !own->buffer && same_layout(&own->layout, &handed->layout);
    }
    return hands;
}

/* The chained loop that is all a loop's work, as a convolution's channels are for each tap; or
 * NULL. Its bounds, and those of any in it, are the same each time. */
static const Op *find_nested_chain(const Planner *planner, const Op *loop) {
    const Region *body = loop->regions[0];
    const Op *nested = NULL;
    for (const Op *op = body->first; op != body->last; op = op->next) {
        const GroupStep *step = step_of(planner, op);
        if (step->chained && !nested && !step->factors.count)
            nested = op;
        else if (step->thread_loop || op->regions[0] || op->results.count != 1 ||
                 !planner->group->foreseeable[result_of(op)->id])
            return NULL;
    }
    for (const Op *inner = nested; inner; inner = step_of(planner, inner)->nested)
        if (defined_within(operand(inner, 0), body) || defined_within(operand(inner, 1), body))
            return NULL;
    return nested && runs_to_end(loop) && hands_down(planner, loop, nested) ? nested : NULL;
}

/* Its factors are all awaited at once and released at once, so one ring of mbarriers will do. */
static void join_rings(Planner *planner, const Op *chain) {
    Factor *first = NULL, *last = NULL;
    for (int i = 0; i < planner->group->factors.count; i++) {
        Factor *factor = planner->group->factors.items[i];
        if (factor->feed != FEED_BULK || factor->place->parent != chain->regions[0])
            continue;
        if (last)
            last->followed = true;
        factor->leader = first;
        first = first ? first : factor;
        last = factor;
    }
}

/* The last product must have a factor from the copy engine, which then releases the joint stage. */
static void plan_look_ahead(Planner *planner, const Op *loop) {
    const GroupMma *last = planner->contractions.items[planner->contractions.count - 1];
    bool releases = false;
    for (int side = 0; side < 2; side++)
        releases |= last->factors[side].feed == FEED_BULK && last->factors[side].place == last->op;
    if (!releases)
        return;
    join_rings(planner, loop);
    step_of(planner, loop)->looks_ahead_at = last->op;
}

/* A bias, say, which would otherwise keep the whole epilogue waiting for memory. */
static void load_early(Planner *planner, const Op *chain) {
    for (const Op *op = chain->next; op && !op->regions[0]; op = op->next) {
        GroupStep *step = step_of(planner, op);
        if (op->code != OP_LOAD || !step->thread_loop || is_scalar(result_of(op)) || step->ordered)
            continue;
        const Tile *tile = planner->group->tiles[result_of(op)->id];
        step->early = tile->in_registers && !tile->buffer &&
                      2 * tile_elements(planner->plan, &result_of(op)->shape) <=
                          tile_elements(planner->plan, &result_of(chain)->shape);
        for (int i = 0; i < op->operands.count; i++)
            step->early &= planner->group->foreseeable[operand(op, i)->id];
    }
}

/* Of an innermost loop, and of those round it that only repeat it. */
static void plan_chain(Planner *planner, const Op *loop) {
    step_of(planner, loop)->chained = true;
    join_rings(planner, loop);
    for (const Op *outer;
         (outer = loop->parent->owner)->code == OP_FOR && find_nested_chain(planner, outer) == loop;
         loop = outer) {
        step_of(planner, outer)->chained = true;
        step_of(planner, outer)->nested = loop;
    }
    if (loop->parent == planner->body && planner->form.lone)
        load_early(planner, loop);
}

/* Producers are ahead, and would wait for ever for a group that has left. So it leaves only where
 * they come to the same assert, and can work it out too. */
static bool may_leave(const Planner *planner, const Op *assertion) {
    for (int i = 0; i < planner->group->factors.count; i++)
        if (is_produced(planner->group->factors.items[i]))
            return assertion->parent == planner->body &&
                   planner->group->foreseeable[operand(assertion, 0)->id];
    return true;
}

void plan_loops(Planner *planner) {
    for (int i = 0; i < planner->group->factors.count; i++) {
        Factor *factor = planner->group->factors.items[i];
        const Op *owner = factor->place->parent->owner;
        if (factor->feed == FEED_COPY)
            PUSH(planner->context, step_of(planner, owner)->copies, factor);
        for (; is_produced(factor) && owner != planner->loop; owner = owner->parent->owner)
            step_of(planner, owner)->feeds = true;
    }
    EACH_OP(op, planner->body) {
        if (op->code == OP_FOR) {
            step_of(planner, op)->adds_parts = adds_parts(planner, op);
            plan_full_body(planner, op);
            if (can_chain(planner, op))
                plan_chain(planner, op);
            if (step_of(planner, op)->adds_parts)
                plan_look_ahead(planner, op);
        }
        step_of(planner, op)->leaves = op->code == OP_ASSERT && may_leave(planner, op);
    }
}
