/* Chooses tile sizes and the number of threads, by planning candidates and keeping the cheapest. */
#include "plan/group/search.h"

#include "schedule/hints.h"
#include "schedule/units.h"

#include <string.h>

enum {
    USUAL_THREAD_BITS = 8,
    SHORT_AXIS = 16,
    RIVALS = 3,
    CROWDED = 3, /* groups on a multiprocessor */
    SHARING_WARPS = 4,
    LARGEST_STORED_TILE = 8192,
    PICKING_DEPTH = 16,
    LINE_BYTES = 128,
    SECTOR_BYTES = 32,           /* the least that memory delivers */
    FULL_ROUNDS = 4,             /* programs for each multiprocessor, below which they are few */
    SIZED_AXIS = 256,            /* the top of the last size class that has one */
    THREAD_ELEMENT_BITS = 4,     /* enough loads in flight for each thread, in few registers */
    MOST_WRITTEN_ACCESSES = 640, /* the device's compiler takes about 10 ms for each */
    COMPACT_REGISTER_BITS = 3,
    UNLOOPED_REGISTER_BITS = 2,
    MANY_TILES = 24,
    LEAST_TILE_BITS = 9, /* programs are not made smaller than this to fill the machine */
};

static SpanPlan *span_plan(const Search *search, const Span *span) {
    return &search->plan->spans[span->id];
}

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

