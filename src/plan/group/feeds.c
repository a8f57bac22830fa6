/* How each factor gets to the unit that multiplies it, and how products leave. */
#include "plan/group/planner.h"

enum { FULL_ROW_BYTES = 128, LEAST_STAGED_BITS = 4 };

/* A left factor made of tiles that the threads already hold as the instruction wants them. Those
 * that it broadcasts may come through memory. */
static bool feed_from_registers(const Planner *planner, GroupMma *contraction) {
    Factor *left = &contraction->factors[0];
    const ThreadLoop *result = step_of(planner, contraction->op)->thread_loop;
    if (!contraction->unit || left->thread_loop->reads.count == 0)
        return false;
    int depth = result->shape.rank;
    ThreadLayout layout = fragment_layout(&contraction->product, contraction->unit, 0, depth);
    layout.registers = result->layout.registers;
    for (int bit = 0; bit < bits_for(contraction->depth); bit++)
        if (!(digits_value(&layout.threads, depth, -1) >> bit & 1))
            push_digit(&layout.registers, depth, bit);
    layout = project_layout(&layout, &left->axes);
    bool held = false;
    for (int i = 0; i < left->thread_loop->reads.count; i++) {
        const TileRead *read = &left->thread_loop->reads.items[i];
        bool in_place = reads_in_place(&layout, read);
        if (!in_place && (read->anywhere || padded_bits(&read->tile->extents) >=
                                                padded_bits(&left->thread_loop->extents)))
            return false;
        held |= in_place;
    }
    if (!held)
        return false;
    left->thread_loop->layout = layout;
    left->thread_loop->op = contraction->op;
    left->feed = FEED_REGISTERS;
    return true;
}

/* A buffer reaches as far as any thread reads, so that no read of it needs a mask. */
static Extents buffer_extents(const Planner *planner, const GroupMma *contraction, int side) {
    const Factor *factor = &contraction->factors[side];
    const ThreadLayout *layout = &step_of(planner, contraction->op)->thread_loop->layout;
    Extents extents = factor->thread_loop->extents;
    for (int a = 0; a < extents.rank; a++) {
        int axis = factor->axes.at[a];
        if (a == factor->depth || axis == NO_AXIS)
            continue;
        extents.at[a] = contraction->unit && side == 0 ? block_length(layout, axis)
                        : reads_shared(contraction)
                            ? contraction->columns << contraction->product.split_bits
                            : layout_reach(layout, axis, extents.at[a]);
    }
    return extents;
}

/* The length of a tile's rows, as far as a product whose warpgroups share its columns pads them.
 * Other products take the same, so that one buffer serves all. */
static int64_t padded_row(const Planner *planner, const Value *source, int inner) {
    for (int i = 0; i < planner->contractions.count; i++) {
        const GroupMma *each = planner->contractions.items[i];
        if (each->product.split_bits && each->factors[1].source == source &&
            each->factors[1].depth != inner && buffer_inner(each, 1) == inner)
            return buffer_extents(planner, each, 1).at[inner];
    }
    return 0;
}

static bool has_foreseeable_control(const Planner *planner, const Op *op) {
    for (const Region *region = op->parent; region != planner->body;
         region = region->owner->parent) {
        const Op *owner = region->owner;
        if (owner->code != OP_IF && !runs_to_end(owner))
            return false;
        for (int i = 0; i < (owner->code == OP_IF ? 1 : 2); i++)
            if (!planner->group->foreseeable[operand(owner, i)->id])
                return false;
    }
    return true;
}

static const char *why_not_copy(const Planner *planner, const Factor *factor, int inner) {
    if (!planner->gpu->async_copy)
        return "the target has no asynchronous copies";
    if (planner->scalar_only)
        return "its stages do not fit in shared memory";
    if (!defined_by(factor->source, OP_LOAD))
        return "it is computed";
    if (!is_steady_load(planner, factor->source))
        return "the program may write what it loads";
    if (!planner->group->foreseeable[factor->source->id])
        return "its indexes are not known ahead";
    const char *reason = why_not_chunks(planner->plan, factor->source->op);
    if (!reason && factor->thread_loop->inner != inner)
        return "the instruction wants another axis contiguous";
    return reason;
}

