/* What programs that run at the same time share: the factors that a cluster of groups loads
 * together, and the matrix units, at which a group's two teams take turns. */
#include "plan/group/planner.h"

/* By Value.id: whether a foreseeable value may differ between programs that differ in one counter.
 */
static const bool *find_differences(const Planner *planner, int counter) {
    bool *differs = NEW_ARRAY(planner->context, bool, planner->plan->function->value_count);
    const Span *span = planner->loop->counters.items[counter].span;
    differs[planner->body->arguments.items[counter]->id] = true;
    EACH_OP(op, planner->body) {
        bool moves = any_marked(differs, op, op->operands.count) ||
                     (span && op->code == OP_LENGTH && op->span == span);
        for (int i = 0; i < op->results.count; i++) {
            const Value *result = op->results.items[i];
            differs[result->id] = moves || (span && span_axes(&result->shape, span));
        }
        for (int i = 0; i < op->counters.count; i++)
            differs[op->regions[0]->arguments.items[i]->id] = any_marked(differs, op, 2);
    }
    return differs;
}

bool has_common_factor(const Planner *planner, int counter) {
    const bool *differs = find_differences(planner, counter);
    for (int i = 0; i < planner->contractions.count; i++)
        for (int side = 0; side < 2; side++)
            if (!differs[planner->contractions.items[i]->factors[side].source->id])
                return true;
    return false;
}

static bool is_loaded_alike(const Planner *planner, const bool *differs, const Factor *factor) {
    for (const Region *region = factor->place->parent; region != planner->body;
         region = region->owner->parent)
        if (any_marked(differs, region->owner, region->owner->code == OP_IF ? 1 : 2))
            return false;
    return !differs[factor->source->id];
}

/* The axis of its box along which `size` groups can each load an equal slice, or 0. */
static int sliced_axis(const Factor *factor, int size) {
    const Box *box = &factor->box;
    int axis = box->rank - 1;
    while (box->tile_axes[axis] == NO_AXIS)
        axis--;
    if (!axis || box->pages || box->steps[axis] > 1)
        return 0;
    int64_t rows =
        box->lengths[axis] / size * factor->buffer->format.row_strides[box->tile_axes[axis]];
    return box->lengths[axis] % size == 0 && rows % SWIZZLE_ROWS == 0 ? axis : 0;
}

/* Programs that wait for each other must all run to their ends. */
static bool may_leave(const Planner *planner) {
    EACH_OP(op, planner->body)
        if (step_of(planner, op)->leaves)
            return true;
    return false;
}

static int block_owners(const Planner *planner) {
    int warpgroups = planner->group->threads >> WARPGROUP_THREAD_BITS;
    return warpgroups && planner->form.cluster.parts % warpgroups == 0 ? warpgroups : 1;
}

int64_t owned_columns(const Planner *planner, int64_t columns) {
    if (!is_split(planner))
        return columns;
    int64_t blocks = planner->form.cluster.parts / block_owners(planner);
    if (columns <= SWIZZLE_ROWS * blocks) /* some groups then only send */
        return SWIZZLE_ROWS;
    return columns % blocks ? round_up(divide_up(columns, blocks), 2 * SWIZZLE_ROWS)
                            : columns / blocks;
}

/* Whether all buffers are rings of stages that the copy engine fills, or hold pieces of stores. */
static bool only_streams(const Planner *planner) {
    int buffers = planner->group->split != NULL;
    for (int i = 0; i < planner->group->factors.count; i++) {
        const Factor *factor = planner->group->factors.items[i];
        if (factor->place->parent == planner->body && !is_addend(factor))
            return false;
        buffers += (factor->feed == FEED_BULK) + factor->scales.count;
    }
    return buffers + (planner->first_pieces != NULL) == planner->group->buffers.count;
}

const Op *lone_chain(const Planner *planner) {
    const Op *chain = NULL;
    for (const Op *op = planner->body->first; op != planner->body->last; op = op->next) {
        const GroupStep *step = step_of(planner, op);
        if ((step->chained || (step->adds_parts && !planner->form.teams)) && !chain)
            chain = op;
        else if (!(step->pieces && op->code == OP_STORE) && !can_be_lazy(op) &&
                 (step->thread_loop || op->regions[0] || !op->results.count))
            return NULL;
    }
    for (int i = 0; i < planner->contractions.count; i++)
        if (!planner->contractions.items[i]->unit)
            return NULL;
    return only_streams(planner) ? chain : NULL;
}