static int register_bits(const Gpu *gpu, int thread_bits) {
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
    Context *context = search->plan->context;
    Plan *sized = duplicate(context, search->plan, 1, sizeof *sized);
    sized->spans =
        duplicate(context, sized->spans, (size_t)sized->function->span_count, sizeof(SpanPlan));
    return (Planner){context,
                     sized,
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

/* With the sizes that the spans have now. What does not fit is tried again with less. */
static void try_threads(Search *search, int thread_bits) {
    Context *context = search->plan->context;
    for (int memory_saving = 0; memory_saving < 3; memory_saving++) {
        Planner planner = new_candidate(search, thread_bits);
        planner.staged_stores = memory_saving == 0;
        planner.scalar_only = memory_saving == 2;
        Planner unaided = planner, compact = planner;
        unaided.no_producers = compact.compact = true;
        if (!plan_candidate(&planner))
            continue;
        if (planner.group->producer_threads > 0 && !wants_producers(&planner) &&
            plan_candidate(&unaided))
            planner = unaided;
        for (int bits = COMPACT_REGISTER_BITS; bits >= 0; bits--) {
            /* Shorter loops run slower, so they are only for a great many stored tiles. */
            int64_t written = written_accesses(&planner);
            if (written <= (bits == COMPACT_REGISTER_BITS ? MOST_WRITTEN_ACCESSES
                                                          : MOST_WRITTEN_ACCESSES / 2) ||
                (bits < COMPACT_REGISTER_BITS && !planner.compact))
                break;
            Planner shorter = compact;
            shorter.register_bits = bits;
            if (plan_candidate(&shorter) &&
                2 * written_accesses(&shorter) <= written + (planner.compact ? written / 4 : 0))
                planner = shorter;
        }
        PUSH(context, search->candidates, planner);
        return;
    }
}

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

/* Of the tiles with this span, or of all; sizes that are still 0 count as 1. */
static int largest_tile_bits(const Search *search, const Span *span) {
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

int asked_thread_bits(const Search *search) {
    int64_t warps = search->plan->options->warps;
    int threads = group_threads(search->plan->context, search->gpu, warps, 1 << USUAL_THREAD_BITS);
    return bits_for(threads + 1) - 1;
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

/* How many elements make a cache line, if it runs along memory in a tile that has other axes to
 * compete with; else 1. */
static int64_t line_elements(const Search *search, const Span *span) {
    EACH_OP(op, search->loop->regions[0]) {
        for (int axis = 0; is_access(op) && axis < accessed_shape(op)->rank; axis++) {
            if (accessed_shape(op)->rank > 1 && accessed_shape(op)->axes[axis].span == span &&
                access_class(search->plan, op, axis) == ACCESS_CONTIGUOUS)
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
static void grow_remaining_spans(Search *search) {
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
        int64_t sector = line_elements(search, span) * SECTOR_BYTES / LINE_BYTES;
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

static int most_thread_bits(const Search *search) {
    return bits_for(search->gpu->max_threads + 1) - 1;
}

/* More threads than usual only where that keeps the largest tile in registers. */
static void search_without_products(Search *search) {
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

static void size_axis(const Search *search, Axis axis, int64_t wanted) {
    if (!axis.span || span_plan(search, axis.span)->size != 0)
        return;
    SpanPlan *plan = span_plan(search, axis.span);
    /* An odd size serves only to even out the programs. */
    if (axis.span->loop != search->loop)
        wanted = INT64_C(1) << (bits_for(larger(wanted, 1) + 1) - 1);
    plan->size = larger(1, smaller(wanted, INT64_C(1) << bits_for(plan->count)));
}

/* Doubles the open span of a role that this pads the least; of equals, the one with most tiles
 * left, whose count is the least likely to hide padding. False if all are whole. */
static bool double_least_padded(const Search *search, const Op *mma, uint32_t open) {
    SpanPlan *best = NULL;
    double least = 0;
    for (; open; open &= open - 1) {
        SpanPlan *span = span_plan(search, result_of(mma)->shape.axes[__builtin_ctz(open)].span);
        double padding = (double)round_up(span->count, 2 * span->size) /
                         (double)round_up(span->count, span->size);
        if (span->size < span->count &&
            (!best || padding < least ||
             (padding == least && span->count / span->size >= best->count / best->size))) {
            best = span;
            least = padding;
        }
    }
    if (best)
        best->size *= 2;
    return best;
}

/* Where a role has several open spans, as a convolution's images, rows and columns are. */
static void size_box(const Search *search, const Op *mma, AxisRole role, int64_t wanted) {
    const Shape *shape = &result_of(mma)->shape;
    uint32_t open = 0;
    for (int axis = 0; axis < shape->rank; axis++)
        if (axis_role(mma, axis) == role && shape->axes[axis].span &&
            span_plan(search, shape->axes[axis].span)->size == 0)
            open |= 1u << axis;
    if (__builtin_popcount(open) < 2 || !search->gpu->tensor_copy)
        return;
    for (uint32_t rest = open; rest; rest &= rest - 1) {
        const Span *span = shape->axes[__builtin_ctz(rest)].span;
        SpanPlan *plan = span_plan(search, span);
        /* Rows that are stored along this span should fill a sector. */
        int64_t sector = line_elements(search, span) * SECTOR_BYTES / LINE_BYTES;
        for (plan->size = 1; wanted > 1 && plan->size < smaller(plan->count, sector); wanted /= 2)
            plan->size *= 2;
    }
    while (wanted > 1 && double_least_padded(search, mma, open))
        wanted /= 2;
}

/* Shares `wanted` out among the result's axes of one role, the last first. */
static void size_role(const Search *search, const Op *mma, AxisRole role, int64_t wanted) {
    const Shape *shape = &result_of(mma)->shape;
    for (int axis = 0; axis < shape->rank; axis++)
        if (axis_role(mma, axis) == role)
            wanted >>= bits_for(axis_limit(search->plan, shape->axes[axis]));
    size_box(search, mma, role, wanted);
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        if (axis_role(mma, axis) != role || axis_limit(search->plan, shape->axes[axis]) != 0)
            continue;
        size_axis(search, shape->axes[axis], wanted);
        /* Tensor cores can pad two rows, and are worth it even if only one is real. */
        SpanPlan *span = shape->axes[axis].span ? span_plan(search, shape->axes[axis].span) : NULL;
        if (span && role == ROLE_ROW && wanted >= SHORT_AXIS &&
            element_bytes(operand(mma, 0)->type) <= 2)
            span->size = larger(span->size, 2);
        wanted >>= bits_for(axis_limit(search->plan, shape->axes[axis]));
    }
}

static bool is_new_candidate(Search *search) {
    int64_t *sizes = NEW_ARRAY(search->plan->context, int64_t, search->free.count + 1);
    for (int i = 0; i < search->free.count; i++)
        sizes[i] = span_plan(search, search->free.items[i])->size;
    for (int i = 0; i < search->tried.count; i++)
        if (memcmp(sizes, search->tried.items[i], (size_t)search->free.count * sizeof *sizes) == 0)
            return false;
    PUSH(search->plan->context, search->tried, sizes);
    return true;
}

void size_products(Search *search, int64_t rows, int64_t columns, int64_t depth_bytes) {
    for (int i = 0; i < search->free.count; i++)
        span_plan(search, search->free.items[i])->size = 0;
    EACH_OP(op, search->loop->regions[0]) {
        if (op->code != OP_MMA)
            continue;
        const Value *left = operand(op, 0);
        const Span *depth = left->shape.axes[left->shape.rank - 1].span;
        bool open = depth && span_plan(search, depth)->size == 0;
        size_role(search, op, ROLE_ROW, rows);
        size_role(search, op, ROLE_COLUMN, columns);
        size_role(search, op, ROLE_BATCH, 1);
        const MatrixUnit *unit = fastest_unit(search->gpu, op);
        int bytes = element_bytes(unit ? unit->left : left->type);
        size_axis(search, left->shape.axes[left->shape.rank - 1], depth_bytes / bytes);
        /* Copies want every tile to start on a chunk, even if there is likely to be only one. */
        if (open && unit)
            span_plan(search, depth)->size =
                larger(span_plan(search, depth)->size, CHUNK_BYTES / bytes);
    }
    grow_remaining_spans(search);
}

static void try_sizes(Search *search, int64_t rows, int64_t columns, int64_t depth_bytes) {
    size_products(search, rows, columns, depth_bytes);
    if (!is_new_candidate(search))
        return;
    int most = most_thread_bits(search);
    if (search->plan->options->warps != OPTION_AUTO) {
        try_threads(search, (int)smaller(asked_thread_bits(search), most));
        return;
    }
    /* A warpgroup waits for its products after each tap, so a large tile needs a second one. */
    if (!multiplies_boxes(search->loop) || !search->gpu->moves_registers ||
        largest_tile_bits(search, NULL) <= USUAL_THREAD_BITS + 5)
        try_threads(search, (int)smaller(USUAL_THREAD_BITS - 1, most));
    try_threads(search, (int)smaller(USUAL_THREAD_BITS, most));
}

static void search_with_products(Search *search) {
    static const int64_t columns[] = {256, 192, 128, 64, 32, 16};
    for (int64_t rows = multiplies_boxes(search->loop) ? 256 : 128; rows >= 16; rows /= 2)
        for (int i = 0; i < COUNT_OF(columns); i++)
            for (int64_t depth_bytes = 64; depth_bytes <= (rows < 64 ? 512 : 256); depth_bytes *= 2)
                try_sizes(search, rows, columns[i], depth_bytes);
}

static const Planner *cheapest(const Search *search) {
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

/* Of those with programs no larger than this, the best if each has a multiprocessor to itself. */
static const Planner *cheapest_alone(const Search *search, int64_t size) {
    const Planner *best = NULL;
    double best_cycles = 0;
    for (int i = 0; i < search->candidates.count; i++) {
        const Planner *candidate = &search->candidates.items[i];
        double cycles = expected_programs(candidate) * round_cycles(candidate, 1);
        if (program_size(candidate) <= size && (!best || cycles < best_cycles)) {
            best = candidate;
            best_cycles = cycles;
        }
    }
    return best;
}

/* A program's cycles are taken to be linear in the length of its first inner `tiles` loop. */
static const Formula *round_formula(const Planner *planner, int together) {
    Context *context = planner->context;
    double cycles = round_cycles(planner, together);
    EACH_OP(op, planner->body) {
        const Span *span = op->code == OP_FOR ? op->counters.items[0].span : NULL;
        SpanPlan *own = span ? &planner->plan->spans[span->id] : NULL;
        if (!own || own->most <= SIZED_AXIS || own->exact)
            continue;
        double count = (double)own->count;
        own->count *= 2;
        double slope = (round_cycles(planner, together) - cycles) / count;
        own->count /= 2;
        Estimator estimator = plan_estimator(planner->plan);
        return formula_with(
            context, FORMULA_ADD,
            formula_with(context, FORMULA_MULTIPLY, count_formula(&estimator, op, 0), slope),
            cycles - slope * count);
    }
    return formula_number(context, cycles);
}

/* Its programs run in rounds, one on each multiprocessor. */
static const Formula *cost_formula(const Planner *planner) {
    Context *context = planner->context;
    Estimator estimator = plan_estimator(planner->plan);
    const Formula *workers =
        formula_leaf(context, (Formula){FORMULA_WORKERS, .name = "multiprocessors"});
    const Formula *rounds = formula_of(context, FORMULA_DIVIDE_UP,
                                       trips_formula(&estimator, planner->loop, 1), workers);
    const Formula *later = formula_with(context, FORMULA_ADD, rounds, -1);
    return formula_of(context, FORMULA_ADD, round_formula(planner, 1),
                      formula_of(context, FORMULA_MULTIPLY, later,
                                 round_formula(planner, planner->group->resident)));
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

static void add_alternative(Choice *choice, const Planner *planner, const Plan *plan,
                            const LoopPlan *loop) {
    PUSH(planner->context, choice->alternatives,
         ((Alternative){describe_candidate(planner), .cost = cost_formula(planner), .plan = plan,
                        .loop = loop}));
}

/* A large side may be anything from 257 up, so how well its programs fill the GPU shows only at the
 * launch, which picks among plans with programs up to these sizes. A product with two such sides
 * gets the next smaller tile, a half and a quarter. With one such side, narrow tiles are only for
 * filling the GPU, so a stream or a lone product gets wider ones. Returns how many. */
static int find_rival_sizes(const Search *search, const Planner *best, int64_t *sizes) {
    int64_t size = program_size(best);
    int open_sides = 0;
    for (int i = 0; i < search->free.count; i++)
        open_sides += search->free.items[i]->loop == search->loop &&
                      span_plan(search, search->free.items[i])->most > SIZED_AXIS;
    for (int i = 0; i < RIVALS; i++)
        sizes[i] = open_sides > 1 ? (size >> i) - !i : saturating_product(size, 2 << i);
    bool narrowed = expected_programs(best) <= 2 * search->gpu->multiprocessors && size < 128;
    bool widens = open_sides && (is_open_stream(best) || best->contractions.count == 1 || narrowed);
    return search->gpu->units.count && (open_sides > 1 || widens) ? RIVALS : 0;
}

static void add_rival_plans(const Search *search, const Planner *best, LoopPlan *loop) {
    int64_t sizes[RIVALS];
    int count = find_rival_sizes(search, best, sizes);
    if (!count)
        return;
    Choice *choice = NEW(best->context, Choice);
    *choice = (Choice){loop->loop->position.line, .kept = EVERY_ALTERNATIVE};
    add_alternative(choice, best, search->plan, loop);
    const Planner *last = best;
    for (int i = 0; i < count; i++) {
        const Planner *next = cheapest_alone(search, sizes[i]);
        if (!next || next == last)
            continue;
        LoopPlan *rival = NEW(best->context, LoopPlan);
        *rival = (LoopPlan){loop->loop, .reason = loop->reason};
        adopt_candidate(search, next, next->plan, rival);
        add_alternative(choice, next, next->plan, rival);
        loop->choice = choice;
        last = next;
    }
}

static void search_with_row_to_a_thread(Search *search) {
    search->row_to_a_thread = true;
    grow_remaining_spans(search);
    try_threads(search, (int)smaller(PAIR_THREAD_BITS, most_thread_bits(search)));
}

Search search_afresh(const Search *first) {
    Context *context = first->plan->context;
    Search search = *first;
    search.plan = duplicate(context, first->plan, 1, sizeof(Plan));
    search.plan->spans = duplicate(context, first->plan->spans,
                                   (size_t)first->plan->function->span_count, sizeof(SpanPlan));
    search.candidates.count = search.candidates.capacity = 0;
    search.candidates.items = NULL;
    for (int i = 0; i < search.free.count; i++)
        span_plan(&search, search.free.items[i])->size = 0;
    return search;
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

/* Programs are kept small in case a large axis is just a few hundred long. A launch in which it is
 * far longer would spend its time starting them, so it gets a plan with larger ones. */
static void add_plan_for_plenty(const Search *first, const Planner *best, LoopPlan *loop) {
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

void plan_group(Plan *plan, LoopPlan *loop) {
    Search search = {.plan = plan, .loop = loop->loop, .gpu = plan->target->gpu};
    bool products = false;
    add_free_spans(&search, loop->loop);
    EACH_OP(op, loop->loop->regions[0]) {
        add_free_spans(&search, op);
        products |= op->code == OP_MMA && !is_plain_sum(plan, op);
    }
    search.folds = !products;
    /* Each iteration of an inner loop may cross the threads, so it should have more to show for it.
     */
    bool inner = search.free.count && search.free.items[search.free.count - 1]->loop != loop->loop;
    search.element_bits = THREAD_ELEMENT_BITS;
    if (!products && search.gpu->warp_size)
        search.element_bits +=
            inner + ((inner || stores_little(&search) || folds_columns(&search)) &&
                     streams_narrow_vectors(&search));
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