static void choose_feed(Planner *planner, Factor *factor, const Format *swizzled, bool bulk) {
    factor->reason = why_not_copy(planner, factor, swizzled->inner);
    if (factor->reason)
        return;
    const Op *loop = factor->place->parent->owner;
    bool nested = loop != planner->loop && loop->parent != planner->body;
    bool may_gather = bulk && (nested || planner->contractions.count > 1) &&
                      planner->thread_bits <= WARPGROUP_THREAD_BITS + 1 &&
                      has_foreseeable_control(planner, factor->place);
    bool afresh = loop != planner->loop && loads_afresh(planner, factor->source->op);
    /* Few rows leave only memory to wait for. The copy engine reads a long row of it a panel at a
     * time, which draws a twentieth less than whole rows do; and pages are small boxes. */
    bool starves = may_gather && !factor->fenced && planner->contractions.count > 1;
    if (bulk && planner->group->tensor_maps < MAX_TENSOR_MAPS &&
        !(starves && afresh && format_panels(swizzled) > 1)) {
        factor->reason = has_foreseeable_control(planner, factor->place)
                             ? why_not_box(planner->plan, factor->source->op, swizzled,
                                           factor->depth, &factor->box)
                             : "the loops round it depend on tiles";
        if (!factor->reason && !(starves && factor->box.pages)) {
            factor->feed = FEED_BULK;
            factor->evict_first = afresh;
            planner->group->tensor_maps++;
            return;
        }
    }
    if (may_gather)
        factor->feed = FEED_GATHER;
    else if (runs_to_end(loop) && planner->plan->options->stages != 1)
        factor->feed = FEED_COPY;
    else
        factor->reason = "there is no loop, or no stage, to run ahead in";
}

/* Gives a thread neighbouring rows, so that it looks each page up once. */
static void gather_by_pages(const Planner *planner, Factor *factor) {
    const Box *box = &factor->box;
    ThreadLayout layout = factor->thread_loop->layout;
    int side = 0, register_bits = 0;
    while (box->tile_axes[side] != box->page_axis)
        side++;
    for (int i = 0; i < layout.registers.count; i++)
        if (layout.registers.at[i].axis == box->page_axis)
            layout.registers.at[i].bit = (int8_t)register_bits++;
    for (int i = 0; i < layout.threads.count; i++)
        if (layout.threads.at[i].axis == box->page_axis)
            layout.threads.at[i].bit = (int8_t)(layout.threads.at[i].bit + register_bits);
    int vector_bits = bits_for(CHUNK_BYTES / element_bytes(factor->source->type));
    if (layout.registers.count != vector_bits + register_bits || box->steps[side] > 1 ||
        !index_in_bounds(planner->plan->analysis, factor->source->op, box->tensor_axes[side]))
        return;
    factor->thread_loop->layout = layout;
    factor->run_rows = (int)smaller(box->lengths[side], 1 << register_bits);
    factor->run_axis = box->tensor_axes[side];
}

static bool same_format(const Format *a, const Format *b) {
    bool same = a->inner == b->inner;
    for (int axis = 0; axis < a->extents.rank; axis++)
        same &= a->extents.at[axis] == b->extents.at[axis];
    return same;
}

/* Whether the original's box has the padding of the other's contracted axis too. */
static bool covers_depth(const Factor *original, const Factor *factor) {
    const Extents *own = &original->thread_loop->extents;
    return own->at[factor->depth] >= factor->thread_loop->extents.at[factor->depth];
}

/* A tile that an earlier contraction gets from the copy engine is loaded only once. */
static bool share_stage(Planner *planner, Factor *factor, const Format *format) {
    for (int i = factor->id - 1; i >= 0; i--) {
        Factor *earlier = planner->group->factors.items[i];
        if (earlier->source != factor->source || earlier->rounds != factor->rounds ||
            (earlier->feed != FEED_BULK && earlier->feed != FEED_SHARED) ||
            !same_format(&earlier->buffer->format, format))
            continue;
        Factor *original = planner->group->factors.items[earlier->id];
        if (!covers_depth(original, factor))
            continue;
        original->depths |= 1u << factor->depth;
        earlier->kept = true;
        factor->feed = FEED_SHARED;
        factor->id = earlier->id;
        factor->buffer = earlier->buffer;
        return true;
    }
    return false;
}

