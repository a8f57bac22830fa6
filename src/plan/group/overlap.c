/* Loops in which work on one product's result leads to another product, as softmax does in
 * attention. Done in order, the tensor cores would idle during that work. This plans what fills
 * them. */
#include "plan/group/planner.h"

enum { EXPONENTIAL_MULTIPLIES = 128 }; /* that tensor cores do in the time of one exp */

static bool is_wgmma(const Planner *planner, const Op *op) {
    return reads_shared(step_of(planner, op)->contraction);
}

/* A branch that only masks the scores on the diagonal is as good as none. */
static bool goes_straight_on(const Planner *planner, const Op *op) {
    return !op->regions[0] || (op->code == OP_IF && is_private(planner, op));
}

/* Whether anything in the body but the product's own sums reads the tile. */
static bool has_other_readers(const Planner *planner, const Op *mma, const Tile *tile) {
    for (int i = 0; i < planner->thread_loops.count; i++) {
        const ThreadLoop *thread_loop = planner->thread_loops.items[i];
        if (!region_within(thread_loop->op->parent, mma->parent) ||
            thread_loop == step_of(planner, mma)->thread_loop)
            continue;
        for (int j = 0; j < thread_loop->reads.count; j++)
            if (thread_loop->reads.items[j].tile == tile)
                return true;
    }
    return false;
}

/* The carried tile that the product alone reads and replaces, in place; or NULL. */
static const Tile *accumulator_of(const Planner *planner, const Op *mma) {
    const Uses *uses = uses_of(planner->plan->analysis, result_of(mma));
    if (uses->count != 1 || uses->items[0].op != mma->parent->last)
        return NULL;
    const Tile *own = planner->group->tiles[result_of(mma)->id];
    const Tile *carried =
        planner->group->tiles[mma->parent->owner->results.items[uses->items[0].index - 1]->id];
    bool in_place = own->in_registers && !own->buffer && carried->in_registers &&
                    !carried->buffer && same_layout(&own->layout, &carried->layout);
    return in_place && !has_other_readers(planner, mma, carried) ? carried : NULL;
}

/* Its right factor must last into the next iteration, and leave that a stage of its own. Only the
 * last iteration's may need padding. */
static bool can_defer(const Planner *planner, const Op *mma) {
    const GroupMma *contraction = step_of(planner, mma)->contraction;
    const Factor *right = &contraction->factors[1];
    Axis depth = right->source->shape.axes[right->depth];
    bool whole = axis_limit(planner->plan, depth) == contraction->depth &&
                 (!depth.span || depth.span->loop == mma->parent->owner);
    return contraction->factors[0].feed == FEED_REGISTERS && is_produced(right) &&
           (right->place != mma || (whole && planner->plan->options->stages != 1)) &&
           accumulator_of(planner, mma);
}

static const Value *scale_of(const Planner *planner, const Op *mma, const Tile *accumulator) {
    const Value *start = operand(mma, 2);
    if (!defined_by(start, OP_MULTIPLY))
        return NULL;
    for (int side = 0; side < 2; side++) {
        const Value *scale = operand(start->op, !side), *source = behind_views(scale, NULL);
        uint32_t varying = varying_axes(planner->plan->analysis, scale);
        if (planner->group->tiles[operand(start->op, side)->id] == accumulator && source != scale &&
            !(varying >> accumulator->layout.registers.at[0].axis & 1))
            return uses_of(planner->plan->analysis, operand(start->op, side))->count == 1 ? scale
                                                                                          : NULL;
    }
    return NULL;
}

bool reserve_fragments(Planner *planner, const Op *mma) {
    const ThreadLoop *left = step_of(planner, mma)->contraction->factors[0].thread_loop;
    return reserve_registers(planner, live_registers(&left->layout, &left->extents) / 2);
}

/* A last product that only the next iteration reads is issued there, behind the product before
 * it, and runs while the threads work on that one's result. */
static void defer_product(Planner *planner, const Op *loop) {
    const GroupMma *leader = NULL, *last = NULL;
    int products = 0;
    for (const Op *op = loop->regions[0]->first; op; op = op->next) {
        if (!goes_straight_on(planner, op) || step_of(planner, op)->leaves)
            return;
        if (is_wgmma(planner, op)) {
            products++;
            leader = last;
            last = step_of(planner, op)->contraction;
        }
    }
    if (!leader || leader->part_columns || last->part_columns || !can_defer(planner, last->op) ||
        !reserve_registers(planner, 0))
        return;
    const Tile *accumulator = accumulator_of(planner, last->op);
    const Value *scale = scale_of(planner, last->op, accumulator);
    /* Many products hide one another (in_flight.c), unless an online softmax lies before the last.
     */
    if (products > 2 && !scale)
        return;
    planner->group->defers = true;
    bool adds_on = planner->group->tiles[operand(last->op, 2)->id] == accumulator;
    step_of(planner, loop)->deferred =
        (Deferred){last->op,
                   leader->op,
                   accumulator,
                   scale,
                   .early = adds_on && element_bytes(last->unit->left) <= 2 &&
                            reserve_fragments(planner, last->op),
                   .turns_to_issue = leader->depth + last->columns > EXPONENTIAL_MULTIPLIES};
}

/* Two warpgroups that start together would want the tensor cores together, and then leave them idle
 * together. In ping-pong only one at a time does the work between two products. */
static void plan_ping_pong(Planner *planner, const Op *product) {
    const Op *next = product->next;
    bool reduces = false;
    for (; next->code != OP_YIELD && next->code != OP_MMA && goes_straight_on(planner, next);
         next = next->next)
        reduces |= next->code == OP_REDUCE;

    /* Warpgroups that share rows reduce them together. */
    if (reduces && is_wgmma(planner, next) &&
        !step_of(planner, product)->contraction->product.split_bits)
        planner->group->ping_pong = step_of(planner, product)->waits_for_peer =
            step_of(planner, next)->releases_peer = true;
}

void plan_overlap(Planner *planner) {
    EACH_OP(op, planner->body) {
        /* Four warpgroups hide one another's products, and have no registers to spare. */
        if (runs_to_end(op) && planner->thread_bits <= WARPGROUP_THREAD_BITS + 1)
            defer_product(planner, op);
        if (runs_to_end(op) && planner->gpu->warp_size)
            plan_late_sums(planner, op);
        if (step_of(planner, op)->deferred.mma)
            plan_speculation(planner, op);
        if (is_wgmma(planner, op) && planner->group->tensor_maps > 0 &&
            planner->thread_bits == WARPGROUP_THREAD_BITS + 1)
            plan_ping_pong(planner, op);
    }
}
