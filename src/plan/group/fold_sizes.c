/* Sizes the spans that no product sizes: all those of a program that only folds, scans or moves
 * elements. Each thread should have enough to load, and the GPU enough programs. */
#include "plan/group/search.h"

enum {
    LARGEST_STORED_TILE = 8192,
    PICKING_DEPTH = 16,
    THREAD_ELEMENT_BITS = 4, /* enough loads in flight for each thread, in few registers */
    UNLOOPED_REGISTER_BITS = 2,
    MANY_TILES = 24,
    LEAST_TILE_BITS = 9, /* programs are not made smaller than this to fill the machine */
};

/* Whether a tile that is too large to store is computed only where takes pick from it. */
static bool is_only_picked_from(const Plan *plan, const Value *tile, int depth) {
    if (!depth || known_elements(&tile->shape) <= LARGEST_STORED_TILE || !can_be_lazy(tile->op))
        return false;
    const Uses *uses = uses_of(plan->analysis, tile);
    for (const Use *use = uses->items; use < uses->items + uses->count; use++)
        if (!(use->op->code == OP_TAKE && use->index == 0) &&
            !(use->op->results.count && is_only_picked_from(plan, result_of(use->op), depth - 1)))
            return false;
    return true;
}

int largest_tile_bits(const Search *search, const Span *span) {
    int bits = 0;
    EACH_OP(op, search->loop->regions[0]) {
        const Shape *shape = opcode_has(op->code, WRITES_MEMORY)        ? accessed_shape(op)
                             : op->code != OP_VIEW && op->results.count ? &result_of(op)->shape
                                                                        : NULL;
        if (!shape || (span && !span_axes(shape, span)) ||
            (op->results.count && is_only_picked_from(search->plan, result_of(op), PICKING_DEPTH)))
            continue;
        Extents extents = extents_of(search->plan, shape);
        bits = (int)larger(bits, padded_bits(&extents));
    }
    return bits;
}

/* Doubles a span's size while its tiles stay small enough, and its programs many enough. */
static void grow_span(Search *search, const Span *span) {
    SpanPlan *plan = span_plan(search, span);
    int target = asked_thread_bits(search) + search->element_bits;
    while (plan->size < plan->count && plan->size < INT64_C(1) << target) {
        int bits = largest_tile_bits(search, span);
        /* Where other counters may make up the plenty, this one may be only just large. */
        bool plenty = search->plenty &&
                      (plan->most > SIZED_AXIS || search->loop->counters.count > 1) &&
                      (plan->size < SIZED_AXIS || search->loop->counters.count == 1);
        bool few = span->loop == search->loop && !plenty &&
                   plan->count / plan->size < FULL_ROUNDS * search->gpu->multiprocessors;
        if (bits >= target || (few && bits >= LEAST_TILE_BITS))
            break;
        plan->size *= 2;
    }
}

static bool folds_any(const Search *search) {
    EACH_OP(op, search->loop->regions[0])
        if (combined_axes(op))
            return true;
    return false;
}

/* In a program that only moves elements: the length of the rows of a plane that the axis steps
 * through, if they are a short span's. Otherwise 0. */
static int64_t short_rows_of_plane(const Search *search, const Op *access, int axis) {
    int rank = access->tensor->rank, inner = accessed_shape(access)->rank - 1;
    while (inner >= 0 && access_class(search->plan, access, inner) != ACCESS_CONTIGUOUS)
        inner--;
    const Span *row = inner < 0 ? NULL : accessed_shape(access)->axes[inner].span;
    bool steps = row && !folds_any(search) && rank > 2 && inner != axis &&
                 varying_axes(search->plan->analysis, index_operand(access, rank - 2)) >> axis & 1;
    return steps && span_plan(search, row)->most <= SHORT_AXIS ? span_plan(search, row)->most : 0;
}

/* Whether another access has lines of elements for each of this one's, as the partial sums of
 * attention have for each of their maxima. */
static bool is_minor_access(const Search *search, const Op *access, const Span *span) {
    const Shape *own = accessed_shape(access);
    EACH_OP(op, search->loop->regions[0])
        if (is_access(op) && span_axes(accessed_shape(op), span) &&
            accessed_shape(op)->rank > own->rank &&
            known_elements(accessed_shape(op)) / LINE_BYTES >= known_elements(own))
            return true;
    return false;
}

/* How many elements make a cache line, if it runs along memory in a tile that has other axes to
 * compete with; else 1. */