static void plan_feed(Planner *planner, GroupMma *contraction, int side, bool bulk) {
    Factor *factor = &contraction->factors[side];
    Extents extents = buffer_extents(planner, contraction, side);
    int inner = buffer_inner(contraction, side), bytes = element_bytes(factor->source->type);
    /* The copy engine takes as long for a short row as for a full one, so a lone product's are
     * full. */
    if (planner->form.lone && inner != factor->depth && extents.at[inner] * bytes > FULL_ROW_BYTES)
        extents.at[inner] = round_up(extents.at[inner], FULL_ROW_BYTES / bytes);
    extents.at[inner] = larger(extents.at[inner], padded_row(planner, factor->source, inner));
    Format format = swizzled_format(&extents, inner, bytes);
    if (share_stage(planner, factor, &format))
        return;
    factor->fenced = reads_shared(contraction);
    choose_feed(planner, factor, &format, bulk);
    factor->depths = 1u << factor->depth;
    factor->box.rounds = factor->rounds;
    if (factor->rounds && factor->fenced && is_copied_by_threads(factor)) {
        factor->feed = FEED_THREADS;
        factor->reason = "nothing else would round it to TF32";
    }

    if (factor->feed >= FEED_COPY) {
        ThreadLoop *thread_loop = factor->thread_loop;
        int chunk = CHUNK_BYTES / bytes;
        thread_loop->extents.at[inner] = round_up(thread_loop->extents.at[inner], chunk);
        extents.at[inner] = round_up(extents.at[inner], chunk);
        thread_loop->layout = blocked_layout(&thread_loop->extents, inner, bits_for(chunk),
                                             factor->feed == FEED_GATHER ? WARPGROUP_THREAD_BITS
                                                                         : planner->thread_bits,
                                             bits_for(chunk) + (factor->feed == FEED_BULK ? 0 : 4));
        if (factor->feed == FEED_GATHER && factor->box.pages)
            gather_by_pages(planner, factor);
    }
    if (!contraction->unit && factor->feed != FEED_BULK)
        format = padded_format(&extents, inner, bytes);
    const Op *first = is_produced(factor)         ? planner->loop
                      : factor->feed == FEED_COPY ? factor->place->parent->owner
                                                  : factor->place;
    factor->buffer = add_buffer(planner, first, value_name(factor->source), factor->source->type,
                                format, "every thread of a contraction reads it");
    factor->buffer->line =
        factor->source->op ? factor->source->op->position.line : first->position.line;
    factor->buffer->needs_shared = contraction->unit || factor->feed != FEED_THREADS;
    keep_buffer(planner, factor->buffer, contraction->op);
}

/* Whether some factor is loaded anew in each iteration of a loop; or for wgmma, in each program. */
static bool streams(const Planner *planner) {
    for (int i = 0; i < planner->group->factors.count; i++) {
        const Factor *factor = planner->group->factors.items[i];
        if (factor->place->parent != planner->body && is_steady_load(planner, factor->source))
            return true;
    }
    for (int i = 0; i < planner->contractions.count; i++) {
        const GroupMma *contraction = planner->contractions.items[i];
        if (reads_shared(contraction) && is_steady_load(planner, contraction->factors[1].source))
            return true;
    }
    return false;
}

/* A thread of a tensor core's result has too few neighbours to store them well. So the tile goes
 * through shared memory, and leaves in whole rows: by the copy engine if that is at work. */
