/* Layouts spread from the contractions, then from the largest tiles, to whatever reads them or is
 * read with them. A tile that some reader wants under another layout also goes through memory. */
#include "plan/group/planner.h"

enum {
    BLOCK_BITS = 4,
    LINE_THREAD_BITS = 3, /* so many vectors make a cache line */
    PAIR_VECTOR_BITS = 2,
    MOST_FOLLOWED = 100, /* tiles, from a reduction's result */
    VECTOR_ROW = 4,
    SHORT_ROW = 16,
    FOLDED_ROW = 256, /* in a longer one, a thread has many terms for each that it exchanges */
};

int block_bits(const Planner *planner) {
    return (int)smaller(BLOCK_BITS, planner->register_bits);
}

/* The last axis longer than 1, else the last; NO_AXIS for a scalar. */
static int last_long_axis(const Extents *extents) {
    for (int axis = extents->rank - 1; axis >= 0; axis--)
        if (extents->at[axis] > 1)
            return axis;
    return extents->rank - 1;
}

Fold fold_of(const Op *op) {
    if (op->code == OP_MMA)
        return (Fold){OP_ADD, result_of(op)->type, 1u << result_of(op)->shape.rank};
    return (Fold){op->combiner, operand(op, 0)->type, op->reduced};
}

AxisMap kept_axes(const Op *reduction) {
    AxisMap map = {0};
    for (int axis = 0; axis < operand(reduction, 0)->shape.rank; axis++)
        if (!(fold_of(reduction).axes >> axis & 1))
            map.at[map.rank++] = axis;
    return map;
}

static void settle_tile(Tile *tile, ThreadLayout layout) {
    tile->layout = layout;
    tile->laid_out = true;
    tile->in_registers = layout_covers(&layout, &tile->extents);
}

static bool is_shared_reduction(const Planner *planner, const ThreadLoop *thread_loop) {
    const GroupStep *step = step_of(planner, thread_loop->op);
    return (thread_loop->op->code == OP_REDUCE || thread_loop->op->code == OP_ARG_REDUCE ||
            (thread_loop->op->code == OP_MMA && planner->folds)) &&
           step->thread_loop == thread_loop && !step->in_order;
}

/* A thread loop and the tile that it defines. */
static bool spread_to_result(Planner *planner, ThreadLoop *thread_loop) {
    Tile *tile = thread_loop->defines;
    if (tile && tile->laid_out && !thread_loop->laid_out) {
        thread_loop->layout = tile->layout;
        return thread_loop->laid_out = true;
    }
    AxisMap map = identity_map(thread_loop->shape.rank);
    if (is_shared_reduction(planner, thread_loop)) {
        tile = planner->group->tiles[result_of(thread_loop->op)->id];
        map = kept_axes(thread_loop->op);
    }
    if (!tile || tile->laid_out || !thread_loop->laid_out)
        return false;
    settle_tile(tile, project_layout(&thread_loop->layout, &map));
    for (int i = 1; thread_loop->op->code == OP_SCAN && i < thread_loop->op->results.count; i++)
        settle_tile(planner->group->tiles[thread_loop->op->results.items[i]->id], tile->layout);
    return true;
}

/* Its tile follows at once: a carried tile has several thread loops, which must not choose apart.
 */
static void settle_thread_loop(Planner *planner, ThreadLoop *thread_loop, ThreadLayout layout) {
    thread_loop->layout = layout;
    thread_loop->laid_out = true;
    spread_to_result(planner, thread_loop);
}

static bool spread_forward(Planner *planner, ThreadLoop *thread_loop) {
    if (spread_to_result(planner, thread_loop))
        return true;
    for (int i = 0; !thread_loop->laid_out && i < thread_loop->reads.count; i++) {
        const TileRead *read = &thread_loop->reads.items[i];
        if (read->anywhere || !read->tile->in_registers || read->tile->turned)
            continue;
        ThreadLayout layout = embed_layout(&read->tile->layout, &read->axes);
        /* Threads that hold copies would each do a scan's or a sort's work again. */
        bool repeats = step_of(planner, thread_loop->op)->shuffled && copying_threads(&layout);
        if (layout_covers(&layout, &thread_loop->extents) && !repeats) {
            settle_thread_loop(planner, thread_loop, layout);
            return true;
        }
    }
    return false;
}

