/* One candidate of the search: the passes that plan it, what is tried if it does not fit, and how
 * it becomes the loop's plan. */
#include "plan/group/search.h"

enum {
    CROWDED = 3, /* groups on a multiprocessor */
    SHARING_WARPS = 4,
    MOST_WRITTEN_ACCESSES = 640, /* the device's compiler takes about 10 ms for each */
    COMPACT_REGISTER_BITS = 3,
};

bool plan_candidate(Planner *planner) {
    const Function *function = planner->plan->function;
    GroupPlan *group = planner->group = NEW(planner->context, GroupPlan);
    *group = (GroupPlan){.gpu = planner->gpu, .threads = 1 << planner->thread_bits, .programs = 1};
    group->tiles = NEW_ARRAY(planner->context, Tile *, function->value_count);
    group->foreseeable = NEW_ARRAY(planner->context, bool, function->value_count);
    group->steps = NEW_ARRAY(planner->context, GroupStep, function->op_count);
    classify_accesses(planner);
    choose_stored_tiles(planner);
    find_foreseeable(planner);
    make_thread_loops(planner);
    plan_contractions(planner);
    spread_layouts(planner);
    plan_feeds(planner);
    plan_conversions(planner);
    plan_parts(planner);
    plan_loops(planner);
    plan_order(planner);
    plan_staged_scales(planner);
    plan_overlap(planner);
    plan_flights(planner);
    if (!plan_cluster(planner) || !plan_teams(planner) || !plan_resources(planner))
        return false;
    plan_held_pieces(planner);
    place_barriers(planner);
    estimate_cost(planner);
    return true;
}

int register_bits(const Gpu *gpu, int thread_bits) {
    return !gpu->warp_size ? 4 : thread_bits > USUAL_THREAD_BITS ? 5 : 6;
}

/* Whether its loop has one iteration for each of a loop round it, so that only producers, which go
 * through both, can run ahead. */
static bool has_no_loop_to_fill(const Planner *planner, const Factor *factor) {
    const Op *loop = factor->place->parent->owner;
    return loop->code == OP_FOR && loop->parent->owner->code == OP_FOR &&
           expected_trips(planner->plan, loop, 0) <= 1;
}

/* Many small groups cover each other's waits, and start sooner without producers. But only the
 * copy engine can keep an evict-first factor from filling the cache: ptxas 13.0 turns some cp.async
 * that have a cache policy into illegal instructions. */
static bool wants_producers(const Planner *planner) {
    const GroupPlan *group = planner->group;
    for (int i = 0; i < group->factors.count; i++)
        if (group->factors.items[i]->evict_first || is_addend(group->factors.items[i]) ||
            has_no_loop_to_fill(planner, group->factors.items[i]))
            return true;
    return group->resident < CROWDED;
}

Planner new_candidate(const Search *search, int thread_bits) {
    return (Planner){search->plan->context,
                     fork_plan(search->plan),
                     search->loop,
                     search->loop->regions[0],
                     search->gpu,
                     .thread_bits = thread_bits,
                     .register_bits = register_bits(search->gpu, thread_bits),
                     .folds = search->folds,
                     .row_to_a_thread = search->row_to_a_thread,
                     .form.cluster = NO_CLUSTER,
                     .staged_stores = true};
}

/* The accesses of tensors that the code spells out, lane by lane. */
static int64_t written_accesses(const Planner *planner) {
    int64_t count = 0;
    for (int i = 0; i < planner->thread_loops.count; i++) {
        const ThreadLoop *thread_loop = planner->thread_loops.items[i];
        int bodies = 1 + step_of(planner, thread_loop->op->parent->owner)->full_body;
        count += bodies * thread_loop->accesses *
                 live_registers(&thread_loop->layout, &thread_loop->extents);
    }
    return count;
}

/* Plans `compact` with so few registers for each tile, and takes it if it leaves no more than that
 * share of the code. */