static void plan_staged_store(Planner *planner, const Op *op) {
    GroupStep *step = step_of(planner, op);
    const ThreadLoop *thread_loop = step->thread_loop;
    int inner = contiguous_axis(planner->plan, op), bytes = element_bytes(op->tensor->type), axis;
    int lanes = layout_vector(&thread_loop->layout, &axis);
    step->scattered = inner != NO_AXIS && (axis != inner || lanes * bytes < CHUNK_BYTES) &&
                      thread_loop->layout.registers.count >= LEAST_STAGED_BITS &&
                      layout_covers(&thread_loop->layout, &thread_loop->extents);
    if (inner == NO_AXIS || !planner->staged_stores || op->tensor->type == TYPE_BOOL)
        return;
    if (!has_foreseeable_indexes(planner, op) || plan_pieces(planner, op) || !step->scattered)
        return;
    Format format = swizzled_format(&thread_loop->extents, inner, bytes);
    step->bulk = planner->group->tensor_maps > 0 && planner->group->tensor_maps < MAX_TENSOR_MAPS &&
                 !step->ordered && !why_not_box(planner->plan, op, &format, NO_AXIS, &step->box);
    planner->group->tensor_maps += step->bulk;
    planner->group->bulk_stores |= step->bulk;
    step->buffer =
        add_buffer(planner, step->bulk ? planner->loop : op, op->tensor->name, op->tensor->type,
                   format, step->bulk ? "the copy engine stores it" : "it is stored in whole rows");
    step->buffer->line = op->position.line;
    step->buffer->needs_shared = true;
    keep_buffer(planner, step->buffer, step->bulk ? planner->body->last : op);
    int vector_bits = step->chunk_axis == inner ? bits_for(CHUNK_BYTES / bytes) : 0;
    step->rows = blocked_layout(&thread_loop->extents, inner, vector_bits, planner->thread_bits,
                                vector_bits + (step->bulk ? 0 : 2));
}

/* Whether it is an atomic that the copy engine can carry out, on a tile that is in registers. */
static bool is_bulk_addition(const Planner *planner, const Op *op) {
    if (!is_blind(planner->plan, op) || op->combiner != OP_ADD || !planner->staged_stores)
        return false;
    const ThreadLoop *thread_loop = step_of(planner, op)->thread_loop;
    int bytes = element_bytes(op->tensor->type);
    return has_foreseeable_indexes(planner, op) &&
           (bytes == 4 || (bytes == 2 && is_float(op->tensor->type))) &&
           layout_covers(&thread_loop->layout, &thread_loop->extents);
}

static bool is_in_innermost_loop(const Planner *planner, const Op *op) {
    const Op *loop = op->parent->owner;
    while (loop->code == OP_IF)
        loop = loop->parent->owner;
    EACH_OP(inner, loop->regions[0]) {
        if (is_sequential_loop(inner))
            return false;
    }
    return loop != planner->loop;
}

/* Where the tile is a matrix whose side that is not contracted may be short. */
static void plan_trimming(Planner *planner, Factor *factor) {
    const Box *box = &factor->box;
    if (factor->feed != FEED_BULK || is_addend(factor) || factor->source->shape.rank != 2 ||
        box->rank < 2 || box->tile_axes[1] == NO_AXIS || box->steps[1] > 1 ||
        planner->group->tensor_maps == MAX_TENSOR_MAPS)
        return;
    int trimmed = factor->trimmed_axis = box->tile_axes[0] == factor->depth;
    const Span *span = factor->source->shape.axes[box->tile_axes[trimmed]].span;
    const SpanPlan *sized = span ? &planner->plan->spans[span->id] : NULL;
    bool shortens = trimmed
                        ? box->lengths[1] >= 4 * SWIZZLE_ROWS && box->lengths[1] % SWIZZLE_ROWS == 0
                        : format_panels(&factor->buffer->format) > 1;
    factor->trims = shortens && span && span->loop == planner->loop && !factor->vectors.count &&
                    !box->pages && !(sized->exact && sized->count % sized->size == 0);
    planner->group->tensor_maps += factor->trims;
}

void plan_feeds(Planner *planner) {
    bool bulk = planner->gpu->tensor_copy && streams(planner) &&
                planner->group->threads < planner->gpu->max_threads && !planner->no_producers;
    bool matrices = false;
    for (int i = 0; i < planner->contractions.count; i++) {
        GroupMma *contraction = planner->contractions.items[i];
        for (int side = feed_from_registers(planner, contraction); side < 2; side++)
            plan_feed(planner, contraction, side, bulk);
        matrices |= contraction->unit != NULL;
    }
    EACH_OP(op, planner->body) {
        if (op->code == OP_LOAD)
            plan_fed_load(planner, op);
        if (matrices && is_bulk_addition(planner, op))
            plan_pieces(planner, op);
    }
    if (matrices)
        plan_addends(planner);
    EACH_OP(op, planner->body) {
        if (matrices && op->code == OP_STORE && !is_in_innermost_loop(planner, op))
            plan_staged_store(planner, op);
    }
    for (int i = 0; planner->form.lone && i < planner->group->factors.count; i++)
        plan_trimming(planner, planner->group->factors.items[i]);
}