static bool spread_backward(ThreadLoop *thread_loop) {
    bool changed = false;
    for (int i = 0; thread_loop->laid_out && i < thread_loop->reads.count; i++) {
        const TileRead *read = &thread_loop->reads.items[i];
        if (read->anywhere || read->tile->laid_out || read->tile->derived)
            continue;
        ThreadLayout layout = project_layout(&thread_loop->layout, &read->axes);
        if (layout_covers(&layout, &read->tile->extents)) {
            settle_tile(read->tile, layout);
            changed = true;
        }
    }
    return changed;
}

/* The largest that has no layout; of equals, the first that touches a tensor. */
static ThreadLoop *next_anchor(const Planner *planner) {
    ThreadLoop *best = NULL;
    int best_rank = -1;
    for (int i = 0; i < planner->thread_loops.count; i++) {
        ThreadLoop *thread_loop = planner->thread_loops.items[i];
        int rank = 2 * padded_bits(&thread_loop->extents) + (thread_loop->inner != NO_AXIS);
        if (!thread_loop->laid_out && rank > best_rank) {
            best = thread_loop;
            best_rank = rank;
        }
    }
    return best;
}

/* The bit set of the shape's axes that some reduction folds. */
static uint32_t folded_axes(const Planner *planner, const Shape *shape) {
    uint32_t folded = 0;
    for (int i = 0; i < planner->thread_loops.count; i++) {
        const ThreadLoop *other = planner->thread_loops.items[i];
        if (!is_shared_reduction(planner, other))
            continue;
        uint32_t axes = fold_of(other->op).axes;
        if (same_shape(&other->shape, shape))
            folded |= axes;
        for (int axis = 0; axis < other->shape.rank; axis++)
            if (axes >> axis & 1 && other->shape.axes[axis].span)
                folded |= span_axes(shape, other->shape.axes[axis].span);
        /* The other side of a pair may be a known axis, which a later reduction takes. */
        for (int axis = 0; planner->row_to_a_thread && axis < other->shape.rank; axis++)
            if (axes >> axis & 1 && axis < shape->rank &&
                same_axis(other->shape.axes[axis], shape->axes[axis]))
                folded |= 1U << axis;
    }
    return folded;
}

/* Those of the first reduction over this shape, or 0. */
static uint32_t first_folded_axes(const Planner *planner, const Shape *shape) {
    for (int i = 0; i < planner->thread_loops.count; i++) {
        const ThreadLoop *other = planner->thread_loops.items[i];
        if (is_shared_reduction(planner, other) && same_shape(&other->shape, shape))
            return fold_of(other->op).axes;
    }
    return 0;
}

/* Whether a tile's rows are the tensor's, one after another, as far as the indexes show. */
static bool takes_whole_rows(const Op *access) {
    int last = access->tensor->rank - 1;
    const Value *along = behind_views(index_operand(access, last), NULL);
    return (last == 0 || !is_scalar(index_operand(access, last - 1))) &&
           (is_scalar(along) || along->shape.axes[0].span || defined_by(along, OP_IOTA));
}

/* A vector that is not aligned moves a lane at a time, and each time a warp would touch all the
 * memory of its vectors. So there neighbouring threads take neighbouring elements, unless the rows
 * are very short and lie close together. */
static int vector_bits_of(const Planner *planner, const ThreadLoop *thread_loop) {
    const Op *stream = thread_loop->stream;
    if (thread_loop->inner == NO_AXIS ||
        (planner->folds && stream && step_of(planner, stream)->chunk_axis == NO_AXIS &&
         (thread_loop->extents.at[thread_loop->inner] > VECTOR_ROW || !takes_whole_rows(stream))))
        return 0;
    return bits_for(CHUNK_BYTES / thread_loop->element_bytes);
}

static bool is_shuffled(const Planner *planner, const Shape *shape) {
    for (int i = 0; i < planner->thread_loops.count; i++) {
        const ThreadLoop *other = planner->thread_loops.items[i];
        if (step_of(planner, other->op)->shuffled && same_shape(&other->shape, shape))
            return true;
    }
    return false;
}

/* An axis, other than the last but one, along which the stream goes on from its rows; or NO_AXIS.
 */
static int continuing_axis(const Planner *planner, const ThreadLoop *thread_loop) {
    const Op *stream = thread_loop->stream;
    bool plain = stream && planner->folds && thread_loop->inner == thread_loop->shape.rank - 1 &&
                 same_shape(accessed_shape(stream), &thread_loop->shape) &&
                 step_of(planner, stream)->chunk_axis == NO_AXIS;
    for (int axis = 0; plain && axis < thread_loop->inner - 1; axis++)
        if (continues_rows(planner->plan, stream, axis))
            return axis;
    return NO_AXIS;
}

