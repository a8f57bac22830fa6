/* What a program loads after its products, to combine with their result: a residual, a bias, a
 * scale. The threads would load it a few elements at a time, and wait for memory each time. So the
 * producer brings it into shared memory while they multiply, as it does a factor. The same
 * goes for a tile that a loop loads beside its products, such as attention's bias. */
#include "plan/group/planner.h"

#include "prep/rewrite.h"
#include "schedule/units.h"

enum { MOST_READERS = 512, MAPS_FOR_STORES = 2 };

/* Whether the rest of its region reads it only element by element, outside any loop or branch. */
static bool is_read_plainly(const Planner *planner, const Value *value, int *budget) {
    const Uses *uses = uses_of(planner->plan->analysis, value);
    for (int i = 0; i < uses->count; i++) {
        const Op *op = uses->items[i].op;
        if (op->parent != value->op->parent || --*budget < 0)
            return false;
        if (op->code == OP_REDUCE || (op->code == OP_STORE && uses->items[i].index == 0) ||
            (op->code == OP_MMA && uses->items[i].index == 2))
            continue;
        if ((!opcode_has(op->code, ELEMENTWISE) && op->code != OP_VIEW) ||
            is_scalar(result_of(op)) ||
            (!planner->group->tiles[result_of(op)->id] &&
             !is_read_plainly(planner, result_of(op), budget)))
            return false;
    }
    return true;
}

/* As far as any thread reads, so that no read needs a mask. */
static Extents reached_extents(const Planner *planner, const Op *load) {
    const Shape *shape = &result_of(load)->shape;
    Extents extents = extents_of(planner->plan, shape);
    for (int i = 0; i < planner->thread_loops.count; i++) {
        const ThreadLoop *reader = planner->thread_loops.items[i];
        bool reads = reader == step_of(planner, reader->op)->thread_loop &&
                     reader->op->parent == load->parent;
        for (int r = 0; reads && r < reader->shape.rank; r++)
            for (int axis = 0; axis < shape->rank; axis++)
                if (same_axis(reader->shape.axes[r], shape->axes[axis]))
                    extents.at[axis] = larger(
                        extents.at[axis], layout_reach(&reader->layout, r, reader->extents.at[r]));
    }
    return extents;
}

/* `place` is where the threads wait for it. */
static void plan_addend(Planner *planner, const Op *load, const Op *place) {
    GroupPlan *group = planner->group;
    const Value *value = result_of(load);
    int inner = contiguous_axis(planner->plan, load), bytes = element_bytes(value->type);
    int budget = MOST_READERS;
    if (!is_read_plainly(planner, value, &budget))
        return;
    Extents extents = reached_extents(planner, load);
    extents.at[inner] = round_up(extents.at[inner], CHUNK_BYTES / bytes);
    bool vector = padded_bits(&extents) == bits_for(extents.at[inner]);
    Format format = (vector ? padded_format : swizzled_format)(&extents, inner, bytes);
    Factor addend = {.id = group->factors.count,
                     .source = value,
                     .depth = MAX_RANK,
                     .feed = FEED_BULK,
                     .place = place,
                     .kept = true};
    if (why_not_box(planner->plan, load, &format, NO_AXIS, &addend.box))
        return;
    addend.thread_loop = MAKE(planner->context, ThreadLoop, .op = load, .inner = inner);
    addend.buffer = add_buffer(planner, planner->loop, value_name(value), value->type, format,
                               "the copy engine loads it ahead");
    addend.buffer->line = load->position.line;
    addend.buffer->needs_shared = true;
    addend.buffer->stage_bytes = round_up(addend.buffer->stage_bytes, BOX_ALIGNMENT);
    addend.buffer->stages = 1 + planner->form.teams;
    keep_buffer(planner, addend.buffer, planner->body->last);
    Factor *factor = duplicate(planner->context, &addend, 1, sizeof addend);
    PUSH(planner->context, group->factors, factor);
    PUSH(planner->context, step_of(planner, place)->factors, factor);
    if (place != load)
        step_of(planner, load)->fed = factor;
    group->tensor_maps++;
}

/* Whether a matrix unit multiplies in a loop before it, and nothing does after it. */
static bool follows_products(const Planner *planner, const Op *load) {
    bool passed = false, multiplied = false;
    EACH_OP(op, planner->body) {
        if (op->code == OP_MMA && passed)
            return false;
        passed |= op == load;
        multiplied |=
            is_matrix_product(op) && op->parent != planner->body && fastest_unit(planner->gpu, op);
    }
    return multiplied;
}

/* Whether it is a matrix, in a loop of several products on a matrix unit. */
static bool lies_among_products(const Planner *planner, const Op *load) {
    int products = 0;
    for (const Op *op = load->parent->first; op; op = op->next)
        products += is_matrix_product(op) && fastest_unit(planner->gpu, op);
    return products > 1 && runs_to_end(load->parent->owner) &&
           __builtin_popcount(long_axes(result_of(load))) == 2;
}

bool may_be_addend(const Planner *planner, const Op *load) {
    return load->code == OP_LOAD && planner->gpu->tensor_copy && planner->staged_stores &&
           !planner->no_producers && !is_split(planner) && !planner->plan->options->precise &&
           step_of(planner, load)->chunk_axis != NO_AXIS &&
           (load->parent == planner->body ? follows_products : lies_among_products)(planner, load);
}

/* In a loop, the threads wait for it with the first factor that the copy engine brings, if that is
 * sooner, so that nothing between two products waits. NULL if the engine brings none there. */
static const Op *awaited_at(const Planner *planner, const Op *load) {
    bool passed = false;
    for (const Op *op = load->parent->first; op && load->parent != planner->body; op = op->next) {
        const Factors *factors = &step_of(planner, op)->factors;
        passed |= op == load;
        if (factors->count && is_produced(factors->items[factors->count - 1]))
            return passed ? load : op;
    }
    return load->parent == planner->body ? load : NULL;
}

/* Whole tiles go first, in case the tensor maps run out. */
void plan_addends(Planner *planner) {
    GroupPlan *group = planner->group;
    for (int vectors = 0; vectors < 2 && group->tensor_maps; vectors++)
        EACH_OP(op, planner->body) {
            if (may_be_addend(planner, op) && (result_of(op)->shape.rank == 1) == vectors &&
                group->foreseeable[result_of(op)->id] && awaited_at(planner, op) &&
                group->tensor_maps + MAPS_FOR_STORES < MAX_TENSOR_MAPS)
                plan_addend(planner, op, awaited_at(planner, op));
        }
}
