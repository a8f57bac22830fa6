/* Scales that change with each iteration of a loop that adds_parts, as a quantised product's do.
 * The producers copy them into shared memory with the factors, a word at a time, so their tensor
 * may lie any way. The computing threads then need no addresses, masks or registers for the next
 * ones. */
#include "plan/group/planner.h"

/* Whether only the products' absorbers read it, which do so while the stage is theirs. */
static bool is_only_absorbed(const Planner *planner, const Tile *tile) {
    for (int i = 0; i < planner->thread_loops.count; i++) {
        const ThreadLoop *reader = planner->thread_loops.items[i];
        for (int r = 0; r < reader->reads.count; r++)
            if (reader->reads.items[r].tile == tile && !reader->absorbs)
                return false;
    }
    return true;
}

/* The one axis of a vector that is longer than 1, or NO_AXIS. */
static int only_long_axis(const Extents *extents) {
    int found = NO_AXIS;
    for (int axis = 0; axis < extents->rank; axis++) {
        if (extents->at[axis] > 1 && found != NO_AXIS)
            return NO_AXIS;
        found = extents->at[axis] > 1 ? axis : found;
    }
    return found;
}

static void stage_scale(Planner *planner, const Op *load, Factor *host) {
    const Tile *tile = planner->group->tiles[result_of(load)->id];
    if (!tile || !tile->in_registers || tile->buffer ||
        element_bytes(load->tensor->type) != COPIED_WORD_BYTES ||
        !is_steady_load(planner, result_of(load)) || !has_foreseeable_indexes(planner, load) ||
        !is_only_absorbed(planner, tile))
        return;
    int axis = only_long_axis(&tile->extents);
    if (axis == NO_AXIS)
        return;
    int64_t run = repeated_run(planner->plan, load, axis);
    Extents words = {1,
                     {divide_up(layout_reach(&tile->layout, axis, tile->extents.at[axis]), run)}};
    GroupBuffer *buffer = add_buffer(planner, planner->loop, load->tensor->name, load->tensor->type,
                                     padded_format(&words, 0, COPIED_WORD_BYTES),
                                     "it scales a product, and comes with the factors");
    buffer->line = load->position.line;
    buffer->needs_shared = true;
    keep_buffer(planner, buffer, load);
    PUSH(planner->context, host->scales, ((StagedScale){load, axis, bits_for(run), buffer}));
    step_of(planner, load)->loaded_ahead = false;
    step_of(planner, load)->staged = true;
}

void plan_staged_scales(Planner *planner) {
    /* Small groups that share a multiprocessor have no room for so many producers. */
    bool roomy = planner->form.lone || planner->thread_bits == WARPGROUP_THREAD_BITS + 1;
    for (int i = 0; roomy && i < planner->group->factors.count; i++) {
        Factor *factor = planner->group->factors.items[i];
        const Region *body = factor->place->parent;
        if (!factor->followed || factor->leader || !step_of(planner, body->owner)->adds_parts)
            continue;
        for (const Op *op = body->first; op; op = op->next)
            if (op->code == OP_LOAD)
                stage_scale(planner, op, factor);
    }
}