/* Blocked, as if that axis were the last but one. */
static ThreadLayout continued_layout(const Extents *extents, int next, int thread_bits,
                                     int register_bits) {
    AxisMap order = identity_map(extents->rank);
    order.at[next] = extents->rank - 2;
    order.at[extents->rank - 2] = next;
    Extents ordered = {.rank = extents->rank};
    for (int axis = 0; axis < extents->rank; axis++)
        ordered.at[axis] = extents->at[order.at[axis]];
    ThreadLayout layout =
        blocked_layout(&ordered, extents->rank - 1, 0, thread_bits, register_bits);
    return embed_layout(&layout, &order);
}

static bool stores_as_much(const Planner *planner, const Extents *extents) {
    EACH_OP(op, planner->body) {
        Extents stored =
            op->code == OP_STORE ? extents_of(planner->plan, accessed_shape(op)) : (Extents){0};
        if (padded_bits(&stored) >= padded_bits(extents))
            return true;
    }
    return false;
}

/* Each thread that shares a row costs an exchange, which a short row has too few terms to repay.
 * But a row that is stored needs some, or its sectors are written many times. */
static int row_thread_bits(const Planner *planner, const Extents *extents, int inner,
                           int vector_bits) {
    if (extents->at[inner] > SHORT_ROW || vector_bits)
        return LINE_THREAD_BITS;
    return stores_as_much(planner, extents) ? 2 : 1;
}

static ThreadLayout natural_layout(const Planner *planner, const ThreadLoop *thread_loop) {
    const Extents *extents = &thread_loop->extents;
    int spare_bits = padded_bits(extents) - planner->thread_bits, inner = thread_loop->inner;
    int vector_bits = (int)smaller(vector_bits_of(planner, thread_loop), larger(spare_bits, 0));
    if (is_shuffled(planner, &thread_loop->shape))
        return warp_blocked_layout(extents, inner == NO_AXIS ? last_long_axis(extents) : inner,
                                   vector_bits, planner->thread_bits);
    uint32_t folded = planner->folds ? folded_axes(planner, &thread_loop->shape) : 0;
    bool fits = spare_bits <= planner->register_bits;
    int next = continuing_axis(planner, thread_loop);
    if (next != NO_AXIS)
        return continued_layout(extents, next, planner->thread_bits,
                                fits ? planner->register_bits : block_bits(planner));
    uint32_t depth = planner->row_to_a_thread ? first_folded_axes(planner, &thread_loop->shape) : 0;
    if (depth && !thread_loop->stream)
        return pairing_layout(extents, depth, folded, PAIR_VECTOR_BITS, planner->thread_bits,
                              planner->register_bits);
    bool gathers = inner == NO_AXIS && thread_loop->accesses;
    inner = gathers ? last_long_axis(extents) : inner;
    /* A small plane that is stored again has rows of less than a sector, so a warp takes several.
     */
    if (inner > 0 && (folded >> (inner - 1) & 3) == 3 && fits && thread_loop->stream &&
        !vector_bits && extents->at[inner] <= SHORT_ROW && stores_as_much(planner, extents))
        return warp_blocked_layout(extents, inner, 0, planner->thread_bits);
    if (inner != NO_AXIS && folded >> inner & 1 && (fits || extents->at[inner] <= FOLDED_ROW) &&
        (thread_loop->stream || gathers))
        return folding_layout(extents, inner, folded, vector_bits,
                              row_thread_bits(planner, extents, inner, vector_bits),
                              planner->thread_bits, fits ? MAX_DIGITS : block_bits(planner));
    /* Columns: a warp goes along the row, and the other threads along whatever else is kept. */
    if (folded && fits && thread_loop->stream)
        return folding_layout(extents, inner, folded | 1U << inner, vector_bits, WARP_BITS,
                              planner->thread_bits, MAX_DIGITS);
    return blocked_layout(extents, inner == NO_AXIS ? last_long_axis(extents) : inner, vector_bits,
                          planner->thread_bits,
                          spare_bits > planner->register_bits ? block_bits(planner)
                                                              : planner->register_bits);
}

