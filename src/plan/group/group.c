/* Chooses tile sizes and the number of threads, by planning candidates and keeping the cheapest. */
#include "plan/group/search.h"

static void add_free_spans(Search *search, const Op *loop) {
    for (int i = 0; i < loop->counters.count; i++) {
        const Span *span = loop->counters.items[i].span;
        SpanPlan *plan = span ? span_plan(search, span) : NULL;
        if (!plan || plan->size != 0)
            continue;
        PUSH(search->plan->context, search->free, span);
        /* Padding a short axis costs a group less than a second tile would. */
        if (plan->most <= SHORT_AXIS)
            plan->count = plan->most;
    }
}

int asked_thread_bits(const Search *search) {
    int64_t warps = search->plan->options->warps;
    int threads = group_threads(search->plan->context, search->gpu, warps, 1 << USUAL_THREAD_BITS);
    return bits_for(threads + 1) - 1;
}

int most_thread_bits(const Search *search) {
    return bits_for(search->gpu->max_threads + 1) - 1;
}

Search search_afresh(const Search *first) {
    Search search = *first;
    search.plan = fork_plan(first->plan);
    search.candidates.count = search.candidates.capacity = 0;
    search.candidates.items = NULL;
    for (int i = 0; i < search.free.count; i++)
        span_plan(&search, search.free.items[i])->size = 0;
    return search;
}

void plan_group(Plan *plan, LoopPlan *loop) {
    Search search = {.plan = plan, .loop = loop->loop, .gpu = plan->target->gpu};
    bool products = false;
    add_free_spans(&search, loop->loop);
    EACH_OP(op, loop->loop->regions[0]) {
        add_free_spans(&search, op);
        products |= op->code == OP_MMA && !is_plain_sum(plan, op);
    }
    search.folds = !products;
    search.element_bits = thread_element_bits(&search);
    if (products && plan_chains(&search, loop))
        return;
    if (products)
        search_with_products(&search);
    else
        search_without_products(&search);
    const Planner *best = cheapest(&search);
    if (!best)
        fail(plan->context, FAULT_TARGET, loop->loop->position, "try fewer warps",
             "the device's shared memory is too small for this loop's reductions");
    adopt_candidate(&search, best, plan, loop);
    if (products)
        add_rival_plans(&search, best, loop);
    else
        add_plan_for_plenty(&search, best, loop);
    add_plan_for_short_loops(&search, best, loop);
}
