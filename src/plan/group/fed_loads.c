/* Loads that no product multiplies, but that are copied into shared memory ahead of their loop all
 * the same. The threads take them from there. */
#include "plan/group/planner.h"

enum { LEAST_FED_BITS = 3 };

/* A factor from the copy engine that products before and after an operation share, or NULL. */
static Factor *stage_in_use(const Planner *planner, const Op *op) {
    Analysis *analysis = planner->plan->analysis;
    const Factors *factors = &planner->group->factors;
    Factor *found = NULL;
    for (int i = 0; i < factors->count; i++) {
        Factor *later = factors->items[i], *first = factors->items[later->id];
        if (later->feed == FEED_SHARED && first->place->parent == op->parent &&
            order_of(analysis, first->place) < order_of(analysis, op) &&
            order_of(analysis, op) < order_of(analysis, later->place) &&
            (!found || first->id > found->id))
            found = first;
    }
    return found;
}

/* A loop that producers feed may also load a vector that runs along a product's columns. Each
 * thread needs much of that, and would wait for it with no registers to spare. So it comes ahead
 * too, in the stages of a factor. */
static void plan_fed_vector(Planner *planner, const Op *load) {
    GroupStep *step = step_of(planner, load);
    const Tile *tile = planner->group->tiles[result_of(load)->id];
    Factor *host = stage_in_use(planner, load);
    if (!host ||
        padded_bits(&tile->extents) != bits_for(tile->extents.at[step->thread_loop->inner]) ||
        planner->group->tensor_maps == MAX_TENSOR_MAPS)
        return;
    Factor vector = {host->id,          result_of(load), .depth = NO_AXIS,
                     .feed = FEED_BULK, .place = load,   .thread_loop = step->thread_loop};
    Format format =
        padded_format(&tile->extents, step->thread_loop->inner, element_bytes(load->tensor->type));
    if (format_bytes(&format) % CHUNK_BYTES ||
        why_not_box(planner->plan, load, &format, NO_AXIS, &vector.box))
        return;
    vector.buffer =
        add_buffer(planner, planner->loop, load->tensor->name, load->tensor->type, format,
                   "it runs along a product's columns, and comes with the factors");
    vector.buffer->line = load->position.line;
    vector.buffer->needs_shared = true;
    vector.buffer->stage_bytes = round_up(vector.buffer->stage_bytes, BOX_ALIGNMENT);
    keep_buffer(planner, vector.buffer, load);
    step->fed = duplicate(planner->context, &vector, 1, sizeof vector);
    PUSH(planner->context, host->vectors, step->fed);
    planner->group->tensor_maps++;
}

/* Whether each iteration reduces and stores, while much of the registers goes to a carried tile.
 * Few such groups fit a multiprocessor, too few to cover one another's loads. */
static bool is_crowded_loop(const Planner *planner, const Op *loop) {
    bool carries = false, reduces = false, stores = false;
    for (int i = 0; i < loop->results.count; i++) {
        const Tile *tile = planner->group->tiles[loop->results.items[i]->id];
        carries |= tile && tile->in_registers && tile->layout.registers.count >= LEAST_FED_BITS;
    }
    for (const Op *op = loop->regions[0]->first; op; op = op->next) {
        reduces |= op->code == OP_REDUCE || op->code == OP_MMA;
        stores |= op->code == OP_STORE;
    }
    return carries && reduces && stores && runs_to_end(loop);
}

static void plan_copied_rows(Planner *planner, const Op *load) {
    GroupStep *step = step_of(planner, load);
    int inner = step->thread_loop->inner, bytes = element_bytes(load->tensor->type);
    if (!planner->gpu->async_copy || step->chunk_axis != inner ||
        planner->plan->options->stages == 1 || !is_crowded_loop(planner, load->parent->owner))
        return;
    ThreadLoop *copying = add_thread_loop(planner, load, &result_of(load)->shape);
    int chunk_bits = bits_for(CHUNK_BYTES / bytes);
    copying->extents.at[inner] = round_up(copying->extents.at[inner], CHUNK_BYTES / bytes);
    copying->layout =
        blocked_layout(&copying->extents, inner, chunk_bits, planner->thread_bits, chunk_bits + 4);
    copying->inner = inner;
    copying->laid_out = true;
    step->fed = MAKE(planner->context, Factor, planner->group->factors.count, result_of(load),
                     .depth = NO_AXIS, .feed = FEED_COPY, .place = load, .thread_loop = copying);
    step->fed->buffer =
        add_buffer(planner, load->parent->owner, load->tensor->name, load->tensor->type,
                   padded_format(&copying->extents, inner, bytes),
                   "it is copied ahead, as few groups share a multiprocessor");
    step->fed->buffer->line = load->position.line;
    step->fed->buffer->needs_shared = true;
    keep_buffer(planner, step->fed->buffer, load);
    PUSH(planner->context, planner->group->factors, step->fed);
}

void plan_fed_load(Planner *planner, const Op *load) {
    const GroupStep *step = step_of(planner, load);
    const Tile *tile = planner->group->tiles[result_of(load)->id];
    if (load->parent == planner->body || !tile || !tile->in_registers || step->ordered ||
        tile->layout.registers.count < LEAST_FED_BITS || step->thread_loop->inner == NO_AXIS ||
        !planner->staged_stores || !has_foreseeable_indexes(planner, load))
        return;
    if (planner->contractions.count)
        plan_fed_vector(planner, load);
    else if (load->tensor->type != TYPE_BOOL)
        plan_copied_rows(planner, load);
}