void spread_layouts(Planner *planner) {
    for (;;) {
        bool forward = false, backward = false;
        for (int i = 0; i < planner->thread_loops.count; i++)
            forward |= spread_forward(planner, planner->thread_loops.items[i]);
        for (int i = 0; i < planner->thread_loops.count && !forward; i++)
            backward |= spread_backward(planner->thread_loops.items[i]);
        if (forward || backward)
            continue;
        ThreadLoop *anchor = next_anchor(planner);
        if (!anchor)
            return;
        settle_thread_loop(planner, anchor, natural_layout(planner, anchor));
    }
}

bool reads_in_place(const ThreadLayout *layout, const TileRead *read) {
    if (read->anywhere || !read->tile->in_registers)
        return false;
    ThreadLayout wanted = project_layout(layout, &read->axes);
    return layout_covers(&wanted, &read->tile->extents) &&
           same_threads(&wanted, &read->tile->layout);
}

static GroupBuffer *add_tile_buffer(Planner *planner, const Tile *tile, const char *reason) {
    const Value *value = tile->value;
    int inner;
    layout_vector(&tile->layout, &inner);
    Format format =
        padded_format(&tile->extents, inner == NO_AXIS ? last_long_axis(&tile->extents) : inner,
                      element_bytes(value->type));
    /* Rows of an odd number of words spread a column over all banks. */
    if (tile->turned && inner == NO_AXIS && format.width * format.element_bytes % 8 == 0)
        format.width += divide_up(4, format.element_bytes);
    return add_buffer(planner, value->op, value_name(value), value->type, format, reason);
}

static void plan_homes(Planner *planner) {
    for (int i = planner->tiles.count - 1; i >= 0; i--) {
        Tile *tile = planner->tiles.items[i];
        const Op *op = tile->value->op;
        if (tile->in_registers)
            continue;
        tile->buffer = add_tile_buffer(planner, tile,
                                       tile->memory_only ? "its operation works in memory"
                                                         : "it is too large for registers");
        if (is_sequential_loop(op)) {
            tile->spare = add_tile_buffer(planner, tile, "it is the next value of a large tile");
            keep_buffer(planner, tile->spare, op->regions[0]->last);
        }
    }
}

static void plan_reads(Planner *planner, ThreadLoop *thread_loop) {
    for (int i = 0; i < thread_loop->reads.count; i++) {
        const TileRead *read = &thread_loop->reads.items[i];
        Tile *tile = read->tile;
        if (reads_in_place(&thread_loop->layout, read))
            continue;
        if (!tile->buffer)
            tile->buffer = add_tile_buffer(planner, tile,
                                           read->anywhere ? "it is read at run-time indexes"
                                                          : "a reader has another layout");
        keep_buffer(planner, tile->buffer, thread_loop->op);
        PUSH(planner->context, thread_loop->buffers, tile->buffer);
    }
}

/* Whether a tile only goes, element by element, into stores and atomics, which owners carry out. */
static bool is_only_written(const Plan *plan, const Value *tile, Table *seen) {
    if (table_get(seen, &tile->id, sizeof tile->id))
        return true;
    table_put(plan->context, seen, &tile->id, sizeof tile->id, seen);
    const Uses *uses = uses_of(plan->analysis, tile);
    bool only = !is_scalar(tile) && seen->count < MOST_FOLLOWED;
    for (const Use *use = uses->items; only && use < uses->items + uses->count; use++) {
        const Op *op = use->op, *owner = op->parent->owner;
        if (op->code == OP_YIELD && owner->code == OP_FOR)
            only = is_only_written(plan, op->parent->arguments.items[use->index], seen) &&
                   is_only_written(plan, owner->results.items[use->index - 1], seen);
        else if (opcode_has(op->code, ELEMENTWISE) ||
                 (op->code == OP_VIEW && !broadcasts(plan, op)))
            only = is_only_written(plan, result_of(op), seen);
        else
            only = op->code == OP_STORE || is_blind(plan, op);
    }
    return only;
}