static int64_t line_elements(const Search *search, const Span *span) {
    EACH_OP(op, search->loop->regions[0]) {
        for (int axis = 0; is_access(op) && axis < accessed_shape(op)->rank; axis++) {
            if (accessed_shape(op)->rank > 1 && accessed_shape(op)->axes[axis].span == span &&
                access_class(search->plan, op, axis) == ACCESS_CONTIGUOUS &&
                !is_minor_access(search, op, span))
                return LINE_BYTES / smaller(element_bytes(op->tensor->type), 4);
            int64_t row = accessed_shape(op)->axes[axis].span == span
                              ? short_rows_of_plane(search, op, axis)
                              : 0;
            if (row)
                return larger(1, LINE_BYTES / element_bytes(op->tensor->type) / row);
            int inner = contiguous_axis(search->plan, op);
            if (accessed_shape(op)->axes[axis].span == span && axis < inner - 1 &&
                continues_rows(search->plan, op, axis))
                return larger(1, (LINE_BYTES / element_bytes(op->tensor->type)) >>
                                     bits_for(accessed_shape(op)->axes[inner].length));
        }
    }
    return 1;
}

int64_t sector_elements(const Search *search, const Span *span) {
    return line_elements(search, span) * SECTOR_BYTES / LINE_BYTES;
}

/* Whether the large tiles with this span can all be computed a block at a time, and not stored. */
static bool only_passes_through(const Search *search, const Span *span) {
    EACH_OP(op, search->loop->regions[0]) {
        for (int i = 0; i < op->results.count && !can_be_lazy(op); i++) {
            const Shape *shape = &op->results.items[i]->shape;
            Extents extents = extents_of(search->plan, shape);
            if (span_axes(shape, span) &&
                padded_bits(&extents) >= asked_thread_bits(search) + search->element_bits)
                return false;
        }
    }
    return search->folds;
}

static bool is_reduced(const Search *search, const Span *span) {
    EACH_OP(op, search->loop->regions[0])
        if (op->code == OP_REDUCE && op->reduced & span_axes(&operand(op, 0)->shape, span))
            return true;
    return false;
}

static bool stores_little(const Search *search) {
    EACH_OP(op, search->loop->regions[0])
        if (op->code == OP_STORE && 2 * known_elements(accessed_shape(op)) > SHORT_AXIS)
            return false;
    return true;
}

static bool folds_columns(const Search *search) {
    EACH_OP(op, search->loop->regions[0])
        if (op->code == OP_REDUCE && op->reduced &&
            !(op->reduced >> (operand(op, 0)->shape.rank - 1)))
            return true;
    return false;
}

/* Whether it reduces one tile, and only stores the results. */
static bool only_folds(const Search *search) {
    int reductions = 0;
    EACH_OP(op, search->loop->regions[0]) {
        reductions += op->code == OP_REDUCE || op->code == OP_ARG_REDUCE;
        if (op->regions[0])
            return false;
    }
    return reductions == 1 && stores_little(search);
}

/* Those along memory start at a cache line, or in a large tile at a sector. Then inner spans grow
 * first, which keeps programs many, and those that are reduced, which keeps atomics few. */
void grow_remaining_spans(Search *search) {
    LIST(const Span *) remaining = {0};
    for (int i = search->free.count - 1; i >= 0; i--) {
        const Span *span = search->free.items[i];
        SpanPlan *plan = span_plan(search, span);
        if (plan->size != 0)
            continue;
        PUSH(search->plan->context, remaining, span);
        plan->size = 1;
        while (plan->size < smaller(plan->count, line_elements(search, span)) &&
               largest_tile_bits(search, span) < asked_thread_bits(search) + search->element_bits)
            plan->size *= 2;
        int64_t sector = sector_elements(search, span);
        while (plan->size < smaller(plan->count, sector) && only_passes_through(search, span))
            plan->size *= 2;
        while (plan->size < smaller(plan->count, line_elements(search, span)) && search->plenty &&
               only_folds(search) &&
               largest_tile_bits(search, span) <
                   USUAL_THREAD_BITS + register_bits(search->gpu, USUAL_THREAD_BITS))
            plan->size *= 2;
    }
    for (int pass = 0; pass < 2; pass++)
        for (int i = 0; i < remaining.count; i++)
            if (pass || remaining.items[i]->loop != search->loop ||
                is_reduced(search, remaining.items[i]))
                grow_span(search, remaining.items[i]);
}