static bool shorten_code(Planner *planner, Planner compact, int register_bits, double share) {
    compact.compact = true;
    compact.register_bits = register_bits;
    if (!plan_candidate(&compact) ||
        (double)written_accesses(&compact) > share * (double)written_accesses(planner))
        return false;
    *planner = compact;
    return true;
}

/* Shorter loops run slower, so they are only for a great many stored tiles. */
static void keep_code_short(Planner *planner, const Planner *unplanned) {
    int bits = COMPACT_REGISTER_BITS;
    if (written_accesses(planner) <= MOST_WRITTEN_ACCESSES ||
        !shorten_code(planner, *unplanned, bits, 0.5))
        return;
    while (--bits >= 0 && written_accesses(planner) > MOST_WRITTEN_ACCESSES / 2)
        shorten_code(planner, *unplanned, bits, 0.625);
}

void try_threads(Search *search, int thread_bits) {
    for (int memory_saving = 0; memory_saving < 3; memory_saving++) {
        Planner unplanned = new_candidate(search, thread_bits);
        unplanned.staged_stores = memory_saving == 0;
        unplanned.scalar_only = memory_saving == 2;
        Planner planner = unplanned, unaided = unplanned;
        if (!plan_candidate(&planner))
            continue;
        unaided.no_producers = true;
        if (planner.group->producer_threads > 0 && !wants_producers(&planner) &&
            plan_candidate(&unaided))
            planner = unaided;
        keep_code_short(&planner, &unplanned);
        PUSH(planner.context, search->candidates, planner);
        return;
    }
}

const Planner *cheapest(const Search *search) {
    const Planner *best = NULL;
    for (int i = 0; i < search->candidates.count; i++)
        if (!best || search->candidates.items[i].cost < best->cost)
            best = &search->candidates.items[i];
    return best;
}

int64_t program_size(const Planner *planner) {
    int64_t size = 1;
    for (int i = 0; i < planner->loop->counters.count; i++)
        size = saturating_product(
            size, axis_limit(planner->plan, (Axis){planner->loop->counters.items[i].span, 1}));
    return size;
}

/* A multiprocessor holds fewer groups than warps, and starts them more slowly. */
static void share_group(const Planner *planner, LoopPlan *loop) {
    GroupPlan *group = loop->group;
    if (group->threads != planner->gpu->warp_size || group->buffers.count ||
        planner->barriers.count || group->private_copies.count || group->factors.count ||
        expected_programs(planner) < FULL_ROUNDS * planner->gpu->multiprocessors)
        return;
    group->programs = SHARING_WARPS;
    note_decision(planner->plan, loop,
                  (Decision){loop->loop->position.line, "four programs share a group",
                             .reason = "each needs only a warp"});
}

void adopt_candidate(const Search *search, const Planner *planner, Plan *plan, LoopPlan *loop) {
    for (int i = 0; i < search->free.count; i++) {
        SpanPlan *span = &plan->spans[search->free.items[i]->id];
        span->size = planner->plan->spans[search->free.items[i]->id].size;
        span->reason = search->folds
                           ? "it gives each thread enough to load, and the GPU enough programs"
                           : "the cheapest candidate that fits registers and shared memory";
    }
    loop->mapping = MAPPING_GROUP;
    loop->group = planner->group;
    report_plan(planner, loop);
    plan_private_copies(plan, loop);
    share_group(planner, loop);
}

void add_plan_unless(const Search *search, const Formula *few, const Planner *best,
                     const Plan *plan, const Planner *large, LoopPlan *loop) {
    Context *context = best->context;
    LoopPlan *rival = NEW(context, LoopPlan);
    *rival = (LoopPlan){loop->loop, .reason = loop->reason};
    adopt_candidate(search, large, large->plan, rival);
    Alternative plans[] = {{describe_candidate(best), .guard = few, .plan = plan, .loop = loop},
                           {describe_candidate(large), .plan = large->plan, .loop = rival}};
    loop->choice = NEW(context, Choice);
    *loop->choice = (Choice){loop->loop->position.line,
                             {duplicate(context, plans, 2, sizeof *plans), 2, 2},
                             .kept = EVERY_ALTERNATIVE};
}
