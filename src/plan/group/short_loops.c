/* Much of a short loop with a deferred product is its start and its end, where a warpgroup only
 * waits. If the work between the products is what bounds it, four warpgroups with half the columns
 * cover one another better than two. A launch takes those if it has the rows and the programs. */
#include "plan/group/search.h"

enum { WIDE_ROWS = 256, WIDE_COLUMNS = 64, WIDE_DEPTH_BYTES = 128, LEAST_ROUNDS = 2 };

static bool has_short_loop(const Planner *planner) {
    EACH_OP(op, planner->body) {
        const Deferred *deferred = &step_of(planner, op)->deferred;
        const Span *span = deferred->mma ? op->counters.items[0].span : NULL;
        const SpanPlan *sized = span ? &planner->plan->spans[span->id] : NULL;
        if (sized && !deferred->turns_to_issue && sized->most <= 2 * sized->size)
            return true;
    }
    return false;
}

void add_plan_for_short_loops(const Search *first, const Planner *best, LoopPlan *loop) {
    Context *context = best->context;
    int last = first->loop->counters.count - 1;
    const Span *rows = first->loop->counters.items[last].span;
    if (!rows || loop->choice || first->plan->options->warps != OPTION_AUTO ||
        best->group->order.uneven || !has_short_loop(best))
        return;
    Search search = search_afresh(first);
    size_products(&search, WIDE_ROWS, WIDE_COLUMNS, WIDE_DEPTH_BYTES);
    Planner wide = new_candidate(&search, WARPGROUP_THREAD_BITS + 2);
    const SpanPlan *narrow = &best->plan->spans[rows->id];
    int64_t size = wide.plan->spans[rows->id].size;
    if (size != 2 * narrow->size || narrow->most > size || !plan_candidate(&wide) ||
        wide.spills_registers)
        return;
    Estimator estimator = plan_estimator(wide.plan);
    const Formula *few_rows =
        formula_with(context, FORMULA_LESS, count_formula(&estimator, first->loop, last),
                     (double)narrow->size + 1);
    const Formula *few_programs =
        formula_with(context, FORMULA_LESS, trips_formula(&estimator, first->loop, 1),
                     LEAST_ROUNDS * first->gpu->multiprocessors);
    add_plan_unless(&search, formula_of(context, FORMULA_MAXIMUM, few_rows, few_programs), best,
                    first->plan, &wide, loop);
}