/* More threads than usual only where that keeps the largest tile in registers. */
void search_without_products(Search *search) {
    grow_remaining_spans(search);
    int bits = largest_tile_bits(search, NULL);
    int64_t thread_bits = larger(smaller(bits - 2, 7), bits - search->element_bits);
    if (thread_bits > USUAL_THREAD_BITS)
        thread_bits = larger(USUAL_THREAD_BITS, bits - search->element_bits - 1 -
                                                    (search->plenty && only_folds(search)));
    if (search->plan->options->warps != OPTION_AUTO)
        thread_bits = asked_thread_bits(search);
    try_threads(search, (int)smaller(larger(thread_bits, WARP_BITS), most_thread_bits(search)));
    /* With a great many stored tiles, the device's compiler is slow on a loop for each, and on many
     * registers for each. */
    int unlooped_bits = bits - UNLOOPED_REGISTER_BITS;
    if (search->candidates.count && search->candidates.items[0].tiles.count > MANY_TILES &&
        unlooped_bits > WARP_BITS && unlooped_bits > search->candidates.items[0].thread_bits &&
        search->plan->options->warps == OPTION_AUTO && search->gpu->warp_size &&
        unlooped_bits <= most_thread_bits(search)) {
        try_threads(search, unlooped_bits);
        search->candidates.items[0] = search->candidates.items[search->candidates.count - 1];
        search->candidates.count = 1;
    }
}

static void search_with_row_to_a_thread(Search *search) {
    search->row_to_a_thread = true;
    grow_remaining_spans(search);
    try_threads(search, (int)smaller(PAIR_THREAD_BITS, most_thread_bits(search)));
}

/* Programs are kept small in case a large axis is just a few hundred long. A launch in which it is
 * far longer would spend its time starting them, so it gets a plan with larger ones. */
void add_plan_for_plenty(const Search *first, const Planner *best, LoopPlan *loop) {
    Context *context = best->context;
    if (first->plan->options->warps != OPTION_AUTO)
        return;
    Search search = search_afresh(first);
    search.plenty = true;
    double paired_rounds = size_pairs(search.plan, search.loop);
    bool pairs = paired_rounds > 0;
    if (pairs)
        search_with_row_to_a_thread(&search);
    else
        search_without_products(&search);
    const Planner *large = cheapest(&search);
    if (!large ||
        (!pairs && program_size(large) < (only_folds(first) ? 2 : 4) * program_size(best)) ||
        large->spills_registers)
        return;
    Estimator estimator = plan_estimator(large->plan);
    /* The smaller the other plan's programs, the sooner these are better; but not for rows that are
     * folded and stored, of which each thread would then store too little at a time. */
    int64_t rounds =
        smaller(FULL_ROUNDS,
                larger(1, 4 * FULL_ROUNDS / larger(1, program_size(large) / program_size(best))));
    if (folds_any(first) && !stores_little(first))
        rounds = FULL_ROUNDS;
    const Formula *few =
        formula_with(context, FORMULA_LESS, trips_formula(&estimator, loop->loop, 1),
                     first->gpu->multiprocessors * (pairs ? paired_rounds : (double)rounds));
    add_plan_unless(&search, few, best, first->plan, large, loop);
}

/* Whether the arguments that it loads come as vectors with at least two elements to a register. */
static bool streams_narrow_vectors(const Search *search) {
    bool any = false;
    EACH_OP(op, search->loop->regions[0]) {
        if (op->code != OP_LOAD || op->tensor->scratch || is_scalar(result_of(op)))
            continue;
        if (element_bytes(op->tensor->type) > 2 || !has_aligned_rows(search->plan, op->tensor))
            return false;
        any = true;
    }
    return any;
}

/* Whether threads keep the parts of several columns' reductions, which leaves fewer registers. */
static bool keeps_many_parts(const Search *search) {
    int deferred = 0;
    EACH_OP(op, search->loop->regions[0])
        deferred += op->may_defer && !is_scalar(result_of(op));
    return deferred > 1 && folds_columns(search);
}

int thread_element_bits(const Search *search) {
    if (!search->folds || !search->gpu->warp_size)
        return THREAD_ELEMENT_BITS;
    /* An inner loop's iterations may each cross the threads, so they should have more to show. */
    bool inner =
        search->free.count && search->free.items[search->free.count - 1]->loop != search->loop;
    bool packs =
        (inner || stores_little(search) || folds_columns(search)) && streams_narrow_vectors(search);
    return THREAD_ELEMENT_BITS + inner + packs - keeps_many_parts(search);
}