/* A cell for each thread and each register of a batch; an arg_reduce has the places after them. */
static void plan_exchange(Planner *planner, const Op *op, const ThreadLayout *layout,
                          uint32_t threads) {
    if (planner->gpu->warp_size)
        threads >>= WARP_BITS;
    if (!threads)
        return;
    AxisMap kept = kept_axes(op);
    ThreadLayout result = project_layout(layout, &kept);
    ElementType type = fold_of(op).type;
    int64_t cells = smaller(register_count(&result), EXCHANGE_BATCH) * planner->group->threads;
    Extents bytes = {1, {cells * (element_bytes(type) + (op->code == OP_ARG_REDUCE ? 4 : 0))}};
    GroupBuffer *buffer =
        add_buffer(planner, op, "partial results", TYPE_U8, padded_format(&bytes, 0, 1),
                   "threads combine their parts of a reduction");
    buffer->needs_shared = true;
    step_of(planner, op)->buffer = buffer;
    step_of(planner, op)->for_owners =
        planner->gpu->warp_size && is_only_written(planner->plan, result_of(op), &(Table){0});
    /* Two in a row that share no memory need no barrier between them. */
    if (planner->last_exchange)
        keep_buffer(planner, planner->last_exchange, op);
    planner->last_exchange = buffer;
}

/* Warps exchange a total for each register whose digits on the axis all come after theirs. */
static void plan_scan_exchange(Planner *planner, const Op *op, const ThreadLayout *layout) {
    int64_t cells = (int64_t)register_count(layout) * op->results.count * planner->group->threads;
    for (int bit = 0; find_digit(&layout->threads, op->index, bit) < WARP_BITS; bit++) {
        if (INT64_C(1) << bit >= block_length(layout, op->index))
            return;
        cells >>= find_digit(&layout->registers, op->index, bit) >= 0;
    }
    Extents bytes = {1, {cells * SCAN_CELL_BYTES}};
    GroupBuffer *buffer = add_buffer(planner, op, "totals", TYPE_U8, padded_format(&bytes, 0, 1),
                                     "warps combine their parts of a scan");
    buffer->needs_shared = true;
    step_of(planner, op)->buffer = buffer;
}

/* With few lines, a scan has chunks of about the square root of its length. */
static void plan_scan(Planner *planner, const Op *op) {
    Extents extents = extents_of(planner->plan, &result_of(op)->shape);
    int64_t length = larger(1, extents.at[op->index]);
    bool whole = planner->plan->options->precise || length <= 16 ||
                 padded_bits(&extents) - bits_for(length) >= planner->thread_bits;
    step_of(planner, op)->chunk = whole ? length : (INT64_C(1) << bits_for(length) / 2) + 1;
}

/* A key for each register, of the threads up to the last that is not a copy. */
static void plan_sort_exchange(Planner *planner, const Op *op, const ThreadLayout *layout) {
    if (!(threads_along(layout, 1U << op->index) >> WARP_BITS))
        return;
    int thread_bits = bits_for((int64_t)threads_along(layout, UINT32_MAX) + 1);
    Extents keys = {1, {(int64_t)register_count(layout) << thread_bits}};
    step_of(planner, op)->buffer =
        add_buffer(planner, op, "keys", TYPE_U64, padded_format(&keys, 0, element_bytes(TYPE_U64)),
                   "warps exchange elements of a sort");
}

static void plan_sort(Planner *planner, const Op *op) {
    Extents extents = extents_of(planner->plan, &result_of(op)->shape);
    ElementType type = op->code == OP_SORT ? TYPE_I32 : operand(op, 0)->type;
    step_of(planner, op)->buffer =
        add_buffer(planner, op, op->code == OP_SORT ? "places" : "keys", type,
                   padded_format(&extents, op->index, element_bytes(type)),
                   "a stable sort moves keys and places together");
}

void plan_conversions(Planner *planner) {
    plan_homes(planner);
    for (int i = 0; i < planner->thread_loops.count; i++)
        plan_reads(planner, planner->thread_loops.items[i]);
    for (int i = 0; i < planner->thread_loops.count; i++) {
        const ThreadLoop *thread_loop = planner->thread_loops.items[i];
        const Op *op = thread_loop->op;
        if (thread_loop->defines && thread_loop->defines->buffer)
            keep_buffer(planner, thread_loop->defines->buffer, op);
        if (is_shared_reduction(planner, thread_loop))
            plan_deferred_fold(planner, op);
        if (is_shared_reduction(planner, thread_loop))
            plan_exchange(planner, op, &thread_loop->layout,
                          threads_along(&thread_loop->layout, fold_of(op).axes));
        else if (is_sort(op) && step_of(planner, op)->shuffled)
            plan_sort_exchange(planner, op, &thread_loop->layout);
        else if (step_of(planner, op)->shuffled)
            plan_scan_exchange(planner, op, &thread_loop->layout);
        else if (op->code == OP_SCAN)
            plan_scan(planner, op);
        else if (is_sort(op))
            plan_sort(planner, op);
    }
}