/* Whether each result of a loop that adds_parts is a sum, of terms that do not depend on it. */
static bool only_adds(const Planner *planner, const Op *loop) {
    const Region *body = loop->regions[0];
    for (int i = 1; i < body->arguments.count; i++) {
        const Uses *uses = uses_of(planner->plan->analysis, body->arguments.items[i]);
        const Op *op = uses->count == 1 ? uses->items[0].op : NULL;
        bool adds =
            op && (op->code == OP_ADD || ((op->code == OP_MMA || op->code == OP_MULTIPLY_ADD) &&
                                          uses->items[0].index == 2));
        if (!adds || result_of(op) != operand(body->last, i) ||
            uses_of(planner->plan->analysis, result_of(op))->count > 1)
            return false;
    }
    return true;
}

static bool plan_depth_split(Planner *planner) {
    const Op *loop = lone_chain(planner);
    if (!loop || !(step_of(planner, loop)->chained || only_adds(planner, loop)))
        return false;
    const GroupMma *first = planner->contractions.items[0];
    DepthSplit split = {loop, owned_columns(planner, first->columns), first->columns,
                        .owners = block_owners(planner)};
    bool suits =
        split.columns % 8 == 0 &&
        divide_up(first->columns, split.columns) * split.owners <= planner->form.cluster.parts;
    for (int i = 0; i < planner->contractions.count; i++) {
        const GroupMma *each = planner->contractions.items[i];
        const ThreadLoop *sums = step_of(planner, each->op)->thread_loop;
        Bits bits;
        suits &= each->columns == first->columns && is_constant(operand(loop, 2 + i), &bits) &&
                 !bits && 2 * live_registers(&sums->layout, &sums->extents) == each->columns;
        split.bytes += planner->group->threads / split.owners * split.columns / 2 *
                       element_bytes(each->unit->sum) * (planner->form.cluster.parts - 1);
    }
    EACH_OP(op, planner->body) {
        const GroupStep *step = step_of(planner, op);
        suits &= !step->pieces || first->columns == SWIZZLE_ROWS ||
                 ((split.columns == first->columns || split.columns % step->pieces->columns == 0) &&
                  step->thread_loop->extents.at[step->pieces->column_axis] == first->columns);
    }
    Extents bytes = {1, {split.bytes + MBARRIER_BYTES}};
    split.buffer =
        add_buffer(planner, planner->loop, "partial sums", TYPE_U8, padded_format(&bytes, 0, 1),
                   "the other groups of the cluster send them");
    split.buffer->needs_shared = true;
    keep_buffer(planner, split.buffer, planner->body->last);
    planner->group->split = duplicate(planner->context, &split, 1, sizeof split);
    return suits && !planner->form.teams;
}

/* Returns whether the groups along that side have any factor in common. */
static bool plan_multicasts(Planner *planner, int side) {
    GroupPlan *group = planner->group;
    struct ClusterSide along = group->cluster.sides[side];
    const bool *differs = find_differences(planner, along.counter);
    bool any = false;
    for (int i = 0; i < group->factors.count; i++) {
        Factor *factor = group->factors.items[i];
        if (factor->feed != FEED_BULK || factor->evict_first || factor->sliced_axis ||
            is_addend(factor) || !is_loaded_alike(planner, differs, factor))
            continue;
        factor->sliced_axis = sliced_axis(factor, along.size);
        factor->side = side;
        any |= factor->sliced_axis != 0;
    }
    return any && !may_leave(planner);
}

bool plan_cluster(Planner *planner) {
    planner->group->cluster = planner->form.cluster;
    for (int side = 0; side < 2; side++)
        if (planner->form.cluster.sides[side].size > 1 && !plan_multicasts(planner, side))
            return false;
    return !is_split(planner) || plan_depth_split(planner);
}

/* Teams have no memory of their own but the pieces of stores, so all else must come by the copy
 * engine. Each takes its turn for the one loop that is fed. */
bool plan_teams(Planner *planner) {
    GroupPlan *group = planner->group;
    group->teams = 1 + planner->form.teams;
    if (!planner->form.teams)
        return true;
    int turns = 0;
    EACH_OP(op, planner->body) {
        const GroupStep *step = step_of(planner, op);
        if (op->regions[0] && op->code != OP_IF && !step->feeds)
            return false;
        turns += op->parent == planner->body && step->feeds;
    }
    return planner->thread_bits == WARPGROUP_THREAD_BITS && planner->gpu->moves_registers &&
           only_streams(planner) && turns == 1 && !may_leave(planner);
}
