/* A wgmma goes on while the threads do other work. So they wait for it only before the first
 * operation that needs its result, and meanwhile may start others. They end in order. */
#include "plan/group/planner.h"

static bool loop_reads(const ThreadLoop *thread_loop, const Tile *tile) {
    for (int i = 0; thread_loop && i < thread_loop->reads.count; i++)
        if (thread_loop->reads.items[i].tile == tile)
            return true;
    return false;
}

/* Nothing is left in flight where control flow starts or ends, or where other threads have a say:
 * they may be about to release a stage, or to take their turn. */
static bool needs_result(const Planner *planner, const Op *op, const Op *mma) {
    const GroupStep *step = step_of(planner, op);
    const Tile *tile = planner->group->tiles[result_of(mma)->id];
    bool needs = op->regions[0] || op->code == OP_YIELD || op->code == OP_ASSERT || step->moves ||
                 step->waits_for_peer || step->releases_peer ||
                 (step->contraction && !reads_shared(step->contraction)) ||
                 loop_reads(step->thread_loop, tile);
    /* A vector that is taken from its stage sooner would only hold registers meanwhile. */
    if (step->fed && op->next) {
        const Op *next = op->next;
        while (next->next && !step_of(planner, next)->thread_loop && !next->regions[0])
            next = next->next;
        needs |= needs_result(planner, next, mma);
    }
    for (int side = 0; step->contraction && side < 2; side++)
        needs |= loop_reads(step->contraction->factors[side].thread_loop, tile);
    return needs;
}

static bool may_stay_in_flight(const Planner *planner, const Op *op) {
    const GroupStep *step = step_of(planner, op);
    return reads_shared(step->contraction) && !step->contraction->part_columns &&
           !step->waits_for_peer && !step->releases_peer &&
           !planner->group->tiles[result_of(op)->id]->buffer;
}

/* The operation that waits for it: the first to need it, or one that was issued after it. */
static const Op *awaiting_op(const Planner *planner, const Op *mma) {
    const Op *op = mma->next;
    for (; !needs_result(planner, op, mma); op = op->next) {
        if (step_of(planner, op)->contraction && !step_of(planner, op)->awaited_at)
            return op;
        for (const Op *later = mma->next; later != op; later = later->next)
            if (step_of(planner, later)->awaited_at == op)
                return op;
    }
    return op;
}

static void plan_region(Planner *planner, const Region *region) {
    int products = 0;
    for (const Op *op = region->first; op; op = op->next)
        products += reads_shared(step_of(planner, op)->contraction);
    /* Two are a chain, as in attention's forward pass, which overlaps in other ways. */
    const GroupStep *owner = step_of(planner, region->owner);
    if (products <= 2 || owner->chained || owner->deferred.mma)
        return;
    for (const Op *op = region->last; op; op = op->previous) {
        if (!may_stay_in_flight(planner, op))
            continue;
        GroupStep *step = step_of(planner, op);
        step->awaited_at = awaiting_op(planner, op);
        for (int side = 0; side < 2; side++) {
            Factor *factor = &step->contraction->factors[side];
            if (factor->buffer)
                keep_buffer(planner, factor->buffer, step->awaited_at);
        }
    }
}

void plan_flights(Planner *planner) {
    plan_region(planner, planner->body);
    EACH_OP(op, planner->body)
        for (int side = 0; side < opcode_regions(op->code); side++)
            plan_region(planner, op->regions[side]);
}
